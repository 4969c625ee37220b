//! Something that the server need be asked only once, although each of a file's pages may raise it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;

/// A call that fails may have waited long, and the pages after it must not each wait as long again.
const PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Question<T>(Mutex<State<T>>);

#[derive(Default)]
enum State<T> {
    #[default]
    Unasked,
    Failed(Instant),
    Answered(T),
}

impl<T: Copy> Question<T> {
    /// Returns the server's answer, if it has given one by now.
    pub fn ask(&self, call: impl FnOnce() -> Result<T>) -> Option<T> {
        let mut state = self.0.lock();
        match *state {
            State::Answered(answer) => return Some(answer),
            State::Failed(time) if time.elapsed() < PAUSE => return None,
            State::Unasked | State::Failed(_) => {}
        }
        let answer = call().ok();
        *state = answer.map_or_else(|| State::Failed(Instant::now()), State::Answered);
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Fault;

    #[test]
    fn a_failed_call_is_made_again_after_a_pause_and_an_answer_is_kept() {
        let question = Question::default();
        assert_eq!(question.ask(|| Err(Fault::other("no answer"))), None);
        assert_eq!(question.ask(|| Ok(1)), None);
        *question.0.lock() = State::Failed(Instant::now() - PAUSE);
        assert_eq!([2, 3].map(|answer| question.ask(|| Ok(answer))), [Some(2); 2]);
    }
}

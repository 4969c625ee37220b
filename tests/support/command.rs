//! Running a command and checking what it said.

use std::process::{Command, Stdio};

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn says(self, words: &[&str]) -> Self {
        for word in words {
            assert!(self.stderr.contains(word), "`{word}` is missing from: {}", self.stderr);
        }
        self
    }
}

pub trait Run {
    fn run(&mut self) -> Outcome;

    #[track_caller]
    fn exits(&mut self, code: i32) -> Outcome {
        let outcome = self.run();
        assert_eq!(outcome.code, code, "{outcome:#?}");
        outcome
    }

    /// Standard output, trimmed, of a command that must succeed.
    #[track_caller]
    fn ok(&mut self) -> String {
        self.exits(0).stdout.trim_end().to_owned()
    }

    #[track_caller]
    fn json(&mut self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// The command must fail, with all of `words` in its message.
    #[track_caller]
    fn fails(&mut self, words: &[&str]) -> Outcome {
        let outcome = self.run();
        assert_ne!(outcome.code, 0, "{outcome:#?}");
        outcome.says(words)
    }
}

impl Run for Command {
    fn run(&mut self) -> Outcome {
        let output = self.stdin(Stdio::null()).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Outcome { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

pub fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]);
    command
}

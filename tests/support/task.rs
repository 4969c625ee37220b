//! A task under `sidefs run` that does one thing at a time, when the test says so.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::{Node, Outcome, User};

pub struct Task {
    run: Child,
    answers: BufReader<ChildStdout>,
}

impl Task {
    /// `options` are read by a shell. It returns once the task runs.
    #[track_caller]
    pub fn start(node: &Node, user: Option<User>, options: &str) -> Self {
        let script = format!("exec sidefs run {options} -- bash");
        Self::of(user.map_or_else(|| node.sh(&script), |user| node.sh_as(user, &script)))
    }

    /// `command` must become a `sidefs run` of `bash`.
    #[track_caller]
    pub fn of(mut command: Command) -> Self {
        let mut run = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut task = Self { answers: BufReader::new(run.stdout.take().unwrap()), run };
        assert!(task.does("true"), "{:#?}", task.exit());
        task
    }

    /// Whether `command` succeeds. The task itself ignores its failure and its messages.
    pub fn does(&mut self, command: &str) -> bool {
        let line = format!("{{ {command}\n}} < /dev/null > /dev/null 2>&1; echo $?\n");
        let mut status = String::new();
        let _ = self.run.stdin.as_ref().unwrap().write_all(line.as_bytes());
        self.answers.read_line(&mut status).unwrap();
        status == "0\n"
    }

    /// The task exits 0. Returns what `run` makes of that.
    pub fn exit(self) -> Outcome {
        let _ = self.run.stdin.as_ref().unwrap().write_all(b"exit 0\n");
        let output = self.run.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        Outcome { code: output.status.code().unwrap_or(-1), stdout: String::new(), stderr }
    }

    #[track_caller]
    pub fn succeeds_silently(self) {
        let outcome = self.exit();
        assert_eq!((outcome.code, outcome.stderr.as_str()), (0, ""));
    }

    #[track_caller]
    pub fn fails(self, words: &[&str]) {
        let outcome = self.exit();
        assert_eq!(outcome.code, 125, "{outcome:#?}");
        outcome.says(words);
    }
}

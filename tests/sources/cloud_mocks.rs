//! A node among mocks of a cloud's services. Every secret in these tests begins with `hidden`.

use std::process::Command;

use crate::s3_mock::{Mock, Request};
use crate::support::*;

pub struct Cloud {
    pub node: Node,
    pub store: Mock,
    pub metadata: Mock,
    /// The services that take a user's own credentials.
    pub issuer: Mock,
}

impl Cloud {
    /// The token with which the command read the object.
    #[track_caller]
    pub fn token_of(&self, command: &mut Command) -> String {
        let before = self.store.seen().len();
        assert_eq!(command.ok(), "data");
        self.assert_discreet("");
        self.store.seen()[before..].iter().map(token_in).rfind(|token| !token.is_empty()).unwrap().to_owned()
    }

    #[track_caller]
    pub fn assert_refused(&self, command: &mut Command, words: &[&str]) {
        self.assert_discreet(&command.fails(words).stderr);
    }

    #[track_caller]
    fn assert_discreet(&self, message: &str) {
        let shown = self.node.sh("cat cache/v1/node.log; sidefs cache list --json; sidefs status --json").ok();
        assert!(!message.contains("hidden") && !shown.contains("hidden"), "{message}\n{shown}");
    }
}

/// The bearer token, or AWS's session token. Empty if it has neither.
fn token_in(request: &Request) -> &str {
    request.header("authorization").strip_prefix("Bearer ").unwrap_or(request.header("x-amz-security-token"))
}

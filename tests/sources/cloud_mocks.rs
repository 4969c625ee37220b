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

    /// The same command with mounts of its own. There `node/` hides the node's files, `pod/` has files that the node
    /// lacks, and `link` is an absolute symlink to `pod`. `node/token` and `pod/token` hold different secrets.
    pub fn in_pod(&self, prepare: &str, command: &Command) -> Command {
        self.node.write("node/token", "hidden-node");
        let script = format!(
            "mkdir -p pod; mount -t tmpfs tmpfs pod; mount -t tmpfs tmpfs node; ln -sfn $PWD/pod link
             printf hidden-pod > pod/token; {prepare}\nexec \"$@\""
        );
        let mut in_pod = self.node.sh("exec unshare --mount sh -ec \"$0\" sh bash \"$@\"");
        in_pod.arg(script).args(command.get_args());
        in_pod.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        in_pod
    }

    /// Checks that a command, given the path of a token, sends the issuer a pod's own file and never the node's.
    #[track_caller]
    pub fn assert_confined(&self, with_token: impl Fn(&str) -> Command) {
        let path = |name: &str| self.node.path(name).display().to_string();
        let has_sent = |secret: &str| self.issuer.seen().iter().any(|it| format!("{it:?}").contains(secret));
        for named in [path("node/token"), path("pod/out"), path("node/token")[1..].to_owned()] {
            let mut run = self.in_pod("ln -s $PWD/node/token pod/out", &with_token(&named));
            self.assert_refused(&mut run, &["cannot open", "No such file"]);
        }
        let before = self.issuer.seen().len();
        self.token_of(&mut self.in_pod("", &with_token(&path("link/token"))));
        assert!(self.issuer.seen().len() > before && has_sent("hidden-pod") && !has_sent("hidden-node"));
    }

    #[track_caller]
    pub fn assert_refused(&self, command: &mut Command, words: &[&str]) {
        self.assert_discreet(&command.fails(words).stderr);
    }

    #[track_caller]
    fn assert_discreet(&self, message: &str) {
        let server = self.node.server_pid();
        let script = format!(
            "cat cache/v1/node.log; sidefs cache list --json; sidefs status --json; sidefs metrics
             for pid in {server} $(cat /proc/{server}/task/*/children); do cat /proc/$pid/cmdline || true; done"
        );
        let shown = self.node.sh(&script).ok();
        assert!(!message.contains("hidden") && !shown.contains("hidden"), "{message}\n{shown}");
    }
}

/// The bearer token, or AWS's session token. Empty if it has neither.
fn token_in(request: &Request) -> &str {
    request.header("authorization").strip_prefix("Bearer ").unwrap_or(request.header("x-amz-security-token"))
}

//! Single containers, started through `tests/servers/yarn/Master.java`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

pub struct Master {
    java: Mutex<(Child, BufReader<ChildStdout>)>,
    unfinished: Mutex<Vec<String>>,
}

#[derive(Clone, Serialize)]
pub struct Resource {
    pub name: String,
    pub uri: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub visibility: &'static str,
    /// Absent: the source's present time.
    pub mtime: Option<i64>,
}

impl Resource {
    pub fn file(name: &str, uri: &str) -> Self {
        Self { name: name.into(), uri: uri.into(), kind: "FILE", visibility: "PUBLIC", mtime: None }
    }

    pub fn archive(name: &str, uri: &str) -> Self {
        Self { kind: "ARCHIVE", ..Self::file(name, uri) }
    }
}

/// What a container is asked to do.
#[derive(Clone, Serialize)]
pub struct Launch {
    /// YARN puts it inside double quotes.
    command: String,
    resources: Vec<Resource>,
    environment: Value,
    tokens: Vec<&'static str>,
}

impl Launch {
    pub fn new(command: &str, resources: &[Resource]) -> Self {
        Self { command: command.into(), resources: resources.to_vec(), environment: json!({}), tokens: Vec::new() }
    }

    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.environment[variable] = value.into();
        self
    }

    /// Gives the container new delegation tokens of these kinds.
    pub fn with_tokens(self, kinds: &[&'static str]) -> Self {
        Self { tokens: kinds.to_vec(), ..self }
    }

    pub fn without_sidefs(self) -> Self {
        self.with("SIDEFS_YARN", "off")
    }
}

pub struct Application<'a> {
    master: &'a Master,
    pub id: String,
}

pub struct Container<'a> {
    application: &'a Application<'a>,
    pub id: String,
    /// When the NodeManager was asked to start it, since the epoch.
    #[allow(dead_code, reason = "only the benchmark uses it")]
    pub requested_ms: u64,
}

#[derive(Debug)]
pub struct Exit {
    pub code: i64,
    pub diagnostics: String,
}

impl Master {
    pub fn start(mut java: Command) -> Self {
        let mut child = java.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        Self { java: Mutex::new((child, answers)), unfinished: Mutex::default() }
    }

    #[track_caller]
    fn ask(&self, request: &Value) -> Value {
        let ((child, answers), mut line) = (&mut *self.java.lock(), String::new());
        writeln!(child.stdin.as_mut().unwrap(), "{request}").unwrap();
        answers.read_line(&mut line).unwrap();
        let answer = serde_json::from_str::<Value>(&line).ok().and_then(|answer| answer.get("ok").cloned());
        answer.unwrap_or_else(|| panic!("YARN failed to {request}: {line}"))
    }

    pub fn submit(&self, user: &str) -> Application<'_> {
        self.submit_with_tokens(user, &[])
    }

    /// Under Kerberos, the ResourceManager itself gets tokens for an application that brings none for HDFS.
    pub fn submit_with_tokens(&self, user: &str, kinds: &[&str]) -> Application<'_> {
        let id = self.ask(&json!({"do": "submit", "user": user, "tokens": kinds})).as_str().unwrap().to_owned();
        self.unfinished.lock().push(id.clone());
        Application { master: self, id }
    }

    /// YARN then kills their containers.
    pub fn finish_all(&self) {
        self.unfinished.lock().drain(..).for_each(|id| drop(self.ask(&json!({"do": "finish", "app": id}))));
    }

    /// What a job wrote to a directory on HDFS.
    pub fn output(&self, path: &str) -> String {
        self.ask(&json!({"do": "output", "path": path})).as_str().unwrap().to_owned()
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        let child = &mut self.java.get_mut().0;
        child.kill().and_then(|()| child.wait()).unwrap();
    }
}

impl Application<'_> {
    fn ask(&self, action: &str, container: &str, launch: Option<&Launch>) -> Value {
        let mut request = launch.map_or(json!({}), |launch| json!(launch));
        (request["do"], request["app"], request["container"]) = (action.into(), json!(self.id), container.into());
        self.master.ask(&request)
    }

    pub fn start(&self, launch: &Launch) -> Container<'_> {
        let started = self.ask("start", "", Some(launch));
        let (id, requested_ms) = (started["id"].as_str().unwrap().into(), started["requested_ms"].as_u64().unwrap());
        Container { application: self, id, requested_ms }
    }
}

impl Container<'_> {
    pub fn wait(&self) -> Exit {
        let status = self.application.ask("wait", &self.id, None);
        Exit { code: status["code"].as_i64().unwrap(), diagnostics: status["diagnostics"].as_str().unwrap().into() }
    }

    /// The container must end with `code`, and with all of `words` in its diagnostics.
    #[track_caller]
    pub fn exits(&self, code: i64, words: &[&str]) {
        let exit = self.wait();
        assert!(exit.code == code && words.iter().all(|word| exit.diagnostics.contains(word)), "{exit:#?}");
    }

    pub fn stop(&self) {
        self.application.ask("stop", &self.id, None);
    }

    pub fn upgrade(&self, launch: &Launch) {
        self.application.ask("upgrade", &self.id, Some(launch));
    }
}

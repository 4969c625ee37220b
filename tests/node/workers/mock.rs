//! A worker that says what a test tells it to.
//!
//! The node starts a user's two real workers, for sources and for cache files. The test stops those processes and speaks
//! on their sockets instead, which is all that code inside them could do. So the product needs no hook.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use serde_json::{Value, json};

use crate::support::*;

pub struct Mock {
    /// In the place of the worker that has the user's settings.
    pub source: Impostor,
    _cache: Impostor,
}

/// Speaks for one stopped worker.
pub struct Impostor {
    pub pid: i64,
    process: OwnedFd,
    link: UnixStream,
    listening: JoinHandle<()>,
}

/// A job that the server has sent, and the way to answer it.
pub struct Job {
    pub kind: String,
    pub files: Vec<File>,
    id: Value,
    link: Arc<Mutex<UnixStream>>,
}

impl Mock {
    /// Takes the place of `user`'s workers, and calls `behave` for each job.
    pub fn start(node: &Node, user: User, behave: impl FnMut(Job) + Send + 'static) -> Self {
        let is_users = |pid: &i64| status(*pid, "Uid").is_some_and(|uid| uid == user.ids().0.to_string());
        node.sh_as(
            user,
            "touch f; mkdir -p ~/.mock; cd ~/.mock; echo true > m; tar cf m.tar m; touch -d '-1 hour' m.tar",
        )
        .ok();
        node.sh_as(user, "sidefs prefetch --visibility private --archives .mock/m.tar; sidefs cache clean").ok();
        let (server, behave) = (node.server_pid(), Arc::new(Mutex::new(behave)));
        let replace = |role: &str| {
            let has_role = |pid: &i64| shell(&format!("grep -sqx {role} /proc/{pid}/task/*/comm")).run().code == 0;
            Impostor::start(children(server).into_iter().filter(is_users).find(has_role).unwrap(), behave.clone())
        };
        Self { source: replace("source"), _cache: replace("cache") }
    }
}

impl Impostor {
    fn start(pid: i64, behave: Arc<Mutex<impl FnMut(Job) + Send + 'static>>) -> Self {
        signal(pid, Signal::STOP);
        let threads = || std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let is_stopped = |thread: std::fs::DirEntry| {
            status(thread.file_name().to_str().unwrap().parse().unwrap(), "State").is_none_or(|state| state == "T")
        };
        eventually("the real worker stops", || threads().all(is_stopped));
        let process = rustix::process::pidfd_open(Pid::from_raw(pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
        let link = UnixStream::from(rustix::process::pidfd_getfd(&process, 3, PidfdGetfdFlags::empty()).unwrap());

        let (reading, writing) = (link.try_clone().unwrap(), Arc::new(Mutex::new(link.try_clone().unwrap())));
        let beating = writing.clone();
        std::thread::spawn(move || {
            while beating.lock().write_all(&frame(&json!("Heartbeat"))).is_ok() {
                std::thread::sleep(Duration::from_millis(200));
            }
        });
        let listening = std::thread::spawn(move || {
            while let Some((message, files)) = receive(&reading) {
                let Some(job) = message["Start"]["job"].as_object() else { continue };
                let kind = job.keys().next().unwrap().clone();
                behave.lock()(Job { kind, files, id: message["Start"]["id"].clone(), link: writing.clone() });
            }
        });
        Self { pid, process, link, listening }
    }

    pub fn was_dismissed(&self) -> bool {
        self.listening.is_finished()
    }
}

impl Drop for Impostor {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.process, Signal::KILL);
        let _ = self.link.shutdown(std::net::Shutdown::Both);
        if !std::thread::panicking() {
            eventually("the server buries the worker", || status(self.pid, "State").is_none());
        }
    }
}

impl Job {
    /// False once the server has hung up.
    pub fn send(&self, bytes: &[u8]) -> bool {
        self.link.lock().write_all(bytes).is_ok()
    }

    /// Sends a whole message, which need not be about this job.
    pub fn say(&self, message: Value) {
        self.send(&frame(&message));
    }

    fn framed(&self, event: Value) -> Vec<u8> {
        frame(&json!({"Event": {"id": self.id, "event": event}}))
    }

    pub fn report(&self, event: Value) {
        self.send(&self.framed(event));
    }

    /// Reports `event` many times over, without reading what the server answers.
    pub fn flood(&self, event: Value, thousands: usize) {
        let burst = self.framed(event).repeat(1000);
        (0..thousands).take_while(|_| self.send(&burst)).count();
    }

    pub fn succeed(&self, outcome: Value) {
        self.report(json!({"Done": {"Ok": outcome}}));
    }

    pub fn fail(&self, message: &str) {
        self.report(json!({"Done": {"Err": {"cause": "other", "message": message, "hint": message}}}));
    }

    /// Sends the start of a message with as many descriptors as one can have.
    pub fn send_descriptors(&self, file: &File) {
        let descriptors = [file.as_fd(); 64];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(ancillary.push(SendAncillaryMessage::ScmRights(&descriptors)));
        let start = 1_000_000u32.to_le_bytes();
        rustix::net::sendmsg(
            &*self.link.lock(),
            &[IoSlice::new(&start)],
            &mut ancillary,
            rustix::net::SendFlags::empty(),
        )
        .unwrap();
    }
}

/// The first word of a line in a process's or a thread's status.
fn status(pid: i64, key: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(key)?.split_whitespace().nth(1)?.to_owned()))
}

fn frame(message: &Value) -> Vec<u8> {
    let body = serde_json::to_vec(message).unwrap();
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

fn receive(mut link: &UnixStream) -> Option<(Value, Vec<File>)> {
    let (mut header, mut space) = ([0; 4], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))]);
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = rustix::net::recvmsg(link, &mut [IoSliceMut::new(&mut header)], &mut ancillary, flags).ok()?;
    let mut files = Vec::new();
    for message in ancillary.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights.map(File::from));
        }
    }
    link.read_exact(&mut header[received.bytes..]).ok()?;
    let mut body = vec![0; u32::from_le_bytes(header) as usize];
    link.read_exact(&mut body).ok()?;
    Some((serde_json::from_slice(&body).unwrap(), files))
}

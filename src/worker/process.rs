//! A worker's main loop.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::identity::SEARCH_PATH;
use super::meter::{Allowance, Meter};
use super::protocol::{FromWorker, HEARTBEAT, Hello, ToWorker};
use super::role::lower_priority;
use super::writes::Writes;
use super::{Event, Job, Question, jobs, view};
use crate::error::{Cause, During, Fault, Result};
use crate::source::{Settings, Sources};
use crate::user_files::Root;
use crate::{sys, users, wire};

/// Far more than one user's share of jobs can take, since one worker reads all public sources.
const MAX_BLOCKING_THREADS: usize = 8192;

/// What all jobs of a worker use.
pub struct Shared {
    link: Mutex<UnixStream>,
    running: Mutex<HashMap<u64, Controls>>,
    pub sources: Sources,
    pub writes: Writes,
    pub timeout: Duration,
    pub paced: bool,
}

/// Dropping these cancels the job.
struct Controls {
    _cancel: oneshot::Sender<()>,
    answers: mpsc::UnboundedSender<Result<u64>>,
}

/// A running job's line to the server.
pub struct Reporter {
    id: u64,
    pub shared: Arc<Shared>,
    pub memory: Allowance,
    answers: tokio::sync::Mutex<mpsc::UnboundedReceiver<Result<u64>>>,
}

impl Shared {
    /// Ends the process if the server has gone. Fails only for a message that is too long.
    ///
    /// This blocks while the server copies staged bytes. That bounds their memory, and holds up only this user's jobs.
    fn send(&self, message: &FromWorker) -> std::io::Result<()> {
        match wire::send(&self.link.lock(), message, &[]) {
            Err(error) if error.kind() != std::io::ErrorKind::InvalidData => std::process::exit(0),
            result => result,
        }
    }
}

impl Reporter {
    pub fn report(&self, event: Event) {
        // One user's huge directory must not end a worker that serves everyone.
        if let Err(error) = self.shared.send(&FromWorker::Event { id: self.id, event }) {
            let fault = Fault::other(error).during("cannot report on the source").hint("Ship it as an archive");
            let _ = self.shared.send(&FromWorker::Event { id: self.id, event: Event::Done(Err(fault)) });
        }
    }

    /// Pauses the job while the worker has more memory than has been charged.
    pub async fn wait_for_memory(&self) -> Result<()> {
        if let Some(bytes) = self.memory.shortfall() {
            self.memory.add(self.ask(Question::Memory(bytes)).await?);
        }
        Ok(())
    }

    pub async fn ask(&self, question: Question) -> Result<u64> {
        // Held across the question, so that two threads of one job get their own answers.
        let mut answers = self.answers.lock().await;
        self.report(Event::Ask(question));
        answers.recv().await.unwrap_or_else(|| Err(cancelled()))
    }
}

pub fn cancelled() -> Fault {
    Cause::Transient.fault("the job was cancelled")
}

pub fn serve() -> Result<()> {
    nix::sys::signal::SigSet::empty().thread_set_mask().map_err(Fault::other)?;
    let link = wire::parent_link()?;
    let (hello, mut requesters_root): (Hello, _) = wire::receive(&link)?;
    let meter = Meter::new()?;
    let dropped = drop_privileges(&hello).during(|| format!("cannot act as user {}", hello.uid));
    if dropped.is_ok() && (hello.has_other_root || !requesters_root.is_empty()) {
        let lent_home = std::env::var_os("HOME").filter(|_| hello.is_home_lent).map(Into::into);
        let root = Root { directory: requesters_root.pop(), is_confined: hello.policy.is_confined, lent_home };
        sys::set_variables(view::variables(root.adopt(), hello.uid)?);
    }
    if let (Ok(()), Some(path)) = (&dropped, &hello.search_path) {
        sys::set_variables(vec![(SEARCH_PATH, path.into())]);
    }
    let Hello { role, uid, properties, anonymous, policy, timeout, paced, max_threads, is_staged, .. } = hello;
    let (user, retry_for) = (users::name_of(uid), std::time::Duration::ZERO);
    let sources = Sources::new(Settings { properties, policy, user, anonymous, timeout, retry_for });
    let processors = if max_threads > 1 { std::thread::available_parallelism()?.get() } else { 1 };
    // This thread is kept from waiting for a disk, and every processor can still write.
    let spare = usize::from(!is_staged);
    let threads = max_threads.min(processors + spare);
    let (running, writes) = (Mutex::default(), Writes::new(threads - spare));
    let shared = Arc::new(Shared { link: Mutex::new(link.try_clone()?), running, sources, writes, timeout, paced });
    lower_priority();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.thread_name(role.to_string());
    let runtime = runtime.worker_threads(threads).max_blocking_threads(MAX_BLOCKING_THREADS).enable_all().build()?;
    let announcer = Arc::downgrade(&shared);
    shared.sources.clients.when_shut_out(move |origin| {
        let _ = announcer.upgrade().map(|shared| shared.send(&FromWorker::ShutOut(origin)));
    });
    let (beating, trimmed, woken) = (shared.clone(), meter.clone(), runtime.handle().clone());
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(HEARTBEAT);
            let _ = beating.send(&FromWorker::Heartbeat);
            trimmed.trim();
            if trimmed.has_uncharged_buffers() {
                beating.sources.clients.free_buffers();
            }
            // The thread that watched the sockets may be stuck in a write. An idle one takes over only when it is woken.
            woken.spawn(async {});
        }
    });
    while let Ok((message, mut descriptors)) = wire::receive(&link) {
        match message {
            ToWorker::Start { id, job, has_root, memory } => {
                let root = descriptors.pop_if(|_| has_root).map(Arc::new);
                let files = descriptors.into_iter().map(File::from).collect();
                let ((cancel, cancelled), (answers, inbox)) = (oneshot::channel(), mpsc::unbounded_channel());
                let memory = meter.allow(memory);
                let reporter = Arc::new(Reporter { id, shared: shared.clone(), memory, answers: inbox.into() });
                if let Err(fault) = &dropped {
                    reporter.report(Event::Done(Err(fault.clone())));
                    continue;
                }
                shared.running.lock().insert(id, Controls { _cancel: cancel, answers });
                let unpacking = matches!(job, Job::Unpack { .. } | Job::ReadIndex { .. }).then(|| meter.clone());
                let work = runtime.spawn(jobs::run(job, files, root, reporter.clone(), cancelled));
                runtime.spawn(async move {
                    let outcome = work.await.unwrap_or_else(|panic| Err(panic.into()));
                    reporter.shared.running.lock().remove(&id);
                    reporter.report(Event::Done(outcome));
                    drop(reporter);
                    // The server now gives the job's memory to another, so it must not stay with the allocator.
                    if let Some(meter) = unpacking {
                        tokio::task::spawn_blocking(move || meter.trim());
                    }
                });
            }
            ToWorker::Cancel { id } => drop(shared.running.lock().remove(&id)),
            ToWorker::MakeWay(origin) => shared.sources.clients.make_way(origin),
            ToWorker::Answer { id, answer } => {
                if let Some(controls) = shared.running.lock().get(&id) {
                    let _ = controls.answers.send(answer);
                }
            }
        }
    }
    // Without waiting for running jobs: the server's successor may already be writing to the same files.
    std::process::exit(0)
}

fn drop_privileges(hello: &Hello) -> std::io::Result<()> {
    if rustix::process::geteuid().is_root() && hello.uid != 0 {
        users::assume(hello.uid, hello.gid, &hello.groups)?;
        // Its user must not reach the cache's descriptors through `/proc` or a debugger.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    }
    Ok(rustix::thread::set_no_new_privs(true)?)
}

//! The server's side: starts workers, sends them jobs and notices when they die or freeze.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::protocol::{FromWorker, HEARTBEAT, Hello, ToWorker};
use super::{Access, Event, Identity, Job, Outcome, Question};
use crate::config::Config;
use crate::error::{Cause, During, Fault, Result};
use crate::{sys, wire};

/// A worker that is stuck in the kernel cannot be ended.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

pub struct Workers {
    config: Config,
    pace: Option<Arc<Pace>>,
    running: Mutex<HashMap<Arc<Identity>, Arc<Worker>>>,
}

/// The process ends when this is dropped.
struct Worker {
    outbox: mpsc::Sender<(ToWorker, Vec<OwnedFd>)>,
    calls: Arc<Mutex<Calls>>,
    link: Arc<UnixStream>,
}

struct Calls {
    open: HashMap<u64, UnboundedSender<Event>>,
    next_id: u64,
    last_used: Instant,
    alive: bool,
    gone: bool,
}

/// The node's bandwidth, shared in order of asking.
struct Pace {
    bytes_per_second: u64,
    free: Mutex<Instant>,
}

impl Pace {
    /// When `bytes` more will have had their share.
    fn book(&self, bytes: u64) -> Instant {
        let mut free = self.free.lock();
        *free = Instant::now().max(*free)
            + Duration::from_secs_f64(bytes.min(u32::MAX.into()) as f64 / self.bytes_per_second as f64);
        *free
    }
}

/// One running job. Dropping it cancels the job.
pub struct Call {
    id: u64,
    worker: Arc<Worker>,
    events: UnboundedReceiver<Event>,
    pace: Option<Arc<Pace>>,
}

impl Workers {
    pub fn new(config: &Config) -> Self {
        let pace = config
            .max_bandwidth
            .map(|rate| Arc::new(Pace { bytes_per_second: rate.0, free: Mutex::new(Instant::now()) }));
        Self { config: config.clone(), pace, running: Mutex::default() }
    }

    pub fn start(&self, access: &Access, job: Job, files: Vec<File>) -> Result<Call> {
        let worker = self.worker_for(&access.identity)?;
        let mut descriptors: Vec<OwnedFd> = files.into_iter().map(OwnedFd::from).collect();
        descriptors.extend(access.root.as_ref().map(|root| root.try_clone()).transpose()?);
        let (sender, events) = unbounded_channel();
        let id = {
            let mut calls = worker.calls.lock();
            (calls.next_id, calls.last_used) = (calls.next_id + 1, Instant::now());
            let id = calls.next_id;
            if calls.alive {
                calls.open.insert(id, sender);
            }
            id
        };
        let _ = worker.outbox.send((ToWorker::Start { id, job, has_root: access.root.is_some() }, descriptors));
        Ok(Call { id, worker, events, pace: self.pace.clone() })
    }

    /// Runs a job that reports nothing but its outcome.
    pub async fn run(&self, access: &Access, job: Job, files: Vec<File>) -> Result<Outcome> {
        match self.start(access, job, files)?.next().await {
            Event::Done(outcome) => outcome,
            _ => Err(Call::unexpected()),
        }
    }

    fn worker_for(&self, identity: &Arc<Identity>) -> Result<Arc<Worker>> {
        let mut running = self.running.lock();
        if let Some(worker) = running.get(identity).filter(|worker| worker.calls.lock().alive) {
            return Ok(worker.clone());
        }
        let worker = Arc::new(Worker::spawn(identity, &self.config).during(|| "cannot start a worker")?);
        running.insert(identity.clone(), worker.clone());
        Ok(worker)
    }

    /// Ends the workers and then this process, so that nothing keeps the cache's disks busy afterwards.
    pub fn exit_with_them(&self) -> ! {
        let (running, deadline) = (self.running.lock(), Instant::now() + EXIT_PATIENCE);
        running.values().for_each(|worker| drop(worker.link.shutdown(std::net::Shutdown::Both)));
        while running.values().any(|worker| !worker.calls.lock().gone) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::process::exit(0)
    }

    pub fn retire_idle(&self) {
        self.running.lock().retain(|_, worker| {
            let calls = worker.calls.lock();
            calls.alive && (!calls.open.is_empty() || calls.last_used.elapsed() < IDLE_LIFETIME)
        });
    }
}

impl Worker {
    fn spawn(identity: &Identity, config: &Config) -> Result<Self> {
        let (timeout, policy) = (config.timeout, config.policy());
        let (paced, sequential) = (config.max_bandwidth.is_some(), config.max_connections.is_some());
        let (link, theirs) = UnixStream::pair()?;
        let Identity { uid, gid, groups, properties, anonymous, .. } = identity.clone();
        let hello = Hello { uid, gid, groups, timeout, properties, anonymous, policy, paced, sequential };
        // A user can stop their own worker; that must not leave readers waiting for ever.
        link.set_read_timeout(Some(timeout + 3 * HEARTBEAT))?;
        let (reading, (outbox, queue)) = (link.try_clone()?, mpsc::channel::<(ToWorker, Vec<OwnedFd>)>());
        let child = sys::own_program("worker", theirs).env_clear().envs(identity.environment()).spawn()?;
        let calls = Calls { open: HashMap::new(), next_id: 0, last_used: Instant::now(), alive: true, gone: false };
        let link = Arc::new(link);
        let worker = Self { outbox, calls: Arc::new(Mutex::new(calls)), link: link.clone() };
        let calls = worker.calls.clone();
        std::thread::Builder::new().name("worker-in".into()).spawn(move || dispatch(&reading, child, &calls))?;
        std::thread::Builder::new().name("worker-out".into()).spawn(move || {
            let _ = wire::send(&link, &hello, &[]);
            for (message, descriptors) in queue {
                let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
                if wire::send(&link, &message, &descriptors).is_err() {
                    break;
                }
            }
            let _ = link.shutdown(std::net::Shutdown::Both);
        })?;
        Ok(worker)
    }
}

fn dispatch(link: &UnixStream, mut child: Child, calls: &Mutex<Calls>) {
    while let Ok((message, _)) = wire::receive(link) {
        if let FromWorker::Event { id, event } = message {
            let mut calls = calls.lock();
            let done = matches!(event, Event::Done(_));
            if let Some(sender) = if done { calls.open.remove(&id) } else { calls.open.get(&id).cloned() } {
                let _ = sender.send(event);
            }
        }
    }
    calls.lock().alive = false;
    // Its jobs end only when it can write no more, since their ranges are then given to another worker.
    let _ = (child.kill(), child.wait());
    let mut calls = calls.lock();
    calls.open.clear();
    calls.gone = true;
}

impl Call {
    pub async fn next(&mut self) -> Event {
        loop {
            match (self.events.recv().await, &self.pace) {
                (Some(Event::Ask(Question::Pace(bytes))), Some(pace)) => {
                    tokio::time::sleep_until(pace.book(bytes).into()).await;
                    self.answer(Ok(bytes));
                }
                (Some(event), _) => return event,
                (None, _) => return Event::Done(Err(Cause::Passing.fault("the worker process ended"))),
            }
        }
    }

    pub fn answer(&self, answer: Result<u64>) {
        let _ = self.worker.outbox.send((ToWorker::Answer { id: self.id, answer }, Vec::new()));
    }

    /// The job still ends with [`Event::Done`].
    pub fn cancel(&self) {
        let _ = self.worker.outbox.send((ToWorker::Cancel { id: self.id }, Vec::new()));
    }

    pub fn unexpected() -> Fault {
        Fault::other("the worker gave an answer that does not fit its job")
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if self.worker.calls.lock().open.remove(&self.id).is_some() {
            self.cancel();
        }
    }
}

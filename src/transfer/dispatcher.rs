//! Connects the scheduler to the clock and to the tasks that run its requests.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use url::{Position, Url};

use crate::scheduler::{AfterFailure, Demand, DemandId, FileId, OriginName, Request, Scheduler, Shape, Witness};

/// Starts a request that the scheduler has granted. It must not block, and must not call the scheduler.
type Starter = Arc<dyn Fn(&Handle, Grant) + Send + Sync>;

pub struct Dispatcher {
    inner: Mutex<Inner>,
    /// Demands are also withdrawn from threads that are not the runtime's.
    runtime: OnceLock<Handle>,
}

struct Inner {
    scheduler: Scheduler,
    starters: HashMap<FileId, Starter>,
    /// When the earliest timer that is running will ask the scheduler again.
    timer: Option<Instant>,
}

impl Dispatcher {
    pub fn new(scheduler: Scheduler) -> Arc<Self> {
        let inner = Mutex::new(Inner { scheduler, starters: HashMap::new(), timer: None });
        Arc::new(Self { inner, runtime: OnceLock::new() })
    }

    /// Makes a file known to the scheduler, for as long as the result lives.
    pub fn register(
        self: &Arc<Self>,
        url: &Url,
        witness: Witness,
        size: u64,
        shape: Shape,
        starter: impl Fn(&Handle, Grant) + Send + Sync + 'static,
    ) -> Registration {
        let mut inner = self.inner.lock();
        let id = inner.scheduler.add_file(origin_of(url), witness, size, shape);
        inner.starters.insert(id, Arc::new(starter));
        Registration { dispatcher: self.clone(), id }
    }

    /// Applies a change, and then starts every request that has become due.
    fn update<T>(self: &Arc<Self>, change: impl FnOnce(&mut Scheduler, Instant) -> T) -> T {
        let (mut inner, now) = (self.inner.lock(), Instant::now());
        let result = change(&mut inner.scheduler, now);
        // Only a demand makes anything due, and the first always comes from the runtime.
        let Some(runtime) =
            self.runtime.get().or_else(|| Handle::try_current().ok().map(|it| self.runtime.get_or_init(|| it)))
        else {
            return result;
        };
        let mut due = Vec::new();
        while let Some(request) = inner.scheduler.next_request(now) {
            due.push((inner.starters.get(&request.file).cloned(), Grant { dispatcher: self.clone(), request }));
        }
        if let Some(time) = inner.scheduler.wake_at().filter(|time| inner.timer.is_none_or(|timer| *time < timer)) {
            inner.timer = Some(time);
            runtime.spawn(self.clone().wake_at(time));
        }
        drop(inner);
        for (starter, grant) in due {
            if let Some(start) = starter {
                start(runtime, grant);
            }
        }
        result
    }

    async fn wake_at(self: Arc<Self>, time: Instant) {
        tokio::time::sleep_until(time.into()).await;
        self.inner.lock().timer.take_if(|timer| *timer == time);
        self.update(|_, _| {});
    }
}

/// Local paths are told apart by their first directory, which is where most mounts differ.
fn origin_of(url: &Url) -> OriginName {
    if url.scheme() == "file" {
        let top = url.path_segments().and_then(|mut segments| segments.next()).unwrap_or_default();
        return OriginName { name: format!("/{top}").into(), is_remote: false };
    }
    // The hub is one server with one rate limit, whoever owns a repository.
    if url.scheme() == crate::resource::HubAddress::SCHEME {
        return OriginName { name: "hf://".into(), is_remote: true };
    }
    OriginName { name: url[Position::BeforeHost..Position::AfterPort].into(), is_remote: true }
}

/// A file that the scheduler knows.
pub struct Registration {
    dispatcher: Arc<Dispatcher>,
    id: FileId,
}

impl Registration {
    pub fn update(&self, change: impl FnOnce(&mut Scheduler, FileId)) {
        self.dispatcher.update(|scheduler, _| change(scheduler, self.id));
    }

    pub fn inspect<T>(&self, question: impl FnOnce(&Scheduler, FileId) -> T) -> T {
        question(&self.dispatcher.inner.lock().scheduler, self.id)
    }

    pub fn demand(&self, demand: Demand) -> DemandGuard {
        let id = self.dispatcher.update(|scheduler, _| scheduler.demand(self.id, demand));
        DemandGuard { dispatcher: self.dispatcher.clone(), id }
    }

    pub fn pause_fill(&self) -> FillPause<'_> {
        self.update(Scheduler::pause_fill);
        FillPause(self)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut inner = self.dispatcher.inner.lock();
        inner.scheduler.remove_file(self.id);
        inner.starters.remove(&self.id);
    }
}

/// Holds back a file's fill until it is dropped.
pub struct FillPause<'a>(&'a Registration);

impl Drop for FillPause<'_> {
    fn drop(&mut self) {
        self.0.update(Scheduler::resume_fill);
    }
}

/// A demand that stands until this is dropped.
pub struct DemandGuard {
    dispatcher: Arc<Dispatcher>,
    id: DemandId,
}

impl Drop for DemandGuard {
    fn drop(&mut self) {
        self.dispatcher.update(|scheduler, _| scheduler.withdraw(self.id));
    }
}

/// The right to run one request. It ends when this is dropped.
pub struct Grant {
    dispatcher: Arc<Dispatcher>,
    pub request: Request,
}

impl Grant {
    pub fn note_answer(&self) {
        self.dispatcher.update(|scheduler, now| scheduler.note_answer(self.request.id, now));
    }

    /// The origin has answered a request that says nothing of its speed.
    pub fn note_reached(&self) {
        self.dispatcher.update(|scheduler, now| scheduler.note_reached(self.request.id, now));
    }

    pub fn note_bytes(&self, bytes: u64) {
        self.dispatcher.update(|scheduler, now| scheduler.note_bytes(self.request.id, bytes, now));
    }

    pub fn note_failure(&self, pause: Option<Duration>) -> AfterFailure {
        self.dispatcher.update(|scheduler, now| scheduler.note_failure(self.request.id, pause, now))
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.dispatcher.update(|scheduler, now| scheduler.finish(self.request.id, now));
    }
}

//! The scheduler itself: it takes demands and news of running requests, and says which request to start next.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::{Backlog, Place, Shape, Urgency};
use super::link::{Link, MIN_LOAD};
use super::origin::{Origin, Share};
use super::throttle::Throttle;
use super::{Demand, Priority, Reader, Witness};

/// Beyond so many, what was learned about idle origins is forgotten.
const MAX_ORIGINS: usize = 1024;
/// A shorter body is often in the socket's buffer before its headers are read, so it says nothing of the rate.
const MIN_TIMED_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DemandId(FileId, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

/// Names what one set of measurements is kept for, such as a host or a bucket.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OriginName {
    pub name: Arc<str>,
    /// Its requests count against the node's limit on connections.
    pub is_remote: bool,
}

/// The order to fetch a range.
#[derive(Clone, Debug)]
pub struct Request {
    pub id: RequestId,
    pub file: FileId,
    pub range: Range<u64>,
    pub reader: Reader,
    pub is_stream: bool,
}

/// What becomes of a request that has failed for a reason that may pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterFailure {
    /// It should wait and try again.
    Retry,
    /// The origin serves other requests and had no room for this one. It should end, and its range waits for its turn.
    Yield,
}

pub struct Scheduler {
    files: HashMap<FileId, File>,
    origins: HashMap<OriginName, Origin>,
    /// The origins at which something may be waiting.
    waiting: HashSet<OriginName>,
    requests: HashMap<RequestId, Running>,
    /// With so many remote requests running, only a blocked reader with nothing on its way gets another.
    connection_limit: usize,
    /// The same for one user at one origin.
    user_limit: usize,
    remote_connections: usize,
    /// Gives out ids and turns.
    counter: u64,
}

struct File {
    origin: OriginName,
    witness: Witness,
    /// It waits in the queue of each of these, and a request counts for the one whose turn came first.
    users: Vec<u32>,
    backlog: Backlog,
    queued_at: Option<Place>,
    /// Only tasks' own demands are served while this is set, or while one of its requests is failing.
    is_suspended: bool,
    failing: usize,
    /// While there are any, its fill waits.
    fill_pauses: usize,
}

struct Running {
    file: FileId,
    origin: OriginName,
    witness: Witness,
    user: u32,
    range: Range<u64>,
    priority: Priority,
    files: u64,
    bytes_left: u64,
    load: u64,
    progress: Progress,
}

#[derive(Clone, Copy)]
enum Progress {
    Asked(Instant),
    /// With the time of the latest news.
    Sending(Instant),
    Failing,
}

impl Running {
    /// Whether its bytes tell the rate of a connection.
    fn is_timed(&self) -> bool {
        self.files == 1 && self.range.end - self.range.start >= MIN_TIMED_BYTES
    }

    fn is_sending(&self) -> bool {
        self.is_timed() && matches!(self.progress, Progress::Sending(_))
    }
}

impl Scheduler {
    /// `max_connections` is the node's limit on requests to remote sources, if it has one. Beyond `per_user` requests to
    /// one origin, a user's would queue for workers or memory, where a blocked reader does not go first.
    pub fn new(max_connections: Option<usize>, per_user: usize) -> Self {
        Self {
            files: HashMap::new(),
            origins: HashMap::new(),
            waiting: HashSet::new(),
            requests: HashMap::new(),
            connection_limit: max_connections.map_or(usize::MAX, |limit| limit.saturating_sub(1).max(1)),
            user_limit: (per_user - per_user.div_ceil(8)).max(1),
            remote_connections: 0,
            counter: 0,
        }
    }

    fn count(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// Nothing of the new file is missing until [`Self::set_missing`] says so.
    pub fn add_file(&mut self, origin: OriginName, witness: Witness, size: u64, shape: Shape) -> FileId {
        let (id, backlog) = (FileId(self.count()), Backlog::new(size, shape));
        let file = File {
            origin,
            witness,
            users: Vec::new(),
            backlog,
            queued_at: None,
            is_suspended: false,
            failing: 0,
            fill_pauses: 0,
        };
        self.files.insert(id, file);
        id
    }

    pub fn remove_file(&mut self, id: FileId) {
        self.set_users(id, Vec::new());
        self.files.remove(&id);
    }

    /// Changes a file, and then its place in its users' queues.
    fn change_file(&mut self, id: FileId, change: impl FnOnce(&mut File)) {
        let Some(file) = self.files.get_mut(&id) else { return };
        if let Some((place, origin)) = file.queued_at.take().zip(self.origins.get_mut(&file.origin)) {
            for user in &file.users {
                origin.users.get_mut(user).map(|share| share.queue.remove(&(place, id, file.witness)));
            }
        }
        change(file);
        let lowest = match file.fill_pauses {
            _ if file.is_suspended || file.failing > 0 => Priority::Blocking,
            0 => Priority::Fill,
            _ => Priority::Predicted,
        };
        file.queued_at = file.backlog.first_place(lowest);
        if let Some(place) = file.queued_at {
            if self.origins.len() >= MAX_ORIGINS && !self.origins.contains_key(&file.origin) {
                self.origins.retain(|_, origin| origin.users.values().any(Share::is_active));
            }
            let origin = self.origins.entry(file.origin.clone()).or_default();
            for user in &file.users {
                origin.users.entry(*user).or_default().queue.insert((place, id, file.witness));
            }
            self.waiting.insert(file.origin.clone());
        }
    }

    /// Says on whose behalf the file is fetched.
    pub fn set_users(&mut self, id: FileId, users: Vec<u32>) {
        self.change_file(id, |file| file.users = users);
    }

    /// Within `range`, exactly `gaps` are not in the cache file.
    pub fn set_missing(&mut self, id: FileId, range: Range<u64>, gaps: Vec<Range<u64>>) {
        self.change_file(id, |file| file.backlog.set_missing(range, gaps));
    }

    pub fn set_shape(&mut self, id: FileId, shape: Shape) {
        self.change_file(id, |file| file.backlog.shape = shape);
    }

    /// While a file is suspended, only what tasks wait for is fetched.
    pub fn set_suspended(&mut self, id: FileId, is_suspended: bool) {
        self.change_file(id, |file| file.is_suspended = is_suspended);
    }

    /// Holds back the file's fill until as many calls of [`Self::resume_fill`].
    pub fn pause_fill(&mut self, id: FileId) {
        self.change_file(id, |file| file.fill_pauses += 1);
    }

    pub fn resume_fill(&mut self, id: FileId) {
        self.change_file(id, |file| file.fill_pauses -= 1);
    }

    pub fn demand(&mut self, id: FileId, demand: Demand) -> DemandId {
        let number = self.count();
        self.change_file(id, |file| file.backlog.add(number, demand));
        DemandId(id, number)
    }

    /// Requests that have already started for the demand run to their end.
    pub fn withdraw(&mut self, DemandId(id, number): DemandId) {
        self.change_file(id, |file| file.backlog.withdraw(number));
    }

    pub fn is_fetching(&self, id: FileId) -> bool {
        self.files.get(&id).is_some_and(|file| file.backlog.is_fetching())
    }

    /// Whether requests for the file are running, or wait for their turn.
    pub fn is_busy(&self, id: FileId) -> bool {
        self.files.get(&id).is_some_and(|file| file.backlog.is_fetching() || file.queued_at.is_some())
    }

    /// How many bytes are on their way from the file's origin when its link is full.
    pub fn window_bytes(&self, id: FileId) -> u64 {
        let known = self.files.get(&id).and_then(|file| self.origins.get(&file.origin)?.link(file.witness));
        let unknown = Link::default();
        let link = known.unwrap_or(&unknown);
        link.width() * link.request_bytes()
    }

    /// The request to start now, if there is one. Call this after every change, until it gives none.
    pub fn next_request(&mut self, now: Instant) -> Option<Request> {
        let (origins, mut best) = (&mut self.origins, None);
        let is_at_limit = self.remote_connections >= self.connection_limit;
        self.waiting.retain(|name| {
            let Some(origin) = origins.get_mut(name) else { return false };
            origin.users.retain(|_, share| share.is_active() || share.throttle.is_some() || share.is_up(now));
            let candidate = origin.candidate(self.user_limit, now);
            let candidate = candidate.filter(|it| it.urgency == Urgency::Unserved || !(is_at_limit && name.is_remote));
            best = best.into_iter().chain(candidate).min();
            origin.users.values().any(|share| !share.queue.is_empty())
        });
        let (candidate, turn) = (best?, self.count());
        let file = self.files.get_mut(&candidate.file)?;
        let origin = self.origins.get_mut(&file.origin)?;
        let link = &mut origin.view(file.witness).link;
        link.forget_old_seek(now);
        let claim = file.backlog.claim(candidate.place, link, turn)?;
        if candidate.urgency == Urgency::Unserved && file.backlog.is_gap_before(claim.range.start) {
            link.note_seek(now);
        }
        let bytes = claim.range.end - claim.range.start;
        let load = link.load_of(bytes, claim.files);
        origin.change_load(candidate.user, file.witness, claim.priority, 0, load);
        origin.users.entry(candidate.user).or_default().connections += 1;
        self.remote_connections += usize::from(file.origin.is_remote);
        let running = Running {
            file: candidate.file,
            origin: file.origin.clone(),
            witness: file.witness,
            user: candidate.user,
            range: claim.range.clone(),
            priority: claim.priority,
            files: claim.files,
            bytes_left: bytes,
            load,
            progress: Progress::Asked(now),
        };
        let (id, is_stream) = (RequestId(turn), matches!(file.backlog.shape, Shape::Stream));
        self.requests.insert(id, running);
        self.change_file(candidate.file, |_| {});
        Some(Request { id, file: candidate.file, range: claim.range, reader: claim.reader, is_stream })
    }

    /// When [`Self::next_request`] may give a request although nothing has changed.
    pub fn wake_at(&self) -> Option<Instant> {
        self.waiting.iter().filter_map(|name| self.origins.get(name)?.wake_at()).min()
    }

    /// Changes a running request's progress, and with it its load and the counts of failing requests.
    fn set_progress(&mut self, id: RequestId, progress: Progress) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let Some(origin) = self.origins.get_mut(&request.origin) else { return };
        let [was_failing, is_failing] = [request.progress, progress].map(|it| matches!(it, Progress::Failing));
        let load = if is_failing {
            MIN_LOAD
        } else {
            origin.view(request.witness).link.load_of(request.bytes_left, request.files)
        };
        origin.change_load(request.user, request.witness, request.priority, request.load, load);
        origin.view(request.witness).sending -= usize::from(request.is_sending());
        (request.load, request.progress) = (load, progress);
        origin.view(request.witness).sending += usize::from(request.is_sending());
        if was_failing != is_failing {
            let change = |count: &mut usize| *count = *count + usize::from(is_failing) - usize::from(was_failing);
            change(&mut origin.users.entry(request.user).or_default().failing);
            let file = request.file;
            self.change_file(file, |file| change(&mut file.failing));
        }
    }

    /// The headers of the answer have arrived.
    pub fn note_answer(&mut self, id: RequestId, now: Instant) {
        let Some(request) = self.requests.get(&id) else { return };
        let Some(origin) = self.origins.get_mut(&request.origin) else { return };
        if let Progress::Asked(since) = request.progress {
            origin.view(request.witness).link.note_answer(now.saturating_duration_since(since));
        }
        self.note_reached(id, now);
    }

    /// The origin has shown that it is up.
    pub fn note_reached(&mut self, id: RequestId, now: Instant) {
        if let Some(request) = self.requests.get(&id)
            && let Some(origin) = self.origins.get_mut(&request.origin)
        {
            origin.users.entry(request.user).or_default().last_progress = Some(now);
        }
        self.set_progress(id, Progress::Sending(now));
    }

    /// So many more of the request's bytes have arrived.
    pub fn note_bytes(&mut self, id: RequestId, bytes: u64, now: Instant) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let Some(origin) = self.origins.get_mut(&request.origin) else { return };
        request.bytes_left = request.bytes_left.saturating_sub(bytes);
        let Progress::Sending(since) = request.progress else { return self.note_answer(id, now) };
        if request.is_timed() {
            let view = origin.view(request.witness);
            view.link.note_bytes(bytes, now.saturating_duration_since(since), view.traffic(), now);
        }
        self.note_reached(id, now);
    }

    /// The request has failed for a reason that may pass. `pause` is present if the origin said that it is overloaded,
    /// and is how long it asked to be left alone.
    ///
    /// That narrows only this user's connections, since a user's own worker may be lying.
    pub fn note_failure(&mut self, id: RequestId, pause: Option<Duration>, now: Instant) -> AfterFailure {
        self.set_progress(id, Progress::Failing);
        let share = self.requests.get(&id).and_then(|it| self.origins.get_mut(&it.origin)?.users.get_mut(&it.user));
        let Some((share, pause)) = share.zip(pause) else { return AfterFailure::Retry };
        let accepted = share.connections - share.failing;
        share.throttle = Some(Throttle::narrow(share.throttle.take(), accepted, pause, now));
        if accepted > 0 && share.is_up(now) { AfterFailure::Yield } else { AfterFailure::Retry }
    }

    /// The request has ended. Whatever is still missing of its range can be asked for again.
    pub fn finish(&mut self, id: RequestId, now: Instant) {
        self.set_progress(id, Progress::Sending(now));
        let Some(request) = self.requests.remove(&id) else { return };
        if let Some(origin) = self.origins.get_mut(&request.origin) {
            origin.change_load(request.user, request.witness, request.priority, request.load, 0);
            origin.view(request.witness).sending -= usize::from(request.is_sending());
            origin.users.entry(request.user).or_default().connections -= 1;
        }
        self.remote_connections -= usize::from(request.origin.is_remote);
        self.change_file(request.file, |file| file.backlog.release(request.range));
    }
}

//! A simulated origin, simulated processors and a paused clock, for the scheduler's tests.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rangemap::RangeSet;

use super::pool::{Claim, Limits, Permit, Pool};
use super::{AfterFailure, Demand, DemandId, FileId, OriginName, Priority, Reader, Request, Scheduler, Shape, Witness};

const TICK: Duration = Duration::from_micros(500);
/// Jobs are shorter than requests, so processors need a finer clock.
pub const PROCESSOR_TICK: Duration = Duration::from_micros(50);
/// A worker reports when it has this much, or has had something for this long.
const REPORT: (u64, Duration) = (512 << 10, Duration::from_millis(20));
const BACK_OFF: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct Network {
    pub latency: Duration,
    /// In bytes a second.
    pub per_connection: f64,
    pub total: f64,
    /// Requests beyond so many are refused as too many.
    pub max_connections: usize,
    /// Each request's latency and rate are off by up to this factor, either way.
    pub jitter: f64,
}

impl Network {
    pub const fn new(latency_ms: u64, megabytes_per_connection: f64, megabytes: f64) -> Self {
        Self {
            latency: Duration::from_millis(latency_ms),
            per_connection: megabytes_per_connection * 1e6,
            total: megabytes * 1e6,
            max_connections: usize::MAX,
            jitter: 1.0,
        }
    }
}

struct Connection {
    request: Request,
    phase: Phase,
    rate: f64,
    /// Up to where bytes have been reported, and how many have arrived since.
    reported: u64,
    unreported: f64,
    last_report: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Asked { answer_at: Instant },
    Refused { answer_at: Instant },
    BackingOff { until: Instant },
    Sending,
}

pub struct Simulation {
    pub scheduler: Scheduler,
    pub network: Network,
    /// Requests for these files are never answered.
    pub stalled: Vec<FileId>,
    pub requests: usize,
    pub refusals: usize,
    pub most_connections: usize,
    pub now: Instant,
    started: Instant,
    connections: Vec<Connection>,
    written: HashMap<FileId, RangeSet<u64>>,
    random: fastrand::Rng,
}

impl Simulation {
    pub fn new(network: Network, seed: u64) -> Self {
        let now = Instant::now();
        Self {
            scheduler: Scheduler::new(None, 256),
            network,
            stalled: Vec::new(),
            requests: 0,
            refusals: 0,
            most_connections: 0,
            now,
            started: now,
            connections: Vec::new(),
            written: HashMap::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.now - self.started
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn add_file(&mut self, user: u32, size: u64, shape: Shape) -> FileId {
        self.add_file_of(Witness::Node, user, size, shape)
    }

    pub fn add_file_of(&mut self, witness: Witness, user: u32, size: u64, shape: Shape) -> FileId {
        let id = self.scheduler.add_file(OriginName { name: "origin".into(), is_remote: true }, witness, size, shape);
        self.scheduler.set_users(id, vec![user]);
        self.scheduler.set_missing(id, 0..size, std::iter::once(0..size).collect());
        self.written.insert(id, RangeSet::new());
        id
    }

    pub fn demand(&mut self, file: FileId, reader: Reader, range: Range<u64>) -> DemandId {
        self.scheduler.demand(file, Demand::of_range(reader, range))
    }

    pub fn has(&self, file: FileId, range: &Range<u64>) -> bool {
        self.written[&file].gaps(range).next().is_none()
    }

    pub fn written_bytes(&self, file: FileId) -> u64 {
        self.written[&file].iter().map(|range| range.end - range.start).sum()
    }

    /// Reads as a task does, and returns how long that took.
    pub fn read(&mut self, file: FileId, range: Range<u64>) -> Duration {
        let demand = self.demand(file, Reader::Task, range.clone());
        let time = self.run_until(|simulation| simulation.has(file, &range));
        self.scheduler.withdraw(demand);
        time
    }

    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Duration {
        let since = self.now;
        while !is_done(self) {
            assert!(self.now - since < Duration::from_secs(600), "it never happens");
            self.tick();
        }
        self.now - since
    }

    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.run_until(|simulation| simulation.now >= end);
    }

    fn jittered(&mut self) -> f64 {
        self.network.jitter.powf(2.0 * self.random.f64() - 1.0)
    }

    fn ask(&mut self) -> Phase {
        let is_open = |connection: &&Connection| matches!(connection.phase, Phase::Asked { .. } | Phase::Sending);
        let answer_at = self.now + self.network.latency.mul_f64(self.jittered());
        self.requests += 1;
        if self.network.max_connections < usize::MAX
            && self.connections.iter().filter(is_open).count() >= self.network.max_connections
        {
            self.refusals += 1;
            return Phase::Refused { answer_at };
        }
        Phase::Asked { answer_at }
    }

    fn start_requests(&mut self) {
        while let Some(request) = self.scheduler.next_request(self.now) {
            let overlaps =
                |other: &Request| other.range.start < request.range.end && request.range.start < other.range.end;
            let is_taken = self.connections.iter().any(|it| it.request.file == request.file && overlaps(&it.request));
            assert!(!is_taken && !self.written[&request.file].overlaps(&request.range), "{request:?} is a repeat");
            let (phase, rate) = (self.ask(), self.network.per_connection * self.jittered());
            let reported = request.range.start;
            self.connections.push(Connection {
                request,
                phase,
                rate,
                reported,
                unreported: 0.0,
                last_report: self.now,
            });
        }
        self.most_connections = self.most_connections.max(self.connections.len());
    }

    fn tick(&mut self) {
        self.start_requests();
        self.now += TICK;
        let wanted: f64 = self.connections.iter().filter(|it| it.phase == Phase::Sending).map(|it| it.rate).sum();
        let share = (self.network.total / wanted).min(1.0);
        for position in (0..self.connections.len()).rev() {
            if self.advance(position, share) {
                let Request { id, file, range, .. } = self.connections.swap_remove(position).request;
                self.scheduler.set_missing(file, range.clone(), self.written[&file].gaps(&range).collect());
                self.scheduler.finish(id, self.now);
            }
        }
    }

    /// Moves one connection on by a tick, in which it gets `share` of its rate. Returns whether it has ended.
    fn advance(&mut self, position: usize, share: f64) -> bool {
        let (now, connection) = (self.now, &mut self.connections[position]);
        let Request { id, file, ref range, .. } = connection.request;
        match connection.phase {
            Phase::Asked { answer_at } if now >= answer_at && !self.stalled.contains(&file) => {
                (connection.phase, connection.last_report) = (Phase::Sending, now);
                self.scheduler.note_answer(id, now);
            }
            Phase::Refused { answer_at } if now >= answer_at => {
                connection.phase = Phase::BackingOff { until: now + BACK_OFF };
                return self.scheduler.note_failure(id, Some(Duration::ZERO), now) == AfterFailure::Yield;
            }
            Phase::BackingOff { until } if now >= until => self.connections[position].phase = self.ask(),
            Phase::Sending => {
                connection.unreported += connection.rate * share * TICK.as_secs_f64();
                let left = range.end - connection.reported;
                let bytes = (connection.unreported as u64).min(left);
                if bytes >= REPORT.0.min(left) || bytes > 0 && now - connection.last_report >= REPORT.1 {
                    self.written.entry(file).or_default().insert(connection.reported..connection.reported + bytes);
                    connection.reported += bytes;
                    (connection.unreported, connection.last_report) = (connection.unreported - bytes as f64, now);
                    self.scheduler.note_bytes(id, bytes, now);
                    return bytes == left;
                }
            }
            _ => {}
        }
        false
    }
}

/// Processors whose jobs take their turns from the real [`Pool`]. The jobs that run share them equally.
pub struct Processors {
    pub elapsed: Duration,
    count: u64,
    pool: Arc<Pool>,
    queues: BTreeMap<(u32, Priority), Queue>,
}

/// One user's jobs of one priority, each with the seconds of a processor that it still needs.
#[derive(Default)]
pub struct Queue {
    pub waiting: VecDeque<(f64, BoxFuture<'static, Permit>)>,
    pub running: Vec<(f64, Permit)>,
    /// The seconds of a processor that they have had.
    pub used: f64,
}

impl Queue {
    pub fn unfinished(&self) -> usize {
        self.waiting.len() + self.running.len()
    }
}

impl Processors {
    pub fn new(count: u64) -> Self {
        let pool = Arc::new(Pool::new(Limits::of_processors(count)));
        Self { elapsed: Duration::ZERO, count, pool, queues: BTreeMap::new() }
    }

    pub fn queue(&mut self, user: u32, priority: Priority) -> &mut Queue {
        self.queues.entry((user, priority)).or_default()
    }

    /// The part of all processors' time so far that these jobs have had.
    pub fn share_of(&mut self, user: u32, priority: Priority) -> f64 {
        self.queue(user, priority).used / self.elapsed.as_secs_f64() / self.count as f64
    }

    /// Adds a job that takes `time` on a processor of its own.
    pub fn submit(&mut self, user: u32, priority: Priority, time: Duration) {
        let pool = self.pool.clone();
        let mut turn = async move { pool.acquire(Claim::new(user, priority, 1)).await }.boxed();
        let (queue, seconds) = (self.queue(user, priority), time.as_secs_f64());
        match (&mut turn).now_or_never() {
            Some(permit) => queue.running.push((seconds, permit)),
            None => queue.waiting.push_back((seconds, turn)),
        }
    }

    pub fn tick(&mut self) {
        for queue in self.queues.values_mut() {
            while let Some(permit) = queue.waiting.front_mut().and_then(|(_, turn)| turn.now_or_never()) {
                queue.running.extend(queue.waiting.pop_front().map(|(seconds, _)| (seconds, permit)));
            }
        }
        let running: usize = self.queues.values().map(|queue| queue.running.len()).sum();
        let slice = PROCESSOR_TICK.as_secs_f64() * (self.count as f64 / running as f64).min(1.0);
        for queue in self.queues.values_mut() {
            queue.running.retain_mut(|(left, _)| {
                queue.used += slice.min(*left);
                *left -= slice;
                *left > 0.0
            });
        }
        self.elapsed += PROCESSOR_TICK;
    }
}

//! What the scheduler does on simulated links and processors. `--nocapture` prints the figures.

use std::time::Duration;

use super::simulation::{Network, PROCESSOR_TICK, Processors, Simulation};
use super::{AfterFailure, Demand, Priority, Reader, Shape, Witness};
use crate::prefetch::{Prefetcher, locality};

const MB: u64 = 1_000_000;
const STORE: Network = Network::new(20, 80.0, 250.0);
const WIDE: Network = Network::new(30, 20.0, 600.0);
/// An object store seen from a machine with 100 Gbit/s.
const HUNDRED_GIGABIT: Network = Network::new(25, 90.0, 12_500.0);
const LINKS: [Network; 7] = [
    STORE,
    WIDE,
    HUNDRED_GIGABIT,
    Network::new(1, 900.0, 1200.0),
    Network::new(5, 40.0, 400.0),
    Network::new(100, 30.0, 250.0),
    Network::new(40, 5.0, 12.0),
];
const PREDICTED: Reader = Reader::Prefetcher(Prefetcher::Entries);
const PROCESSORS: [u64; 2] = [2, 64];
/// A batch of spans takes so many bytes of an archive, and on average so long to inflate. That is 200 MB/s.
const BATCH: (u64, Duration) = (MB, Duration::from_millis(5));

/// The part of the link that a fill of `seconds` of it uses, from a scheduler that knows nothing of the link.
fn fill(network: Network, seconds: f64, seed: u64) -> (f64, Simulation) {
    let (mut simulation, size) = (Simulation::new(network, seed), (network.total * seconds) as u64);
    let file = simulation.add_file(1, size, Shape::Ranges);
    simulation.demand(file, Reader::Fill, 0..size);
    let time = simulation.run_until(|it| it.has(file, &(0..size)));
    (seconds / time.as_secs_f64(), simulation)
}

#[test]
fn every_link_is_filled_without_far_more_connections_than_it_takes() {
    for network in LINKS {
        for (jitter, least) in [(1.0, 0.9), (2.0, 0.8)] {
            let (used, simulation) = fill(Network { jitter, ..network }, 8.0, 1);
            let (most, requests) = (simulation.most_connections, simulation.requests);
            println!("{network:?}, jitter {jitter}: {:.0}%, {most} connections, {requests} requests", 100.0 * used);
            assert!(used >= least, "{network:?} with jitter {jitter}: {used}");
            assert!(most as f64 <= 24.0 + 6.0 * network.total / network.per_connection, "{network:?}: {most}");
        }
    }
}

#[test]
fn a_short_fetch_fills_the_link_too() {
    for (network, seconds, least) in [(STORE, 1.0, 0.9), (WIDE, 1.8, 0.85), (HUNDRED_GIGABIT, 2.0, 0.75)] {
        let (used, _) = fill(network, seconds, 1);
        println!("{network:?}, {seconds} s: {:.0}%", 100.0 * used);
        assert!(used >= least, "{network:?}: {used}");
    }
}

#[test]
fn the_width_follows_a_link_that_changes() {
    let mut simulation = Simulation::new(STORE, 1);
    let file = simulation.add_file(1, 1 << 40, Shape::Ranges);
    simulation.demand(file, Reader::Fill, 0..1 << 40);
    for network in [STORE, WIDE, STORE, Network::new(20, 80.0, 3000.0), Network::new(20, 80.0, 100.0)] {
        simulation.network = network;
        simulation.run_for(Duration::from_secs(15));
        let before = simulation.written_bytes(file);
        simulation.run_for(Duration::from_secs(2));
        let (used, open) =
            ((simulation.written_bytes(file) - before) as f64 / 2.0 / network.total, simulation.connections());
        println!("{network:?}: {:.0}% with {open} connections", 100.0 * used);
        assert!(used > 0.9 && open as f64 <= 10.0 + 4.0 * network.total / network.per_connection, "{network:?}");
    }
}

/// Who fetches a user's public files, and who their private ones.
const WITNESSES: [fn(u32) -> Witness; 2] = [|_| Witness::Node, Witness::User];

#[test]
fn a_blocked_reader_waits_about_a_round_trip_on_a_full_link() {
    for (network, witness) in [STORE, WIDE, HUNDRED_GIGABIT].into_iter().flat_map(|it| WITNESSES.map(|by| (it, by))) {
        let (mut simulation, mut random) = (Simulation::new(network, 1), fastrand::Rng::with_seed(1));
        for (user, reader) in [(1, Reader::Fill), (1, PREDICTED), (2, Reader::Task)] {
            let other = simulation.add_file_of(witness(user), user, 1 << 40, Shape::Ranges);
            simulation.demand(other, reader, 0..1 << 40);
        }
        let file = simulation.add_file_of(witness(1), 1, 1 << 40, Shape::Ranges);
        for start in std::iter::repeat_with(|| random.u64(..1 << 39)).take(60) {
            let time = simulation.read(file, start..start + 4096);
            assert!(time < network.latency.mul_f64(1.6), "{network:?}: {time:?}");
        }
    }
}

#[test]
fn predictions_go_before_the_fill_and_users_share_equally() {
    for witness in WITNESSES {
        let mut simulation = Simulation::new(WIDE, 1);
        let mut endless = |user, reader| {
            let file = simulation.add_file_of(witness(user), user, 1 << 40, Shape::Ranges);
            simulation.demand(file, reader, 0..1 << 40);
            file
        };
        let many: Vec<_> = (0..50).map(|_| endless(1, PREDICTED)).collect();
        let (own_fill, one) = (endless(1, Reader::Fill), endless(2, PREDICTED));
        simulation.run_for(Duration::from_secs(5));
        let (first, second) = (many.iter().map(|file| simulation.written_bytes(*file)), simulation.written_bytes(one));
        assert!(first.clone().all(|bytes| bytes > 0) && simulation.written_bytes(own_fill) == 0);
        let ratio = first.sum::<u64>() as f64 / second as f64;
        assert!((0.8..1.25).contains(&ratio), "{ratio}");
    }
}

#[test]
fn neither_stalled_nor_endless_requests_shut_out_another_users_fill() {
    for (is_stalled, witness) in [false, true].into_iter().flat_map(|it| WITNESSES.map(|by| (it, by))) {
        let mut simulation = Simulation::new(STORE, 1);
        let hog = simulation.add_file_of(witness(1), 1, 1 << 40, Shape::Ranges);
        let file = simulation.add_file_of(witness(2), 2, 250 * MB, Shape::Ranges);
        simulation.stalled.extend(is_stalled.then_some(hog));
        simulation.demand(hog, Reader::Task, 0..1 << 40);
        simulation.run_for(Duration::from_secs(1));
        simulation.demand(file, Reader::Fill, 0..250 * MB);
        let time = simulation.run_until(|it| it.has(file, &(0..250 * MB)));
        assert!(time < Duration::from_secs(4), "{time:?}");
    }
}

#[test]
fn a_lying_worker_changes_nothing_for_another_user() {
    let requests_beside = |lies: u64| {
        let mut simulation = Simulation::new(WIDE, 1);
        let hers = simulation.add_file_of(Witness::User(1), 1, 1 << 40, Shape::Ranges);
        let (mut now, scheduler) = (simulation.now, &mut simulation.scheduler);
        let demand = scheduler.demand(hers, Demand::of_range(Reader::Task, 0..1 << 40));
        for _ in 0..lies {
            // Her worker claims that each request was answered at once, and was over within a millisecond.
            let request = scheduler.next_request(now).unwrap();
            scheduler.note_answer(request.id, now);
            now += Duration::from_millis(1);
            scheduler.note_bytes(request.id, request.range.end - request.range.start, now);
            scheduler.finish(request.id, now);
        }
        scheduler.withdraw(demand);
        simulation.now = now;
        let his = simulation.add_file(2, 600 * MB, Shape::Ranges);
        simulation.demand(his, Reader::Fill, 0..600 * MB);
        let time = simulation.run_until(|it| it.has(his, &(0..600 * MB)));
        (simulation.requests, simulation.most_connections, time)
    };
    assert_eq!(requests_beside(200), requests_beside(0));
}

#[test]
fn a_server_that_allows_few_connections_is_asked_for_few() {
    for max_connections in [1, 2, 5] {
        let network = Network { max_connections, ..WIDE };
        let (mut simulation, size) = (Simulation::new(network, 1), 400 * MB * max_connections as u64);
        let file = simulation.add_file(1, size, Shape::Ranges);
        simulation.demand(file, Reader::Fill, 0..size);
        simulation.run_for(Duration::from_secs(3));
        let wait = simulation.read(file, size - 4096..size);
        simulation.run_until(|it| it.has(file, &(0..size)));
        let (time, refusals) = (simulation.elapsed(), simulation.refusals);
        println!("{max_connections} connections: {time:?}, {refusals} refusals, a reader waits {wait:?}");
        assert!(time < Duration::from_secs(30) && refusals < 30 && wait < Duration::from_millis(250));
    }
}

#[test]
fn small_files_are_fetched_many_at_once_with_one_request_each() {
    let mut simulation = Simulation::new(STORE, 1);
    let files: Vec<_> = (0..1000).map(|_| simulation.add_file(1, 1024, Shape::Ranges)).collect();
    files.iter().for_each(|file| _ = simulation.demand(*file, PREDICTED, 0..1024));
    let time = simulation.run_until(|it| it.has(files[999], &(0..1024)) && it.connections() == 0);
    assert!(time < 10 * STORE.latency && simulation.requests == 1000, "{time:?}");
}

#[test]
fn any_mix_of_demands_fetches_each_byte_once_and_leaves_nobody_waiting() {
    for seed in 0..150 {
        let mut random = fastrand::Rng::with_seed(seed);
        let max_connections = [1, 3, usize::MAX][random.usize(..3)];
        let mut simulation =
            Simulation::new(Network { jitter: 3.0, max_connections, ..Network::new(3, 400.0, 900.0) }, seed);
        let mut add = |user| {
            let size = random.u64(1..20 * MB);
            let mut ends: Vec<u64> = std::iter::repeat_with(|| random.u64(1..=size)).take(20).chain([size]).collect();
            ends.sort_unstable();
            ends.dedup();
            let shape = [Shape::Ranges, Shape::Stream, Shape::Files(ends.into())][random.usize(..3)].clone();
            (simulation.add_file(user, size, shape), size)
        };
        let (files, mut standing) = ([add(1), add(1), add(2)], Vec::new());
        for _ in 0..20 {
            let (file, size) = files[random.usize(..files.len())];
            let mut range = || {
                let start = random.u64(..size);
                start..size.min(start + random.u64(1..3 * MB))
            };
            let (ranges, read) = ([range(), range(), range()], range());
            standing.push(simulation.scheduler.demand(file, Demand::new(PREDICTED, ranges)));
            simulation.scheduler.set_suspended(file, random.u8(..4) == 0);
            simulation.read(file, read);
            if random.bool() {
                simulation.scheduler.withdraw(standing.swap_remove(random.usize(..standing.len())));
            }
        }
        for (file, size) in files {
            simulation.scheduler.set_suspended(file, false);
            simulation.demand(file, Reader::Fill, 0..size);
            simulation.run_until(|it| it.has(file, &(0..size)) && !it.scheduler.is_busy(file));
        }
    }
}

/// Replays a recorded task, and returns how long it waited in all. With `predicts`, each miss moves the fill and the
/// locality prefetcher there, as a node does.
fn replay(network: Network, predicts: bool) -> Duration {
    const SIZE: u64 = 244_207_810;
    let mut simulation = Simulation::new(network, 1);
    let (file, mut waited, mut standing) = (simulation.add_file(1, SIZE, Shape::Ranges), Duration::ZERO, Vec::new());
    for line in include_str!("import.trace").lines().filter(|line| !line.starts_with('#')) {
        let numbers: Vec<u64> = line.split(' ').map(|number| number.parse().unwrap()).collect();
        let read = numbers[1]..numbers[1] + numbers[2];
        simulation.run_for(Duration::from_micros(numbers[0]));
        if predicts && !simulation.has(file, &read) {
            let scheduler = &mut simulation.scheduler;
            standing.drain(..).for_each(|demand| scheduler.withdraw(demand));
            let around = locality::bytes_around(&read, SIZE, scheduler.window_bytes(file) / 2);
            standing.push(scheduler.demand(file, Demand::new(Reader::Prefetcher(Prefetcher::Locality), around)));
            standing.push(scheduler.demand(file, Demand::new(Reader::Fill, [read.end..SIZE, 0..read.end])));
        }
        waited += simulation.read(file, read);
    }
    waited
}

#[test]
fn a_recorded_import_waits_far_less_with_predictions_on_every_link() {
    for network in LINKS {
        let [alone, predicted] = [false, true].map(|predicts| replay(network, predicts));
        println!("{network:?}: the import waits {predicted:?}, and {alone:?} on demand alone");
        let most = if network.total < 1e8 { 1.0 } else { 0.3 };
        assert!(predicted < alone.mul_f64(most), "{network:?}: {predicted:?} against {alone:?}");
    }
}

#[test]
fn a_refused_file_blocks_no_other_read_unless_the_origin_asks_for_a_pause() {
    for pause in [Duration::ZERO, Duration::from_secs(20)] {
        let mut simulation = Simulation::new(STORE, 1);
        let [refused, healthy] = [0; 2].map(|_| simulation.add_file(1, 4096, Shape::Ranges));
        simulation.demand(refused, Reader::Task, 0..4096);
        // The simulation never hears of this request, so it goes on failing.
        let (now, scheduler) = (simulation.now, &mut simulation.scheduler);
        let request = scheduler.next_request(now).unwrap();
        assert_eq!(scheduler.note_failure(request.id, Some(pause), now), AfterFailure::Retry);
        let waited = simulation.read(healthy, 0..4096);
        assert!(waited >= pause && waited < pause + 2 * STORE.latency, "{waited:?}");
    }
}

/// Users who always have more to inflate ahead.
struct Inflating {
    processors: Processors,
    /// How many batches each user keeps under way, by the user's id.
    depths: Vec<u64>,
    random: fastrand::Rng,
}

impl Inflating {
    /// Each user inflates so many archives at once, and each archive has a batch under way for each processor.
    fn new(count: u64, archives: &[u64]) -> Self {
        let depths = archives.iter().map(|archives| archives * count).collect();
        Self { processors: Processors::new(count), depths, random: fastrand::Rng::with_seed(1) }
    }

    fn tick(&mut self) {
        for (user, depth) in (0..).zip(&self.depths) {
            for _ in self.processors.queue(user, Priority::Predicted).unfinished() as u64..*depth {
                self.processors.submit(user, Priority::Predicted, BATCH.1.mul_f64(0.5 + self.random.f64()));
            }
        }
        self.processors.tick();
    }
}

#[test]
fn all_processors_are_used_and_users_share_them_equally_however_much_each_asks() {
    for count in PROCESSORS {
        for archives in [&[1][..], &[16, 1], &[16, 1, 1]] {
            let mut inflating = Inflating::new(count, archives);
            while inflating.processors.elapsed < Duration::from_secs(2) {
                inflating.tick();
            }
            let share_of = |user| inflating.processors.share_of(user, Priority::Predicted);
            let shares: Vec<f64> = (0..archives.len() as u32).map(share_of).collect();
            let (used, equal) = (shares.iter().sum::<f64>(), 1.0 / shares.len() as f64);
            println!("{count} processors, users with {archives:?} archives: {:.0}%, as {shares:.2?}", 100.0 * used);
            assert!(used > 0.98 && shares.iter().all(|share| (share - equal).abs() < 0.03), "{count}: {shares:?}");
        }
    }
}

#[test]
fn a_blocked_reader_passes_every_batch_that_waits_for_a_processor() {
    const WORK: Duration = Duration::from_millis(2);
    for count in PROCESSORS {
        let (mut inflating, mut longest) = (Inflating::new(count, &[16, 1, 1]), Duration::ZERO);
        // The readers are those of the busy users, and of one who has nothing under way.
        for user in (0..4).cycle().take(100) {
            inflating.tick();
            let since = inflating.processors.elapsed;
            inflating.processors.submit(user, Priority::Blocking, WORK);
            assert!(inflating.processors.queue(user, Priority::Blocking).waiting.is_empty(), "{count}: user {user}");
            while inflating.processors.queue(user, Priority::Blocking).unfinished() > 0 {
                inflating.tick();
            }
            longest = longest.max(inflating.processors.elapsed - since);
        }
        println!("{count} busy processors: a blocked reader's {WORK:?} take at most {longest:?}");
        // It is one job more than there are processors.
        assert!(longest <= WORK + WORK / count as u32 + 2 * PROCESSOR_TICK, "{count}: {longest:?}");
    }
}

#[test]
fn an_archive_that_is_inflated_as_it_arrives_fills_the_link_or_the_processors() {
    let (batch_bytes, batch_time) = BATCH;
    for count in PROCESSORS {
        let most = HUNDRED_GIGABIT.total.min((count * batch_bytes) as f64 / batch_time.as_secs_f64());
        let batches = (8.0 * most) as u64 / batch_bytes;
        let (mut link, mut processors) = (Simulation::new(HUNDRED_GIGABIT, 1), Processors::new(count));
        let (file, mut submitted) = (link.add_file(1, batches * batch_bytes, Shape::Ranges), 0);
        link.demand(file, PREDICTED, 0..batches * batch_bytes);
        while submitted < batches || processors.queue(1, Priority::Predicted).unfinished() > 0 {
            link.run_for(PROCESSOR_TICK);
            let arrived = link.written_bytes(file) / batch_bytes;
            while processors.elapsed < link.elapsed() {
                while submitted < arrived && (processors.queue(1, Priority::Predicted).unfinished() as u64) < count {
                    processors.submit(1, Priority::Predicted, batch_time);
                    submitted += 1;
                }
                processors.tick();
            }
        }
        let rate = (batches * batch_bytes) as f64 / processors.elapsed.as_secs_f64();
        let used = processors.share_of(1, Priority::Predicted);
        println!("{count} processors on 100 Gbit/s: {:.0} MB/s inflated, with {:.0}%", rate / 1e6, 100.0 * used);
        assert!(rate > 0.85 * most, "{count}: {rate} of {most}");
    }
}

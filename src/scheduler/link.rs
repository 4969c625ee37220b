//! What has been measured of the way to one origin, and how many connections it takes to fill it.
//!
//! Two measurements describe a connection: its *latency*, from a request to the answer's headers, and its *rate*
//! while it sends. Their product is what one round trip is worth in bytes, and it sets the length of a request.
//!
//! The *width* is how many connections should be sending at once. Too few leave the link idle. Too many make a blocked
//! reader share it with bytes that nobody waits for. So the width is found by trial. It doubles every two round trips
//! for as long as throughput follows. Then it settles a little above what that throughput takes at the best rate seen,
//! and is tried wider again now and then. A round in which there was too little to fetch proves nothing, and is ignored.
//!
//! Requests are not counted one for one against the width. A request's *load* is the part of a connection that it will
//! use during the next round trip. Many short requests therefore run at once, and a long one lets its successor start a
//! round trip before it ends, so the link does not idle between them.
//!
//! A request cannot be taken back, so a task that jumps to a new place shares the link with all that was asked for
//! before. While tasks jump, requests are therefore only one round trip long.

use std::cmp::Ordering;
use std::time::{Duration, Instant};

/// A load of one connection that sends all the time. Loads are whole numbers so that their sums do not drift.
pub const FULL_LOAD: u64 = 1024;
/// Even the shortest request costs both ends some work.
pub const MIN_LOAD: u64 = FULL_LOAD / 32;
const FIRST_WIDTH: f64 = 4.0;
const WIDTHS: (f64, f64) = (2.0, 256.0);
/// Stands for a round trip's worth of bytes, and for a request's length, until the first round has measured them.
const FIRST_GUESS_BYTES: u64 = 1 << 20;
/// A request sends for this many round trips. A longer one would keep a reader who needs its end waiting.
const ROUND_TRIPS_PER_REQUEST: u32 = 3;
/// Beyond this, a request sends for only one round trip. A reader who goes through a file in order is behind by all that
/// is on its way, and on a distant link that would be most of a second.
const LONG_REQUEST: Duration = Duration::from_millis(100);
/// A task that has jumped within so many round trips is expected to jump again.
const SEEKING_ROUND_TRIPS: u32 = 16;
/// On a near link, the work of starting a request outweighs its round trip, and shorter times are mostly noise.
const SHORTEST_ROUND_TRIP: Duration = Duration::from_millis(10);
const REQUEST_BYTES: (u64, u64) = (256 << 10, 64 << 20);
/// The width shrinks by at most this factor at a time, in case the best rate was luck.
const MAX_NARROWING: f64 = 3.0;
/// A connection's rate has held in a trial if this much of it is left.
const HELD_RATE: f64 = 0.85;
/// The width settles this far above the connections that must be sending. A request also spends time waiting.
const MARGIN: f64 = 1.5;

/// How trials are made.
#[derive(Clone, Copy)]
struct Pace {
    /// How much wider a trial is.
    step: f64,
    /// How many round trips the round before a trial lasts, and the trial itself.
    before: u32,
    trial: u32,
}

impl Pace {
    /// While every trial pays. A doubling shows clearly even in a short round.
    const EAGER: Self = Self { step: 2.0, before: 1, trial: 1 };

    /// Once a trial has not paid. That may have been chance, so the pause before the next grows only by degrees.
    fn slower(self) -> Self {
        Self { step: 1.5, before: (2 * self.before).clamp(4, 32), trial: 3 }
    }
}

pub struct Link {
    latency: Option<Duration>,
    /// Of one connection on a link that is not full, in bytes a second.
    rate: Option<f64>,
    /// The best rate since the link was last clearly not full.
    peak_rate: f64,
    width: f64,
    pace: Pace,
    /// Present during a trial: the round before it.
    before: Option<Sample>,
    round: Option<Round>,
    /// When a task last waited for bytes that nothing had asked for, if that was recently.
    last_seek: Option<Instant>,
}

/// What is on the link at one moment.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub load: u64,
    /// How many connections are past their headers.
    pub sending: usize,
}

/// Sums of what was seen in one round. They start when a change of width has had time to show.
#[derive(Clone, Copy)]
struct Round {
    start: Instant,
    last_report: Instant,
    bytes: u64,
    /// The time that connections took for `bytes`, added up.
    busy: Duration,
    /// The traffic, multiplied by the seconds for which it lasted.
    load: f64,
    sending: f64,
}

/// The result of one round.
#[derive(Clone, Copy)]
struct Sample {
    width: f64,
    /// How many connections were sending, on average.
    sending: f64,
    /// Of one connection.
    rate: f64,
}

impl Sample {
    fn throughput(self) -> f64 {
        self.rate * self.sending
    }
}

impl Default for Link {
    fn default() -> Self {
        Self {
            latency: None,
            rate: None,
            peak_rate: 0.0,
            width: FIRST_WIDTH,
            pace: Pace::EAGER,
            before: None,
            round: None,
            last_seek: None,
        }
    }
}

impl Link {
    /// The load that fills the link.
    pub fn capacity(&self) -> u64 {
        (self.width * FULL_LOAD as f64) as u64
    }

    pub fn width(&self) -> u64 {
        self.width.ceil() as u64
    }

    fn round_trip(&self) -> Duration {
        self.latency.unwrap_or_default().max(SHORTEST_ROUND_TRIP)
    }

    /// What one connection sends in the time of its latency.
    pub fn round_trip_bytes(&self) -> u64 {
        let measured = self.rate.zip(self.latency).map(|(rate, latency)| (rate * latency.as_secs_f64()) as u64);
        measured.unwrap_or(FIRST_GUESS_BYTES).max(1)
    }

    /// The length of a request when there is plenty to fetch.
    pub fn request_bytes(&self) -> u64 {
        let round_trips = if self.last_seek.is_some() { 1 } else { ROUND_TRIPS_PER_REQUEST };
        let time = (self.round_trip() * round_trips).min(self.round_trip().max(LONG_REQUEST)).as_secs_f64();
        self.rate.map_or(FIRST_GUESS_BYTES, |rate| (rate * time) as u64).clamp(REQUEST_BYTES.0, REQUEST_BYTES.1)
    }

    /// The shortest request that is worth splitting off a longer one.
    pub fn short_request_bytes(&self) -> u64 {
        let bytes = self.rate.map_or(FIRST_GUESS_BYTES, |rate| (rate * self.round_trip().as_secs_f64() / 2.0) as u64);
        bytes.clamp(REQUEST_BYTES.0, self.request_bytes())
    }

    /// How many separate files one request may fetch in turn. Each costs a round trip of its own.
    pub fn files_per_request(&self) -> usize {
        let time = self.round_trip() * ROUND_TRIPS_PER_REQUEST;
        self.latency.map_or(1, |latency| time.div_duration_f64(latency.max(Duration::from_micros(100))) as usize)
    }

    /// The load of a request that has `bytes` still to come, from so many separate files.
    pub fn load_of(&self, bytes: u64, files: u64) -> u64 {
        let part = bytes as f64 / (self.round_trip_bytes() as f64 * files.max(1) as f64);
        ((part * FULL_LOAD as f64) as u64).clamp(MIN_LOAD, FULL_LOAD)
    }

    pub fn note_seek(&mut self, now: Instant) {
        self.last_seek = Some(now);
    }

    pub fn forget_old_seek(&mut self, now: Instant) {
        let memory = self.round_trip() * SEEKING_ROUND_TRIPS;
        self.last_seek.take_if(|time| now > *time + memory);
    }

    /// A request has been answered after `delay`.
    pub fn note_answer(&mut self, delay: Duration) {
        // Queues only ever add to a delay, so the estimate falls quickly and rises slowly.
        self.latency = Some(match self.latency {
            None => delay,
            Some(latency) if delay < latency => (latency + delay) / 2,
            Some(latency) => latency + (delay - latency).min(latency) / 32,
        });
    }

    /// A connection has taken `time` for `bytes`, with `traffic` on the link.
    pub fn note_bytes(&mut self, bytes: u64, time: Duration, traffic: Traffic, now: Instant) {
        let round_trip = self.round_trip();
        // What was counted before a pause says nothing about the traffic after it.
        self.round.take_if(|round| now > round.last_report + 4 * round_trip + time);
        let round = self.round.get_or_insert(Round::new(now.checked_sub(time).unwrap_or(now)));
        if now < round.start {
            return;
        }
        round.add(bytes, time, traffic, now);
        let (round, length) = (*round, if self.before.is_some() { self.pace.trial } else { self.pace.before });
        let seconds = (now - round.start).as_secs_f64();
        if self.rate.is_none() && round.busy >= round_trip {
            self.rate = Some(round.rate());
        }
        // Until half of the connections' time has been reported, the fast ones would count for too much.
        if now >= round.start + round_trip * length && round.busy.as_secs_f64() >= round.sending / 2.0 {
            let (width, rate) = (self.width, round.rate());
            self.rate = Some(self.rate.map_or(rate, |best| best.max(rate)));
            // A trial that limits on connections keep from its full width must still end, or that width would stay.
            let least_width = self.before.map_or(width, |before| before.width.min(width));
            if round.load / seconds >= 0.75 * least_width * FULL_LOAD as f64 {
                self.end_round(Sample { width, sending: round.sending / seconds, rate });
            }
            // New requests send after one round trip, and surplus ones end within their own length.
            let delay = match self.width.total_cmp(&width) {
                Ordering::Equal => 0,
                Ordering::Greater => 1,
                Ordering::Less => 2 * ROUND_TRIPS_PER_REQUEST,
            };
            self.round = Some(Round::new(now + round_trip * delay));
        }
    }

    /// Judges the trial that has ended, if this round was one, and starts the next if that is due.
    fn end_round(&mut self, sample: Sample) {
        self.peak_rate = self.peak_rate.max(sample.rate);
        if let Some(before) = self.before.take() {
            // Connections start unevenly, so the step that counts is in those that did send.
            let (gain, step) = (sample.throughput() / before.throughput(), sample.sending / before.sending);
            let least_step = self.pace.step.sqrt();
            if sample.width > before.width && step < least_step {
                // That shows nothing yet, so the trial gets one more round.
                self.before = Some(Sample { width: sample.width, ..before });
                return;
            }
            if gain < step.max(least_step).sqrt() {
                let needed = before.throughput().max(sample.throughput()) / self.rate.unwrap_or(before.rate);
                self.width = (needed * MARGIN).clamp(before.width / MAX_NARROWING, sample.width).max(WIDTHS.0);
                self.pace = self.pace.slower();
                return;
            }
            // The link was not full, so a better rate that was seen earlier was luck or is gone. But on a busy machine
            // some trials pay by chance, and once the rate of a full link had passed for the best, the width could
            // only grow. So it falls far only if twice the connections were nearly as fast.
            let (rate, is_doubling) = (before.rate.max(sample.rate), self.pace.step == Pace::EAGER.step);
            if is_doubling && sample.rate >= HELD_RATE * before.rate {
                self.peak_rate = rate;
            }
            (self.rate, self.pace) = (Some(rate.max(self.peak_rate / 2.0)), Pace::EAGER);
        }
        self.width = (self.width * self.pace.step).min(WIDTHS.1);
        self.before = Some(sample);
    }
}

impl Round {
    fn new(start: Instant) -> Self {
        Self { start, last_report: start, bytes: 0, busy: Duration::ZERO, load: 0.0, sending: 0.0 }
    }

    fn add(&mut self, bytes: u64, time: Duration, traffic: Traffic, now: Instant) {
        let seconds = now.saturating_duration_since(self.last_report).as_secs_f64();
        self.load += traffic.load as f64 * seconds;
        self.sending += traffic.sending as f64 * seconds;
        self.last_report = now;
        // Bytes that were partly sent before the round began tell of the width before it.
        if self.start + time <= now {
            self.bytes += bytes;
            self.busy += time;
        }
    }

    fn rate(&self) -> f64 {
        (self.bytes as f64 / self.busy.as_secs_f64().max(1e-6)).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The widths over many rounds, on a link that `needed` connections of `rate` fill. Each round's throughput is
    /// off by up to `noise`.
    fn widths(link: &mut Link, (needed, rate): (f64, f64), noise: f64, seed: u64) -> Vec<f64> {
        let mut random = fastrand::Rng::with_seed(seed);
        let round = |_| {
            let width = link.width;
            let rate = rate * (needed / width).min(1.0) * (1.0 - noise * random.f64());
            link.rate = Some(link.rate.map_or(rate, |best| best.max(rate)));
            link.end_round(Sample { width, sending: width, rate });
            width
        };
        (0..200).map(round).collect()
    }

    #[test]
    fn noise_does_not_make_the_width_drift_upwards() {
        for seed in 0..20 {
            let widths = widths(&mut Link::default(), (10.0, 40e6), 0.3, seed);
            let mean = widths.iter().sum::<f64>() / widths.len() as f64;
            assert!((10.0..60.0).contains(&mean), "{mean} with seed {seed}");
        }
    }

    #[test]
    fn a_link_whose_connections_have_become_slower_is_filled_again() {
        for needed in (6..100).map(f64::from) {
            let mut link = Link::default();
            widths(&mut link, (5.0, 80e6), 0.0, 0);
            let widths = widths(&mut link, (needed, 400e6 / needed), 0.0, 0);
            let used: f64 = widths[100..].iter().map(|width| width.min(needed) / needed).sum();
            assert!(used >= 90.0, "{used}% of {needed}");
        }
    }
}

//! A web file with honest validators is overwritten under a container, in ways that look like replicas or noise.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use crate::http_replicas::{Replicas, closing};
use crate::support::*;

const SEEDS: u64 = 60;
const PINNED: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Validators {
    Both,
    Time,
    Etag,
    WeakEtag,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bytes {
    /// One write, and no more.
    Once,
    EverNew,
    SameAgain,
    TwoInTurn,
}

#[derive(Debug)]
struct Case {
    validators: Validators,
    bytes: Bytes,
    size: usize,
    replicas: usize,
    /// It is pinned right after it was written.
    is_fresh: bool,
    in_mid_response: bool,
    /// How many requests each replica answers before its first write.
    delay: u8,
}

impl Case {
    fn of(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        std::iter::repeat_with(|| Self {
            validators: [Validators::Both, Validators::Time, Validators::Etag, Validators::WeakEtag][random.usize(..4)],
            bytes: [Bytes::Once, Bytes::EverNew, Bytes::SameAgain, Bytes::TwoInTurn][random.usize(..4)],
            size: [1000, 300_000, 3 << 20][random.usize(..3)],
            replicas: [1, 1, 3][random.usize(..3)],
            is_fresh: random.bool(),
            in_mid_response: random.bool(),
            delay: random.u8(..3),
        })
        .find(Self::can_be_told)
        .unwrap()
    }

    /// The others give the very answers of a server whose validators are noise, or have no validator at all.
    fn can_be_told(&self) -> bool {
        let repeats = self.bytes == Bytes::SameAgain || self.bytes == Bytes::TwoInTurn && self.size > 1 << 20;
        match self.validators {
            Validators::Both => !(self.is_fresh && self.replicas > 1 && repeats),
            Validators::Time => !self.is_fresh,
            Validators::Etag => !repeats,
            Validators::WeakEtag => !(self.is_fresh && repeats),
        }
    }

    fn quirks(&self) -> Quirks {
        Quirks {
            no_etag: self.validators == Validators::Time,
            no_time: self.validators == Validators::Etag,
            weak_etag: self.validators == Validators::WeakEtag,
            ..if self.replicas > 1 { closing() } else { Quirks::default() }
        }
    }

    /// Has each request to `origin` set off a write.
    fn overwrite(&self, origin: &Origin) {
        let Self { bytes, size, in_mid_response, delay, .. } = *self;
        let (path, requests, writes) = (origin.path("f"), AtomicU8::new(0), Arc::new(AtomicU8::new(0)));
        origin.intercept(move |request| {
            if requests.try_update(SeqCst, SeqCst, |count| (count < delay).then_some(count + 1)).is_ok() {
                return None;
            }
            let (path, writes) = (path.clone(), writes.clone());
            let next = move || match (bytes, writes.fetch_add(1, SeqCst)) {
                (Bytes::Once, 1..) => {}
                (Bytes::Once | Bytes::SameAgain, _) => write(&path, 1, size),
                (Bytes::EverNew, count) => write(&path, 1 + count % 255, size),
                (Bytes::TwoInTurn, count) => write(&path, 1 + count % 2, size),
            };
            if in_mid_response && request.is_get {
                return Some(Trouble::Halfway(Box::new(next)));
            }
            next();
            None
        });
    }
}

/// The kernel's own clock is too coarse to give each write another ETag.
fn write(path: &Path, byte: u8, size: usize) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::now()).unwrap();
    file.write_all_at(&vec![byte; size], 0).unwrap();
    file.set_modified(SystemTime::now()).unwrap();
}

/// Returns whether a read has failed.
fn check(node: &Node, seed: u64) -> bool {
    let case = Case::of(seed);
    let replicas = Replicas::start(case.replicas, case.quirks(), &vec![PINNED; case.size]);
    if case.is_fresh {
        replicas.origins.iter().for_each(|origin| write(&origin.path("f"), PINNED, case.size));
    }
    let path = node.create(&format!("--fetch demand --files {}", replicas.url)).join("f");
    replicas.origins.iter().for_each(|origin| case.overwrite(origin));
    let mut last = [PINNED];
    let tail = File::open(&path).and_then(|file| file.read_exact_at(&mut last, case.size as u64 - 1));
    let result = tail.and_then(|()| fs::read(&path));
    let is_right = match &result {
        Ok(bytes) => *bytes == vec![PINNED; case.size],
        Err(error) => error.raw_os_error() == Some(libc::ESTALE),
    };
    assert!(is_right && last == [PINNED], "seed {seed}, {case:?}: {:?}", result.as_ref().err());
    result.is_err()
}

#[test]
fn a_reader_gets_the_pinned_bytes_or_estale() {
    let node = &Node::start();
    node.allow(Duration::from_secs(120));
    let failures: usize = std::thread::scope(|scope| {
        let part = |first| scope.spawn(move || (first..SEEDS).step_by(4).filter(|seed| check(node, *seed)).count());
        [0, 1, 2, 3].map(part).into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!(failures > SEEDS as usize / 3, "only {failures} writes came in time");
}

//! Remote files against a loopback origin, through real workers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::FutureExt;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::fixture::{Fixture, Quirks, Trouble, eventually, part, random_bytes, random_range, run};
use super::{Measurement, PinnedSource, RemoteFile};
use crate::error::Cause;
use crate::prefetch::Prefetcher;
use crate::scheduler::{Demand, Reader};
use crate::store::Level;

const SIZE: u64 = 3 << 20;
/// As long as the shortest request.
const SOME: Range<u64> = 1 << 20..(1 << 20) + (256 << 10);

fn object_store() -> Quirks {
    Quirks { header: Some("x-amz-request-id: 1"), ..Quirks::default() }
}

/// One remote file `f`, with the bytes that it was pinned to.
struct Scene {
    fixture: Fixture,
    file: Arc<RemoteFile>,
    content: Vec<u8>,
}

impl Scene {
    async fn new(quirks: Quirks) -> Self {
        Self::with_config(quirks, "").await
    }

    async fn with_config(quirks: Quirks, config: &str) -> Self {
        let (fixture, content) = (Fixture::new(quirks, config), random_bytes(SIZE, 1));
        Self { file: fixture.serve("f", &content).await, fixture, content }
    }

    /// The file is declared with the digest of `content`.
    async fn with_digest_of(quirks: Quirks, content: &[u8]) -> Self {
        let scene = Self::new(quirks).await;
        let (source, sha256) = (scene.fixture.pin(scene.file.source.url.as_str()).await, crate::text::sha256(content));
        Self { file: scene.fixture.remote(PinnedSource { sha256: Some(sha256.unwrap()), ..source }), ..scene }
    }

    /// Reads as a task. Whatever it is served must be the pinned bytes.
    async fn read(&self, range: Range<u64>) -> Result<(), Cause> {
        let bytes = self.file.read(range.clone(), Reader::Task).await.map_err(|fault| fault.cause)?;
        assert!(bytes == part(&self.content, &range), "{range:?} is wrong");
        Ok(())
    }

    /// As [`Self::read`], with the requests that the origin has had by the time all work has ended.
    async fn counted_read(&self, range: Range<u64>) -> (Result<(), Cause>, u64) {
        let before = self.fixture.origin.requests();
        let result = self.read(range).await;
        self.settle().await;
        (result, self.fixture.origin.requests() - before)
    }

    async fn settle(&self) {
        eventually("the file is idle", || !self.file.is_busy()).await;
    }
}

#[test]
fn an_ordinary_servers_bytes_are_served_only_after_it_is_asked_for_the_version_again() {
    run(async {
        let scene = Scene::new(Quirks::default()).await;
        let (gate, mut read) = (scene.fixture.hold_back(false), Box::pin(scene.counted_read(SOME)));
        tokio::select! {
            _ = &mut read => panic!("the bytes were served without a proof"),
            () = gate.reached() => {}
        }
        assert!(scene.file.cached.covers(&SOME, Level::Written) && !scene.file.cached.covers(&SOME, Level::Proven));
        drop(gate);
        assert_eq!(read.await.0, Ok(()));
        assert_eq!(scene.counted_read(SOME).await, (Ok(()), 0));
    });
}

#[test]
fn an_object_stores_response_proves_itself_unless_its_validator_is_weak() {
    run(async {
        assert_eq!(Scene::new(object_store()).await.counted_read(SOME).await, (Ok(()), 1));
        let (result, requests) =
            Scene::new(Quirks { weak_etag: true, ..object_store() }).await.counted_read(SOME).await;
        assert!(result.is_ok() && requests > 1);
    });
}

#[test]
fn bytes_of_a_file_that_is_overwritten_in_mid_response_are_dropped_and_proven_ones_stay() {
    run(async {
        let scene = Scene::new(Quirks::default()).await;
        assert_eq!(scene.counted_read(0..1000).await.0, Ok(()));
        scene.fixture.overwrite_in_mid_response("f");
        assert_eq!(scene.counted_read(SOME).await.0, Err(Cause::Changed));
        assert!(!scene.file.cached.covers(&SOME, Level::Written));
        assert_eq!(scene.counted_read(0..1000).await, (Ok(()), 0));
    });
}

#[test]
fn a_digest_proves_the_whole_file_before_its_first_byte_with_no_second_question() {
    run(async {
        let scene = Scene::with_digest_of(Quirks::default(), &random_bytes(SIZE, 1)).await;
        let _unanswered = scene.fixture.hold_back(false);
        assert_eq!(scene.read(0..1).await, Ok(()));
        assert!(scene.file.is_whole());
    });
}

#[test]
fn a_wrong_digest_outweighs_any_response_and_is_not_tried_twice() {
    run(async {
        let scene = Scene::with_digest_of(object_store(), b"something else").await;
        assert_eq!(scene.counted_read(0..1).await.0, Err(Cause::Damaged));
        assert_eq!(scene.file.cached.written_bytes(), 0);
        assert_eq!(scene.counted_read(SOME).await, (Err(Cause::Damaged), 0));
    });
}

#[test]
fn a_source_without_a_validator_is_served_from_one_response_and_never_fetched_again() {
    run(async {
        let mut scene = Scene::new(Quirks { no_validators: true, ..Quirks::default() }).await;
        // The first response is cut short, and the second is of other bytes.
        let (path, is_first) = (scene.fixture.origin.path("f"), Mutex::new(true));
        scene.content = random_bytes(SIZE, 2);
        scene.fixture.origin.intercept(move |_| {
            if std::mem::take(&mut *is_first.lock()) {
                return Some(Trouble::CutAfter(SIZE / 2));
            }
            std::fs::write(&path, random_bytes(SIZE, 2)).unwrap();
            None
        });
        assert_eq!(scene.counted_read(SOME).await, (Ok(()), 2));
        assert_eq!(scene.counted_read(0..SIZE).await, (Ok(()), 0));
        scene.file.cached.clear();
        assert_eq!(scene.counted_read(SOME).await, (Err(Cause::Changed), 0));
    });
}

#[test]
fn concurrent_readers_share_one_fetch() {
    run(async {
        let scene = Scene::new(object_store()).await;
        let before = scene.fixture.origin.requests();
        let reads = (0..32).map(|number| scene.read(SOME.start + 1000 * number..SOME.end));
        assert!(join_all(reads).await.iter().all(Result::is_ok));
        let origin = &scene.fixture.origin;
        assert_eq!((origin.requests() - before, origin.bytes_sent()), (1, SOME.end - SOME.start));
    });
}

#[test]
fn nothing_more_is_requested_for_a_demand_that_is_withdrawn() {
    const LARGE: u64 = 128 << 20;
    let withdrawals: [fn(&Arc<RemoteFile>); 3] = [
        |file| assert!(file.finish().now_or_never().is_none()),
        |file| drop(file.demand(Demand::of_range(Reader::Prefetcher(Prefetcher::Sequential), 0..LARGE))),
        |file| {
            file.touch();
            file.release();
        },
    ];
    run(async {
        for demand_and_withdraw in withdrawals {
            let fixture = Fixture::new(object_store(), "");
            std::fs::File::create(fixture.origin.path("f")).unwrap().set_len(LARGE).unwrap();
            let (file, gate) = (fixture.remote(fixture.pin(&fixture.origin.url("f")).await), fixture.hold_back(true));
            fixture.holder.wants_all.store(true, SeqCst);
            demand_and_withdraw(&file);
            gate.reached().await;
            drop(gate);
            eventually("the granted requests end", || !file.is_busy()).await;
            assert!(fixture.origin.bytes_sent() < LARGE / 2, "{}", fixture.origin.bytes_sent());
        }
    });
}

#[test]
fn failures_that_may_pass_are_ridden_out_and_no_byte_is_fetched_twice() {
    run(async {
        let scene = Scene::new(object_store()).await;
        let troubles = [Trouble::Status(500), Trouble::CutAfter(50_000), Trouble::Throttle(0), Trouble::CutAfter(1)];
        scene.fixture.trouble_next(troubles);
        assert_eq!(scene.counted_read(SOME).await, (Ok(()), 5));
        let holder = &scene.fixture.holder;
        let fetched = holder.total(|it| if let Measurement::Fetched(bytes) = it { Some(bytes) } else { None });
        assert_eq!([fetched, scene.fixture.origin.bytes_sent()], [SOME.end - SOME.start; 2]);
        assert_eq!(holder.reserved.load(SeqCst), holder.unreserved.load(SeqCst));
    });
}

#[test]
fn a_lasting_failure_ends_the_read_and_is_not_held_against_the_next() {
    run(async {
        let scene = Scene::with_config(object_store(), "retry_for = '100ms'").await;
        for (status, cause) in [(500, Cause::Other), (404, Cause::Missing), (403, Cause::Refused)] {
            scene.fixture.trouble_next(std::iter::repeat_with(move || Trouble::Status(status)));
            let (result, requests) = scene.counted_read(SOME).await;
            assert_eq!((result, requests > 1), (Err(cause), status == 500));
            assert_eq!(scene.file.fault().map(|fault| fault.cause), Some(cause));
        }
        scene.fixture.origin.behave();
        assert_eq!(scene.counted_read(SOME).await, (Ok(()), 1));
        assert_eq!(scene.file.fault(), None);
    });
}

#[test]
fn one_holders_refusal_leads_to_the_next_holders_credentials() {
    run(async {
        let scene = Scene::new(object_store()).await;
        scene.fixture.holder.others.store(1, SeqCst);
        scene.fixture.trouble_next([Trouble::Status(403)]);
        assert_eq!(scene.counted_read(SOME).await, (Ok(()), 2));
    });
}

#[test]
fn nothing_is_requested_without_room_on_the_disk() {
    run(async {
        let scene = Scene::new(object_store()).await;
        scene.fixture.holder.is_disk_full.store(true, SeqCst);
        assert_eq!(scene.counted_read(SOME).await, (Err(Cause::Full), 0));
    });
}

#[test]
fn random_reads_get_the_sources_bytes_through_failures_cancellations_and_lost_cache_files() {
    let servers = [
        Quirks::default(),
        object_store(),
        Quirks { refuses_head: true, ..Quirks::default() },
        Quirks { ignores_ranges: true, ..Quirks::default() },
        Quirks { ignores_ranges: true, claims_ranges: true, ..Quirks::default() },
    ];
    run(async {
        for (seed, quirks) in (0..).zip(servers) {
            let (scene, mut random) = (Scene::new(quirks).await, fastrand::Rng::with_seed(seed));
            scene.fixture.holder.wants_all.store(true, SeqCst);
            for round in 0..12 {
                let troubles = [Trouble::Status(502), Trouble::HangUp, Trouble::CutAfter(random.u64(..100_000))];
                scene.fixture.trouble_next(random.choice(troubles));
                let mut range = || random_range(SIZE, &mut random);
                drop(scene.file.read(range(), Reader::Task).now_or_never());
                for result in join_all((0..6).map(|_| scene.read(range()))).await {
                    assert_eq!(result, Ok(()), "seed {seed}, round {round}");
                }
                match random.u8(..4) {
                    0 => scene.file.cached.clear(),
                    1 => scene.file.fill_from(random.u64(..SIZE)),
                    2 => scene.file.release(),
                    _ => {}
                }
            }
            assert_eq!(scene.read(0..SIZE).await, Ok(()), "seed {seed}");
        }
    });
}

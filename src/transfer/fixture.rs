//! Real workers, cache files and a loopback origin, for tests of this layer and of `content` that need no mount.

#[expect(dead_code, reason = "the tests that have a mount use the rest")]
#[path = "../../tests/support/origin.rs"]
mod origin;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::runtime::Runtime;

pub use self::origin::{Origin, Quirks, Trouble};
use super::{FetchContext, Fetcher, Measurement, PinnedSource, RemoteFile, StoredListing};
use crate::config::Config;
use crate::error::{Cause, Fault, Result};
use crate::source::Probe;
use crate::store::{Epoch, SparseFile};
use crate::worker::{Access, Identity, Job, Outcome};

/// A worker is the server's own binary, which here is the test runner. These arguments lead it to [`be_a_worker`].
pub const WORKER_ARGUMENTS: [&str; 3] = ["--exact", "--ignored", "transfer::fixture::be_a_worker"];
/// A test that takes this long hangs.
const PATIENCE: Duration = Duration::from_secs(120);

#[test]
#[ignore = "this is the `main` of the workers that other tests start"]
fn be_a_worker() {
    if std::env::args().any(|argument| argument == "internal") {
        crate::worker::serve().unwrap();
    }
}

/// Runs a test on a runtime that never ends, like the server's. One that ended would drop each granted request, and the
/// scheduler would grant it again.
pub fn run(test: impl Future<Output = ()>) {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, test).await }).expect("the test hangs");
}

pub async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let since = Instant::now();
    while !condition() {
        assert!(since.elapsed() < PATIENCE / 2, "this never happened: {what}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

pub fn random_bytes(length: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn part<'a>(bytes: &'a [u8], range: &Range<u64>) -> &'a [u8] {
    &bytes[range.start as usize..range.end as usize]
}

/// A range of a file of `size` bytes. Short ones are as likely as long ones, and it may be empty.
pub fn random_range(size: u64, random: &mut fastrand::Rng) -> Range<u64> {
    let (start, bits) = (random.u64(..=size), random.u32(..19));
    start..size.min(start + random.u64(..=1 << bits))
}

/// Stands in for the cache, with one container that holds everything.
#[derive(Default)]
pub struct Holder {
    /// How many holders have come besides the first.
    pub others: AtomicU64,
    pub wants_all: AtomicBool,
    pub is_disk_full: AtomicBool,
    /// The room that was ever reserved on the disk, and that was given back.
    pub reserved: AtomicU64,
    pub unreserved: AtomicU64,
    pub measurements: Mutex<Vec<Measurement>>,
    has_left: AtomicBool,
}

impl Holder {
    /// The sum of what `select` finds in the measurements.
    pub fn total(&self, select: impl Fn(Measurement) -> Option<u64>) -> u64 {
        self.measurements.lock().iter().copied().filter_map(select).sum()
    }
}

#[async_trait]
impl FetchContext for Holder {
    fn in_background(&self, job: Box<dyn FnOnce() + Send>) {
        job();
    }

    fn accesses(&self) -> Vec<Access> {
        (0..=self.others.load(SeqCst)).filter(|_| self.is_held()).map(|_| self.any_access()).collect()
    }

    fn any_access(&self) -> Access {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Identity::new(uid, gid, Vec::new(), Default::default()).into()
    }

    fn users(&self) -> Vec<u32> {
        vec![self.any_access().identity.uid]
    }

    fn is_held(&self) -> bool {
        !self.has_left.load(SeqCst)
    }

    fn wants_all(&self) -> bool {
        self.is_held() && self.wants_all.load(SeqCst)
    }

    async fn reserve(&self, bytes: u64) -> Result<()> {
        if self.is_disk_full.load(SeqCst) {
            return Err(Cause::Full.fault("the disk is full"));
        }
        self.reserved.fetch_add(bytes, SeqCst);
        Ok(())
    }

    fn unreserve(&self, bytes: u64) {
        self.unreserved.fetch_add(bytes, SeqCst);
    }

    fn measure(&self, measurement: Measurement) {
        self.measurements.lock().push(measurement);
    }

    fn recall(&self, _: u32, _: &Fault) {}
}

pub struct Fixture {
    pub origin: Origin,
    pub holder: Arc<Holder>,
    fetcher: Arc<Fetcher>,
    directory: tempfile::TempDir,
    files: AtomicU64,
}

impl Fixture {
    pub fn new(quirks: Quirks, config: &str) -> Self {
        // A busy machine must not look like a silent source.
        let config = Config { timeout: PATIENCE, ..toml::from_str(config).unwrap() };
        let (fetcher, directory) = (Arc::new(Fetcher::new(&config)), tempfile::tempdir().unwrap());
        Self { origin: Origin::with(quirks), holder: Arc::default(), fetcher, directory, files: 0.into() }
    }

    fn new_path(&self) -> std::path::PathBuf {
        self.directory.path().join(self.files.fetch_add(1, SeqCst).to_string())
    }

    pub fn cache_file(&self) -> Arc<SparseFile> {
        SparseFile::load(self.new_path(), Epoch(1), None).unwrap()
    }

    /// The version that `url` has now.
    pub async fn pin(&self, url: &str) -> PinnedSource {
        let (url, access): (url::Url, _) = (url.parse().unwrap(), self.holder.any_access());
        let job =
            Job::Probe { url: url.clone(), visibility: None, filter: Default::default(), pin: Default::default() };
        let outcome = self.fetcher.ask_source(&url, || self.holder.users(), &access, job).await.unwrap();
        let Outcome::Probed(probe, _) = outcome else { panic!("a probe has another outcome") };
        let Probe { version, validated, ranges, listing, .. } = *probe;
        let listing = listing.map(|items| {
            let path = self.new_path();
            std::fs::write(&path, serde_json::to_vec(&items).unwrap()).unwrap();
            StoredListing::at(path)
        });
        PinnedSource { url, size: version.size.unwrap(), version, ranges, validated, sha256: None, listing }
    }

    pub fn remote(&self, source: PinnedSource) -> Arc<RemoteFile> {
        RemoteFile::new(source, self.cache_file(), self.fetcher.clone(), self.holder.clone())
    }

    /// Puts `content` on the origin and pins it.
    pub async fn serve(&self, name: &str, content: &[u8]) -> Arc<RemoteFile> {
        self.remote(self.pin(&self.origin.put(name, content)).await)
    }

    /// From now on, the origin gives the next requests for bytes these troubles, and then behaves.
    pub fn trouble_next(&self, troubles: impl IntoIterator<Item = Trouble, IntoIter: Send + 'static>) {
        let troubles = Mutex::new(troubles.into_iter());
        self.origin.intercept(move |request| request.is_get.then(|| troubles.lock().next())?);
    }

    /// From now on, requests that are or are not for bytes wait at the origin until the gate is dropped.
    pub fn hold_back(&self, is_get: bool) -> Gate {
        let state = Arc::<GateState>::default();
        let gate = Gate(state.clone());
        self.origin.intercept(move |request| {
            if request.is_get == is_get {
                state.is_reached.store(true, SeqCst);
                state.opened.wait();
            }
            None
        });
        gate
    }

    /// Has the origin's file `name` overwritten with zeros halfway through the next response.
    pub fn overwrite_in_mid_response(&self, name: &str) {
        let path = self.origin.path(name);
        let overwrite = move || std::fs::write(&path, vec![0; path.metadata().unwrap().len() as usize]).unwrap();
        self.trouble_next([Trouble::Halfway(Box::new(overwrite))]);
    }
}

impl Drop for Fixture {
    /// Ends the retries of whatever is still being fetched.
    fn drop(&mut self) {
        self.holder.has_left.store(true, SeqCst);
    }
}

pub struct Gate(Arc<GateState>);

#[derive(Default)]
struct GateState {
    is_reached: AtomicBool,
    opened: OnceLock<()>,
}

impl Gate {
    pub async fn reached(&self) {
        eventually("a request reaches the gate", || self.0.is_reached.load(SeqCst)).await;
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let _ = self.0.opened.set(());
    }
}

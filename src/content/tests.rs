//! Reads of each kind of content from a loopback origin, through real workers.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::join_all;

use super::{Archive, Index, PlainFile, Purpose, TableSource};
use crate::archive::index::{Draft, Header};
use crate::archive::{Body, Tree};
use crate::error::{Cause, Fault, Result};
use crate::prefetch::{Prefetcher, Stage};
use crate::transfer::Measurement;
use crate::transfer::fixture::{Fixture, Quirks, eventually, part, random_bytes, random_range, run};

/// The sizes of the members `0`, `1` and so on.
const SIZES: [u64; 8] = [200_000, 0, 1, 5000, 300_000, 200_000, 700_000, 200_000];
/// A member that lies far from both ends of its archive, and from [`OTHER`].
const MIDDLE: usize = 5;
const OTHER: usize = 0;
const NO_PREFETCHERS: &str = "prefetchers = []";

fn member(number: usize) -> Vec<u8> {
    // These compress a little.
    random_bytes(SIZES[number], number as u64).iter().map(|byte| byte % 128).collect()
}

fn deflated(bytes: &[u8]) -> Vec<u8> {
    miniz_oxide::deflate::compress_to_vec(bytes, 1)
}

fn tar() -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (number, size) in SIZES.into_iter().enumerate() {
        let mut header = tar::Header::new_gnu();
        header.set_size(size);
        header.set_mode(0o644);
        builder.append_data(&mut header, number.to_string(), &*member(number)).unwrap();
    }
    builder.into_inner().unwrap()
}

fn tgz() -> Vec<u8> {
    let (tar, header) = (tar(), gzip_header::GzBuilder::new().into_header());
    let trailer = [crc32fast::hash(&tar), tar.len() as u32].map(u32::to_le_bytes);
    [header, deflated(&tar), trailer.concat()].concat()
}

fn zip() -> Vec<u8> {
    let mut writer = rawzip::ZipArchiveWriter::new(Vec::new());
    for number in 0..SIZES.len() {
        let (name, content) = (number.to_string(), member(number));
        let file = writer.new_file(&name).compression_method(rawzip::CompressionMethod::DEFLATE);
        let (mut entry, config) = file.start().unwrap();
        entry.write_all(&deflated(&content)).unwrap();
        let mut summed = config.wrap(std::io::sink());
        summed.write_all(&content).unwrap();
        entry.finish(summed.finish().unwrap().1).unwrap();
    }
    writer.finish().unwrap()
}

/// `archive` with a wrong byte in the middle of the member [`MIDDLE`]. All members compress alike.
fn damaged(mut archive: Vec<u8>) -> Vec<u8> {
    let offset = SIZES[..MIDDLE].iter().sum::<u64>() + SIZES[MIDDLE] / 2;
    let position = offset * archive.len() as u64 / SIZES.iter().sum::<u64>();
    archive[position as usize] ^= 1;
    archive
}

struct Scene {
    fixture: Fixture,
    archive: Arc<Archive>,
}

impl Scene {
    async fn archive(name: &str, bytes: &[u8], config: &str) -> Self {
        let fixture = Fixture::new(Quirks::default(), config);
        let (raw, source) =
            (fixture.serve(name, bytes).await, TableSource::Archive { name: name.into(), pattern: None });
        Self { archive: Archive::new(raw, source, fixture.cache_file(), fixture.cache_file()), fixture }
    }

    /// The index is made from `indexed`, and the origin has `served`.
    async fn indexed(name: &str, indexed: &[u8], served: &[u8], config: &str) -> Self {
        let (fixture, mut bytes) = (Fixture::new(Quirks::default(), config), Vec::new());
        let [mut original, windows] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        original.write_all(indexed).unwrap();
        Draft::new(&original, name, windows).unwrap().write(name.as_bytes(), &mut bytes).unwrap();
        let (raw, header) = (fixture.serve(name, served).await, Header::parse(&bytes, bytes.len() as u64).unwrap());
        let source = TableSource::Index(Index::new(fixture.serve("index", &bytes).await, header, raw.clone()));
        Self { archive: Archive::new(raw, source, fixture.cache_file(), fixture.cache_file()), fixture }
    }

    /// The members are files in the origin's directory, which is read as a local one.
    async fn directory(config: &str) -> Self {
        let fixture = Fixture::new(Quirks::default(), config);
        (0..SIZES.len()).for_each(|number| drop(fixture.origin.put(&format!("d/{number}"), member(number))));
        let raw = fixture.remote(fixture.pin(&format!("file://{}", fixture.origin.path("d").display())).await);
        Self { archive: Archive::new(raw, TableSource::Listing, fixture.cache_file(), fixture.cache_file()), fixture }
    }

    /// Reads as a task. Whatever it is served must be the member's bytes.
    async fn read(&self, number: usize, range: Range<u64>) -> Result<()> {
        let tree = self.archive.tree().await?;
        let (_, node) = tree.lookup(Tree::ROOT, number.to_string().as_bytes())?.unwrap();
        let Body::File(data) = node.body else { panic!("member {number} is no file") };
        let bytes = self.archive.read(&tree, data, range.clone(), Purpose::Task).await?;
        assert!(node.size == SIZES[number] && bytes == part(&member(number), &range), "{range:?} of {number} is wrong");
        Ok(())
    }

    async fn read_whole(&self, number: usize) -> Result<(), Cause> {
        self.read(number, 0..SIZES[number]).await.map_err(|fault| fault.cause)
    }

    async fn settle(&self) {
        eventually("the archive is idle", || !self.archive.is_busy()).await;
    }

    async fn look_inside(&self) {
        self.archive.tree().await.unwrap();
        self.settle().await;
    }
}

#[test]
fn random_reads_get_each_members_bytes_in_every_kind_of_tree_through_lost_cache_files() {
    run(async {
        let mut scenes = vec![Scene::directory("").await];
        for (name, bytes) in [("a.tar", tar()), ("a.tgz", tgz()), ("a.zip", zip())] {
            scenes.extend([Scene::archive(name, &bytes, "").await, Scene::indexed(name, &bytes, &bytes, "").await]);
        }
        for (seed, scene) in (0..).zip(scenes) {
            let mut random = fastrand::Rng::with_seed(seed);
            for round in 0..10 {
                scene.fixture.holder.wants_all.store(random.bool(), SeqCst);
                let read = |_| {
                    let number = random.usize(..SIZES.len());
                    scene.read(number, random_range(SIZES[number], &mut random))
                };
                for result in join_all((0..4).map(read)).await {
                    assert_eq!(result, Ok(()), "seed {seed}, round {round}");
                }
                let [pack, table] = scene.archive.derived_files();
                match random.u8(..6) {
                    0 => scene.archive.remote().cached.clear(),
                    1 => pack.clear(),
                    2 => table.clear(),
                    3 => scene.archive.release(),
                    _ => scene.archive.unload_if_idle(),
                }
            }
            assert_eq!(scene.archive.finish().await, Ok(()), "seed {seed}");
        }
    });
}

#[test]
fn concurrent_readers_of_a_zips_member_fetch_and_inflate_it_once() {
    run(async {
        let scene = Scene::archive("a.zip", &zip(), NO_PREFETCHERS).await;
        scene.look_inside().await;
        let Fixture { origin, holder, .. } = &scene.fixture;
        let (sent, reserved) = (origin.bytes_sent(), holder.reserved.load(SeqCst));
        let reads = (0..16).map(|number| scene.read(MIDDLE, 1000 * number..SIZES[MIDDLE]));
        assert!(join_all(reads).await.iter().all(Result::is_ok));
        // Each fetch and each inflation reserves room for what it writes.
        let fetched = origin.bytes_sent() - sent;
        assert!(fetched < 2 * SIZES[MIDDLE], "{fetched}");
        assert_eq!(holder.reserved.load(SeqCst) - reserved, fetched + SIZES[MIDDLE]);

        scene.archive.derived_files()[0].clear();
        assert_eq!((scene.read_whole(MIDDLE).await, origin.bytes_sent() - sent), (Ok(()), fetched));
    });
}

#[test]
fn a_crc_or_an_index_proves_a_member_without_the_sources_word() {
    run(async {
        let mut scenes = vec![Scene::archive("a.zip", &zip(), NO_PREFETCHERS).await];
        for (name, bytes) in [("a.tar", tar()), ("a.tgz", tgz())] {
            scenes.push(Scene::indexed(name, &bytes, &bytes, NO_PREFETCHERS).await);
        }
        for scene in scenes {
            scene.look_inside().await;
            let _unanswered = scene.fixture.hold_back(false);
            assert_eq!(scene.read_whole(MIDDLE).await, Ok(()));
            assert!(scene.archive.remote().cached.has_unproven());
        }
    });
}

#[test]
fn a_damaged_member_fails_only_its_own_readers_and_is_inflated_once_while_it_is_held() {
    run(async {
        let scene = Scene::archive("a.zip", &damaged(zip()), NO_PREFETCHERS).await;
        let fail = async || {
            let before = scene.fixture.holder.reserved.load(SeqCst);
            let Fault { cause, message, .. } = scene.read(MIDDLE, 0..1).await.unwrap_err();
            assert!(cause == Cause::Damaged && message.contains(&format!("member `{MIDDLE}`")), "{message}");
            scene.fixture.holder.reserved.load(SeqCst) > before
        };
        let was_inflated = [fail().await, fail().await];
        assert!(was_inflated == [true, false] && scene.archive.fault().is_some());
        for number in (0..SIZES.len()).filter(|number| *number != MIDDLE) {
            assert_eq!(scene.read_whole(number).await, Ok(()));
        }
        scene.archive.release();
        assert!(scene.archive.fault().is_none() && fail().await);
    });
}

#[test]
fn a_prefetcher_that_meets_a_damaged_member_fails_no_task() {
    run(async {
        let scene = Scene::archive("a.zip", &damaged(zip()), NO_PREFETCHERS).await;
        let tree = scene.archive.tree().await.unwrap();
        let nodes = (0..tree.node_count() as u32).collect();
        assert!(scene.archive.prepare(&tree, nodes, Prefetcher::Scan).await.is_err());
        assert_eq!(scene.archive.fault(), None);
        assert_eq!([scene.read_whole(MIDDLE - 1).await, scene.read_whole(MIDDLE + 1).await], [Ok(()); 2]);
        assert_eq!(scene.read_whole(MIDDLE).await, Err(Cause::Damaged));
    });
}

#[test]
fn an_archive_that_is_overwritten_in_mid_response_has_changed_and_is_not_damaged() {
    run(async {
        for (name, bytes) in [("a.zip", zip()), ("a.tar", tar())] {
            let scene = Scene::archive(name, &bytes, NO_PREFETCHERS).await;
            scene.look_inside().await;
            scene.archive.remote().cached.clear();
            scene.fixture.overwrite_in_mid_response(name);
            assert_eq!(scene.read_whole(MIDDLE).await, Err(Cause::Changed), "{name}");
        }
    });
}

#[test]
fn bytes_that_differ_from_their_index_fail_only_the_members_in_them() {
    run(async {
        for (name, bytes) in [("a.tar", tar()), ("a.tgz", tgz()), ("a.zip", zip())] {
            let scene = Scene::indexed(name, &bytes, &damaged(bytes.clone()), NO_PREFETCHERS).await;
            assert_eq!(scene.read(OTHER, 0..1000).await, Ok(()), "{name}");
            let fault = scene.read(MIDDLE, 0..SIZES[MIDDLE]).await.unwrap_err();
            assert!(fault.cause == Cause::Changed && fault.message.contains("its index"), "{name}: {fault}");
            assert_eq!(scene.read(OTHER, 1000..2000).await, Ok(()), "{name}");
            assert!(scene.archive.finish().await.is_err(), "{name}");
        }
    });
}

#[test]
fn a_damaged_compressed_tar_shows_no_name_and_leaves_no_bytes() {
    run(async {
        let scene = Scene::archive("a.tgz", &damaged(tgz()), "").await;
        assert_eq!(scene.archive.tree().await.err().map(|fault| fault.cause), Some(Cause::Damaged));
        assert!(scene.archive.derived_files().iter().all(|file| file.written_bytes() == 0));
        scene.settle().await;
        let requests = scene.fixture.origin.requests();
        assert_eq!((scene.read_whole(OTHER).await, scene.fixture.origin.requests()), (Err(Cause::Damaged), requests));
    });
}

#[test]
fn a_changed_file_of_a_directory_fails_only_its_own_readers() {
    run(async {
        let scene = Scene::directory(NO_PREFETCHERS).await;
        scene.fixture.origin.put(&format!("d/{MIDDLE}"), vec![0; SIZES[MIDDLE] as usize]);
        assert_eq!(scene.read_whole(MIDDLE).await, Err(Cause::Changed));
        assert_eq!([scene.read_whole(MIDDLE - 1).await, scene.read_whole(MIDDLE + 1).await], [Ok(()); 2]);
    });
}

#[test]
fn what_lies_around_a_scattered_read_is_fetched_and_counted_only_if_locality_is_on_and_all_is_wanted() {
    const SIZE: u64 = 4 << 20;
    run(async {
        for (config, wants_all) in [("prefetchers = ['locality']", true), (NO_PREFETCHERS, true), ("", false)] {
            let (fixture, content) = (Fixture::new(Quirks::default(), config), random_bytes(SIZE, 1));
            let (file, holder) = (PlainFile::new(fixture.serve("f", &content).await), &fixture.holder);
            holder.wants_all.store(wants_all, SeqCst);
            file.read(SIZE / 2..SIZE / 2 + 4096).await.unwrap();
            eventually("the fill ends", || !file.remote().is_filling() && !file.remote().is_busy()).await;
            assert_eq!(file.remote().is_whole(), wants_all);
            assert!(file.read(0..SIZE).await.unwrap() == content);

            let fetched = holder.total(|measurement| match measurement {
                Measurement::Prefetched(Prefetcher::Locality, Stage::Fetch, bytes) => Some(bytes),
                _ => None,
            });
            let used = holder.total(|measurement| match measurement {
                Measurement::PrefetchUsed(Prefetcher::Locality, Stage::Fetch, bytes) => Some(bytes),
                _ => None,
            });
            assert_eq!((fetched > 0, used), (wants_all && config != NO_PREFETCHERS, fetched), "{config}");
        }
    });
}

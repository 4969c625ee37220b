//! A real cache in temporary directories, for tests that need no mount.

use std::sync::Arc;

use super::create::Draft;
use super::{Cache, Disk, Hold, Readers, Record, Resource};
use crate::config::Config;
use crate::resource::{FetchMode, Kind, Namespace};
use crate::worker::{Access, Identity, Piece};

pub struct Fixture {
    pub cache: Arc<Cache>,
    _directory: tempfile::TempDir,
}

pub fn access(uid: u32) -> Access {
    Identity::new(uid, uid, Vec::new(), Default::default()).into()
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn load(config: Config) -> Arc<Cache> {
    let open = |path: &std::path::PathBuf| Disk::lock(path).and_then(|_| Disk::open(path, &config)).unwrap();
    let disks = config.cache_dirs.iter().map(open).collect();
    Cache::load(config, disks, Readers { anonymous: None, trusted: access(own_uid()) }).unwrap()
}

impl Fixture {
    pub fn new(disks: usize, config: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut config: Config = toml::from_str(&format!("min_free = 0\n{config}")).unwrap();
        config.cache_dirs = (0..disks).map(|number| directory.path().join(number.to_string())).collect();
        Self { cache: load(config), _directory: directory }
    }

    /// Loads the same directories, as the next server would.
    pub fn restart(&mut self) {
        self.settle();
        self.cache = load(self.cache.config.clone());
    }

    /// Makes a whole file of `size` bytes, and holds it.
    pub fn add(&self, id: &str, size: u64) -> Hold {
        let record = Record {
            id: id.to_owned(),
            serial: self.cache.next_serial().unwrap(),
            key: format!("key of {id}"),
            namespace: Namespace::Public,
            uid: own_uid(),
            gid: 0,
            url: format!("file:///{id}").parse().unwrap(),
            location: String::new(),
            trusted: false,
            kind: Kind::File,
            pattern: None,
            sha256: None,
            version: Default::default(),
            size,
            ranges: true,
            validated: true,
            directory: false,
            unproven_because: None,
            created: jiff::Timestamp::now(),
            archive: None,
            renamed: None,
        };
        let disk = self.cache.disks.pick(size).unwrap();
        let draft = Draft::start(&self.cache, &disk, &record, own_uid()).unwrap();
        record.write(&disk).unwrap();
        let raw = disk.load_content(id, "raw").unwrap();
        let ((mut file, generation), mut bytes) = (raw.open_empty().unwrap(), vec![0; size as usize]);
        fastrand::Rng::with_seed(size).fill(&mut bytes);
        std::io::Write::write_all(&mut file, &bytes).unwrap();
        raw.adopt(generation, Piece { range: 0..size, crc32: crc32fast::hash(&bytes) }).unwrap();
        draft.account.quota.measure();
        let resource = Resource::new(record, draft.account.clone());
        draft.publish(&self.cache, resource, &access(own_uid()), FetchMode::Demand)
    }

    pub fn hold(&self, resource: &Arc<Resource>) -> Option<Hold> {
        self.cache.hold(resource, &access(own_uid()), FetchMode::Demand)
    }

    /// Waits for the background work of all disks, however slow the machine is.
    pub fn settle(&self) {
        for disk in &self.cache.disks {
            let (done, wait) = std::sync::mpsc::channel::<()>();
            disk.in_background(move |_| drop(done));
            let _ = wait.recv();
            while disk.is_stalled() {
                std::thread::yield_now();
            }
        }
    }

    pub fn trim(&self) {
        self.settle();
        self.cache.trim();
    }

    pub fn ids(&self) -> String {
        self.cache.resources().iter().map(|resource| &*resource.record.id).collect::<Vec<_>>().join(" ")
    }
}

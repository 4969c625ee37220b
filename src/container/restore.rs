//! Taking up the containers that an earlier server left on the disks.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::failures::Failures;
use super::gates::Gates;
use super::record::{self, Record};
use super::share::Shares;
use super::verdict::Outstanding;
use super::{Container, Containers, Entry, Invalidate, Process, migration};
use crate::cache::{Cache, Disk, Hold, Resource, boot_id};
use crate::error::Result;
use crate::resource::FetchMode;
use crate::worker::Access;

impl Containers {
    /// Restores every stored container, with its holds.
    ///
    /// `kernel_remembers` says that this server succeeds another on the same mounts.
    pub fn load(
        cache: Arc<Cache>,
        mount: PathBuf,
        invalidate: Invalidate,
        kernel_remembers: bool,
    ) -> Result<Arc<Self>> {
        let (boot, runtime) = (boot_id()?, Handle::current());
        let containers = Arc::new_cyclic(|itself| Self {
            cache,
            mount,
            boot,
            invalidate,
            runtime,
            all: Mutex::default(),
            apps: Mutex::default(),
            shares: Shares::default(),
            outstanding: Outstanding::default(),
            gates: Gates::default(),
            closed: AtomicBool::new(false),
            itself: itself.clone(),
        });
        for disk in &containers.cache.disks {
            for record in record::load_all(disk, &containers.mount)? {
                containers.restore(record, disk, kernel_remembers);
            }
        }
        // Only now that every hold is back may anything start that could evict.
        let filling: Vec<Arc<Resource>> = containers.all().iter().flat_map(|it| containers.resume(it)).collect();
        for disk in &containers.cache.disks {
            let on_disk = |resource: &&Arc<Resource>| Arc::ptr_eq(&resource.account.disk(), disk);
            let filling: Vec<_> = filling.iter().filter(on_disk).map(Arc::downgrade).collect();
            // Only its journal says whether a resource is whole, and the node need not wait for all those to be read.
            containers
                .runtime
                .spawn_blocking(move || filling.iter().filter_map(Weak::upgrade).for_each(|it| it.touch()));
        }
        Ok(containers)
    }

    fn restore(&self, mut record: Record, disk: &Arc<Disk>, kernel_remembers: bool) {
        if record.boot != self.boot || record.mount != self.mount {
            record.finished = Some(Timestamp::UNIX_EPOCH);
        }
        let root = record.processes().filter(|_| record.foreign_root).find_map(Process::root);
        let access = Access { identity: Arc::new(record.identity.clone()), root: root.map(Arc::new) };
        let holding = record.finished.is_none() || !self.cache.config.debug_delay.is_zero();
        let hold = |id: &str, fetch| self.cache.hold(&self.cache.by_id(id).filter(|_| holding)?, &access, fetch);
        let holds: Vec<Hold> = record.entries.iter().filter_map(|entry| hold(&entry.resource, entry.fetch)).collect();
        migration::import_failures(&mut record, &holds);
        record.retired.retain(|_| kernel_remembers);
        let retired = record.retired.iter().filter_map(|id| hold(id, FetchMode::Lazy)).collect();
        let (app, app_finished, failures) = (record.app_namespace(), record.app_finished, record.failures.clone());
        let claim = self.shares.claim(record.identity.uid, &record.entries);
        let container = Container::new(record, disk.clone(), holds, retired, None);
        if container.is_live() {
            container.state.lock().claim = Some(claim);
            self.apps.lock().join(app.clone(), &container.id);
            self.outstanding.replace(&container, &Failures::default(), &failures);
            if !container.roots.lock().guarded.is_empty() {
                let awaited = container.unchecked().into_iter().filter(|(_, mode)| *mode != FetchMode::Demand);
                awaited.for_each(|(inode, _)| self.gates.close(inode, &container));
            }
        }
        if app_finished {
            self.apps.lock().finish(app);
        }
        if !kernel_remembers {
            self.note_remount(&container);
        }
        self.all.lock().insert(container.id.clone(), container);
    }

    /// Restarts the watch on the container's processes, and returns the resources whose fills may have been under way.
    fn resume(&self, container: &Arc<Container>) -> Vec<Arc<Resource>> {
        let Ok(state) = container.lock_live() else { return Vec::new() };
        if !state.record.watched.is_empty() {
            self.watch(container);
        }
        let if_started = |entry: &Entry| {
            let resource = self.cache.by_id(&entry.resource).filter(|_| entry.fetch != FetchMode::Demand)?;
            (entry.fetch == FetchMode::Background || resource.account.bytes() > 0).then_some(resource)
        };
        state.record.entries.iter().filter_map(if_started).collect()
    }
}

//! The answers that describe the cache. None of them starts a fetch.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::caller::Caller;
use super::protocol::{NamespaceUsage, Usage};
use super::{ResourceView, Service, Status};
use crate::cache::{Member, Resource};
use crate::error::Result;
use crate::resource::{Namespace, redacted};

impl Service {
    pub(super) fn status(&self, caller: &Caller) -> Status {
        let healthy: Vec<_> = self.cache.disks.iter().filter(|disk| !disk.has_failed()).collect();
        let cache_dirs: Vec<_> = healthy.iter().map(|disk| disk.directory.clone()).collect();
        Status {
            pid: std::process::id(),
            supervisor_pid: std::os::unix::process::parent_id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            mount: self.mount.clone(),
            room_bytes: healthy.iter().map(|disk| disk.headroom().try_into().unwrap_or(0)).collect(),
            failed_cache_dirs: self.configured_dirs.iter().filter(|path| !cache_dirs.contains(path)).cloned().collect(),
            cache_dirs,
            cache_bytes: self.cache.bytes(),
            target_bytes: self.cache.config.target_size.0,
            memory_bytes: self.cache.fetcher.workers.memory_in_use(),
            memory_budget_bytes: self.cache.config.memory_bytes(),
            resources: self.cache.count(),
            containers: self.containers.live_count(),
            passthrough: self.passthrough,
            resends: Some(self.resends),
            instance_credentials: self.cache.config.policy().instance_credentials,
            timeout: Some(self.cache.config.timeout),
            retry_for: Some(self.cache.config.retry_for),
            draining: self.containers.is_closed(),
            usage: self.usage(caller),
        }
    }

    pub(super) fn view(&self, resource: &Resource) -> ResourceView {
        let record = &resource.record;
        let (user, app) = match record.namespace.clone() {
            Namespace::Public => (None, None),
            Namespace::Private { user, .. } => (Some(user), None),
            Namespace::Application { user, app, .. } => (Some(user), Some(app)),
        };
        ResourceView {
            id: record.id.clone(),
            uri: redacted(&record.url),
            kind: record.kind,
            visibility: record.namespace.visibility(),
            user,
            app,
            mtime_ms: record.version.mtime_ms(),
            size: record.total_size(),
            sha256: record.sha256.clone(),
            state: resource.state(),
            fetched_bytes: resource.fetched_bytes(),
            disk_bytes: resource.account.bytes(),
            references: resource.account.holders(),
            path: self.mount.join(record.path()),
            error: resource.fault().map(|fault| fault.message),
        }
    }

    pub(super) fn views<'a>(&self, resources: impl Iterator<Item = &'a Arc<Resource>>) -> Vec<ResourceView> {
        resources.map(|resource| self.view(resource)).collect()
    }

    fn usage(&self, caller: &Caller) -> Usage {
        let mut resources = self.cache.resources();
        let mut sums = BTreeMap::<Option<&Namespace>, (usize, u64)>::new();
        for resource in &resources {
            let (count, bytes) =
                sums.entry(Some(&resource.record.namespace).filter(|it| caller.may_enter(it))).or_default();
            *count += 1;
            *bytes += resource.account.bytes();
        }
        let row = |(namespace, (resources, bytes)): (Option<&Namespace>, _)| {
            let namespace = namespace.map_or("others".to_owned(), |it| it.path().display().to_string());
            NamespaceUsage { namespace, resources, bytes }
        };
        let namespaces = sums.into_iter().map(row).collect();
        let (hits, misses) = self.cache.metrics.hits_and_misses();
        let hit_rate = (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64);
        resources.retain(|resource| resource.is_fetching());
        let visible = resources.iter().filter(|resource| caller.may_see(resource));
        let fetches = visible.map(|resource| resource.progress(redacted(&resource.record.url))).collect();
        Usage { namespaces, hits, misses, hit_rate, fetches_in_flight: resources.len(), fetches }
    }

    pub(super) fn metrics(&self) -> Result<String> {
        self.cache.encode_metrics(self.containers.live_count())
    }

    /// Whoever knows a public resource's id can list it through the mount as well.
    pub(super) fn inspect(&self, id: &str, path: &Path, caller: &Caller) -> Result<Member> {
        let resource = self.cache.by_id(id).filter(|resource| caller.may_enter(&resource.record.namespace));
        resource.map_or(Ok(Member::Evicted), |resource| resource.inspect(path))
    }
}

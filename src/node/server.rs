//! The process that serves resources and answers the control socket.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fuser::{INodeNo, Notifier};

use super::link::{self, Handover, Notice, SupervisorLink};
use super::{Settings, caches, reload, start_logging, stop_signals};
use crate::cache::{Cache, Disk, Observer, Readers, Resource, Scrubber};
use crate::container::Containers;
use crate::control::Service;
use crate::error::{Fault, Result};
use crate::fs::{self, Area, Opens, Options, Outcomes, Resources, session};
use crate::worker::{Identity, credential_environment, login_variables, site_variables};
use crate::{users, wire};

/// Long enough that a task's start is over before its resources are flushed.
const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
/// How often each disk is tried for a stall.
const TRIAL_INTERVAL: Duration = Duration::from_millis(250);
/// How often a node that nobody asks looks at what the other nodes of its cache have done.
const NEWS_INTERVAL: Duration = Duration::from_secs(1);
/// How long the upkeep of containers waits for one's checksums. A check that has begun goes on without it.
const CHECK_PATIENCE: Duration = Duration::from_millis(100);

/// Keeps the kernel's caches true when the cache's contents change.
struct KernelCaches {
    supervisor: Arc<SupervisorLink>,
    archives: Notifier,
    containers: Weak<Containers>,
    drops_pages: bool,
}

impl Observer for KernelCaches {
    /// Without `opendir` messages, the kernel keeps listings until it is told.
    fn added(&self, resource: &Resource) {
        for directory in fs::listings_above(&resource.record.namespace) {
            let _ = self.archives.inval_inode(directory, 0, 0);
        }
    }

    fn prune(&self, resource: &Resource) {
        let record = &resource.record;
        if resource.kernel_references.any() {
            let (area, parent) = (Area::of(record), fs::namespace_inode(&record.namespace).0);
            self.supervisor.invalidate(&Notice::Prune { area, parent, name: record.id.clone() });
        }
        self.added(resource);
    }

    fn recall(&self, resource: &Resource, member: u32, fault: &Fault) {
        let (inode, Some(containers)) = (fs::member_inode(resource.record.serial, member).0, self.containers.upgrade())
        else {
            return;
        };
        containers.recall_member(resource, inode, fault);
        match self.drops_pages {
            true => {
                self.supervisor.invalidate(&Notice::DropPages { area: Area::of(&resource.record), inode, range: 0..0 })
            }
            false => self.prune(resource),
        }
        // Others may have found the member while its pages were still there.
        containers.recall_member(resource, inode, fault);
    }

    fn recall_readers(&self, resource: &Resource, node: Option<u32>, fault: &Fault) {
        let Some(containers) = self.containers.upgrade() else { return };
        match node {
            Some(node) => containers.recall_member(resource, fs::member_inode(resource.record.serial, node).0, fault),
            None => containers.recall_all(resource, fault),
        }
    }

    fn drop_pages(&self, resource: &Resource, nodes: u32) {
        for node in (0..nodes).filter(|_| self.drops_pages) {
            let (area, inode) = (Area::of(&resource.record), fs::member_inode(resource.record.serial, node).0);
            self.supervisor.invalidate(&Notice::DropPages { area, inode, range: 0..0 });
        }
        self.prune(resource);
    }
}

pub fn serve() -> Result<()> {
    crate::sys::fix_allocator_limits();
    let link = wire::parent_link()?;
    let (handover, descriptors): (Handover, _) = wire::receive(&link)?;
    let supervisor = Arc::new(SupervisorLink(link.into()));
    rustix::process::umask(0o077.into());
    stop_signals().thread_block().map_err(Fault::other)?;
    // A thread that panics may leave a reader unanswered; a fresh server answers it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let _context = runtime.enter();
    let started = start(handover, descriptors, &supervisor);
    supervisor.tell(&Notice::Started(started.as_ref().map(drop).map_err(Clone::clone)), &[]);
    let Ok(service) = started else { std::process::exit(1) };
    stop_signals().wait().map_err(Fault::other)?;
    (service.leave)(None);
    Ok(())
}

fn start(handover: Handover, mut descriptors: Vec<OwnedFd>, supervisor: &Arc<SupervisorLink>) -> Result<Arc<Service>> {
    let Handover { spec, kernel_init, successor, refuse_resent, drops_pages, keeps_requests, losses } = handover;
    let mut settings: Settings = serde_json::from_value(spec.settings.clone()).map_err(Fault::other)?;
    settings.config.is_personal = !settings.is_shared();
    start_logging(&settings.config);
    let [archive_requests, file_requests] = [(); 2].map(|()| descriptors.pop_if(|_| keeps_requests));
    let locks = descriptors.split_off(descriptors.len().min(5));
    let [listener, files, archives, ledger, lifeline] =
        <[OwnedFd; 5]>::try_from(descriptors).map_err(|_| Fault::other("the supervisor sent too few descriptors"))?;
    let locks = Arc::new(locks);
    let kept = locks.clone();
    std::thread::spawn(move || {
        let _ = (File::from(lifeline).read(&mut [0]), &kept);
        std::process::exit(1);
    });

    let (config, shared) = (&settings.config, settings.is_shared());
    let (service_uids, readers) = accounts(&settings)?;
    let disks: Vec<Disk> = caches::reopen(&settings, &locks).flatten().filter(Disk::check).collect();
    let cache = Cache::load(config.clone(), disks, readers)?;
    if successor {
        cache.resources().iter().for_each(|it| it.kernel_references.inherit());
    }
    let opens = Opens::load(ledger.into(), &cache)?;
    let link = supervisor.clone();
    let invalidate =
        move |id: &str, keep_root| link.invalidate(&Notice::InvalidateContainer { id: id.into(), keep_root });
    let containers = Containers::load(cache.clone(), settings.directory.clone(), Box::new(invalidate), successor)?;
    for (id, fault) in losses {
        containers.get(&id).inspect(|container| container.note_loss(fault));
    }
    cache.release_inherited_holds()?;

    let (link, flushed, saved) = (supervisor.clone(), cache.clone(), containers.clone());
    let leave = move |client: Option<&UnixStream>| {
        link.tell(&Notice::Leaving, client.map(AsFd::as_fd).as_slice());
        saved.save_losses();
        flushed.disks.iter().filter(|disk| !disk.is_stalled()).for_each(|disk| flushed.commit(disk, true));
        flushed.fetcher.workers.exit_with_them();
    };
    let (link, restored, saved) = (supervisor.clone(), cache.clone(), containers.clone());
    let link_version = link::version(keeps_requests, &settings);
    let reload = move |binary, client: &UnixStream| {
        saved.save_losses();
        restored.disks.iter().for_each(|disk| restored.restore_records(disk));
        let Err(fault) = reload::hand_over(&link, &spec, link_version, binary, client);
        fault.during("Cannot reload")
    };
    let service = Arc::new(Service {
        cache: cache.clone(),
        containers: containers.clone(),
        mount: settings.directory.clone(),
        configured_dirs: [&config.cache_dirs[..], &settings.unusable_dirs].concat(),
        shared,
        passthrough: kernel_init.has_passthrough(),
        resends: keeps_requests || kernel_init.has_resend(),
        service_uids,
        runtime: tokio::runtime::Handle::current(),
        leave: Box::new(leave),
        reload: Box::new(reload),
        admission: Default::default(),
        pending_fetches: Default::default(),
    });
    let link = supervisor.clone();
    let drop_pages = move |area, INodeNo(inode), range: Range<u64>| {
        if drops_pages {
            link.tell(&Notice::DropPages { area, inode, range }, &[]);
        }
    };
    let outcomes = Outcomes::new(cache.clone(), containers.clone(), Box::new(drop_pages));
    let (passthrough, can_skip_opendir) = (kernel_init.has_passthrough(), kernel_init.can_skip_opendir());
    let options = Options { shared, passthrough, can_skip_opendir, refuse_resent };
    let serve = |area, device, in_flight, opens| {
        let filesystem =
            Resources::new(area, settings.directory.clone(), cache.clone(), outcomes.clone(), opens, options);
        let service = service.clone();
        session::serve(filesystem, area, shared, device, in_flight, kernel_init, move |_| (service.leave)(None))
    };
    serve(Area::Files, files, file_requests, Some(opens))?;
    let archives = serve(Area::Archives, archives, archive_requests, None)?;
    let (supervisor, containers) = (supervisor.clone(), Arc::downgrade(&containers));
    let _ = cache.observer.set(Box::new(KernelCaches { supervisor, archives, containers, drops_pages }));

    service.containers.clean_up();
    service.clone().listen(UnixListener::from(listener))?;
    start_upkeep(&service, &settings)?;
    tracing::info!(directory = &*settings.directory.to_string_lossy(), resources = cache.count(), "serving");
    Ok(service)
}

/// The config's service users, and those who read public sources.
pub(super) fn accounts(settings: &Settings) -> Result<(Vec<u32>, Readers)> {
    let service_uids = settings.config.service_users.iter().map(|name| Ok(users::find(name)?.uid));
    Ok((service_uids.collect::<Result<_>>()?, readers(settings)?))
}

fn readers(settings: &Settings) -> Result<Readers> {
    let mut environment = credential_environment();
    environment.extend(site_variables());
    environment.extend(login_variables(["s3", "az"]));
    let for_registries = login_variables(settings.config.public_prefixes.iter().map(url::Url::scheme));
    if !settings.is_shared() {
        environment.extend(for_registries);
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        return Ok(Readers { anonymous: None, trusted: Identity::new(uid, gid, Vec::new(), environment).into() });
    }
    let account = match &settings.config.fetch_user {
        Some(name) => users::find(name)?,
        None => users::find("sidefs").or_else(|_| users::find("nobody"))?,
    };
    if account.uid == 0 {
        return Err(Fault::other("`fetch_user` must not be root"));
    }
    environment.insert("HOME".to_owned(), account.home.to_string_lossy().into_owned());
    let with_logins = environment.clone().into_iter().chain(for_registries).collect();
    let trusted = Identity::new(account.uid, account.gid, account.groups, with_logins).into_fetch_user().into();
    // What the node's own login can read is not thereby public.
    let logins = ["HOME", "NETRC", "HADOOP_TOKEN_FILE_LOCATION", "HADOOP_USER_NAME"];
    environment.retain(|name, _| !logins.contains(&name.as_str()));
    let mut anonymous = Identity::new(account.uid, account.gid, Vec::new(), environment).into_fetch_user();
    anonymous.anonymous = true;
    Ok(Readers { anonymous: Some(anonymous.into()), trusted })
}

fn start_upkeep(service: &Arc<Service>, settings: &Settings) -> Result<()> {
    let every = |name: &str, interval: Duration, task: Box<dyn Fn(&Service) + Send>| {
        let service = service.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _context = service.runtime.enter();
            loop {
                std::thread::sleep(interval);
                task(&service);
            }
        })
    };
    // Each disk has its own threads, since they hang when it does.
    for disk in &service.cache.disks {
        let [tried, committed, maintained] = [disk; 3].map(Arc::clone);
        let commit = move |service: &Service| {
            service.cache.restore_records(&committed);
            service.cache.commit(&committed, false);
        };
        let watch = move |_: &Service| {
            tried.await_thaw();
            tried.refresh_space();
        };
        let maintain = move |service: &Service| service.cache.maintain_disk(&maintained);
        every("watch-disk", TRIAL_INTERVAL, Box::new(watch))?;
        every("commit", COMMIT_INTERVAL, Box::new(commit))?;
        every("maintain-disk", settings.config.clean_interval, Box::new(maintain))?;
        if !settings.config.scrub_interval.is_zero() {
            let (service, disk) = (service.clone(), disk.clone());
            std::thread::Builder::new().name("scrub".into()).spawn(move || {
                let _context = service.runtime.enter();
                Scrubber::serve(service.cache.clone(), disk);
            })?;
        }
    }
    every("maintain-cache", settings.config.clean_interval, Box::new(|service| service.cache.maintain()))?;
    if !settings.seats.is_empty() {
        every("read-news", NEWS_INTERVAL, Box::new(|service| service.cache.read_news()))?;
    }
    let idle_exit = settings.personal.then_some(settings.config.idle_exit);
    let watch_containers = move |service: &Service| {
        // A replaced archive goes once the members that were read from it have been checked.
        for container in service.containers.clean_up() {
            let check = fs::check_members(&service.cache, &service.containers, &container, false);
            let _ = service.runtime.block_on(tokio::time::timeout(CHECK_PATIENCE, check));
        }
        if idle_exit.is_some_and(|limit| service.idle_time() >= limit) {
            if service.containers.set_closed(true) == 0 {
                (service.leave)(None);
            }
            service.containers.set_closed(false);
        }
    };
    every("containers", settings.config.clean_interval.min(Duration::from_secs(1)), Box::new(watch_containers))?;
    Ok(())
}

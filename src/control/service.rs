//! What the server does for each request.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::runtime::Handle;

use super::admission::Admission;
use super::caller::Caller;
use super::pending::PendingFetches;
use super::{Checksums, Owner, Request, ResourceView, Unmount};
use crate::cache::{Cache, Requester};
use crate::container::{self, Bound, Container, Containers, Job, Leftovers, Plan, Problem, Process};
use crate::error::{Cause, Fault, Result};
use crate::resource::{FetchMode, Namespace, redacted};
use crate::{fs, text, users};

const MAX_CONTAINERS_PER_USER: usize = 20_000;

/// Ends the node. The connection, if any, stays open until it is gone.
pub type Leave = Box<dyn Fn(Option<&UnixStream>) + Send + Sync>;

/// Hands the node and the connection over to a new server. It returns only if that is refused.
pub type Reload = Box<dyn Fn(Option<PathBuf>, &UnixStream) -> Fault + Send + Sync>;

pub struct Service {
    pub cache: Arc<Cache>,
    pub containers: Arc<Containers>,
    pub mount: PathBuf,
    /// The cache directories, with those that could not be used from the start.
    pub configured_dirs: Vec<PathBuf>,
    pub shared: bool,
    pub passthrough: bool,
    pub resends: bool,
    pub service_uids: Vec<u32>,
    pub runtime: Handle,
    pub leave: Leave,
    pub reload: Reload,
    pub admission: Admission,
    pub pending_fetches: PendingFetches,
}

type Answer = (Box<RawValue>, Option<OwnedFd>);

fn plain(value: impl Serialize) -> Result<Answer> {
    with_descriptor((value, None))
}

fn with_descriptor((value, descriptor): (impl Serialize, Option<OwnedFd>)) -> Result<Answer> {
    Ok((serde_json::value::to_raw_value(&value).map_err(Fault::other)?, descriptor))
}

impl Service {
    /// How long the node has had neither requests nor live containers. It must be asked regularly to notice the latter.
    pub fn idle_time(&self) -> Duration {
        if self.containers.live_count() > 0 {
            self.admission.mark_active();
        }
        self.admission.idle_time()
    }

    /// Holds a job's resources, and meanwhile lets the caller ask how far its fetches have come.
    fn bind(&self, job: &Job, requester: &Requester, caller: &Caller, connection: &UnixStream) -> Result<Bound> {
        self.pending_fetches.add(caller, &requester.awaited);
        self.wait(connection, container::bind(&self.cache, job, requester))
    }

    /// Finds a container. Another user's is reported as missing, so that nobody learns which ids others use.
    fn container(&self, id: &str, caller: &Caller) -> Result<Arc<Container>> {
        let container = self.containers.get(id).filter(|container| caller.may_manage(container));
        container.ok_or_else(|| {
            Cause::Missing.fault(format!("There is no container `{id}`")).hint("See `sidefs container list`")
        })
    }

    pub(super) fn answer(&self, request: Request, caller: &Caller, connection: &UnixStream) -> Result<Answer> {
        let containers = &self.containers;
        self.cache.read_news();
        if matches!(request, Request::Status | Request::Metrics | Request::Resources) {
            self.cache.look_at_peers_holds();
        }
        let visible = || containers.all().into_iter().filter(|container| caller.may_manage(container));
        match request {
            Request::Create { id, token, job, owner, link_into, watch } => {
                let (maker, own_app) = (caller.process(), owner.app.is_none());
                let plan = Plan { id, token, creator: caller.uid, own_app, link_into, maker, watch };
                plain(containers.view(&*self.create(plan, &job, owner, caller, connection)?))
            }
            Request::Adopt { id } => {
                let container = self.container(&id, caller)?;
                plain(Process::find(caller.pid).map_or(Ok(()), |task| container.adopt(task))?)
            }
            Request::Guard { id, task } => {
                let task = caller.ancestor(task)?;
                containers.guard(&*self.container(&id, caller)?, task)?;
                plain(task)
            }
            Request::AwaitFailure { id, task } => {
                plain(self.await_failure(&*self.container(&id, caller)?, task, connection)?)
            }
            Request::Rebind { id, job, owner, link_into, leftovers } => {
                let container = self.container(&id, caller)?;
                let user = (container.uid != caller.uid).then(|| container.uid.to_string());
                let requester = caller.requester(Owner { user, ..owner }, &container.app())?;
                containers.check_leftovers(&container, leftovers)?;
                let bound = self.bind(&job, &requester, caller, connection)?;
                // An old entry stays held if one of its members is still unchecked after this.
                self.wait(connection, fs::check_members(&self.cache, containers, &container, false).map(Ok))?;
                let ending = containers.rebind(&container, &requester, bound, link_into, leftovers)?;
                self.cache.trim();
                with_descriptor(ending)
            }
            Request::End { id, token, leftovers } => {
                let container = self.container(&id, caller)?;
                if token.is_some_and(|token| !container.has_token(&token)) {
                    return Err(Cause::Missing.fault(format!("The container `{id}` has been replaced by another")));
                }
                with_descriptor(containers.end(&container, leftovers)?)
            }
            Request::Leftovers { id } => plain(containers.leftovers_of(&*self.container(&id, caller)?)?),
            Request::View { id, checksums } => {
                let container = self.container(&id, caller)?;
                let mut obstacles = Vec::new();
                if checksums != Checksums::Skip {
                    let check = fs::check_members(&self.cache, containers, &container, checksums == Checksums::Fetch);
                    obstacles = self.wait(connection, check.map(Ok))?;
                }
                let mut view = containers.view(&container);
                view.problems.extend(obstacles);
                plain(view)
            }
            Request::Views => {
                plain(visible().filter(|it| it.is_live()).map(|it| containers.view(&it)).collect::<Vec<_>>())
            }
            Request::Containers => plain(visible().map(|container| containers.summary(&container)).collect::<Vec<_>>()),
            Request::Pin { job, owner, checksum } => {
                let requester = caller.requester(owner, "manifest")?;
                self.pending_fetches.add(caller, &requester.awaited);
                plain(self.wait(connection, container::pin(&self.cache, &job, &requester, checksum))?)
            }
            Request::Prefetch { job, owner } => plain(self.prefetch(job, owner, caller, connection)?),
            Request::FinishApp { app, user } => plain(self.finish_app(&app, user.as_deref(), caller)?),
            Request::Progress { container: Some(id) } => plain(containers.awaited(&*self.container(&id, caller)?)),
            Request::Progress { container: None } => plain(self.pending_fetches.progress(caller)),
            Request::Locate { path, name } => {
                let live = visible().filter(|container| container.is_live());
                plain(containers.locate(&path, name.as_deref(), live, (caller.uid, caller.is_administrator)))
            }
            Request::Inspect { resource, path } => plain(self.inspect(&resource, &path, caller)?),
            Request::RecordReads { id } => plain(containers.record_reads(&*self.container(&id, caller)?)?),
            Request::Metrics => plain(self.metrics()?),
            Request::Status => plain(self.status(caller)),
            Request::StalledDisks => plain(self.cache.disks.find_stalled()?),
            Request::Resources => plain(self.views(self.cache.resources().iter().filter(|it| caller.may_see(it)))),
            Request::Evict { ids } => plain(self.evict(&ids, caller)?),
            Request::Clean => plain(self.clean(caller)),
            Request::Verify => plain(self.verify(caller)?),
            Request::MakeRoom { directory, bytes } => {
                caller.require_administrator("make room")?;
                let disks = self.cache.disks.iter().filter(|disk| disk.directory == directory);
                disks.for_each(|disk| self.cache.free(disk, bytes, ""));
                plain(())
            }
            Request::StopTasks { id, fault } => {
                caller.require_administrator("stop tasks")?;
                plain(containers.stop_tasks(&*self.container(&id, caller)?, fault))
            }
            Request::NoteLoss { id, fault } => {
                caller.require_administrator("note a loss")?;
                self.container(&id, caller)?.note_loss(fault);
                plain(())
            }
            Request::Reload { binary } => {
                caller.require_administrator("reload it")?;
                Err((self.reload)(binary, connection))
            }
            Request::Unmount(how) => plain(self.prepare_to_leave(how, caller, connection)?),
        }
    }

    fn create(
        &self,
        plan: Plan,
        job: &Job,
        owner: Owner,
        caller: &Caller,
        connection: &UnixStream,
    ) -> Result<Arc<Container>> {
        if let Some(container) = self.containers.already_made(&plan)? {
            return Ok(container);
        }
        let requester = caller.requester(owner, &plan.id)?;
        if self.containers.count_of(requester.access.identity.uid, MAX_CONTAINERS_PER_USER) >= MAX_CONTAINERS_PER_USER {
            return Err(Fault::other(format!("A user may have at most {MAX_CONTAINERS_PER_USER} containers")));
        }
        let bound = self.bind(job, &requester, caller, connection)?;
        let container = self.containers.create(plan, &requester, bound)?;
        self.cache.trim();
        Ok(container)
    }

    fn await_failure(&self, container: &Container, task: Process, connection: &UnixStream) -> Result<Vec<Problem>> {
        let mut changes = container.changes();
        loop {
            let problems = self.containers.problems_of(container, task)?;
            if !problems.is_empty() {
                return Ok(problems);
            }
            self.wait(connection, async { changes.changed().await.map_err(Fault::other) })?;
        }
    }

    fn prefetch(
        &self,
        mut job: Job,
        owner: Owner,
        caller: &Caller,
        connection: &UnixStream,
    ) -> Result<Vec<ResourceView>> {
        job.declarations.iter_mut().for_each(|declaration| declaration.fetch = FetchMode::Eager);
        let requester = caller.requester(owner, "prefetch")?;
        let bound = self.bind(&job, &requester, caller, connection)?;
        let mut views = self.views(bound.holds.iter().map(|hold| &hold.resource));
        // A copy found by its digest came from a URI that is not the caller's to see.
        views.iter_mut().zip(&bound.entries).for_each(|(view, entry)| view.uri = redacted(&entry.uri.url));
        drop(bound);
        self.cache.trim();
        Ok(views)
    }

    /// Without `user`, the name means the caller's own application, or else the only one that they may finish.
    fn finish_app(&self, name: &str, user: Option<&str>, caller: &Caller) -> Result<()> {
        let wanted = caller.acting_for(user)?.map_or(caller.uid, |account| account.uid);
        let mut apps = self.containers.apps_named(name);
        apps.retain(|app| app.owner().is_some_and(|uid| caller.may_finish_apps_of(uid)));
        if user.is_some() || apps.iter().any(|app| app.owner() == Some(wanted)) {
            apps.retain(|app| app.owner() == Some(wanted));
        }
        if apps.len() > 1 {
            let owners: Vec<String> = apps.iter().filter_map(Namespace::owner).map(users::name_of).collect();
            return Err(Fault::other(format!("Several users have an application `{name}`: {}", owners.join(", ")))
                .hint("Name one with `--user`"));
        }
        apps.iter().for_each(|app| self.containers.finish_app(app));
        Ok(())
    }

    fn prepare_to_leave(&self, how: Unmount, caller: &Caller, connection: &UnixStream) -> Result<()> {
        caller.require_administrator("unmount it")?;
        let live = self.containers.set_closed(true);
        let drained = async {
            while self.containers.live_count() > 0 {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            // Whoever ended the last container may still be waiting for the answer.
            let deadline = Instant::now() + Duration::from_secs(1);
            while self.admission.open_connections() > 1 && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            Ok(())
        };
        let ready = match how {
            Unmount::IfIdle if live > 0 => {
                Err(Fault::other(format!("The node has {}", text::count(live, "container")))
                    .hint("Wait for them with `--drain`, or end them with `--force`"))
            }
            Unmount::IfIdle | Unmount::Drain => self.wait(connection, drained),
            Unmount::Force => {
                self.containers
                    .all()
                    .iter()
                    .for_each(|container| drop(self.containers.end(container, Leftovers::Keep)));
                Ok(())
            }
        };
        ready.inspect_err(|_| {
            self.containers.set_closed(false);
        })
    }
}

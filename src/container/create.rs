//! Making a container, once its entries are bound.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::failures::Failures;
use super::record::Record;
use super::{Bound, Container, Containers, Leftovers, LinkInto, Process, workdir};
use crate::cache::Requester;
use crate::error::{Cause, During, Fault, Result};
use crate::resource::name;

/// What a new container is, apart from its entries.
pub struct Plan {
    pub id: String,
    /// Tells a repeated request from a second container with the same id.
    pub token: String,
    pub creator: u32,
    /// No application was named, so it is its own.
    pub own_app: bool,
    pub link_into: Option<LinkInto>,
    /// The process that asks.
    pub maker: Option<Process>,
    /// The container ends when its maker, and the task that it starts, have.
    pub watch: bool,
}

impl Containers {
    /// The container that an earlier try of this very request made, if any. Fails if the id is taken.
    pub fn already_made(&self, plan: &Plan) -> Result<Option<Arc<Container>>> {
        name::check_id("container", &plan.id)?;
        let Some(existing) = self.get(&plan.id) else { return Ok(None) };
        if existing.creator == plan.creator && existing.state.lock().record.token == plan.token {
            return Ok(Some(existing));
        }
        if !existing.is_live() && existing.creator == plan.creator && self.end(&existing, Leftovers::Refuse).is_ok() {
            return Ok(None);
        }
        Err(taken(&plan.id))
    }

    pub fn create(&self, plan: Plan, requester: &Requester, bound: Bound) -> Result<Arc<Container>> {
        let Bound { entries, holds, user_classpath_first } = bound;
        let mut record = Record {
            id: plan.id,
            token: plan.token,
            creator: plan.creator,
            identity: (*requester.access.identity).clone(),
            foreign_root: requester.access.root.is_some(),
            user: requester.user.clone(),
            app: requester.app.clone(),
            app_finished: plan.own_app,
            entries,
            retired: Vec::new(),
            user_classpath_first,
            link_into: plan.link_into,
            watched: plan.maker.filter(|maker| plan.watch && *maker != Process::UNSEEN).into_iter().collect(),
            boot: self.boot.clone(),
            mount: self.mount.clone(),
            bound: Timestamp::now(),
            finished: None,
            discard: false,
            maker: plan.maker,
            guarded: Vec::new(),
            failures: Failures::default(),
            unchecked: Default::default(),
            loss: None,
        };
        record.app_finished |= self.apps.lock().has_finished(&record.app_namespace());
        let claim = self.shares.claim(record.identity.uid, &record.entries);
        let draft = self.cache.on_some_disk(0, |disk| {
            claim.check(&self.cache, disk)?;
            Ok((workdir::Draft::build(disk, &record)?, disk.clone()))
        });
        let (draft, disk) = draft.during(|| "Cannot make the working directory")?;
        let container = Container::new(record, disk, holds, Vec::new(), Some(Instant::now()));
        let mut state = container.state.lock();
        state.claim = Some(claim);
        {
            let mut all = self.all.lock();
            if self.is_closed() {
                return Err(Cause::Transient.fault("The node is being unmounted, and takes no new containers"));
            }
            match all.entry(container.id.clone()) {
                std::collections::btree_map::Entry::Occupied(_) => return Err(taken(&container.id)),
                std::collections::btree_map::Entry::Vacant(place) => place.insert(container.clone()),
            };
        }
        // Another version of sidefs may have left a container of this id, which is not to be overwritten.
        if container.directory().exists() {
            self.all.lock().remove(&container.id);
            return Err(taken(&container.id));
        }
        let published = state.record.save(&container.disk).and_then(|()| draft.publish(&container.directory()));
        if let Err(fault) = published {
            state.record.delete(&container.disk);
            self.all.lock().remove(&container.id);
            return Err(fault.during("Cannot make the working directory"));
        }
        self.apps.lock().join(state.record.app_namespace(), &container.id);
        drop(state);
        self.watch(&container);
        Ok(container)
    }

    /// Ends a container whose `run` was killed, once its task has exited too.
    pub(super) fn watch(&self, container: &Arc<Container>) {
        let (containers, container) = (self.itself.clone(), Arc::downgrade(container));
        self.runtime.spawn(async move {
            let watched = |index: usize| container.upgrade()?.state.lock().record.watched.get(index).copied();
            let Some(runner) = tokio::task::block_in_place(|| watched(0)) else { return };
            runner.exited().await;
            if let Some(task) = tokio::task::block_in_place(|| watched(1)) {
                task.exited().await;
            }
            if let Some((containers, container)) =
                containers.upgrade().zip(container.upgrade().filter(|it| it.is_live()))
            {
                tokio::task::spawn_blocking(move || containers.end(&container, Leftovers::Keep).map(drop));
            }
        });
    }
}

/// The refusal of an id that is in use.
pub fn taken(id: &str) -> Fault {
    Fault::other(format!("A container `{id}` already exists"))
        .hint(format!("Choose another id, or remove it with `sidefs container remove {id}`"))
}

//! Turns a job's declarations into entries with held resources.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::sync::Arc;
use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Entry;
use crate::cache::{Cache, Hold, Requester, link_siblings};
use crate::error::{During, Fault, Result};
use crate::resource::{Declaration, FetchMode, Limits, name};

const MAX_ENTRIES: usize = 20_000;
const PARALLEL_CHECKS: usize = 128;
const PARALLEL_FETCHES: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub declarations: Vec<Declaration>,
    pub limits: Limits,
    pub user_classpath_first: bool,
}

/// Entries, each with its hold.
pub struct Bound {
    pub entries: Vec<Entry>,
    pub holds: Vec<Hold>,
    pub user_classpath_first: bool,
}

fn cannot_use(declaration: &Declaration) -> String {
    format!("Cannot use `{}`", declaration.uri)
}

/// Expands wildcards, drops harmless repeats and refuses names that clash.
async fn named(cache: &Cache, job: &Job, requester: &Requester) -> Result<Vec<(String, Declaration)>> {
    let too_many =
        || Fault::other(format!("A job may have at most {MAX_ENTRIES} entries")).hint("Ship them as an archive");
    if job.declarations.len() > MAX_ENTRIES {
        return Err(too_many());
    }
    job.declarations.iter().try_for_each(Declaration::check)?;
    let (mut entries, mut positions) = (Vec::<(String, Declaration)>::new(), HashMap::new());
    for declared in &job.declarations {
        for declaration in cache.expand(declared.clone(), requester).await.during(|| cannot_use(declared))? {
            match positions.entry(declaration.entry_name()?) {
                Slot::Vacant(_) if entries.len() == MAX_ENTRIES => return Err(too_many()),
                Slot::Vacant(slot) => {
                    entries.push((slot.key().clone(), declaration));
                    slot.insert(entries.len() - 1);
                }
                Slot::Occupied(slot) => entries[*slot.get()].1.merge(declaration, slot.key())?,
            }
        }
    }
    for (name, declaration) in &entries {
        if let Some((parent, other)) = name::parents(name).find_map(|it| positions.get(it)).map(|at| &entries[*at]) {
            let (inner, outer) = (&declaration.uri, &other.uri);
            return Err(Fault::other(format!(
                "`{name}` (from `{inner}`) would lie inside the entry `{parent}` (from `{outer}`)"
            )));
        }
    }
    Ok(entries)
}

/// Checks every entry with its source, and fetches what must be there before the task starts.
pub async fn bind(cache: &Arc<Cache>, job: &Job, requester: &Requester) -> Result<Bound> {
    let started = Instant::now();
    let named = named(cache, job, requester).await?;
    // One source under two names is one resource, also if it has no version to be recognised by.
    let nameless = |it: &Declaration| Declaration {
        name: None,
        classpath: false,
        fetch: FetchMode::Lazy,
        has_default_fetch: false,
        ..it.clone()
    };
    let mut first_use = HashMap::new();
    let firsts: Vec<usize> =
        (0..).zip(&named).map(|(at, (_, it))| *first_use.entry(nameless(it)).or_insert(at)).collect();
    let acquire = |at: usize| {
        let (declaration, is_first) = (&named[at].1, firsts[at] == at);
        async move {
            if !is_first {
                return Ok(None);
            }
            cache.acquire(declaration, requester).await.map(Some).during(|| cannot_use(declaration))
        }
    };
    let acquired: Vec<Option<Hold>> =
        stream::iter(0..named.len()).map(acquire).buffered(PARALLEL_CHECKS).try_collect().await?;

    let (mut entries, mut holds) = (Vec::new(), Vec::<Hold>::new());
    for (((name, declaration), hold), first) in named.into_iter().zip(acquired).zip(firsts) {
        let fetch =
            declaration.fetch_mode(hold.as_ref().unwrap_or_else(|| &holds[first]).resource.record.divisible_bytes());
        let Declaration { uri, kind, classpath, .. } = declaration;
        let hold = hold.or_else(|| cache.hold(&holds[first].resource, &requester.access, fetch));
        let hold = hold.ok_or_else(|| Fault::other("a held resource was evicted"))?;
        let record = &hold.resource.record;
        let (resource, path) = (record.id.clone(), record.path());
        let private_because = holds.get(first).unwrap_or(&hold).private_because.clone();
        entries.push(Entry { name, uri, kind, fetch, classpath, resource, path, private_because });
        holds.push(hold);
    }
    let pairs = || entries.iter().zip(&holds);
    if !job.limits.is_unlimited() {
        let mut files = Vec::new();
        for (entry, hold) in pairs() {
            files.extend(hold.resource.file_sizes().await?.into_iter().map(|size| (entry.name.as_str(), size)));
        }
        job.limits.check(&files)?;
    }
    let is_wanted_whole = |entry: &Entry| !matches!(entry.fetch, FetchMode::Demand | FetchMode::Opened);
    cache.check_room(pairs().filter(|(entry, _)| is_wanted_whole(entry)).map(|(_, hold)| hold))?;
    pairs().filter(|(entry, _)| entry.fetch == FetchMode::Background).for_each(|(_, hold)| hold.resource.touch());
    link_siblings(pairs().filter(|(entry, _)| entry.fetch == FetchMode::Lazy).map(|(_, hold)| hold));
    for (_, hold) in pairs().filter(|(entry, _)| entry.fetch == FetchMode::Lazy) {
        hold.resource.wait_until_looks_show().await;
    }
    for (_, hold) in pairs().filter(|(entry, _)| entry.fetch == FetchMode::Opened) {
        hold.resource.resume_at_next_look().await;
    }
    for (entry, hold) in pairs().filter(|(entry, _)| is_wanted_whole(entry)) {
        hold.resource.check_shown_names().await.during(|| entry.failed_to_fetch())?;
    }
    let eager = pairs().filter(|(entry, _)| entry.fetch == FetchMode::Eager);
    let finish = |(entry, hold): (&Entry, &Hold)| {
        let (resource, action) = (hold.resource.clone(), entry.failed_to_fetch());
        if !resource.is_whole() {
            requester.awaited.add(entry.name.clone(), resource.clone());
        }
        async move { resource.finish().await.during(|| action) }
    };
    stream::iter(eager.map(finish).collect::<Vec<_>>()).buffer_unordered(PARALLEL_FETCHES).try_collect::<()>().await?;
    cache.metrics.localized(started.elapsed());
    Ok(Bound { entries, holds, user_classpath_first: job.user_classpath_first })
}

/// The job's declarations with their present versions and visibilities.
pub async fn pin(cache: &Cache, job: &Job, requester: &Requester, checksum: bool) -> Result<Vec<Declaration>> {
    let named = named(cache, job, requester).await?;
    let pin = |at: usize| {
        let declaration = &named[at].1;
        async move { cache.pin(declaration, requester, checksum).await.during(|| cannot_use(declaration)) }
    };
    let pinned: Vec<_> = stream::iter(0..named.len()).map(pin).buffered(PARALLEL_FETCHES).try_collect().await?;
    let sizes =
        named.iter().zip(&pinned).flat_map(|((name, _), (_, sizes))| sizes.iter().map(|size| (name.as_str(), *size)));
    job.limits.check(&sizes.collect::<Vec<_>>())?;
    Ok(pinned.into_iter().map(|(declaration, _)| declaration).collect())
}

impl Entry {
    pub(super) fn failed_to_fetch(&self) -> String {
        format!("Failed to fetch `{}` from `{}`", self.name, self.uri)
    }
}

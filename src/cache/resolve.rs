//! From a declaration to a held resource: checking the source, choosing the namespace, finding or making the copy.

use std::sync::Arc;

use sha2::Digest;
use url::Url;

use super::account::Account;
use super::resource::write_listing;
use super::{Cache, Hold, Record, Resource, record};
use crate::error::{Cause, Fault, Result};
use crate::fetch::{Extents, Reservation, Sponsor, retrying};
use crate::resource::{Declaration, Namespace, Pin, Uri, Visibility, check_digest, child_url, decode_path};
use crate::source::Probe;
use crate::text;
use crate::worker::{Access, Call, Event, Job, Outcome, Question};

pub struct Requester {
    pub access: Access,
    pub user: String,
    pub app: String,
}

impl Requester {
    fn namespace(&self, visibility: Visibility) -> Namespace {
        let (uid, user) = (self.access.identity.uid, self.user.clone());
        match visibility {
            Visibility::Public => Namespace::Public,
            Visibility::Private => Namespace::Private { uid, user },
            Visibility::Application => Namespace::Application { uid, user, app: self.app.clone() },
        }
    }
}

/// A source as it is now, and who may share it.
struct Checked {
    probe: Probe,
    namespace: Namespace,
    unproven_because: Option<String>,
}

fn key(declaration: &Declaration, namespace: &Namespace, probe: &Probe) -> Result<String> {
    let Declaration { uri, kind, pattern, pin, .. } = declaration;
    text::fingerprint(&(namespace, &uri.url, kind, pattern, &pin.sha256, &probe.version))
}

impl Cache {
    pub async fn acquire(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Hold> {
        let hold = match self.find_pinned(declaration, requester) {
            Some(hold) => hold,
            None => self.find_or_create(declaration, requester, self.check(declaration, requester).await?).await?,
        };
        if hold.resource.record.url == declaration.uri.url {
            hold.resource.note_declarer(requester.access.identity.uid);
        }
        Ok(hold)
    }

    /// The declaration with its version and visibility filled in, and the sizes of its files.
    pub async fn pin(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        checksum: bool,
    ) -> Result<(Declaration, Vec<u64>)> {
        let Checked { probe, namespace, .. } = self.check(declaration, requester).await?;
        let mut sha256 = declaration.pin.sha256.clone();
        if checksum && probe.listing.is_none() {
            let job = || Job::Checksum { url: declaration.uri.url.clone(), version: probe.version.clone() };
            let Outcome::Digest(actual) = self.ask(&requester.access, job).await? else {
                return Err(Call::unexpected());
            };
            check_digest(sha256.get_or_insert_with(|| actual.clone()), &actual)?;
        }
        let version = probe.version;
        let sizes = match probe.listing {
            Some(listing) => crate::fetch::Listing::new(listing).file_sizes().collect(),
            None => vec![version.size.unwrap_or(0)],
        };
        let pin = Pin { mtime_ms: version.mtime_ms(), size: version.size, etag: version.etag, sha256 };
        let (name, visibility) = (Some(declaration.entry_name()?), Some(namespace.visibility()));
        Ok((Declaration { name, pin, visibility, ..declaration.clone() }, sizes))
    }

    /// One declaration for each match of a wildcard; any other stays as it is.
    pub async fn expand(&self, declaration: Declaration, requester: &Requester) -> Result<Vec<Declaration>> {
        let Some((directory, pattern)) = declaration.uri.wildcard() else { return Ok(vec![declaration]) };
        let job = || Job::Children { url: directory.clone() };
        let Outcome::Children(children) = self.ask(&requester.access, job).await? else {
            return Err(Call::unexpected());
        };
        // Hadoop pins a wildcard by its directory's time.
        children.version.check_pin(&Pin { mtime_ms: declaration.pin.mtime_ms, ..Pin::default() })?;
        if declaration.pin.sha256.is_some() {
            return Err(Fault::other("a wildcard cannot have one `sha256`"));
        }
        let pieces: Vec<String> = pattern.split('*').map(regex_lite::escape).collect();
        let matcher = regex_lite::Regex::new(&format!("^(?s){}$", pieces.join(".*"))).map_err(Fault::other)?;
        let jars_only = declaration.classpath && pattern == "*";
        let matches = |encoded: &&String| {
            let name = String::from_utf8_lossy(&decode_path(encoded)).into_owned();
            let hidden = name.starts_with('.') && !pattern.starts_with('.');
            matcher.is_match(&name) && !hidden && (!jars_only || name.to_ascii_lowercase().ends_with(".jar"))
        };
        let child = |encoded: &String| {
            let uri = Uri { url: child_url(&directory, encoded), bare: declaration.uri.bare };
            Declaration { uri, pin: Pin::default(), ..declaration.clone() }
        };
        let expanded: Vec<_> = children.names.iter().filter(matches).map(child).collect();
        if expanded.is_empty() && pattern != "*" {
            return Err(Cause::Missing.fault("nothing matches it"));
        }
        Ok(expanded)
    }

    async fn ask(&self, access: &Access, job: impl Fn() -> Job) -> Result<Outcome> {
        retrying(|| self.fetcher.workers.run(access, job(), Vec::new())).await
    }

    async fn probe(&self, url: &Url, access: &Access) -> Result<Probe> {
        match self.ask(access, || Job::Probe { url: url.clone() }).await? {
            Outcome::Probed(probe) => Ok(*probe),
            _ => Err(Call::unexpected()),
        }
    }

    /// Holds the newest usable resource under `alias` that `fits`.
    fn find(
        self: &Arc<Self>,
        alias: &str,
        declaration: &Declaration,
        requester: &Requester,
        fits: impl Fn(&Resource) -> bool,
    ) -> Option<Hold> {
        let candidates: Vec<Arc<Resource>> = self.index.lock().by_alias(alias).cloned().collect();
        let mut fitting = candidates.iter().filter(|resource| fits(resource) && resource.is_usable());
        fitting.find_map(|resource| self.hold(resource, &requester.access, declaration.fetch))
    }

    /// A whole copy that the request names exactly, and that the requester may read, needs no word with the source.
    fn find_pinned(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Option<Hold> {
        let Declaration { uri, pin, visibility, .. } = declaration;
        let same_shape = |record: &Record| record.kind == declaration.kind && record.pattern == declaration.pattern;
        let readable = |record: &Record| record.namespace == requester.namespace(record.namespace.visibility());
        if let Some(digest) = &pin.sha256 {
            return self.find(digest, declaration, requester, |resource| {
                let record = &resource.record;
                let shared_enough = match visibility {
                    Some(Visibility::Public) => record.namespace == Namespace::Public,
                    _ => readable(record),
                };
                let same_size = pin.size.is_none_or(|size| size == record.size);
                record.sha256 == pin.sha256 && same_shape(record) && shared_enough && same_size && resource.is_whole()
            });
        }
        // The same path is another file in another mount namespace.
        if !pin.names_a_version() || requester.access.root.is_some() && uri.url.scheme() == "file" {
            return None;
        }
        self.find(uri.url.as_str(), declaration, requester, |resource| {
            let record = &resource.record;
            let as_asked = match (visibility, record.namespace.visibility()) {
                (_, Visibility::Public) if uri.bare => false,
                (None, found) => found != Visibility::Application,
                (Some(asked), found) => *asked == found,
            };
            // A directory's time does not change with its files.
            let pinned = record.validated && !record.directory && record.version.check_pin(pin).is_ok();
            same_shape(record) && readable(record) && as_asked && pinned && resource.is_whole()
        })
    }

    async fn check(&self, declaration: &Declaration, requester: &Requester) -> Result<Checked> {
        let probe = self.probe(&declaration.uri.url, &requester.access).await?;
        let mut pin = declaration.pin.clone();
        if probe.listing.is_some() {
            if pin.sha256.is_some() {
                return Err(Fault::other("a directory cannot have a `sha256`"));
            }
            // Hadoop records the size of the directory's own inode.
            pin.size = pin.size.filter(|_| !declaration.from_hadoop);
        }
        probe.version.check_pin(&pin)?;
        let checked = |probe, visibility, unproven_because| Checked {
            probe,
            namespace: requester.namespace(visibility),
            unproven_because,
        };
        if let Some(visibility @ (Visibility::Private | Visibility::Application)) = declaration.visibility {
            return Ok(checked(probe, visibility, None));
        }
        let bare =
            declaration.uri.bare.then(|| "it is a bare local path, and only a `file:` URI can be public".to_owned());
        let (reason, unproven) = match probe.private_because.clone().or(bare) {
            Some(reason) => (reason, false),
            None => match self.prove_public(declaration, requester, &probe).await {
                Ok(()) => return Ok(checked(probe, Visibility::Public, None)),
                Err(fault) => (fault.message, true),
            },
        };
        if declaration.visibility == Some(Visibility::Public) {
            return Err(Cause::Refused
                .fault(format!("it cannot be public: {reason}"))
                .hint("Leave the visibility unstated to keep it private"));
        }
        Ok(checked(probe, Visibility::Private, unproven.then_some(reason)))
    }

    /// The node's own user, with the node's settings and mounts, must see the very same version.
    async fn prove_public(&self, declaration: &Declaration, requester: &Requester, probe: &Probe) -> Result<()> {
        let Some(fetch_user) = &self.fetch_user else { return Ok(()) };
        let known = |visibility| -> Result<Option<Arc<Resource>>> {
            let key = key(declaration, &requester.namespace(visibility), probe)?;
            Ok(self.index.lock().by_alias(&key).next().filter(|_| probe.validated).cloned())
        };
        if known(Visibility::Public)?.is_some() {
            return Ok(());
        }
        // A source that the node cannot reach would otherwise cost every container the whole timeout.
        let earlier = known(Visibility::Private)?.and_then(|resource| resource.record.unproven_because.clone());
        if let Some(reason) = earlier.filter(|_| declaration.visibility.is_none()) {
            return Err(Fault::other(reason));
        }
        let own = self.probe(&declaration.uri.url, fetch_user).await;
        let own = own.map_err(|fault| fault.during("the node's own user cannot read it"))?;
        let same_kind = own.listing.is_some() == probe.listing.is_some();
        if own.version != probe.version || !same_kind || probe.validated && !own.validated || probe.ranges != own.ranges
        {
            return Err(Fault::other("the node's own user sees a different source there"));
        }
        own.private_because.map_or(Ok(()), |reason| Err(Fault::other(reason)))
    }

    async fn find_or_create(
        self: &Arc<Self>,
        declaration: &Declaration,
        requester: &Requester,
        checked: Checked,
    ) -> Result<Hold> {
        let Checked { probe, namespace, unproven_because } = checked;
        let shareable = probe.validated || declaration.pin.sha256.is_some();
        let key = if shareable { key(declaration, &namespace, &probe)? } else { text::random_id::<16>()? };
        // Those who ask at once must end up with one copy, also when making it takes a download.
        let turn = self.turn_for(&key);
        let _turn = turn.lock().await;
        if let Some(hold) = self.find(&key, declaration, requester, |resource| resource.record.key == key) {
            return Ok(hold);
        }
        let mut record = Record {
            id: text::random_id::<12>()?,
            serial: self.next_serial()?,
            key,
            namespace,
            uid: requester.access.identity.uid,
            gid: requester.access.identity.gid,
            url: declaration.uri.url.clone(),
            kind: declaration.kind,
            pattern: declaration.pattern.clone(),
            sha256: declaration.pin.sha256.clone(),
            size: probe.version.size.unwrap_or(0),
            version: probe.version,
            ranges: probe.ranges,
            validated: probe.validated,
            directory: probe.listing.is_some(),
            unproven_because,
            created: jiff::Timestamp::now(),
        };
        if record.size > crate::archive::MAX_UNPACKED_BYTES {
            return Err(Fault::other("it is larger than the limit of 1 TiB"));
        }
        let draft = self.on_some_disk(record.size, |disk| {
            let draft = Draft(Some(Account::new(self, disk.clone(), &record, 0)));
            probe.listing.iter().try_for_each(|items| write_listing(disk, &record.id, items))?;
            record.write(disk).map(|()| draft)
        });
        let mut draft = draft?;
        let account = draft.0.clone().ok_or_else(Call::unexpected)?;
        if record.version.size.is_none() {
            record::remove_files(&account.disk(), &record.id);
            let access = self.fetch_user.as_ref().filter(|_| record.namespace == Namespace::Public);
            record.size = retrying(|| self.download(&record, &account, access.unwrap_or(&requester.access))).await?;
            crate::resource::Version { size: Some(record.size), ..record.version.clone() }
                .check_pin(&declaration.pin)?;
            record.write(&account.disk())?;
        }
        // An empty file is never fetched, so this is its only check.
        if let Some(expected) = record.sha256.as_ref().filter(|_| record.size == 0) {
            check_digest(expected, &hex::encode(sha2::Sha256::digest([])))?;
        }
        draft.0 = None;
        let resource = Arc::new(Resource::new(record, account));
        let hold = {
            let mut index = self.index.lock();
            index.insert(resource.clone(), 0);
            self.hold_in(&mut index, &resource, &requester.access, declaration.fetch)
        };
        self.observer.get().inspect(|observer| observer.added(&resource));
        hold.ok_or_else(Call::unexpected)
    }

    fn turn_for(&self, key: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(key).and_then(std::sync::Weak::upgrade).unwrap_or_default();
        turns.insert(key.to_owned(), Arc::downgrade(&turn));
        turn
    }

    /// Fetches a source that states no length, since `stat` must be true. Returns the length.
    async fn download(&self, record: &Record, account: &Arc<Account>, access: &Access) -> Result<u64> {
        let disk = account.disk();
        let raw = Extents::load(disk.resource_file(&record.id, "raw"), disk.epoch);
        let (file, generation) = raw.open_empty()?;
        let job = Job::Download { url: record.url.clone(), version: record.version.clone() };
        let mut call = self.fetcher.workers.start(access, job, vec![file.try_clone()?])?;
        let mut reservation = Reservation::empty(account.clone() as Arc<dyn Sponsor>);
        let whole = loop {
            match call.next().await {
                Event::Ask(Question::Reserve(bytes)) => call.answer(reservation.renew(bytes).await.map(|()| bytes)),
                Event::Done(Ok(Outcome::Filled(whole))) => break whole,
                Event::Done(Err(fault)) => return Err(fault),
                _ => return Err(Call::unexpected()),
            }
        };
        let size = whole.range.end;
        if let Some(expected) = &record.sha256 {
            match self.fetcher.workers.run(access, Job::Digest { size }, vec![file]).await? {
                Outcome::Digest(actual) => check_digest(expected, &actual)?,
                _ => return Err(Call::unexpected()),
            }
        }
        raw.adopt(generation, whole).map(|()| size)
    }
}

/// Deletes the files of a resource whose creation fails or is abandoned.
struct Draft(Option<Arc<Account>>);

impl Drop for Draft {
    fn drop(&mut self) {
        self.0.iter().for_each(|account| account.close());
    }
}

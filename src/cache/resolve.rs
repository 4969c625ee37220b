//! From a declaration to a held resource: checking the source, choosing the namespace, finding or making the copy.

use std::sync::Arc;

use url::Url;

use super::account::Account;
use super::metrics::Stage;
use super::resource::write_listing;
use super::{Awaited, Cache, Hold, Record, Resource, record};
use crate::error::{Cause, During, Fault, Result};
use crate::fetch::{Extents, Measurement, Reservation, Sponsor, retrying};
use crate::resource::{Declaration, Namespace, Pin, Uri, Visibility, check_digest, child_url, decode_path, is_under};
use crate::source::Probe;
use crate::text;
use crate::worker::{Access, Call, Event, Job, Outcome, Question};

const BARE_PATH: &str = "it is a bare local path, and only a `file:` URI can be public";

pub struct Requester {
    pub access: Access,
    pub user: String,
    pub app: String,
    pub awaited: Arc<Awaited>,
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
    probe: Probed,
    namespace: Namespace,
    unproven_because: Option<String>,
}

/// With the source's location.
type Probed = (Probe, String);

fn key(declaration: &Declaration, namespace: &Namespace, (probe, location): &Probed) -> Result<String> {
    let Declaration { uri, kind, pattern, pin, .. } = declaration;
    text::fingerprint(&(namespace, &uri.url, location, kind, pattern, &pin.sha256, &probe.version))
}

impl Cache {
    pub async fn acquire(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Hold> {
        let asked = jiff::Timestamp::now();
        let hold = self.obtain(declaration, requester).await;
        let hold = hold.inspect_err(|fault| self.metrics.error(Stage::Declare, fault.cause))?;
        let record = &hold.resource.record;
        if record.created < asked && hold.resource.is_whole() {
            self.metrics.hit(record.namespace.visibility(), record.size);
        } else {
            self.metrics.miss(record.namespace.visibility());
        }
        if record.url == declaration.uri.url {
            hold.resource.note_declarer(requester.access.identity.uid);
        }
        Ok(hold)
    }

    async fn obtain(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Result<Hold> {
        self.config.policy().check(&declaration.uri.url)?;
        let (mut hold, found_reason) = match self.find_pinned(declaration, requester).await {
            Some(hold) => (hold, None),
            None => {
                let checked = self.check(declaration, requester).await?;
                let reason = checked.probe.0.private_because.clone().or(checked.unproven_because.clone());
                (self.find_or_create(declaration, requester, checked).await?, reason)
            }
        };
        hold.private_because = why_private(declaration, &hold.resource.record, found_reason);
        Ok(hold)
    }

    /// The declaration with its version and visibility filled in, and the sizes of its files.
    pub async fn pin(
        &self,
        declaration: &Declaration,
        requester: &Requester,
        checksum: bool,
    ) -> Result<(Declaration, Vec<u64>)> {
        let Checked { probe: (probe, _), namespace, .. } = self.check(declaration, requester).await?;
        let mut sha256 = declaration.pin.sha256.clone();
        if checksum && probe.listing.is_none() {
            let job = || Job::Checksum { url: declaration.uri.url.clone(), version: probe.version.clone() };
            let Outcome::Digest(actual) = self.ask(self.reader(&declaration.uri.url, requester), job).await? else {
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
        let Outcome::Children(children) = self.ask(self.reader(&declaration.uri.url, requester), job).await? else {
            return Err(Call::unexpected());
        };
        // Hadoop pins a wildcard by its directory's time.
        children.version.check_pin(&Pin { size: None, etag: None, ..directory_pin(&declaration) })?;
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
        retrying(|| self.fetcher.ask_source(access, job())).await
    }

    /// The node's own credentials, if the config says that they make this URL public.
    fn trusted(&self, url: &Url) -> Option<&Access> {
        // A query or user info could make the server do something else on the node's authority.
        let plain = url.query().is_none() && url.username().is_empty() && url.password().is_none();
        (plain && self.config.public_prefixes.iter().any(|prefix| is_under(url, prefix)))
            .then_some(&self.readers.trusted)
    }

    fn reader<'a>(&'a self, url: &Url, requester: &'a Requester) -> &'a Access {
        self.trusted(url).unwrap_or(&requester.access)
    }

    async fn locate(&self, url: &Url, access: &Access) -> Option<String> {
        if matches!(url.scheme(), "file" | "http" | "https") {
            return Some(String::new());
        }
        match self.fetcher.workers.run(access, Job::Locate { url: url.clone() }, Vec::new()).await {
            Ok(Outcome::Located(location)) => Some(location),
            _ => None,
        }
    }

    async fn probe(&self, url: &Url, access: &Access) -> Result<Probed> {
        match self.ask(access, || Job::Probe { url: url.clone() }).await? {
            Outcome::Probed(probe, location) => Ok((*probe, location)),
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
    async fn find_pinned(self: &Arc<Self>, declaration: &Declaration, requester: &Requester) -> Option<Hold> {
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
        let location = self.locate(&uri.url, self.reader(&uri.url, requester)).await?;
        self.find(uri.url.as_str(), declaration, requester, |resource| {
            let record = &resource.record;
            let as_asked = match (visibility, record.namespace.visibility()) {
                (_, Visibility::Public) if uri.bare => false,
                (None, found) => found != Visibility::Application,
                (Some(asked), found) => *asked == found,
            };
            // A directory's time does not change with its files.
            let pinned = record.validated && !record.directory && record.version.check_pin(pin).is_ok();
            same_shape(record)
                && readable(record)
                && as_asked
                && record.location == location
                && pinned
                && resource.is_whole()
        })
    }

    async fn check(&self, declaration: &Declaration, requester: &Requester) -> Result<Checked> {
        let url = &declaration.uri.url;
        let probed = self.probe(url, self.reader(url, requester)).await?;
        let probe = &probed.0;
        if probe.listing.is_some() && declaration.pin.sha256.is_some() {
            return Err(Fault::other("a directory cannot have a `sha256`"));
        }
        probe.version.check_pin(&if probe.listing.is_some() {
            directory_pin(declaration)
        } else {
            declaration.pin.clone()
        })?;
        let bare = declaration.uri.bare.then_some(BARE_PATH);
        let (visibility, unproven_because) = match (declaration.visibility, probe.private_because.as_deref().or(bare)) {
            (Some(visibility @ (Visibility::Private | Visibility::Application)), _) => (visibility, None),
            _ if self.trusted(url).is_some() => (Visibility::Public, None),
            (Some(Visibility::Public), Some(reason)) => return Err(not_public(reason)),
            (None, Some(_)) => (Visibility::Private, None),
            (asked, None) => match self.prove_public(declaration, requester, &probed).await {
                Ok(()) => (Visibility::Public, None),
                Err(fault) if asked.is_some() => return Err(not_public(&fault.message)),
                Err(fault) => (Visibility::Private, Some(fault.message)),
            },
        };
        Ok(Checked { probe: probed, namespace: requester.namespace(visibility), unproven_because })
    }

    /// The node's own user, with the node's settings and mounts, must see the very same version.
    async fn prove_public(&self, declaration: &Declaration, requester: &Requester, probed: &Probed) -> Result<()> {
        let (Some(anonymous), (probe, location)) = (&self.readers.anonymous, probed) else { return Ok(()) };
        let known = |visibility| -> Result<Option<Arc<Resource>>> {
            let key = key(declaration, &requester.namespace(visibility), probed)?;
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
        let (url, different) =
            (&declaration.uri.url, || Fault::other("the node's own user sees a different source there"));
        // First, so that the node never asks one store about another's bucket.
        if self.locate(url, anonymous).await.as_ref() != Some(location) {
            return Err(different());
        }
        let (own, _) = self.probe(url, anonymous).await.during(|| "the node's own user cannot read it")?;
        let shape = |probe: &Probe| (probe.listing.is_some(), probe.ranges);
        if own.version != probe.version || shape(&own) != shape(probe) || probe.validated && !own.validated {
            return Err(different());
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
        let shareable = probe.0.validated || declaration.pin.sha256.is_some();
        let key = if shareable { key(declaration, &namespace, &probe)? } else { text::random_id::<16>()? };
        // Those who ask at once must end up with one copy, also when making it takes a download.
        let turn = self.turn_for(&key);
        let _turn = turn.lock().await;
        if let Some(hold) = self.find(&key, declaration, requester, |resource| resource.record.key == key) {
            return Ok(hold);
        }
        let (probe, location) = probe;
        let mut record = Record {
            location,
            trusted: self.trusted(&declaration.uri.url).is_some(),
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
            requester.awaited.add_download(record.name(), account.clone());
            let access = self.readers.of(&record);
            record.size = retrying(|| self.download(&record, &account, access.unwrap_or(&requester.access))).await?;
            crate::resource::Version { size: Some(record.size), ..record.version.clone() }
                .check_pin(&declaration.pin)?;
            record.write(&account.disk())?;
        }
        // An empty file is never fetched, so this is its only check.
        if let Some(expected) = record.sha256.as_ref().filter(|_| record.size == 0) {
            check_digest(expected, &text::sha256(std::io::empty())?)?;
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
        let _connection = self.fetcher.connection(&record.url).await;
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
        account.measure(Measurement::Fetched(size));
        if let Some(expected) = &record.sha256 {
            match self.fetcher.workers.run(access, Job::Digest { size }, vec![file]).await? {
                Outcome::Digest(actual) => check_digest(expected, &actual)?,
                _ => return Err(Call::unexpected()),
            }
        }
        raw.adopt(generation, whole).map(|()| size)
    }
}

/// `found` is what checking the source showed, if it was checked.
fn why_private(declaration: &Declaration, record: &Record, found: Option<String>) -> Option<String> {
    Some(match (record.namespace.visibility(), declaration.visibility) {
        (Visibility::Public, _) => return None,
        (_, Some(asked)) => format!("it was declared with the visibility `{asked}`"),
        _ if declaration.uri.bare => BARE_PATH.to_owned(),
        _ => found.or(record.unproven_because.clone()).unwrap_or("its pin matched a private copy in the cache".into()),
    })
}

fn not_public(reason: &str) -> Fault {
    Cause::Refused
        .fault(format!("it cannot be public: {reason}"))
        .hint("Leave the visibility unstated to keep it private")
}

/// Hadoop records the size of a directory's own inode, and makes up a time for one on S3.
fn directory_pin(declaration: &Declaration) -> Pin {
    let Declaration { pin, from_hadoop, uri, .. } = declaration;
    let mtime_ms = pin.mtime_ms.filter(|_| !(*from_hadoop && uri.url.scheme().starts_with("s3")));
    Pin { size: pin.size.filter(|_| !from_hadoop), mtime_ms, ..pin.clone() }
}

/// Deletes the files of a resource whose creation fails or is abandoned.
struct Draft(Option<Arc<Account>>);

impl Drop for Draft {
    fn drop(&mut self) {
        self.0.iter().for_each(|account| account.close());
    }
}

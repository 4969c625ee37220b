//! Making the one copy of a source that has been checked.

use std::sync::Arc;

use super::account::Account;
use super::catalog::Inserted;
use super::check::{Checked, key};
use super::holders::Holder;
use super::resolve::Extent;
use super::resource::listing_json;
use super::seat::{Pin, Subject};
use super::{Cache, Disk, Hold, Record, Requester, Resource, record};
use crate::error::{Fault, Result};
use crate::resource::{Declaration, FetchMode, check_digest};
use crate::retry::retrying_for;
use crate::source::Listed;
use crate::store::SparseFile;
use crate::text;
use crate::transfer::{FetchContext, Measurement, Reservation};
use crate::worker::{Access, Call, Event, Job, Outcome, Question, Slot, Turn, Work, directory_digest};

impl Cache {
    /// `None` if the check only recalled a public copy, and that has gone.
    pub(super) async fn find_or_create(
        self: &Arc<Self>,
        declaration: &Declaration,
        requester: &Requester,
        checked: Checked,
    ) -> Result<Option<Hold>> {
        let Checked { probe, namespace, unproven_because, archive, recalled } = checked;
        let shareable = probe.0.validated || declaration.pin.sha256.is_some();
        let key = if shareable { key(declaration, &namespace, &probe)? } else { text::random_id::<16>()? };
        // The slot comes before the turn, so that nobody waits behind a user whose share is used up.
        let download_slot = match probe.0.version.size {
            None => Some(self.fetcher.workers.slot(Work::Source(&declaration.uri.url), || vec![requester.uid()]).await),
            Some(_) => None,
        };
        // Those who ask at once must end up with one copy, also when making it takes a download.
        let _turn = self.take_turn(&key).await;
        let is_same = |record: &Record| record.key == key && record.archive == archive;
        if let Some(hold) = self.find(&key, declaration, requester, Extent::Any, is_same).await? {
            return Ok(Some(hold));
        }
        if recalled {
            return Ok(None);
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
            archive,
            renamed: None,
        };
        if record.total_size() > crate::archive::MAX_UNPACKED_BYTES {
            return Err(Fault::other("it is larger than the limit of 1 TiB"));
        }
        let listing = probe.listing.map(Arc::new);
        let (cache, stored) = (self.clone(), Arc::new(record.clone()));
        let is_unfinished = download_slot.is_some() || listing.is_some() || record.size == 0;
        let store = move |disk: &Arc<Disk>| {
            let draft = Draft::start(&cache, disk, &stored, stored.uid)?;
            // No other server may find a record without its true size, its listing or its check. A torn one still
            // shows that the disk works.
            if is_unfinished { record::write_torn(disk, &stored.id) } else { stored.write(disk) }?;
            Ok(draft)
        };
        let draft = self.disks.on_threads_of_some(record.total_size(), store).await?;
        let account = draft.account.clone();
        if let Some(slot) = &download_slot {
            requester.awaited.add_download(record.name(), account.clone());
            let access = self.readers.of(&record).unwrap_or(&requester.access);
            let download = || async {
                let mut turn = Turn::default();
                loop {
                    match self.download(slot, &record, &account, access, turn).await {
                        Err(fault) if turn.was_ended_by(&fault) => {}
                        result => return result,
                    }
                }
            };
            record.size = retrying_for(self.config.retry_for, download).await?;
            declaration.check_file(&crate::resource::Version { size: Some(record.size), ..record.version.clone() })?;
        }
        if let Some(items) = &listing {
            store_listing(&account, items.clone()).await?;
        }
        // What has no bytes is never fetched, so this is its only check.
        if let Some(expected) = record.sha256.as_ref().filter(|_| record.size == 0) {
            let empty = text::sha256(std::io::empty())?;
            let of_directory = listing.map(|items| directory_digest(&items, |_| Ok(empty.clone()))).transpose()?;
            check_digest(expected, &of_directory.unwrap_or(empty))?;
        }
        if is_unfinished {
            let (stored, disk) = (record.clone(), account.disk());
            account.disk().threads.write(move || stored.write(&disk)).await?;
        }
        let fetch = declaration.fetch_mode(record.divisible_bytes());
        Ok(Some(draft.publish(self, Resource::new(record, account), &requester.access, fetch)))
    }

    /// Fetches a source that states no length, since `stat` must be true. Returns the length.
    async fn download(
        &self,
        slot: &Slot,
        record: &Record,
        account: &Arc<Account>,
        access: &Access,
        turn: Turn,
    ) -> Result<u64> {
        let disk = account.disk();
        let id = record.id.clone();
        let raw = disk.threads.clone().write(move || disk.load_content(&id, "raw")).await?;
        let (file, generation) = raw.on_disk(SparseFile::open_empty).await?;
        let job = Job::Download { url: record.url.clone(), version: record.version.clone() };
        let connection = self.fetcher.connection(&record.url).await;
        let mut call = self.fetcher.workers.start(slot, access, job, vec![file.try_clone()?])?.in_turn(turn);
        let mut reservation = Reservation::empty(account.clone() as Arc<dyn FetchContext>);
        let whole = loop {
            match call.next().await {
                Event::Ask(Question::Reserve(bytes)) => call.answer(reservation.renew(bytes).await.map(|()| bytes)),
                Event::Done(Ok(Outcome::Filled(whole))) => break whole,
                Event::Done(Err(fault)) => return Err(fault),
                _ => return Err(Call::unexpected()),
            }
        };
        drop(connection);
        let size = whole.range.end;
        account.measure(Measurement::Fetched(size));
        if let Some(expected) = &record.sha256 {
            match self.fetcher.workers.run(slot, access, Job::Digest { size }, vec![file]).await? {
                Outcome::Digest(actual) => check_digest(expected, &actual)?,
                _ => return Err(Call::unexpected()),
            }
        }
        raw.on_disk(move |raw| raw.adopt(generation, whole)).await.map(|()| size)
    }
}

/// A listing can be far larger than its files, so it takes its room on the disk as they do.
async fn store_listing(account: &Arc<Account>, items: Arc<Vec<Listed>>) -> Result<()> {
    let json = tokio::task::spawn_blocking(move || listing_json(&items)).await??;
    let mut reservation = Reservation::empty(account.clone());
    reservation.renew(json.len() as u64).await?;
    let path = account.disk().resource_file(&account.quota.id, "list");
    account.disk().threads.write(move || Ok(fs_err::write(path, json)?)).await
}

/// A resource in the making. It counts for its requester, and its files are deleted unless it is published.
pub(super) struct Draft {
    pub account: Arc<Account>,
    uid: u32,
    /// Taken by the first hold.
    pin: Option<Pin>,
    _against_sweeps: Pin,
}

impl Draft {
    /// This waits for the disk.
    pub fn start(cache: &Arc<Cache>, disk: &Arc<Disk>, record: &Record, uid: u32) -> Result<Self> {
        let pin = |subject| Pin::new(disk, subject).ok_or_else(|| Fault::other("a new resource cannot be locked"));
        let (pin, _against_sweeps) = (Some(pin(Subject::Resource(record.serial))?), pin(Subject::Draft(&record.id))?);
        let draft = Self { account: Account::new(cache, disk.clone(), record, 0), uid, pin, _against_sweeps };
        draft.account.quota.charge(uid);
        cache.serials.lease(record.serial, disk, &cache.disks)?;
        cache.find_inodes(disk, uid).map(|()| draft)
    }

    /// Adds the resource to the cache, with its first holder.
    pub fn publish(mut self, cache: &Arc<Cache>, resource: Resource, access: &Access, fetch: FetchMode) -> Hold {
        let pin = self.pin.take().unwrap_or_default();
        self.account.disk().announce(&resource.record.id);
        let resource = Arc::new(resource);
        let Inserted { id, is_new_namespace } = cache.catalog.insert_held(resource.clone(), Holder::new(access, fetch));
        // Only the listings of `archives/` are cached, and a plain file shows in them only through a new namespace.
        if let Some(observer) = cache.observer.get()
            && (resource.record.is_tree() || is_new_namespace)
        {
            observer.added(&resource);
        }
        Hold { cache: cache.clone(), resource, private_because: None, id, pin }
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let quota = self.account.quota.clone();
        quota.discharge(self.uid);
        if self.pin.is_some() {
            quota.disk().in_background(move |_| quota.close());
        }
    }
}

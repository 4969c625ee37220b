//! Hits by `sha256`: any verified copy that the requester may read will do, whatever its URI.
//!
//! A resource's file name shows in its path, and programs go by it, so a copy under another name cannot be handed out
//! as it is. The requester gets a resource with their own name instead, whose files are hard links to that copy's.
//! Both are in one namespace, so no worker comes to write to what is not its user's.

use std::io::ErrorKind;
use std::sync::Arc;

use super::create::Draft;
use super::resolve::Extent;
use super::{Cache, Hold, Record, Requester, Resource};
use crate::archive::{Body, Data, Store, Tree};
use crate::content::Content;
use crate::error::{Fault, Result};
use crate::resource::{Declaration, Kind, Namespace, Visibility};
use crate::text;

impl Cache {
    pub(super) async fn find_by_digest(
        self: &Arc<Self>,
        digest: &str,
        declaration: &Declaration,
        requester: &Requester,
    ) -> Result<Option<Hold>> {
        let name = Record::name_of(&declaration.uri.url);
        let fits = |record: &Record| has_content(record, declaration, requester);
        let named = || self.find(digest, declaration, requester, Extent::Whole, |it| it.name() == name && fits(it));
        if let Some(hold) = named().await? {
            return Ok(Some(hold));
        }
        let Some(original) = self.find(digest, declaration, requester, Extent::Whole, fits).await? else {
            return Ok(None);
        };
        let key = text::fingerprint(&(&original.resource.record.key, &name))?;
        let _turn = self.take_turn(&key).await;
        if let Some(hold) = named().await? {
            return Ok(Some(hold));
        }
        let (cache, uid, disk) = (self.clone(), requester.uid(), original.resource.account.disk());
        // If the copy cannot be linked, the source is asked as for any other miss.
        let link = move || cache.link_as(&original.resource, key, &name, uid);
        let linked = disk.threads.write(link).await.ok();
        Ok(linked
            .map(|(draft, resource)| draft.publish(self, resource, &requester.access, declaration.fetch_mode(None))))
    }

    fn link_as(self: &Arc<Self>, original: &Resource, key: String, name: &str, uid: u32) -> Result<(Draft, Resource)> {
        let (content, disk) = (original.content()?, original.account.disk());
        let files = match &content {
            Content::File(file) => vec![("raw", &file.remote().cached)],
            Content::Archive(tree) if original.record.kind == Kind::Pattern || is_one_stream(tree.cached_tree()?) => {
                return Err(Fault::other("the archive's own name is in its tree"));
            }
            Content::Archive(archive) => {
                let [pack, table] = archive.derived_files();
                vec![("raw", &archive.remote().cached), ("pack", pack), ("table", table)]
            }
        };
        let record = Record {
            id: text::random_id::<12>()?,
            serial: self.next_serial()?,
            key,
            renamed: Some(name.to_owned()),
            // It keeps the URL that lost bytes are fetched from, which is shown only to those who declared it.
            uid: if original.was_declared_by(uid) { uid } else { 0 },
            ..original.record.clone()
        };
        let draft = Draft::start(self, &disk, &record, uid)?;
        let paths = |extension: &str| [&original.record.id, &record.id].map(|id| disk.resource_file(id, extension));
        // A whole file is never written again. Its log is, so that is copied.
        for (extension, _) in files.iter().filter(|(_, file)| file.is_whole()) {
            let ([file, link], [log, copy]) = (paths(extension), paths(&format!("{extension}.log")));
            match std::fs::hard_link(file, link).and_then(|()| std::fs::copy(log, copy)) {
                // An archive's own bytes go soon after it is unpacked.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => drop(result?),
            }
        }
        if record.directory {
            let [listing, link] = paths("list");
            fs_err::hard_link(listing, link)?;
        }
        record.write(&disk)?;
        draft.account.quota.measure();
        let resource = Resource::new(record, draft.account.clone());
        if !resource.is_whole() {
            return Err(Fault::other("the copy was lost meanwhile"));
        }
        Ok((draft, resource))
    }
}

/// Whether the record is of what the declaration's digest names, and may be given to the requester.
fn has_content(record: &Record, declaration: &Declaration, requester: &Requester) -> bool {
    let Declaration { uri, pin, visibility, kind, pattern, .. } = declaration;
    let shared_enough = match visibility {
        Some(Visibility::Public) => record.namespace == Namespace::Public,
        _ => requester.may_read(record),
    };
    // An index's digest says nothing of the archive that lies beside another copy of it.
    let same_archive = record.archive.is_none() && !declaration.names_an_index() || record.url == uri.url;
    let same_size = pin.size.is_none_or(|size| size == record.size);
    record.sha256 == pin.sha256
        && (record.kind, &record.pattern) == (*kind, pattern)
        && shared_enough
        && same_archive
        && same_size
}

/// A compressed file that holds no tar has one member, which is named after the file. An unknown tree might be such.
fn is_one_stream(tree: Option<Arc<Tree>>) -> bool {
    tree.is_none_or(|tree| {
        let first = tree.children(Tree::ROOT, 0).next().map(|child| child.map(|child| child.node.body));
        tree.whole_pack_crc.is_some() && matches!(first, Some(Err(_) | Ok(Body::File(Data::Flat(Store::Pack, 0)))))
    })
}

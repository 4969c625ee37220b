//! Copies a local file to an object, which appears only once it is whole.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::connection::Connection;
use super::listing::has_keys;
use super::probe::head;
use super::rejection::library_fault;
use super::{Store, as_prefix, object_path};
use crate::error::{Cause, Result};
use crate::source::original::Original;
use crate::source::{Purpose, already_exists, not_a_directory};
use crate::text;

pub const PART_BYTES: u64 = 8 << 20;
/// S3's limit for one upload.
const MAX_PARTS: u64 = 10_000;
const PARALLEL_PARTS: usize = 16;

/// Many files share their parents, so each is asked about once.
static CHECKED_PARENTS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Each part is in memory while it is sent, so all of a process's uploads take turns.
pub async fn turn() -> impl Send {
    static TURNS: Semaphore = Semaphore::const_new(PARALLEL_PARTS);
    TURNS.acquire().await
}

pub async fn upload(connection: &Connection, key: &str, local: &std::path::Path, purpose: Purpose) -> Result<()> {
    let path = object_path(key)?;
    let send =
        async |connection: Connection| connection.service().send_file(&connection, &path, Original::open(local)?).await;
    if purpose == Purpose::Staging {
        return send(connection.clone()).await;
    }
    // The condition on the write decides. Asking first saves the transfer, and covers stores that ignore conditions.
    let (object, is_directory, parents) =
        tokio::join!(head(connection, key), is_directory(connection, key), check_parents(connection, key));
    parents?;
    match object {
        Ok(_) => Err(already_exists()),
        // S3 allows an object beside a directory of its name, but no tree can show both, and some stores hide one.
        Err(_) if is_directory => Err(already_exists()),
        // S3 refuses to say that a key is missing to those who may not list its bucket.
        Err(fault) if !matches!(fault.cause, Cause::Missing | Cause::Refused) => Err(fault),
        Err(_) => send(connection.without_replacing()).await,
    }
}

/// A user who may only write cannot tell.
async fn is_directory(connection: &Connection, key: &str) -> bool {
    has_keys(connection, &as_prefix(key)).await.unwrap_or(false)
}

/// Fails if a directory above `key` is an object. Some tools mark a directory with an empty one, which is let pass.
async fn check_parents(connection: &Connection, key: &str) -> Result<()> {
    for name in key.match_indices('/').map(|(end, _)| &key[..end]) {
        let place = format!("{} {} {name}", connection.location(), connection.bucket_name());
        if !CHECKED_PARENTS.lock().contains(&place) {
            if let Ok(object) = head(connection, name).await
                && (object.meta.size > 0
                    || !connection.service().marks_directory(&object.attributes)
                        && !is_directory(connection, name).await)
            {
                return Err(not_a_directory(name));
            }
            CHECKED_PARENTS.lock().insert(place);
        }
    }
    Ok(())
}

pub async fn check_writable(connection: &Connection, key: &str) -> Result<()> {
    check_parents(connection, &as_prefix(key)).await?;
    let trial = object_path(&format!("{}.sidefs-{}", as_prefix(key), text::random_id::<8>()?))?;
    connection.service().try_writing(connection, &trial).await
}

/// Sends a small file in one request, and a large one in several at once.
pub(super) async fn send_in_parts(store: &dyn Store, path: &Path, original: Original) -> Result<()> {
    let size = original.version.size;
    if size <= PART_BYTES {
        let _turn = turn().await;
        return store.put(path, original.read(0..size).await?.into()).await.map(drop).map_err(library_fault);
    }
    let id = store.create_multipart(path).await.map_err(library_fault)?;
    let part_bytes = PART_BYTES.max(size.div_ceil(MAX_PARTS));
    let send = |index: u64| {
        let (original, id) = (original.clone(), &id);
        async move {
            let _turn = turn().await;
            let bytes = original.read(index * part_bytes..size.min((index + 1) * part_bytes)).await?;
            store.put_part(path, id, index as usize, bytes.into()).await.map_err(library_fault)
        }
    };
    let whole = async {
        let parts = stream::iter(0..size.div_ceil(part_bytes)).map(send).buffered(PARALLEL_PARTS).try_collect().await?;
        original.check()?;
        store.complete_multipart(path, &id, parts).await.map(drop).map_err(library_fault)
    };
    let result = whole.await;
    if result.is_err() {
        // Parts that are left behind are invisible, but billed.
        let _ = store.abort_multipart(path, &id).await;
    }
    result
}

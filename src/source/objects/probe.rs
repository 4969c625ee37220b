//! Finds out whether a key is an object or a directory, and whether anyone may read it.
//!
//! A request that needed no signature has shown that already. After a signed one it takes an unsigned one, which is
//! left out if the resource is to be private anyway.
//!
//! Each object of a directory may have its own ACL, and asking about each would double the directory's cost. A public
//! copy is only ever fetched without credentials, so it cannot hold an object that is not public. The danger is only
//! that a user with keys gets a public copy in which some object cannot be read. So for such a user a small directory
//! is checked object by object, and a large one is public only if they say so.

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, GetResult};

use super::connection::Connection;
use super::{listing, version};
use crate::error::{Cause, Fault, Result};
use crate::resource::{Version, Visibility, decode_path};
use crate::source::{Listed, ListedKind, Probe};

/// The most objects of a directory that get an unsigned request of their own.
const MAX_PROVEN_FILES: usize = 16;
const PROOF_TRIES: usize = 3;
const NOT_ASKED: &str = "it was not asked for without credentials";

pub async fn head(connection: &Connection, key: &str) -> Result<GetResult> {
    connection.get(key, GetOptions { head: true, ..GetOptions::default() }).await
}

/// An object wins over a prefix of the same name, unless the key ends in a slash. With `id`, the key is of an object.
pub async fn probe(
    connection: &Connection,
    key: &str,
    id: Option<&str>,
    visibility: Option<Visibility>,
) -> Result<Probe> {
    let is_marker = || Cause::Missing.fault("the source is the marker of an empty directory");
    if id.is_some() {
        return object(connection, key, id, visibility).await?.ok_or_else(is_marker);
    }
    let prefix = super::as_prefix(key);
    if prefix == key {
        return directory(connection, &prefix, visibility).await;
    }
    let fault = match object(connection, key, None, visibility).await {
        Ok(Some(probe)) => return Ok(probe),
        Ok(None) => is_marker(),
        // A policy that allows listing only some prefixes makes a missing key look forbidden.
        Err(fault) if matches!(fault.cause, Cause::Missing | Cause::Refused) => fault,
        Err(fault) => return Err(fault),
    };
    directory(connection, &prefix, visibility).await.map_err(|listing| match (fault.cause, listing.cause) {
        (_, Cause::Refused) | (Cause::Refused, Cause::Missing) => fault,
        _ => listing,
    })
}

/// Nothing if the object only marks a directory.
async fn object(
    connection: &Connection,
    key: &str,
    id: Option<&str>,
    visibility: Option<Visibility>,
) -> Result<Option<Probe>> {
    let (anyone, location) = (connection.without_credentials(), connection.location());
    let options = GetOptions { head: true, version: id.map(str::to_owned), ..GetOptions::default() };
    let prove_if = async |signs: bool| match signs && !is_private(visibility) {
        true => Some(patiently(|| anyone.get(key, options.clone())).await),
        false => None,
    };
    let signs = connection.signs().await;
    let (own, unsigned) = tokio::join!(connection.get(key, options.clone()), prove_if(signs));
    let own = own?;
    let unsigned = if signs { unsigned } else { prove_if(connection.has_signed()).await };
    if own.meta.size == 0 && connection.service().marks_directory(&own.attributes) {
        return Ok(None);
    }
    let version = version::of_object(&location, &own.meta);
    let proof = unsigned.map(|answer| version::check(&version, &location, &answer?.meta));
    let private_because = proof.and_then(Result::err).map(|fault| unproven("it", &fault));
    let private_because = private_because.or_else(|| is_private(visibility).then(|| NOT_ASKED.to_owned()));
    Ok(Some(Probe { validated: version.etag.is_some(), version, ranges: true, private_because, ..Probe::default() }))
}

fn is_private(visibility: Option<Visibility>) -> bool {
    matches!(visibility, Some(Visibility::Private | Visibility::Application))
}

async fn directory(connection: &Connection, prefix: &str, visibility: Option<Visibility>) -> Result<Probe> {
    let (version, listing) = listing::tree(connection, prefix).await?;
    let files: Vec<&Listed> = listing.iter().filter(|listed| listed.kind == ListedKind::File).collect();
    let private_because = match visibility {
        _ if is_private(visibility) => Some(NOT_ASKED.to_owned()),
        _ if !connection.has_signed() => None,
        None if files.len() > MAX_PROVEN_FILES => Some(format!(
            "it was listed with credentials and has more than {MAX_PROVEN_FILES} objects, so only `--visibility public` shares it"
        )),
        _ => prove_directory(&connection.without_credentials(), prefix, &version, &files).await.err(),
    };
    let validated = files.iter().all(|file| file.version.etag.is_some());
    Ok(Probe { version, validated, ranges: true, listing: Some(listing), private_because, ..Probe::default() })
}

/// Asks for the listing, and for all of a few objects or an even sample of many.
async fn prove_directory(
    anyone: &Connection,
    prefix: &str,
    version: &Version,
    files: &[&Listed],
) -> Result<(), String> {
    let seen = patiently(|| listing::tree(anyone, prefix)).await;
    seen.and_then(|(seen, _)| version.check_same(&seen)).map_err(|fault| unproven("its listing", &fault))?;
    let key = |file: &&Listed| format!("{prefix}{}", String::from_utf8_lossy(&decode_path(&file.path)));
    let keys: Vec<String> = files.iter().step_by(files.len().div_ceil(MAX_PROVEN_FILES).max(1)).map(key).collect();
    let prove = |key: String| async move {
        patiently(|| head(anyone, &key)).await.map(drop).map_err(|fault| unproven(&format!("`{key}`"), &fault))
    };
    stream::iter(keys).map(prove).buffered(MAX_PROVEN_FILES).try_collect().await
}

/// A moment's throttling should not give a public object a private copy, nor lasting trouble fail its owner.
async fn patiently<T, F: Future<Output = Result<T>>>(step: impl Fn() -> F) -> Result<T> {
    for attempt in 1..PROOF_TRIES {
        match step().await {
            // A stated wait is longer than these tries take.
            Err(fault) if fault.cause == Cause::Transient && fault.retry_after.is_none_or(|wait| wait.is_zero()) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(std::time::Duration::from_millis(25 << attempt)).await;
    }
    step().await
}

fn unproven(subject: &str, fault: &Fault) -> String {
    match fault.cause {
        Cause::Refused | Cause::Missing => format!("{subject} cannot be read without credentials"),
        _ => format!("an unsigned request for {subject} failed: {fault}"),
    }
}

//! Tells a source that has changed from one whose answers merely differ.
//!
//! Replicas behind one name, and the mirrors behind a redirector, give the same bytes different ETags and times. So an
//! answer that is not the pinned version proves nothing yet. It is dropped, and the request is made again on another
//! connection, until one of these is clear:
//!
//! - The pinned version answers. Only such answers are ever joined, so replicas that really differ give no blend.
//! - The same few other versions keep answering. The source has changed.
//! - Hardly two answers are alike, or only HEAD has the pinned version. The source is then [`unsteady`].

use std::cmp::Ordering::{Greater, Less};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use reqwest::{Response, header};

use super::{Ask, Http, has_strong_etag, is_settled, version_of};
use crate::error::{Cause, Fault, Result};
use crate::resource::Version;
use crate::source::unsteady;

/// Tries for each version that has been seen, the pinned one included. One of two replicas is missed once in 65,536.
const TRIES_PER_VERSION: usize = 8;
/// Where replicas are known to exist, every range of a large file runs that risk, so it is made smaller.
const TRIES_PER_KNOWN_REPLICA: usize = 24;
/// So many other versions show that the validators do not identify the content.
const MANY_VERSIONS: usize = 8;

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// Headers that state enough to prove the version.
    Proof,
    Bytes(Option<&'a Range<u64>>),
}

impl Http {
    /// An answer that is of the `pinned` version.
    pub(super) async fn find(&self, pinned: &Version, wanted: Wanted<'_>) -> Result<Response> {
        let (mut others, mut tries) = (Vec::<Version>::new(), 0);
        loop {
            let ask = if tries == 0 { Ask::by_way_to(pinned) } else { Ask::elsewhere() };
            let response = match wanted {
                Wanted::Proof => self.headers(ask).await?,
                Wanted::Bytes(range) => self.get(Ask { range, ..ask }).await?,
            };
            let actual = version_of(&response);
            let is_same_size = pinned.size_only().check_same(&actual).is_ok();
            let may_be_clock = pinned.is_unsettled() && is_same_size && !is_settled(&response);
            if may_be_clock && tries == 1 && !others.contains(&actual) {
                self.clients.note_clock(&self.url);
            }
            let change = match compare(pinned, &actual, wanted) {
                Err(change) if !(may_be_clock && self.clients.has_clock(&self.url)) => change,
                _ => {
                    self.has_replicas.fetch_or(tries > 0, Relaxed);
                    self.remember_way(pinned, &response);
                    return Ok(response);
                }
            };
            let order = actual.mtime.zip(pinned.mtime).map(|(actual, pinned)| actual.cmp(&pinned));
            let (is_stale, is_newer) = (order == Some(Less) && is_cached(&response), order == Some(Greater));
            // A file that is rewritten all the time has ever new validators too, and one response of it may be torn.
            let is_in_flux = actual.mtime.is_some() && !is_settled(&response);
            drop(response);
            if may_be_clock && tries == 0 {
                tokio::time::sleep(Version::TICK).await;
            }
            if !others.contains(&actual) {
                others.push(actual);
            }
            tries += 1;
            let each = if self.has_replicas.load(Relaxed) { TRIES_PER_KNOWN_REPLICA } else { TRIES_PER_VERSION };
            if others.len() >= MANY_VERSIONS {
                return Err(if is_same_size && !is_in_flux { unsteady() } else { change });
            }
            if tries < each * (others.len() + 1) {
                continue;
            }
            return Err(match wanted {
                Wanted::Bytes(_) if self.shows_in_headers(pinned, is_newer).await? => {
                    self.disagreement(is_same_size, is_stale)
                }
                _ => change,
            });
        }
    }

    /// A cache's word does not count against a newer file.
    async fn shows_in_headers(&self, pinned: &Version, has_seen_newer: bool) -> Result<bool> {
        let response = self.headers(Ask::elsewhere()).await?;
        Ok(compare(pinned, &version_of(&response), Wanted::Proof).is_ok() && !(has_seen_newer && is_cached(&response)))
    }

    /// HEAD has the pinned version and GET has not, as where an artifact store redirects only GET to its storage.
    pub(super) fn disagreement(&self, is_same_size: bool, is_stale: bool) -> Fault {
        if is_stale {
            return Cause::Transient.fault("a cache on the way keeps sending an older version");
        }
        if is_same_size {
            return unsteady();
        }
        self.refuses_head.store(true, Relaxed);
        Fault::other("the server sends the file with another length or encoding than it had announced")
            .hint("Declare the resource again")
    }
}

fn is_cached(response: &Response) -> bool {
    response.headers().contains_key(header::AGE)
}

/// An equal strong ETag settles it, whatever the times. Proxies add and drop weak ones, so none need be repeated.
fn compare(pinned: &Version, actual: &Version, wanted: Wanted<'_>) -> Result<()> {
    let is_strong = has_strong_etag(pinned);
    if is_strong && pinned.etag == actual.etag && pinned.size_only().check_same(actual).is_ok() {
        return Ok(());
    }
    let etag = pinned.etag.clone().filter(|_| is_strong || actual.etag.is_some());
    let pinned = Version { etag, stamp: None, ..pinned.clone() };
    match wanted {
        Wanted::Proof => pinned.check_proven(actual),
        Wanted::Bytes(_) => pinned.check_same(actual),
    }
}

//! What a resource holds, as its readers see it: one file, or the members of an archive or a directory.
//!
//! This layer maps each read to ranges of cache files, asks the `transfer` layer for what is missing, and feeds the
//! policies of `prefetch`.
//!
//! | Type | Job |
//! |---|---|
//! | [`PlainFile`] | Opens and reads of a resource that is one file |
//! | [`Archive`] | Finds a member's bytes: in the source's own, in a pack that holds everything, or in spans |
//! | `RawFile` | Reads of a source's own bytes, with the prefetchers that need only offsets |
//! | `MemberTable` | Loads an archive's member table, or has a worker make it (`unpacking`) |
//! | `Spans` | Inflates the parts of a zip or an indexed archive into the pack, each once |
//! | [`Index`] | Checks an archive's bytes against its index |
//! | `Inflater`, `Replay` | Inflate spans that no task waits for yet, and follow a start-up profile |

mod archive;
mod file;
mod in_place;
mod index;
mod inflater;
mod kinds;
mod opened;
mod raw;
mod replay;
mod spans;
mod strikes;
mod table;
#[cfg(test)]
mod tests;
mod unpacking;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

pub use archive::{Archive, Purpose};
pub use file::PlainFile;
pub use in_place::Awaiting;
pub use index::Index;
pub use kinds::Content;
pub use table::TableSource;

use crate::error::Result;

/// Work that runs to its end whoever stops waiting for it.
type Task<T> = Shared<BoxFuture<'static, Result<T>>>;

fn start_task<T: Clone + Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Task<T> {
    let handle = tokio::spawn(work);
    async { handle.await? }.boxed().shared()
}

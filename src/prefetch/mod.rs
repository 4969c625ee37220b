//! Prefetchers: policies that turn what tasks have really read into a guess at what they will read next.
//!
//! Nothing here fetches, waits or tells the time. The `content` layer feeds each policy and turns its guesses into
//! demands of predicted priority, so a wrong guess can cost bytes but never makes a task wait or fail. Reads that a
//! prefetcher causes are not fed back.
//!
//! A guess makes bytes ready in up to three [`Stage`]s, and a [`Scorecard`] counts how many of them were then read.

pub mod class_path;
mod entries;
pub mod locality;
pub mod members;
mod profile;
mod scorecard;
mod sequential;

use serde::{Deserialize, Serialize};

pub use entries::Entries;
pub use profile::Following;
pub use scorecard::Scorecard;
pub use sequential::{Guess, Sequential};

/// The names by which the config switches prefetchers on, and under which the metrics count them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Prefetcher {
    /// What follows a run of consecutive reads.
    Sequential,
    /// What lies on either side of a scattered read in an archive or a file.
    Locality,
    /// What the command of an index's profile read.
    Profile,
    /// What a class loader reads when it opens each jar.
    ClassPath,
    /// A container's other small files.
    Entries,
    /// The small members of a directory in which several have been read.
    Siblings,
    /// All members of an archive of which many have been read.
    Scan,
}

/// What a prefetcher has had done to bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Fetch,
    Inflate,
    /// They were put in the kernel's page cache, which does not tell whether they are read there.
    Memory,
}

/// Cuts `items` into runs, each of which ends once it has `bytes` or `count` items.
pub fn batches<T>(items: Vec<T>, size: impl Fn(&T) -> u64, bytes: u64, count: usize) -> Vec<Vec<T>> {
    let (mut batches, mut batch, mut filled) = (Vec::new(), Vec::new(), 0);
    for item in items {
        filled += size(&item);
        batch.push(item);
        if batch.len() >= count || filled >= bytes {
            batches.push(std::mem::take(&mut batch));
            filled = 0;
        }
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}

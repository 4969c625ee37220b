//! Getting a source's bytes into a cache file, and proving that they are the pinned version.
//!
//! A [`RemoteFile`] passes its readers' demands to the node's scheduler, through the `dispatcher`. Each request that
//! the scheduler grants becomes a job for a worker (`request`), whose bytes are then *written*. They are *proven* in
//! one of these ways (`proof`), and only then do readers get them:
//!
//! | The source | Its bytes are proven |
//! |---|---|
//! | An object store, whose responses are atomic | by the validator in the response itself |
//! | Anything else with a validator | by asking for the version again after they have arrived |
//! | One with a declared digest | all at once, when the digest of the whole has passed |
//! | One with no validator | all at once, when they have come in a single response |

mod context;
mod dispatcher;
mod fetcher;
#[cfg(test)]
pub mod fixture;
mod listing;
mod pinned;
mod prefix_hash;
mod proof;
mod remote_file;
mod request;
mod stated;
mod stored_listing;
#[cfg(test)]
mod tests;

pub use context::{FetchContext, Measurement, Reservation};
pub use dispatcher::DemandGuard;
pub use fetcher::Fetcher;
pub use listing::Listing;
pub use pinned::PinnedSource;
pub use remote_file::RemoteFile;
pub use stored_listing::StoredListing;

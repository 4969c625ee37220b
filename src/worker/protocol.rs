//! What the server and a worker say to each other.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use super::role::Role;
use crate::archive::Span;
use crate::archive::index::Header;
use crate::error::Result;
use crate::resource::Version;
use crate::source::{Children, Listed, OriginId, Policy, Probe};

pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// The most spans in one [`Job::Extract`].
pub const MAX_BATCH_SPANS: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub role: Role,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub timeout: Duration,
    pub properties: std::collections::BTreeMap<String, String>,
    pub anonymous: bool,
    pub has_other_root: bool,
    pub is_home_lent: bool,
    pub policy: Policy,
    /// The user's `PATH`, which the worker must not have while it is root.
    pub search_path: Option<String>,
    /// Ask before taking bytes from a remote source.
    pub paced: bool,
    /// The most threads for async work.
    pub max_threads: usize,
    /// It writes to files in memory, and never to a cache disk.
    pub is_staged: bool,
}

#[derive(Serialize, Deserialize)]
pub enum ToWorker {
    /// The job's files are attached, and after them the requester's root if `has_root`.
    Start {
        id: u64,
        job: Job,
        has_root: bool,
        /// The bytes that the job has been charged.
        memory: u64,
    },
    Cancel {
        id: u64,
    },
    Answer {
        id: u64,
        answer: Result<u64>,
    },
    /// Another worker has sent [`FromWorker::ShutOut`].
    MakeWay(OriginId),
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::VariantNames))]
pub enum FromWorker {
    Heartbeat,
    /// A server does not serve this worker, perhaps because another worker's idle connection has its only place.
    ShutOut(OriginId),
    Event {
        id: u64,
        event: Event,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Job {
    Probe {
        url: Url,
        visibility: Option<crate::resource::Visibility>,
        /// See [`Probe::select`].
        filter: crate::resource::Filter,
        pin: crate::resource::Pin,
    },
    /// See [`crate::source::Source::reach`].
    Reach {
        url: Url,
    },
    Children {
        url: Url,
    },
    Confirm {
        url: Url,
        version: Version,
    },
    /// See [`crate::source::Source::location`].
    Locate {
        url: Url,
    },
    /// Looks a path up, and nothing more.
    Look {
        path: std::path::PathBuf,
    },
    /// Has the kernel read members of a mounted archive, each given by its percent-encoded path and its size.
    Warm {
        root: std::path::PathBuf,
        members: Vec<(String, u64)>,
    },
    /// Hashes the source without keeping it.
    Checksum {
        url: Url,
        version: Version,
    },
    /// Fetches a source of unknown length. Files: raw.
    Download {
        url: Url,
        version: Version,
    },
    /// Reads the parts in turn. Files: raw. With `stream`, the source may send more than the ranges. With `confirm`, a
    /// part is reported only once its version is proved again.
    Fetch {
        parts: Vec<Part>,
        stream: bool,
        confirm: bool,
    },
    /// Files: raw.
    Digest {
        size: u64,
    },
    /// Hashes a directory whose files lie end to end. Files: raw.
    DigestDirectory {
        items: Vec<Listed>,
    },
    /// Files: raw, pack, table.
    Unpack {
        size: u64,
        name: String,
        pattern: Option<String>,
    },
    /// Reads the start of an index from its source.
    IndexHeader {
        url: Url,
        version: Version,
    },
    /// Files: index, pack, table.
    ReadIndex {
        header: Header,
    },
    /// Files: raw, pack, and the index if there is one.
    Extract {
        spans: Vec<Span>,
    },
}

impl Job {
    /// The source that it contacts, if any. The parts of a fetch all lie at one.
    pub fn source(&self) -> Option<&Url> {
        match self {
            Self::Probe { url, .. }
            | Self::Reach { url }
            | Self::Children { url }
            | Self::Confirm { url, .. }
            | Self::Locate { url }
            | Self::Checksum { url, .. }
            | Self::Download { url, .. }
            | Self::IndexHeader { url, .. } => Some(url),
            Self::Fetch { parts, .. } => parts.first().map(|part| &part.url),
            _ => None,
        }
    }
}

/// Sorted ranges of one source file, which lies at `base` in the raw file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub url: Url,
    pub version: Version,
    /// None of it is served until the file's digest has passed.
    pub has_digest: bool,
    /// Validators alone have failed to prove this source's bytes, so the job is to prove its own.
    pub proves_itself: bool,
    /// No other copy has been served, so one that only its content vouches for will do.
    pub takes_noise: bool,
    pub base: u64,
    pub ranges: Vec<Range<u64>>,
}

/// Bytes that were written to a cache file, with the CRC by which `cache verify` knows them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub range: Range<u64>,
    pub crc32: u32,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::VariantNames))]
pub enum Event {
    /// The headers of a long answer have arrived.
    Answered,
    Wrote(Piece),
    /// The piece is written, and the worker has seen that it is of the pinned version.
    Proven(Piece),
    /// The piece that will be reported next has grown to this, so a staged worker's memory can be freed.
    Staged(Range<u64>),
    Ask(Question),
    /// The server puts this in the place of an event that the job may not report.
    #[serde(skip)]
    Breach,
    /// Nothing more is written after this.
    Done(Result<Outcome>),
}

/// See [`crate::archive::Input`].
#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::VariantNames))]
pub enum Question {
    Need(Range<u64>),
    Expect(Range<u64>),
    NeedFrom(u64),
    /// Room for this many more bytes.
    Reserve(u64),
    /// Answered when the node's bandwidth allows this many more bytes.
    Pace(u64),
    /// Answered when the memory budget allows this many more bytes.
    Memory(u64),
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::VariantNames))]
pub enum Outcome {
    Done,
    /// With the source's location.
    Probed(Box<Probe>, String),
    Located(String),
    Children(Children),
    Digest(String),
    /// The whole of the file that the job was to fill: the raw file, or the table.
    Filled(Piece),
    /// The source answered a range with everything.
    NoRanges,
    IndexHeader(Header),
    /// The CRC of each span in the pack.
    Extracted(#[serde(deserialize_with = "crate::bounded::at_most::<MAX_BATCH_SPANS, _, _, _>")] Vec<Result<u32>>),
}

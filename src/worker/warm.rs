//! Having the kernel read an archive's members through the mount, many at once.

use std::ffi::OsStr;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{Advice, Mode, OFlags};

use crate::error::Result;
use crate::kernel;
use crate::resource::decode_path;

/// The most that one piece of advice has the kernel read.
const READAHEAD_BYTES: NonZeroU64 = NonZeroU64::new(128 << 10).unwrap();
const MAX_LISTED: usize = 512;

pub fn warm(root: &Path, members: &[(String, u64)]) -> Result<()> {
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let (root, mut last) = (rustix::fs::open(root, flags | OFlags::PATH, Mode::empty())?, None);
    let open = |path: &str| kernel::open_in_root(&root, OsStr::from_bytes(&decode_path(path)).as_ref(), flags);
    // A listing brings many names in one trip, where each lookup takes one.
    for siblings in members.chunk_by(|left, right| directory(&left.0) == directory(&right.0)).filter(|it| it.len() > 3)
    {
        let listing = rustix::fs::Dir::new(open(&format!("./{}", directory(&siblings[0].0)))?)?;
        listing.take(MAX_LISTED).map_while(Result::ok).for_each(drop);
    }
    for (path, size) in members {
        let file = File::from(open(path)?);
        for offset in (0..*size).step_by(READAHEAD_BYTES.get() as usize) {
            rustix::fs::fadvise(&file, offset, Some(READAHEAD_BYTES), Advice::WillNeed)?;
        }
        last = Some((file, size.saturating_sub(1)));
    }
    // Waiting keeps the kernel's queue short for the task's own requests.
    last.map_or(Ok(()), |(file, end)| Ok(file.read_exact_at(&mut [0], end)?))
}

fn directory(path: &str) -> &str {
    path.rsplit_once('/').unwrap_or_default().0
}

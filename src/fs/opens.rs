//! Whether each open file is read through us or passed through to its cache file.
//!
//! The kernel allows an inode one mode, and one backing id, for as long as anything has it open. So opens are counted,
//! in a ledger that the supervisor keeps open for a successor. A count is raised before the reply and lowered after
//! it: a crash can leave it too high, which costs only speed.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use fuser::{BackingId, Errno, FileHandle, FopenFlags, INodeNo, ReplyOpen};
use parking_lot::Mutex;

use crate::error::Fault;
use crate::sys;

/// Inode, count, backing id and backing file. Aligned so that a slot never spans two pages, and is written whole or not at all.
const SLOT_BYTES: usize = 32;

pub struct Opens {
    ledger: File,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    open: HashMap<INodeNo, Open>,
    free_slots: Vec<u64>,
    slots: u64,
    /// A predecessor's ids that are no longer used. Only an open's reply can close them.
    spent_ids: Vec<u32>,
}

struct Open {
    slot: u64,
    count: u32,
    /// Zero if reads come to us.
    backing_id: u32,
    /// The real inode behind `backing_id`.
    backing_file: u64,
    backing: Option<BackingId>,
}

impl Opens {
    pub fn load(ledger: File) -> io::Result<Self> {
        let mut bytes = vec![0; ledger.metadata()?.len() as usize];
        ledger.read_exact_at(&mut bytes, 0)?;
        let mut state = State::default();
        for halves in bytes.as_chunks::<{ SLOT_BYTES / 2 }>().0.as_chunks::<2>().0 {
            let [value, backing_file] = halves.map(u128::from_le_bytes);
            let (slot, backing_file) = (state.slots, backing_file as u64);
            let (inode, count, backing_id) = (INodeNo(value as u64), (value >> 64) as u32, (value >> 96) as u32);
            state.slots += 1;
            match count {
                0 => state.free_slots.push(slot),
                _ => drop(state.open.insert(inode, Open { slot, count, backing_id, backing_file, backing: None })),
            }
        }
        Ok(Self { ledger, state: Mutex::new(state) })
    }

    fn write(&self, inode: INodeNo, open: &Open) -> io::Result<()> {
        let value = u128::from(inode.0) | u128::from(open.count) << 64 | u128::from(open.backing_id) << 96;
        self.ledger.write_all_at(
            [value, open.backing_file.into()].map(u128::to_le_bytes).as_flattened(),
            open.slot * SLOT_BYTES as u64,
        )
    }

    /// Answers an open, with passthrough to `whole` if that is possible. True if it was. On an error, `refused` is
    /// told before the reader is.
    pub(super) fn reply(
        &self,
        inode: INodeNo,
        whole: Option<File>,
        reply: ReplyOpen,
        refused: impl FnOnce(Fault),
    ) -> bool {
        let backing_file = whole.as_ref().and_then(|file| file.metadata().ok()).map_or(0, |found| found.ino());
        let mut state = self.state.lock();
        if state.open.get(&inode).is_some_and(|open| open.backing_id != 0 && open.backing_file != backing_file) {
            // The kernel would give this reader the same damaged file.
            refused(
                Fault::other("its cached copy was damaged, and is still open")
                    .hint("Close it everywhere, then try again"),
            );
            reply.error(Errno::EIO);
            return false;
        }
        let State { open, free_slots, slots, spent_ids } = &mut *state;
        spent_ids.drain(..).for_each(|id| drop(sys::adopt_backing(&reply, id)));
        let open = open.entry(inode).or_insert_with(|| {
            let slot = free_slots.pop().unwrap_or_else(|| std::mem::replace(slots, *slots + 1));
            let backing_id = whole.and_then(|file| reply.open_backing(file).ok()).map_or(0, BackingId::into_raw);
            Open { slot, count: 0, backing_id, backing_file, backing: None }
        });
        open.count += 1;
        if self.write(inode, open).is_err() {
            open.count -= 1;
            reply.error(Errno::EIO);
            return false;
        }
        if open.backing_id == 0 {
            reply.opened(FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_NOFLUSH);
            return false;
        }
        let backing = open.backing.get_or_insert_with(|| sys::adopt_backing(&reply, open.backing_id));
        reply.opened_passthrough(FileHandle(0), FopenFlags::FOPEN_NOFLUSH, backing);
        true
    }

    pub(super) fn release(&self, inode: INodeNo) {
        let mut state = self.state.lock();
        let Some(open) = state.open.get_mut(&inode) else { return };
        open.count = open.count.saturating_sub(1);
        // The id is closed only once the ledger has let go of it: a successor must never use a stale one.
        if self.write(inode, open).is_ok()
            && open.count == 0
            && let Some(open) = state.open.remove(&inode)
        {
            state.free_slots.push(open.slot);
            state.spent_ids.extend(Some(open.backing_id).filter(|id| *id != 0 && open.backing.is_none()));
        }
    }
}

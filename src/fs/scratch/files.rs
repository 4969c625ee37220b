//! A working directory's open files.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fuser::{BackingId, FileAttr, FileHandle, INodeNo, Owner};
use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use super::nodes::Descriptor;
use super::passthrough::{self, Unchecked};
use super::question::Question;
use super::quota::Usage;
use super::refusal::Refusal;
use super::rights;
use super::share::Claim;
use super::workdir::{ONE_INODE, Workdir};
use crate::cache::Room;
use crate::error::Fault;
use crate::sys::by_descriptor;

/// Space is allocated in steps, each checked, so that calls made at once cannot all count on the same room.
const ALLOCATION_STEP: u64 = 16 << 20;

pub struct Open {
    pub inode: INodeNo,
    descriptor: Arc<Descriptor>,
    pub usage: Arc<Usage>,
    /// This is set if the kernel can write to the file without asking.
    pub unchecked: Option<Unchecked>,
    /// Whether there were tasks to kill when the first page of its mapping was refused. A later task opens the file anew.
    has_stopped_tasks: Question<bool>,
    /// The server has heard that a page of its mapping was lost.
    has_noted_loss: Question<()>,
}

impl Open {
    pub fn file(&self) -> &File {
        &self.descriptor.file
    }

    /// Brings the file's usage up to date.
    pub fn measure(&self) -> io::Result<Metadata> {
        self.file().metadata().inspect(|metadata| self.usage.observe(metadata))
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.file().write_all_at(data, offset)?;
        self.measure().map(drop)
    }
}

/// Who opens a file, and how.
#[derive(Clone, Copy)]
pub struct Opener {
    pub is_root: bool,
    pub flags: OFlags,
}

/// What the kernel is told of an open file.
pub struct Opened {
    pub handle: FileHandle,
    pub backing: Option<Arc<BackingId>>,
    /// The file is passed through for an earlier open, but this one's writes may not go unchecked.
    pub direct: bool,
}

impl Workdir {
    pub fn handle(&self, handle: FileHandle) -> io::Result<Arc<Open>> {
        self.quota.files.read().get(&handle).cloned().ok_or_else(|| Errno::BADF.into())
    }

    /// Opens a file that exists. `back` registers a file for passthrough, and is called only if that may start now.
    pub fn open(
        &self,
        inode: INodeNo,
        opener: Opener,
        back: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> io::Result<Opened> {
        let (claim, resolved) = (self.claim_descriptor()?, self.resolve(inode)?);
        let file = rustix::fs::open(by_descriptor(resolved.file()), opener.flags - OFlags::EXCL, Mode::empty())?;
        let may_pass = self.has_room_for_passthrough(Room::default());
        self.register(inode, (file.into(), claim), opener, may_pass, |file| self.backing_id(file, back))
    }

    /// Makes and opens a file in `parent`, with a `name` or as `O_TMPFILE` does. `back` is as for [`Self::open`].
    pub fn create_file(
        self: &Arc<Self>,
        (parent, name): (INodeNo, Option<&OsStr>),
        (mode, owner, opener): (Mode, Owner, Opener),
        back: impl FnOnce(&File) -> io::Result<BackingId>,
    ) -> io::Result<(FileAttr, Opened)> {
        // The kernel found no such name, so one that is there was not put there through the mount.
        let (path, how) = name.map_or((OsStr::new("."), OFlags::TMPFILE), |name| (name, OFlags::CREATE | OFlags::EXCL));
        let claim = self.claim_descriptor()?;
        let may_pass = self.has_room_for_passthrough(ONE_INODE);
        if !may_pass {
            self.quota.admit(ONE_INODE)?;
        }
        let mut backing = None;
        let (attr, file) = self.create(parent, name, owner, |directory| {
            let file = rustix::fs::openat(directory, path, opener.flags | how, mode)?.into();
            // The thread already has the user's rights here, which saves taking them a second time.
            backing = may_pass.then(|| self.backing_id(&file, back)).flatten();
            Ok(file)
        })?;
        let opened = self.register(attr.ino, (file, claim), opener, may_pass, |_| backing)?;
        // The kernel itself takes the link away from a file that has no name.
        Ok((FileAttr { nlink: 1, ..attr }, opened))
    }

    fn has_room_for_passthrough(&self, mut besides: Room) -> bool {
        besides += passthrough::HEADROOM;
        self.scratch.passthrough.is_some() && self.quota.has_room(besides)
    }

    /// Makes the id as the container's user, since the kernel writes with the rights that it was made with.
    fn backing_id(&self, file: &File, back: impl FnOnce(&File) -> io::Result<BackingId>) -> Option<BackingId> {
        rights::as_user(self.quota.uid, self.gid, || back(file)).ok()
    }

    /// Gives an open file its handle. Passthrough starts if it may, and if the file is not open already.
    fn register(
        &self,
        inode: INodeNo,
        (file, claim): (File, Claim),
        opener: Opener,
        may_pass: bool,
        backing_id: impl FnOnce(&File) -> Option<BackingId>,
    ) -> io::Result<Opened> {
        let descriptor = Arc::new(Descriptor { file, _claim: Some(claim) });
        let mut nodes = self.nodes.lock();
        nodes.pin(inode, &descriptor);
        let node = nodes.get(inode)?;
        node.opens += 1;
        let writes = opener.flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        if node.opens == 1 && may_pass {
            node.backing = backing_id(&descriptor.file).map(Arc::new);
        }
        let (backing, usage) = (node.backing.clone(), node.usage.clone());
        drop(nodes);
        let is_unchecked = backing.is_some() && writes;
        let (handle, direct) = (self.scratch.new_handle(), is_unchecked && !may_pass);
        let unchecked = is_unchecked.then(|| Unchecked::new(&usage, opener, direct));
        let open = Open {
            inode,
            descriptor,
            usage,
            unchecked,
            has_stopped_tasks: Question::default(),
            has_noted_loss: Question::default(),
        };
        self.quota.files.write().insert(handle, Arc::new(open));
        if is_unchecked {
            passthrough::watch(&self.scratch, &self.quota);
        }
        Ok(Opened { handle, backing, direct })
    }

    pub fn release(&self, handle: FileHandle) {
        let Some(open) = self.quota.files.write().remove(&handle) else { return };
        let _ = open.measure();
        let _freeing = self.quota.freeing.read();
        let mut nodes = self.nodes.lock();
        let backing = nodes.get(open.inode).ok().and_then(|node| {
            node.opens = node.opens.saturating_sub(1);
            node.backing.take_if(|_| node.opens == 0)
        });
        let pinned = nodes.unpin(open.inode);
        drop(nodes);
        drop((backing, pinned, open));
    }

    pub fn read(&self, handle: FileHandle, offset: u64, size: usize) -> io::Result<Vec<u8>> {
        let (open, mut bytes) = (self.handle(handle)?, Vec::with_capacity(size));
        while bytes.len() < size {
            let position = offset + bytes.len() as u64;
            if rustix::io::pread(open.file(), rustix::buffer::spare_capacity(&mut bytes), position)? == 0 {
                break;
            }
        }
        bytes.truncate(size);
        Ok(bytes)
    }

    pub fn write(&self, handle: FileHandle, offset: u64, data: &[u8]) -> io::Result<()> {
        let open = self.handle(handle)?;
        self.quota.admit(Room::of_bytes(data.len() as u64))?;
        open.write(offset, data)
    }

    /// Writes pages of a mapping. No task hears of a failure here, so that is a loss, which `run` reports.
    ///
    /// A task without a `run` is killed instead. That comes too late for one that is already exiting, so its pages are
    /// still written, within an overdraft.
    pub fn write_back(&self, handle: FileHandle, offset: u64, data: &[u8]) -> io::Result<()> {
        let _turn = self.quota.writing_back.lock();
        let Err(error) = self.write(handle, offset, data) else { return Ok(()) };
        let own = |error: io::Error| Refusal::of(error.raw_os_error().unwrap_or(libc::EIO), Fault::from(error));
        let Refusal { errno, fault, .. } = error.downcast().unwrap_or_else(own);
        let stop_tasks =
            || self.scratch.server.stop_tasks(&self.name, fault.clone().during("Cannot store a mapped file"));
        let open = self.handle(handle).ok();
        if let Some(open) = &open
            && open.has_stopped_tasks.ask(stop_tasks) == Some(true)
            && self.quota.may_overdraw(data.len() as u64)
            && open.write(offset, data).is_ok()
        {
            return Ok(());
        }
        let fault = fault.during("What the task wrote to a mapped file was lost");
        let note_loss = || self.scratch.server.note_loss(&self.name, fault.clone());
        open.as_ref().map_or(&Question::default(), |open| &open.has_noted_loss).ask(note_loss);
        Err(Refusal::loss(errno, fault).into())
    }

    pub fn allocate(&self, handle: FileHandle, offset: u64, length: u64, mode: FallocateFlags) -> io::Result<()> {
        let open = self.handle(handle)?;
        if mode.contains(FallocateFlags::PUNCH_HOLE) {
            rustix::fs::fallocate(open.file(), mode, offset, length)?;
            return open.measure().map(drop);
        }
        for done in (0..length).step_by(ALLOCATION_STEP as usize) {
            self.quota.admit(Room::of_bytes(length - done))?;
            rustix::fs::fallocate(open.file(), mode, offset + done, ALLOCATION_STEP.min(length - done))?;
            open.measure()?;
        }
        Ok(())
    }
}

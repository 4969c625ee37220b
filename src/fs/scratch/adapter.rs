//! The FUSE side of [`Scratch`]. It only hands each request to a thread that may wait for it, and sends the answer.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Errno, FallocateFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, IoctlFlags,
    KernelConfig, LockOwner, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, Request, SecurityContext,
    SetAttr, Whence, WriteFlags,
};
use rustix::fs::{AtFlags, OFlags, SeekFrom};

use super::calls::Call;
use super::executor::QueueId;
use super::files::Opener;
use super::listing::Listing;
use super::reply::{Reply, errno_of};
use super::workdir::Workdir;
use super::{Refusal, Scratch, misses, refusal};
use crate::fs::{Area, session};
use crate::sys::by_descriptor;

pub struct Adapter(pub Arc<Scratch>);

fn real_mode(mode: Mode) -> rustix::fs::Mode {
    rustix::fs::Mode::from_raw_mode(mode.bits().into())
}

fn caller(request: &Request) -> u32 {
    request.uid().unwrap_or(u32::MAX)
}

/// Leaves out the flags that only concern the FUSE file: the kernel has applied those itself.
fn opener(request: &Request, flags: OpenFlags) -> Opener {
    let flags = OFlags::from_bits_retain(flags.0 as u32) & (OFlags::RWMODE | OFlags::TRUNC | OFlags::EXCL);
    Opener { is_root: caller(request) == 0, flags: flags | OFlags::CLOEXEC }
}

/// The handle's listing, which `list` makes at the first read.
fn take_listing(
    scratch: &Scratch,
    (handle, offset): (FileHandle, u64),
    list: impl FnOnce() -> io::Result<Listing>,
) -> io::Result<Listing> {
    let earlier = scratch.listings.lock().remove(&handle);
    earlier.filter(|_| offset > 0).map_or_else(list, Ok)
}

/// Fills `reply` from `listing`, and keeps that for the handle's next read.
fn read_listing(scratch: &Scratch, (handle, offset): (FileHandle, u64), listing: Listing, reply: &mut ReplyDirectory) {
    let mut unread = (offset + 1..).zip(listing.entries.get(offset as usize..).unwrap_or_default());
    let _ = unread.find(|(next, listed)| reply.add(listed.inode, *next, listed.kind, &listed.name));
    scratch.listings.lock().insert(handle, listing);
}

/// Does a call's work and answers it. If the watchdog has answered first, the kernel never hears of the result.
fn complete<R: Reply>(workdir: &Workdir, call: Call<R>, work: impl FnOnce(&Call<R>) -> io::Result<R::Value>) {
    if call.is_abandoned() {
        return;
    }
    let result = work(&call).map_err(|error| errno_of(error, |refusal| workdir.note(refusal)));
    match (call.take_reply(), result) {
        (Some(reply), Ok(value)) => reply.succeed(value),
        (Some(reply), Err(errno)) => reply.fail(errno),
        (None, Ok(value)) => R::withdraw(workdir, value),
        (None, Err(_)) => {}
    }
}

fn owners_queue(workdir: &Workdir) -> QueueId {
    QueueId::User { uid: workdir.quota.uid, disk: workdir.quota.volume.index }
}

impl Adapter {
    /// Registers a call in the working directory that has `inode`, or answers it at once with an error.
    fn begin<R: Reply>(&self, inode: INodeNo, reply: R) -> Option<(Arc<Workdir>, Call<R>)> {
        match self.0.route(inode) {
            Ok(workdir) => workdir.calls.begin(reply, |reply| reply.fail(Errno::EIO)).map(|call| (workdir, call)),
            Err(error) => {
                reply.fail(error.into());
                None
            }
        }
    }

    /// Does `work` in the working directory that has `inode`, and sends what comes of it.
    fn serve<R: Reply>(
        &self,
        (request, inode): (&Request, INodeNo),
        reply: R,
        work: impl FnOnce(&Arc<Workdir>, &Call<R>) -> io::Result<R::Value> + Send + 'static,
    ) {
        let Some((workdir, call)) = self.begin(inode, reply) else { return };
        // Anyone can look at the directory itself, and must not crowd its owner's queue by that.
        let visitors = QueueId::User { uid: caller(request), disk: workdir.quota.volume.index };
        let queue = if inode == workdir.root { visitors } else { owners_queue(&workdir) };
        self.0.executor.run(queue, move || complete(&workdir, call, |call| work(&workdir, call)));
    }

    /// Does `work` that is in no working directory, and lets `send` answer with what comes of it.
    fn serve_root<T: 'static, R: Send + 'static>(
        &self,
        request: &Request,
        mut reply: R,
        send: fn(Result<T, Errno>, R),
        work: impl FnOnce(&Arc<Scratch>, &mut R) -> io::Result<T> + Send + 'static,
    ) {
        let (scratch, uid) = (self.0.clone(), caller(request));
        self.0.executor.run(QueueId::Root { uid }, move || {
            let log = |refusal| scratch.log.add(uid, String::new(), refusal);
            send(work(&scratch, &mut reply).map_err(|error| errno_of(error, log)), reply);
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        session::negotiate(Area::Containers, config);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        if parent != INodeNo::ROOT {
            return self.serve((request, parent), reply, move |workdir, _| workdir.lookup(parent, &name));
        }
        let send = |answer: Result<(FileAttr, Generation), Errno>, reply: ReplyEntry| match answer {
            Ok((attr, _)) if attr.kind == FileType::Directory => reply.succeed(attr),
            Ok((refreshed, generation)) => reply.entry(&Duration::ZERO, &refreshed, generation),
            Err(errno) => reply.error(errno),
        };
        self.serve_root(request, reply, send, move |scratch, _| scratch.lookup_in_root(&name));
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        if let Ok(workdir) = self.0.route(inode) {
            self.0.executor.run(owners_queue(&workdir), move || workdir.forget(inode, lookups));
        }
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        if let Some(attr) = self.0.own_attr(inode) {
            return reply.succeed(attr);
        }
        self.serve((request, inode), reply, move |workdir, _| workdir.attr(inode));
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        changes: SetAttr,
        handle: Option<FileHandle>,
        _: bool,
        reply: ReplyAttr,
    ) {
        self.serve((request, inode), reply, move |workdir, _| workdir.change(inode, &changes, handle));
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        self.serve((request, inode), reply, move |workdir, _| {
            Ok(rustix::fs::readlinkat(workdir.resolve(inode)?.file(), "", Vec::new())?.into_bytes())
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        device: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let kind = match kind {
            FileType::NamedPipe => rustix::fs::FileType::Fifo,
            FileType::Socket => rustix::fs::FileType::Socket,
            FileType::CharDevice => rustix::fs::FileType::CharacterDevice,
            FileType::BlockDevice => rustix::fs::FileType::BlockDevice,
            _ => rustix::fs::FileType::RegularFile,
        };
        let name = name.to_owned();
        self.serve((request, parent), reply, move |workdir, _| {
            let mode = real_mode(mode);
            workdir.make(parent, &name, owner, |at| rustix::fs::mknodat(at, &name, kind, mode, device.into()))
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let name = name.to_owned();
        self.serve((request, parent), reply, move |workdir, _| {
            workdir.make(parent, &name, owner, |at| rustix::fs::mkdirat(at, &name, real_mode(mode)))
        });
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let (name, target) = (name.to_owned(), target.to_owned());
        self.serve((request, parent), reply, move |workdir, _| {
            workdir.make(parent, &name, owner, |at| rustix::fs::symlinkat(&target, at, &name))
        });
    }

    fn link(&self, request: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.serve((request, parent), reply, move |workdir, _| workdir.link(inode, parent, &name));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, flags) = (name.to_owned(), AtFlags::empty());
        self.serve((request, parent), reply, move |workdir, _| workdir.remove(parent, &name, flags));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (name, flags) = (name.to_owned(), AtFlags::REMOVEDIR);
        self.serve((request, parent), reply, move |workdir, _| workdir.remove(parent, &name, flags));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        self.serve((request, parent), reply, move |workdir, _| {
            workdir.rename((parent, &name), (new_parent, &new_name), flags)
        });
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let opener = opener(request, flags);
        self.serve((request, inode), reply, move |workdir, call| {
            workdir.open(inode, opener, |file| call.with_reply(|reply| reply.open_backing(file))?)
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let (name, how) = (name.to_owned(), (real_mode(mode), owner, opener(request, flags)));
        self.serve((request, parent), reply, move |workdir, call| {
            workdir.create_file((parent, Some(&name)), how, |file| call.with_reply(|reply| reply.open_backing(file))?)
        });
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: Mode,
        _: Mode,
        flags: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let how = (real_mode(mode), owner, opener(request, flags));
        self.serve((request, parent), reply, move |workdir, call| {
            workdir.create_file((parent, None), how, |file| call.with_reply(|reply| reply.open_backing(file))?)
        });
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.serve((request, inode), reply, move |workdir, _| workdir.read(handle, offset, size as usize));
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        if self.0.route(inode).is_err() {
            return reply.error(Errno::EBADF);
        }
        let Some((workdir, call)) = self.begin(inode, reply) else { return };
        let is_mapped = flags.contains(WriteFlags::FUSE_WRITE_CACHE);
        let write = move |workdir: &Workdir, data: &[u8]| {
            let write = if is_mapped { Workdir::write_back } else { Workdir::write };
            write(workdir, handle, offset, data).map(|()| data.len() as u32)
        };
        if let Some(_permit) = self.0.executor.try_inline() {
            return complete(&workdir, call, |_| write(&workdir, data));
        }
        // Only a write that has to wait is copied. The kernel itself bounds those from mappings.
        match (!is_mapped).then(|| self.0.memory.claim(workdir.quota.uid, data.len())).transpose() {
            Ok(claim) => {
                let data = data.to_vec();
                self.0.executor.defer(owners_queue(&workdir), move || {
                    complete(&workdir, call, |_| write(&workdir, &data));
                    drop(claim);
                });
            }
            Err(refusal) => complete(&workdir, call, |_| Err(refusal.into())),
        }
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        // This is answered first, since it takes a place in a queue of the kernel's that all users share.
        let workdir = self.0.route(inode);
        reply.ok();
        if let Ok(workdir) = workdir {
            self.0.executor.run(owners_queue(&workdir), move || workdir.release(handle));
        }
    }

    fn fsync(&self, request: &Request, inode: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.serve((request, inode), reply, move |workdir, _| {
            let open = workdir.handle(handle)?;
            if data_only { open.file().sync_data() } else { open.file().sync_all() }
        });
    }

    fn fallocate(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let mode = rustix::fs::FallocateFlags::from_bits_retain(mode.bits() as u32);
        self.serve((request, inode), reply, move |workdir, _| workdir.allocate(handle, offset, length, mode));
    }

    fn lseek(&self, request: &Request, inode: INodeNo, handle: FileHandle, from: u64, to: Whence, reply: ReplyLseek) {
        let wanted = if to == Whence::Data { SeekFrom::Data(from) } else { SeekFrom::Hole(from) };
        self.serve((request, inode), reply, move |workdir, _| {
            Ok(rustix::fs::seek(workdir.handle(handle)?.file(), wanted)?)
        });
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(self.0.new_handle(), FopenFlags::empty());
    }

    fn readdir(&self, request: &Request, inode: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectory) {
        let (place, uid) = ((handle, offset), caller(request));
        if inode == INodeNo::ROOT {
            let send = |answer, reply: ReplyDirectory| match answer {
                Ok(()) => reply.ok(),
                Err(errno) => reply.error(errno),
            };
            return self.serve_root(request, reply, send, move |scratch, reply| {
                let listing = take_listing(scratch, place, || Listing::of_root(scratch, uid))?;
                read_listing(scratch, place, listing, reply);
                Ok(())
            });
        }
        self.serve((request, inode), reply, move |workdir, call| {
            let listing = take_listing(&workdir.scratch, place, || Listing::of_directory(workdir, inode))?;
            call.with_reply(|reply| read_listing(&workdir.scratch, place, listing, reply))
        });
    }

    fn releasedir(&self, request: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        let listing = self.0.listings.lock().remove(&handle);
        reply.ok();
        self.0.executor.run(QueueId::Root { uid: caller(request) }, move || drop(listing));
    }

    fn fsyncdir(&self, request: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve((request, inode), reply, move |workdir, _| {
            File::open(by_descriptor(workdir.resolve(inode)?.file()))?.sync_all()
        });
    }

    fn ioctl(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        let workdir = self.0.route(inode).ok().filter(|workdir| workdir.root == inode);
        let bytes = match command {
            misses::COMMAND => workdir.map(|workdir| workdir.misses.lock().to_bytes()),
            refusal::COMMAND => workdir.and_then(|workdir| workdir.refusal.lock().as_ref().map(Refusal::to_bytes)),
            _ => return reply.error(Errno::ENOTTY),
        };
        reply.ioctl(0, &bytes.unwrap_or_default());
    }

    fn statfs(&self, request: &Request, inode: INodeNo, reply: ReplyStatfs) {
        let send = |answer: Result<(rustix::fs::StatVfs, crate::cache::Room), Errno>, reply: ReplyStatfs| match answer {
            Ok((space, room)) => {
                let usable = u64::try_from(room.bytes).unwrap_or(0) / space.f_frsize.max(1);
                let inodes = u64::try_from(room.inodes).unwrap_or(0).min(space.f_ffree);
                let (block, name, fragment) = (space.f_bsize as u32, space.f_namemax as u32, space.f_frsize as u32);
                reply.statfs(space.f_blocks, space.f_bfree, usable, space.f_files, inodes, block, name, fragment);
            }
            Err(errno) => reply.error(errno),
        };
        self.serve_root(request, reply, send, move |scratch, _| scratch.space(inode));
    }
}

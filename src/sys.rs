//! What needs `unsafe` or has no safe wrapper, in one place.
#![allow(unsafe_code)]

pub mod tap;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;

/// Reaches the very file behind a descriptor, for the calls that take only paths.
pub fn by_descriptor(file: impl std::os::fd::AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Stats a path from the kernel's cache alone, which also works on a mount whose server is absent.
pub fn stat_without_asking(path: &std::path::Path) -> rustix::io::Result<rustix::fs::Statx> {
    use rustix::fs::{AtFlags, CWD, StatxFlags};
    rustix::fs::statx(CWD, path, AtFlags::STATX_DONT_SYNC | AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
}

/// This same binary in one of its hidden roles, with `link` as its standard input.
pub fn own_program(role: &str, link: UnixStream) -> Command {
    program("/proc/self/exe", role, link)
}

/// As [`own_program`], for another build of it.
pub fn other_program(binary: BorrowedFd<'_>, role: &str, link: UnixStream) -> Command {
    program(&by_descriptor(binary), role, link)
}

fn program(path: &str, role: &str, link: UnixStream) -> Command {
    let mut command = Command::new(path);
    command.arg0("sidefs").args(["internal", role]).stdin(OwnedFd::from(link)).stdout(Stdio::null()).current_dir("/");
    #[cfg(test)]
    command.args(crate::transfer::fixture::WORKER_ARGUMENTS);
    command
}

/// Has the command lead a session, which has no terminal, and be killed if the thread that starts it ends.
pub fn run_in_own_session(command: &mut Command) {
    let detach = || {
        rustix::process::setsid()?;
        Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?)
    };
    // SAFETY: between the fork and the exec this makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(detach) };
}

/// The supplementary groups that the peer had when it connected.
pub fn peer_groups(stream: &UnixStream) -> io::Result<Vec<u32>> {
    let mut groups = vec![0u32; 64];
    loop {
        let mut bytes = size_of_val(groups.as_slice()) as libc::socklen_t;
        // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
        let status = unsafe {
            let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERGROUPS);
            libc::getsockopt(stream.as_raw_fd(), level, name, groups.as_mut_ptr().cast(), &raw mut bytes)
        };
        let error = io::Error::last_os_error();
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        if status == 0 {
            return Ok(groups);
        } else if error.raw_os_error() != Some(libc::ERANGE) {
            return Err(error);
        }
    }
}

/// Closes what the shell or scheduler left open, so that a pipe does not wait for the node's end.
/// Call it before anything in this process has opened a file.
pub fn close_inherited_descriptors() {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<i32> = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: no Rust value owns a descriptor yet; the listing's own is already closed, which is harmless.
        unsafe { libc::close(descriptor) };
    }
}

/// Forks, and ends the child with the status that `child` returns. The caller must have no other threads.
pub fn fork(child: impl FnOnce() -> i32) -> io::Result<rustix::process::Pid> {
    // SAFETY: with one thread no lock can be held at the fork, so the child may allocate and do I/O.
    match unsafe { libc::fork() } {
        0 => std::process::exit(child()),
        ..0 => Err(io::Error::last_os_error()),
        pid => rustix::process::Pid::from_raw(pid).ok_or_else(io::Error::last_os_error),
    }
}

/// Changes this process's variables. Call it only while the process has one thread.
pub fn set_variables(variables: Vec<(&str, std::ffi::OsString)>) {
    for (name, value) in variables {
        // SAFETY: there is no other thread that could be reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Takes over a backing id that a predecessor registered on the same connection.
pub fn adopt_backing(reply: &fuser::ReplyOpen, id: u32) -> fuser::BackingId {
    // SAFETY: ids come from the ledger, which drops each before it is closed and lives as long as the connection.
    unsafe { reply.wrap_backing(id) }
}

/// Makes `target`, which something else owns, refer to the same open file as `source`.
pub fn redirect(target: BorrowedFd<'_>, source: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: both are open, and `target` stays open, so its owner can go on using and closing it.
    if unsafe { libc::dup3(source.as_raw_fd(), target.as_raw_fd(), libc::O_CLOEXEC) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Maps the first `words` words of a file for the rest of this process's life. Touching one beyond its end is fatal.
pub fn map_shared(file: &std::fs::File, words: usize) -> io::Result<&'static [AtomicU64]> {
    use rustix::mm::{MapFlags, ProtFlags, mmap};
    let (bytes, rights) = (words * size_of::<AtomicU64>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, aligned to a page and never undone, and atomics may be changed by others.
    unsafe {
        let start = mmap(std::ptr::null_mut(), bytes, rights, MapFlags::SHARED, file, 0)?;
        Ok(std::slice::from_raw_parts(start.cast(), words))
    }
}

/// Reads one message, with its start in `shared` and whatever does not fit there in `rest`.
pub fn read_shared(source: &OwnedFd, shared: &[AtomicU64], rest: &mut [u8]) -> rustix::io::Result<usize> {
    let places = [
        libc::iovec { iov_base: shared.as_ptr().cast_mut().cast(), iov_len: size_of_val(shared) },
        libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() },
    ];
    // SAFETY: both places are borrowed for the call, and atomics may be written through a shared reference.
    let read = unsafe { libc::readv(source.as_raw_fd(), places.as_ptr(), 2) };
    usize::try_from(read).map_err(|_| rustix::io::Errno::from_raw_os_error(nix::errno::Errno::last_raw()))
}

/// The command of the sidefs ioctl `number`, which reads `N` bytes.
pub const fn read_opcode<const N: usize>(number: u8) -> u32 {
    rustix::ioctl::opcode::read::<[u8; N]>(b'S', number) as _
}

/// What an ioctl that reads `N` bytes gives. The part that it does not fill is zero.
pub fn read_by_ioctl<const N: usize>(file: &std::fs::File, number: u8) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let command = read_opcode::<N>(number);
    // SAFETY: the command encodes `N` as its size, so the kernel writes no more than `bytes` holds.
    if unsafe { libc::ioctl(file.as_raw_fd(), command as _, bytes.as_mut_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(bytes)
}

/// Restores the default action of `SIGCHLD`. A parent may leave it ignored, which loses the exit status of children.
pub fn reap_own_children() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Whether this process ignores `signal`, as its parent may have arranged.
pub fn is_ignored(signal: nix::sys::signal::Signal) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills in the present one.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &raw mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}

/// Ends this process by `signal`, without a core dump. Where that cannot be, as in process 1, it exits as a shell would.
pub fn die_of(signal: i32) -> ! {
    let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
    // SAFETY: the set is initialised before it is used, and the default action runs no code of ours.
    unsafe {
        let mut only: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&raw mut only);
        libc::sigaddset(&raw mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
        libc::raise(signal);
    }
    std::process::exit(128 + signal)
}

/// Waits until there is something to read, or the other end has gone.
pub async fn readable(descriptor: OwnedFd) -> io::Result<()> {
    // SAFETY: the registration owns the descriptor, so it stays open and the same for as long as it is registered.
    let registered =
        unsafe { tokio::io::unix::AsyncFd::register_with_interest(descriptor, tokio::io::Interest::READABLE) };
    registered?.readable().await.map(drop)
}

/// Whether any process has the file open for writing. The kernel tells by refusing a read lease.
pub fn is_open_for_writing(path: &std::path::Path) -> bool {
    let flags = rustix::fs::OFlags::RDONLY
        | rustix::fs::OFlags::NOFOLLOW
        | rustix::fs::OFlags::NONBLOCK
        | rustix::fs::OFlags::CLOEXEC;
    let Ok(file) = rustix::fs::open(path, flags, rustix::fs::Mode::empty()) else { return false };
    try_read_lease(&file.into()).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// Waits until there is something to read. Returns false if the time runs out or a signal comes first, and true after
/// any other error, which the read will then report.
pub fn readable_within(descriptor: BorrowedFd<'_>, time: std::time::Duration) -> bool {
    let mut watched = [rustix::event::PollFd::new(&descriptor, rustix::event::PollFlags::IN)];
    let timeout = rustix::event::Timespec::try_from(time).ok();
    !matches!(rustix::event::poll(&mut watched, timeout.as_ref()), Ok(0) | Err(rustix::io::Errno::INTR))
}

/// Takes a read lease and gives it back. It fails with `WouldBlock` if anything has the file open for writing.
pub fn try_read_lease(file: &std::fs::File) -> io::Result<()> {
    const F_SETSIG: i32 = 10;
    // A writer who comes in between breaks the lease. That would send SIGIO, which is fatal; SIGURG is ignored.
    for (command, argument) in
        [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, libc::F_RDLCK), (libc::F_SETLEASE, libc::F_UNLCK)]
    {
        // SAFETY: these commands take only integers.
        if unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Sends the dirty pages of a range that is not empty on their way to the disk, without waiting for them to arrive.
pub fn start_writeback(file: &std::fs::File, offset: u64, length: u64) -> io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: the call takes only integers.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, length as _, flags) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Appends up to `count` bytes from `offset` of `file` to `bytes`, without first filling their place with zeros.
/// `flags` are those of `preadv2`. Returns how many bytes were read.
pub fn read_appending(
    file: &std::fs::File,
    bytes: &mut Vec<u8>,
    count: usize,
    offset: u64,
    flags: libc::c_int,
) -> io::Result<usize> {
    bytes.reserve_exact(count);
    let offset = offset.try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
    let place = libc::iovec { iov_base: bytes.spare_capacity_mut().as_mut_ptr().cast(), iov_len: count };
    // SAFETY: `place` lies within the spare capacity that was just reserved.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), &raw const place, 1, offset, flags) };
    let read = usize::try_from(read).map_err(|_| io::Error::last_os_error())?;
    // SAFETY: the kernel has written `read` bytes after the old length, and `read` is at most `count`.
    unsafe { bytes.set_len(bytes.len() + read) };
    Ok(read)
}

/// Has the allocator map large blocks afresh, and keep little of what is freed. Call it before any FUSE session.
///
/// By default glibc raises both limits when a large block is freed, as each session's handshake does with a buffer of
/// 16 MiB. Each arena would then keep up to 32 MiB, and a later session's buffer would be filled with zeros.
pub fn fix_allocator_limits() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take only integers.
    unsafe {
        // The buffer of the largest read, which is 1 MiB, is still reused.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// Has the allocator return to the kernel the memory that it keeps for later.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only an integer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Tells the kernel for how long the calling thread, and those that it starts, like to run at a stretch. From Linux
/// 6.12 on, a thread with a shorter slice takes the processor as soon as it wakes, though it gets no more of it.
pub fn set_time_slice(slice: std::time::Duration) {
    // SAFETY: the structure has only integers, for which zero is valid.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let (own, size, flags) = (0 as libc::c_long, size_of_val(&attributes) as libc::c_long, 0 as libc::c_long);
    // SAFETY: the kernel writes and reads at most `size` bytes of `attributes`. A failure leaves the thread as it was.
    unsafe {
        if libc::syscall(libc::SYS_sched_getattr, own, &raw mut attributes, size, flags) == 0 {
            attributes.sched_runtime = slice.as_nanos() as u64;
            libc::syscall(libc::SYS_sched_setattr, own, &raw const attributes, flags);
        }
    }
}

/// Gives the calling thread's disk requests the lowest priority that cannot starve. The idle class can, and would then
/// hold up others through the locks of the file system.
pub fn lower_io_priority() {
    const ONE_THREAD: libc::c_long = 1;
    const LOWEST_BEST_EFFORT: libc::c_long = 2 << 13 | 7;
    // SAFETY: the call takes only numbers. If it fails, the priority stays as it was.
    unsafe { libc::syscall(libc::SYS_ioprio_set, ONE_THREAD, 0 as libc::c_long, LOWEST_BEST_EFFORT) };
}

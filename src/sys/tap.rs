//! Standing between a library and a descriptor that it reads and writes.
//!
//! fuser calls `read` and `writev` on the FUSE device itself, and has no hook for either. A socket in the device's
//! place would cost each request two more switches of thread and a copy of its reply. So this program defines those two
//! functions, which the linker prefers to the C library's. For a descriptor without a tap they are the plain system
//! calls.

use std::ffi::{c_int, c_long, c_void};
use std::io::IoSlice;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::OnceLock;

use rustix::io::{Errno, Result};

/// What is called in place of the system calls.
pub trait Tap: Send + Sync {
    fn read(&self, buffer: &mut [u8]) -> Result<usize>;
    fn write(&self, parts: &[IoSlice<'_>]) -> Result<usize>;
}

/// A server has two connections. They are filled in order, and read without a lock, since a signal handler may read.
static TAPS: [OnceLock<(RawFd, &'static dyn Tap)>; 2] = [const { OnceLock::new() }; 2];

/// Sends every later `read` and `writev` of `descriptor` to `tap`. The descriptor must stay open until the process
/// exits, and be read only into initialised memory.
pub fn install(descriptor: BorrowedFd<'_>, tap: impl Tap + 'static) -> Result<()> {
    let entry: (RawFd, &'static dyn Tap) = (descriptor.as_raw_fd(), Box::leak(Box::new(tap)));
    if TAPS.iter().any(|place| place.set(entry).is_ok()) { Ok(()) } else { Err(Errno::MFILE) }
}

fn tap_of(descriptor: RawFd) -> Option<&'static dyn Tap> {
    TAPS.iter().map_while(OnceLock::get).find(|(tapped, _)| *tapped == descriptor).map(|(_, tap)| *tap)
}

fn as_in_c(result: Result<usize>) -> isize {
    result.map_or_else(
        |errno| {
            nix::errno::Errno::set_raw(errno.raw_os_error());
            -1
        },
        usize::cast_signed,
    )
}

/// # Safety
/// As for the C library's `read`.
#[unsafe(no_mangle)]
unsafe extern "C" fn read(descriptor: c_int, buffer: *mut c_void, count: usize) -> isize {
    // SAFETY: the caller lends `count` bytes at `buffer`, and those for a tapped descriptor are initialised.
    unsafe {
        match tap_of(descriptor) {
            Some(tap) => as_in_c(tap.read(std::slice::from_raw_parts_mut(buffer.cast(), count))),
            None => libc::syscall(libc::SYS_read, c_long::from(descriptor), buffer, count) as isize,
        }
    }
}

/// # Safety
/// As for the C library's `writev`.
#[unsafe(no_mangle)]
unsafe extern "C" fn writev(descriptor: c_int, parts: *const libc::iovec, count: c_int) -> isize {
    // SAFETY: the caller lends `count` valid `iovec`s, and `IoSlice` is guaranteed to have their layout.
    unsafe {
        match tap_of(descriptor) {
            Some(tap) => as_in_c(tap.write(std::slice::from_raw_parts(parts.cast(), count as usize))),
            None => libc::syscall(libc::SYS_writev, c_long::from(descriptor), parts, c_long::from(count)) as isize,
        }
    }
}

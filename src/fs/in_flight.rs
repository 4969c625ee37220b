//! Keeping a connection's unanswered requests for the next server, on a kernel that cannot resend them.
//!
//! Such a kernel hands out each request once, and waits for its answer for as long as the supervisor holds the device.
//! So the server has the kernel's `read` put each request straight into a slot of a file in memory, which the
//! supervisor holds too. There is thus no moment at which a request is only in the server. A slot is freed once its
//! reply is written, and a successor serves what it finds in the slots before it reads the device.
//!
//! A server can die between a reply and the freeing of its slot. The request is then served twice, and the kernel
//! rejects the second reply. That is harmless where the reply has content: at worst a count of opens or of lookups
//! stays too high. But a release must not count twice, and a read whose failure was reported must not succeed
//! afterwards, since that would clear the container's verdict. Those replies are only a status, which is noted in the
//! slot first, and which a successor merely sends again.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::session::RESENT;
use crate::sys::{self, tap::Tap};

/// Enough for a lookup of the longest name, which is 1024 bytes on these kernels.
const SLOT_BYTES: usize = 2048;
const SLOT_WORDS: usize = SLOT_BYTES / size_of::<u64>();
/// Further requests wait in the kernel, whoever makes them. Beyond 16,384 read-aheads each takes a thread, so this is
/// far more than one user can have. Only the slots that are used take memory.
const MAX_SLOTS: usize = 1 << 18;
/// `FUSE_FORGET`, `FUSE_INTERRUPT` and `FUSE_BATCH_FORGET`, for which nobody waits.
const UNANSWERED_OPCODES: [u32; 3] = [2, 36, 42];
/// Tells a noted status of zero from none.
const NOTED: u64 = 1 << 32;

/// How a `struct fuse_in_header` starts.
#[derive(FromBytes)]
#[repr(C)]
struct RequestHeader {
    length: u32,
    opcode: u32,
    id: u64,
}

/// A `struct fuse_out_header`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ReplyHeader {
    length: u32,
    status: i32,
    id: u64,
}

/// The noted status, and then the request as the kernel wrote it. A request of length zero marks a free slot.
#[derive(Clone, Copy)]
struct Slot(&'static [AtomicU64; SLOT_WORDS]);

impl Slot {
    const CAPACITY: usize = SLOT_BYTES - size_of::<u64>();

    fn request(self) -> &'static [AtomicU64] {
        &self.0[1..]
    }

    /// Returns the header of the request here, if there is one that awaits an answer.
    fn header(self) -> Option<RequestHeader> {
        let header: RequestHeader = zerocopy::transmute!([0, 1].map(|word| self.request()[word].load(SeqCst)));
        (header.length != 0 && !UNANSWERED_OPCODES.contains(&header.opcode)).then_some(header)
    }

    fn copy_to(self, buffer: &mut [u8], length: usize) {
        for (bytes, word) in buffer.as_chunks_mut().0.iter_mut().zip(self.request()).take(length.div_ceil(8)) {
            *bytes = word.load(SeqCst).to_ne_bytes();
        }
    }

    fn status(self) -> Option<i32> {
        Some(self.0[0].load(SeqCst)).filter(|word| word & NOTED != 0).map(|word| word as i32)
    }

    fn note_status(self, status: i32) {
        self.0[0].store(NOTED | u64::from(status.cast_unsigned()), SeqCst);
    }

    /// The request goes first, or a death in between would leave it without its status.
    fn clear(self) {
        self.request()[0].store(0, SeqCst);
        self.0[0].store(0, SeqCst);
    }
}

pub struct InFlight {
    device: OwnedFd,
    /// It grows by a slot when all are in use, and only that much of `mapped` may be touched.
    file: File,
    mapped: &'static [[AtomicU64; SLOT_WORDS]],
    slots: Mutex<Slots>,
    freed: Condvar,
}

#[derive(Default)]
struct Slots {
    count: usize,
    free: Vec<Slot>,
    /// By the kernel's id for the request.
    unanswered: HashMap<u64, Slot>,
    /// What earlier servers read, and this one has yet to.
    inherited: VecDeque<(RequestHeader, Slot)>,
}

impl InFlight {
    /// Takes over what is in `file`. Every earlier server must have exited.
    pub fn load(device: OwnedFd, file: File) -> io::Result<Self> {
        let mapped = sys::map_shared(&file, MAX_SLOTS * SLOT_WORDS)?.as_chunks().0;
        let count = file.metadata()?.len() as usize / SLOT_BYTES;
        let mut slots = Slots { count, ..Slots::default() };
        for slot in mapped.iter().take(count).map(Slot) {
            if let Some(header) = slot.header() {
                // Only an `ioctl` can be too long for its slot, and resources have none.
                let is_cut = header.length as usize > Slot::CAPACITY;
                let Some(status) = slot.status().or(is_cut.then_some(-libc::ENOSYS)) else {
                    slots.unanswered.insert(header.id, slot);
                    slots.inherited.push_back((header, slot));
                    continue;
                };
                let reply = ReplyHeader { length: size_of::<ReplyHeader>() as u32, status, id: header.id };
                let _ = rustix::io::write(&device, reply.as_bytes());
            }
            slot.clear();
            slots.free.push(slot);
        }
        Ok(Self { device, file, mapped, slots: Mutex::new(slots), freed: Condvar::new() })
    }

    /// Returns a slot whose page is in memory: the kernel fails a request if it must fault for a reader that is being
    /// killed.
    fn take_slot(&self) -> Slot {
        let mut slots = self.slots.lock();
        loop {
            if let Some(slot) = slots.free.pop() {
                return slot;
            }
            if let Some(slot) = self.mapped.get(slots.count).map(Slot)
                && self.file.write_all_at(&[0; SLOT_BYTES], (slots.count * SLOT_BYTES) as u64).is_ok()
            {
                slots.count += 1;
                slot.clear();
                return slot;
            }
            self.freed.wait_for(&mut slots, Duration::from_millis(100));
        }
    }

    fn free(&self, slot: Slot) {
        slot.clear();
        self.slots.lock().free.push(slot);
        self.freed.notify_one();
    }
}

impl Tap for InFlight {
    fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        let inherited = self.slots.lock().inherited.pop_front();
        if let Some((RequestHeader { length, id, .. }, slot)) = inherited {
            slot.copy_to(buffer, length as usize);
            buffer[8..16].copy_from_slice(&(id | RESENT).to_ne_bytes());
            return Ok(length as usize);
        }
        let slot = self.take_slot();
        // The kernel wants room for the longest request that there could be.
        let read = sys::read_shared(&self.device, slot.request(), &mut buffer[Slot::CAPACITY..]);
        slot.copy_to(buffer, read.unwrap_or(0));
        match slot.header().filter(|_| read.is_ok()) {
            Some(header) => drop(self.slots.lock().unanswered.insert(header.id, slot)),
            None => self.free(slot),
        }
        read
    }

    /// Notifications come this way too. Their id is zero, which no request has.
    fn write(&self, parts: &[IoSlice<'_>]) -> Result<usize> {
        let (first, content) = parts.split_first().ok_or(Errno::INVAL)?;
        let mut header = ReplyHeader::read_from_bytes(first).map_err(|_| Errno::INVAL)?;
        let is_inherited = header.id & RESENT != 0;
        header.id &= !RESENT;
        let slot = self.slots.lock().unanswered.remove(&header.id);
        if let Some(slot) = slot.filter(|_| header.length as usize == size_of::<ReplyHeader>()) {
            slot.note_status(header.status);
        }
        let written = match is_inherited {
            true => rustix::io::writev(&self.device, &[&[IoSlice::new(header.as_bytes())], content].concat()),
            false => rustix::io::writev(&self.device, parts),
        };
        slot.into_iter().for_each(|slot| self.free(slot));
        written
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    const LOOKUP: u32 = 1;
    const FORGET: u32 = 2;

    /// A socket stands for the device, so that a server can die at a chosen moment.
    struct Connection {
        kernel: UnixDatagram,
        device: UnixDatagram,
        file: File,
    }

    impl Connection {
        fn new() -> Self {
            let (kernel, device) = UnixDatagram::pair().unwrap();
            kernel.set_nonblocking(true).and(device.set_nonblocking(true)).unwrap();
            Self { kernel, device, file: tempfile::tempfile().unwrap() }
        }

        fn server(&self) -> InFlight {
            InFlight::load(self.device.try_clone().unwrap().into(), self.file.try_clone().unwrap()).unwrap()
        }

        /// Sends a request, and checks that `server` reads it whole.
        fn ask(&self, server: &InFlight, opcode: u32, id: u64, length: usize) {
            self.kernel.send(&request(opcode, id, length)).unwrap();
            assert_eq!(next(server), Some(request(opcode, id, length)));
        }

        /// The id and the status of the next reply.
        fn reply(&self) -> Option<(u64, i32)> {
            let mut bytes = [0; 16];
            self.kernel.recv(&mut bytes).ok()?;
            ReplyHeader::read_from_bytes(&bytes).ok().map(|header| (header.id, header.status))
        }
    }

    fn request(opcode: u32, id: u64, length: usize) -> Vec<u8> {
        let body: Vec<u8> = (16..length).map(|at| at as u8).collect();
        [(length as u32).as_bytes(), opcode.as_bytes(), id.as_bytes(), &body].concat()
    }

    fn next(server: &InFlight) -> Option<Vec<u8>> {
        let mut buffer = vec![0; 8192];
        server.read(&mut buffer).ok().map(|length| buffer[..length].to_vec())
    }

    fn answer(server: &InFlight, id: u64, status: i32, content: &[u8]) {
        let header = ReplyHeader { length: 16 + content.len() as u32, status, id };
        server.write(&[IoSlice::new(header.as_bytes()), IoSlice::new(content)]).unwrap();
    }

    #[test]
    fn only_unanswered_requests_are_inherited_and_until_they_are_answered() {
        let connection = Connection::new();
        let first = connection.server();
        for (opcode, id) in [(LOOKUP, 2), (LOOKUP, 4), (FORGET, 6)] {
            connection.ask(&first, opcode, id, 1065);
        }
        answer(&first, 2, 0, b"entry");
        assert_eq!(connection.reply(), Some((2, 0)));
        for server in [connection.server(), connection.server()] {
            assert_eq!([next(&server), next(&server)], [Some(request(LOOKUP, 4 | RESENT, 1065)), None]);
        }
        answer(&connection.server(), 4 | RESENT, 0, b"entry");
        assert_eq!((connection.reply(), next(&connection.server())), (Some((4, 0)), None));
    }

    #[test]
    fn a_request_is_kept_by_the_read_itself() {
        let connection = Connection::new();
        let first = connection.server();
        connection.kernel.send(&request(LOOKUP, 2, 50)).unwrap();
        sys::read_shared(&first.device, first.take_slot().request(), &mut []).unwrap();
        assert_eq!(next(&connection.server()), Some(request(LOOKUP, 2 | RESENT, 50)));
    }

    #[test]
    fn a_status_that_was_noted_is_sent_again_and_its_request_is_not_served() {
        let connection = Connection::new();
        let first = connection.server();
        connection.ask(&first, LOOKUP, 2, 50);
        connection.ask(&first, LOOKUP, 4, 5000);
        first.slots.lock().unanswered[&2].note_status(-libc::EIO);
        assert_eq!(next(&connection.server()), None);
        assert_eq!([connection.reply(), connection.reply()], [Some((2, -libc::EIO)), Some((4, -libc::ENOSYS))]);
    }

    #[test]
    fn slots_are_used_again() {
        let connection = Connection::new();
        let server = connection.server();
        for id in 1..100 {
            connection.ask(&server, LOOKUP, id, 50);
            answer(&server, id, -libc::ENOENT, b"");
            assert_eq!(connection.reply(), Some((id, -libc::ENOENT)));
        }
        assert_eq!(connection.file.metadata().unwrap().len(), SLOT_BYTES as u64);
    }
}

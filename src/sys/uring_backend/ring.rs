//! The ring and the buffers that it receives into. All of this back end's `unsafe` is here.
//!
//! With `DEFER_TASKRUN` the kernel works on requests only inside this thread's `io_uring_enter`,
//! and a send with `MSG_DONTWAIT` has ended by then. So a stream's memory is shared with the kernel
//! only for the duration of [`Ring::exchange`].

#![expect(unsafe_code, reason = "io_uring is handed raw addresses")]

use std::io;
use std::num::NonZero;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use io_uring::types::{BufRingEntry, CancelBuilder, Fd, SubmitArgs};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use nix::libc::{MSG_DONTWAIT, MSG_NOSIGNAL, POLLIN};
// Unlike rustix's these call libc, where ThreadSanitizer sees that an address has been reused.
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::io::Errno;

/// The queues count against `RLIMIT_MEMLOCK`, so they are small. A longer batch takes several calls.
pub(super) const SUBMISSIONS: u32 = 128;
const COMPLETIONS: u32 = 512;
const BUFFERS: u16 = 256;
/// A little under a page, so that the buffers do not all start in the same cache set.
pub(super) const BUFFER_SIZE: usize = 4032;
/// A receive ends after this many bytes, and is begun again only if they have been read. Otherwise it
/// would move a whole burst into our memory for a reader that has paused.
pub(super) const RECEIVE_LIMIT: u32 = 2 * BUFFER_SIZE as u32;
const BUFFER_GROUP: u16 = 0;
/// The mapping holds the list of free buffers, and then the buffers.
const LIST_SIZE: usize = BUFFERS as usize * size_of::<BufRingEntry>();
const MAPPING_SIZE: usize = LIST_SIZE + BUFFERS as usize * BUFFER_SIZE;

/// The `user_data` of a send is this plus its index. A receive's is its id, which is smaller.
const SEND: u64 = 1 << 63;
const CANCEL: u64 = u64::MAX;
const WATCH: u64 = u64::MAX - 1;

/// Ids are below 2⁶³.
#[derive(Clone, Copy)]
pub(super) enum Request {
    Receive { id: u64, socket: RawFd },
    Cancel { id: u64 },
}

pub(super) struct Outgoing {
    pub(super) token: usize,
    pub(super) socket: RawFd,
    pub(super) bytes: Vec<u8>,
    pub(super) sent: Result<usize, Errno>,
}

/// One completion of a multishot receive. No bytes means EOF.
pub(super) struct Received<'a> {
    pub(super) id: u64,
    pub(super) bytes: Result<&'a [u8], Errno>,
    pub(super) is_last: bool,
}

pub(super) struct Ring {
    ring: IoUring,
    mapping: NonNull<u8>,
    /// How many buffers have been offered so far.
    offered: u16,
    enabled: bool,
    /// How many receives have not had their last completion.
    receives: usize,
    is_watching: bool,
    /// Linux takes a `RECEIVE_LIMIT` since 6.17. Before that, each receive is for one buffer.
    has_receive_limit: bool,
    /// After an error its queue may hold entries that name closed descriptors.
    has_failed: bool,
}

// SAFETY: the mapping belongs to this value alone, as a `Box`'s memory does. The kernel refuses a
// call from any thread but the one that enabled the ring.
unsafe impl Send for Ring {}

impl Ring {
    /// The ring belongs to the thread that first calls `exchange`.
    pub(super) fn open() -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_cqsize(COMPLETIONS)
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_r_disabled()
            .build(SUBMISSIONS)?;
        // A ring that is not enabled refuses this. Any other refusal is a filter's.
        if let Err(error) = ring.submit()
            && Errno::from_io_error(&error) != Some(Errno::BADFD)
        {
            return Err(error);
        }
        let size = const { NonZero::new(MAPPING_SIZE).unwrap() };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // After a fork, a private mapping would be a copy of the pages that the kernel knows. The
        // kernel would never see a buffer come back, and every receive would fail and begin again.
        // SAFETY: the system chooses the address, so nothing is overwritten.
        let mapping = unsafe { mmap_anonymous(None, size, access, MapFlags::MAP_SHARED) }?;
        let mut ring = Self {
            ring,
            mapping: mapping.cast(),
            offered: 0,
            enabled: false,
            receives: 0,
            is_watching: false,
            has_receive_limit: true,
            has_failed: false,
        };
        let (submitter, list) = (ring.ring.submitter(), mapping.as_ptr() as u64);
        // SAFETY: the list is page-aligned and zeroed, and the drop unregisters it before unmapping.
        unsafe { submitter.register_buf_ring_with_flags(list, BUFFERS, BUFFER_GROUP, 0) }?;
        (0..BUFFERS).for_each(|buffer| ring.offer(buffer));
        Ok(ring)
    }

    /// Whether something is under way that only [`sleep`](Self::sleep) would wake up for.
    pub(super) fn is_busy(&self) -> bool {
        self.receives > 0 || self.is_watching
    }

    /// Whether the descriptor given to `sleep` has had nothing to read, as of the last `exchange`.
    pub(super) fn is_watching(&self) -> bool {
        self.is_watching
    }

    /// Blocks until `exchange` has something to deliver, or `watched` is readable. It may end early.
    pub(super) fn sleep(&mut self, watched: RawFd, timeout: Option<Duration>) -> io::Result<()> {
        if !std::mem::replace(&mut self.is_watching, true) {
            let watch = opcode::PollAdd::new(Fd(watched), POLLIN as u32).build();
            // SAFETY: the entry names no memory.
            let pushed = unsafe { self.ring.submission().push(&watch.user_data(WATCH)) };
            pushed.expect("an exchange leaves the queue empty");
        }
        let Some(timeout) = timeout.map(Into::into) else {
            return self.enter(1);
        };
        let until_timeout = SubmitArgs::new().timespec(&timeout);
        unless_transient(self.ring.submitter().submit_with_args(1, &until_timeout))
    }

    /// Whether `exchange` may deliver something. The kernel can leave its flag set with no work left.
    pub(super) fn has_work(&mut self) -> bool {
        let (_, submissions, completions) = self.ring.split();
        submissions.taskrun() || submissions.cq_overflow() || !completions.is_empty()
    }

    /// Submits `requests`, makes all of `sends`, and passes on what has been received. Never blocks.
    /// Returns whether anything completed.
    pub(super) fn exchange(
        &mut self,
        requests: &[Request],
        sends: &mut [Outgoing],
        mut deliver: impl FnMut(Received<'_>),
    ) -> io::Result<bool> {
        if self.has_failed {
            return Err(io::Error::other("io_uring has failed"));
        }
        if !self.enabled {
            self.ring.submitter().register_enable_rings()?;
            self.enabled = true;
        }
        let is_receive = |request: &&Request| matches!(request, Request::Receive { .. });
        self.receives += requests.iter().filter(is_receive).count();
        let (mut next, mut unanswered, mut has_completed) = (0, sends.len(), false);
        loop {
            let mut queue = self.ring.submission();
            while next < requests.len() + sends.len() && !queue.is_full() {
                let entry = match next.checked_sub(requests.len()) {
                    None => request_entry(requests[next], self.has_receive_limit),
                    Some(index) => send_entry(&sends[index], index),
                };
                // SAFETY: only a send names memory. Its bytes stay borrowed until it has been
                // answered, or are leaked if this call fails before that.
                unsafe { queue.push(&entry) }.expect("the queue has room");
                next += 1;
            }
            let must_enter = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
            drop(queue);
            if (must_enter || unanswered > 0)
                && let Err(error) = self.enter(0)
            {
                (sends.iter_mut())
                    .for_each(|send| std::mem::forget(std::mem::take(&mut send.bytes)));
                self.has_failed = true;
                return Err(error);
            }
            while let Some(completion) = { self.ring.completion().next() } {
                has_completed = true;
                let result = completion.result();
                let result = usize::try_from(result).map_err(|_| Errno::from_raw_os_error(-result));
                match completion.user_data() {
                    CANCEL => {}
                    WATCH => self.is_watching = false,
                    id @ ..SEND => self.receive(id, result, completion.flags(), &mut deliver),
                    send => {
                        sends[(send - SEND) as usize].sent = result;
                        unanswered -= 1;
                    }
                }
            }
            if unanswered == 0 && next >= requests.len() && self.ring.submission().is_empty() {
                return Ok(has_completed);
            }
        }
    }

    fn enter(&mut self, awaited: u32) -> io::Result<()> {
        let mut flags = EnterFlags::GETEVENTS;
        // Otherwise `top` shows an idle loop as waiting for a disk.
        flags.set(
            EnterFlags::NO_IOWAIT,
            self.ring.params().is_feature_no_iowait(),
        );
        let count = self.ring.submission().len() as u32;
        let submitter = self.ring.submitter();
        // SAFETY: the flags ask for no argument, and whoever pushed the entries vouches for them.
        unless_transient(unsafe { submitter.enter::<()>(count, awaited, flags.bits(), None) })
    }

    fn receive(
        &mut self,
        id: u64,
        mut result: Result<usize, Errno>,
        flags: u32,
        deliver: &mut impl FnMut(Received<'_>),
    ) {
        if result == Err(Errno::INVAL) {
            // The kernel has refused the limit, which is no error of the stream's.
            (self.has_receive_limit, result) = (false, Err(Errno::CANCELED));
        }
        let buffer = cqueue::buffer_select(flags);
        let bytes = result.map(|len| match buffer {
            // SAFETY: the kernel has written `len` bytes to one of the buffers that were offered,
            // and leaves it alone until it is offered again, after `deliver` has returned.
            Some(buffer) => unsafe { std::slice::from_raw_parts(self.address(buffer), len) },
            None => &[][..],
        });
        let is_last = !cqueue::more(flags);
        self.receives -= usize::from(is_last);
        deliver(Received { id, bytes, is_last });
        buffer.into_iter().for_each(|buffer| self.offer(buffer));
    }

    fn address(&self, buffer: u16) -> *mut u8 {
        self.mapping
            .as_ptr()
            .wrapping_add(LIST_SIZE + usize::from(buffer) * BUFFER_SIZE)
    }

    fn offer(&mut self, buffer: u16) {
        let list = self.mapping.cast::<BufRingEntry>().as_ptr();
        // SAFETY: the index is within the list. The list has a place for every buffer, so the
        // kernel is done with this one.
        let entry = unsafe { &mut *list.add(usize::from(self.offered % BUFFERS)) };
        entry.set_addr(self.address(buffer) as u64);
        entry.set_len(BUFFER_SIZE as u32);
        entry.set_bid(buffer);
        self.offered = self.offered.wrapping_add(1);
        // SAFETY: the tail is an aligned `u16` in the list's first entry, and only this writes it.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(list).cast_mut()) };
        tail.store(self.offered, Ordering::Release); // Publishes the entry to the kernel.
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let submitter = self.ring.submitter();
        if self.enabled {
            // A receive keeps its socket open, and closing the ring would end it only later.
            let _ = submitter.register_sync_cancel(None, CancelBuilder::any());
        }
        if submitter.unregister_buf_ring(BUFFER_GROUP).is_ok() || !self.enabled {
            // SAFETY: the kernel has let go of the buffers, or never had a request to use them for.
            let _ = unsafe { munmap(self.mapping.cast(), MAPPING_SIZE) };
        }
    }
}

/// After any of these errors, the caller empties the completion queue and tries again.
fn unless_transient(entered: io::Result<usize>) -> io::Result<()> {
    match entered.as_ref().map_err(Errno::from_io_error) {
        Err(Some(Errno::INTR | Errno::BUSY | Errno::AGAIN | Errno::TIME)) => Ok(()),
        _ => entered.map(drop),
    }
}

fn request_entry(request: Request, has_receive_limit: bool) -> squeue::Entry {
    match request {
        // Some kernels that have no `total_len` ignore it, but they all refuse a `len`.
        Request::Receive { id, socket } if has_receive_limit => {
            let receive = opcode::RecvMulti::new(Fd(socket), BUFFER_GROUP);
            let receive = receive.len(BUFFER_SIZE as u32).total_len(RECEIVE_LIMIT);
            receive.build().user_data(id)
        }
        Request::Receive { id, socket } => {
            let receive = opcode::Recv::new(Fd(socket), std::ptr::null_mut(), BUFFER_SIZE as u32);
            let receive = receive.buf_group(BUFFER_GROUP).build();
            receive.flags(squeue::Flags::BUFFER_SELECT).user_data(id)
        }
        Request::Cancel { id } => opcode::AsyncCancel::new(id).build().user_data(CANCEL),
    }
}

fn send_entry(send: &Outgoing, index: usize) -> squeue::Entry {
    let (bytes, len) = (send.bytes.as_ptr(), send.bytes.len() as u32);
    let entry = opcode::Send::new(Fd(send.socket), bytes, len).flags(MSG_DONTWAIT | MSG_NOSIGNAL);
    entry.build().user_data(SEND + index as u64)
}

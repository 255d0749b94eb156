//! What a loop holds for one stream: input that the ring has received, and output that it is to send. It does no I/O.

use std::io::{self, IoSlice};
use std::mem::take;
use std::os::fd::RawFd;

use rustix::io::Errno;

use super::ring::BUFFER_SIZE;

/// A larger write goes straight to the system: its copy would cost more than its call.
const LARGEST_BUFFERED_WRITE: usize = 4096;
/// The most output that a stream holds.
const OUTPUT_LIMIT: usize = 16 * 1024;
/// A stream gets a receive after this many small reads in a row, so a short-lived one never does.
const SMALL_READS_AT_FIRST: u8 = 3;
pub(super) const SMALL_READS_AFTER_LARGE: u8 = 16;
/// How many emptied buffers are kept for the next stream, and the most room that one keeps.
pub(super) const SPARES: usize = 512;
const SPARE_ROOM: usize = 4096;

/// One stream's state. An idle stream costs nothing more.
#[derive(Default)]
pub(super) struct Slot {
    /// `None` while there is no input, output or error to hold.
    pub(super) buffers: Option<Box<Buffers>>,
    /// Valid for as long as the slot is in use, since a stream is detached before it is closed.
    pub(super) socket: RawFd,
    /// Tells this stream's receive from those of the token's earlier owners.
    pub(super) serial: u32,
    pub(super) input: InputMode,
    /// How many more small reads bring a receive. Zero in a slot that has had no read.
    pub(super) small_reads_left: u8,
    /// Whether its token is in the table's list of streams that have something for the ring.
    pub(super) is_listed: bool,
    /// After EOF or a failure, writes go to the system, which refuses them.
    pub(super) output_ended: bool,
    /// A flush that had to wait is over, and has not been polled since.
    pub(super) has_unseen_flush: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum InputMode {
    /// mio tells of input, and reads go to the system.
    #[default]
    Direct,
    /// The same, until the next exchange arms a receive.
    ToArm,
    Armed,
    /// The receive has taken as much as one may, and the next exchange begins another.
    ToRenew,
    /// The next exchange cancels the receive.
    ToCancel,
    Cancelling,
}

#[derive(Default)]
pub(super) struct Buffers {
    input: Vec<u8>,
    /// How much of `input` has been read.
    consumed: usize,
    /// A read gets this error once it has had all of `input`.
    pub(super) read_error: Option<Errno>,
    pub(super) output: Vec<u8>,
    pub(super) write_error: Option<Errno>,
    /// The system took no more, so the next send waits for mio's event.
    pub(super) is_blocked: bool,
    /// Whether somebody waits for `output` to empty.
    pub(super) is_awaited: bool,
    /// Whether EOF is to follow `output`.
    pub(super) owes_eof: bool,
}

impl Slot {
    pub(super) fn is_receiving(&self) -> bool {
        !matches!(self.input, InputMode::Direct | InputMode::ToArm)
    }

    /// How much output has not been handed to the system.
    #[inline]
    pub(super) fn unsent(&self) -> usize {
        self.buffers.as_ref().map_or(0, |it| it.output.len())
    }

    /// Whether a new slot would do as well.
    pub(super) fn is_vacant(&self) -> bool {
        let is_idle = self.buffers.is_none() && self.input == InputMode::Direct;
        is_idle && self.small_reads_left == 0 && !self.output_ended
    }
}

/// One stream's slot, with the parts of the table that an operation on it may change.
pub(super) struct StreamEntry<'a> {
    pub(super) token: usize,
    pub(super) slot: &'a mut Slot,
    pub(super) listed: &'a mut Vec<usize>,
    #[expect(clippy::vec_box, reason = "a slot takes the box as it is")]
    pub(super) spares: &'a mut Vec<Box<Buffers>>,
}

impl StreamEntry<'_> {
    /// The input that has been received and not read. `None` means that the system is to be asked.
    #[inline]
    pub(super) fn input(&mut self) -> io::Result<Option<&[u8]>> {
        if let Some(buffers) = &mut self.slot.buffers
            && buffers.input.is_empty()
            && let Some(errno) = buffers.read_error.take()
        {
            return Err(errno.into());
        }
        match &self.slot.buffers {
            Some(buffers) if !buffers.input.is_empty() => {
                Ok(Some(&buffers.input[buffers.consumed..]))
            }
            _ if self.slot.is_receiving() => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(None),
        }
    }

    /// Fails once with `Interrupted` if a flush has ended and the task has not seen that yet, so that the task
    /// is polled again. The input may be the answer to that output, which on mio never comes before the end
    /// of the flush: hyper would take a client that read its response and left for one that gave up.
    #[inline]
    pub(super) fn yield_to_flush(&mut self) -> io::Result<()> {
        match take(&mut self.slot.has_unseen_flush) {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => Ok(()),
        }
    }

    /// Whether [`input`](Self::input) has bytes or an error to give. This takes neither.
    pub(super) fn input_or_error(&mut self) -> io::Result<bool> {
        let has_error = self
            .slot
            .buffers
            .as_ref()
            .is_some_and(|it| it.read_error.is_some());
        Ok(has_error || self.input()?.is_some())
    }

    /// Marks `count` bytes of input as read. Returns whether the next read would have to wait for the ring.
    #[inline]
    pub(super) fn consume(&mut self, count: usize) -> bool {
        let buffers = self.buffers();
        buffers.consumed += count;
        let is_empty = buffers.consumed == buffers.input.len();
        if is_empty {
            buffers.input.clear();
            buffers.consumed = 0;
            self.release_buffers();
        }
        is_empty && self.slot.is_receiving()
    }

    pub(super) fn is_receiving(&self) -> bool {
        self.slot.is_receiving()
    }

    /// For a stream that is about to be detached. Returns whether no receive is under way any more.
    pub(super) fn stop_receiving(&mut self) -> bool {
        match self.slot.input {
            InputMode::Direct | InputMode::ToArm | InputMode::ToRenew => {
                self.slot.input = InputMode::Direct
            }
            InputMode::Armed => {
                self.slot.input = InputMode::ToCancel;
                self.list();
            }
            InputMode::ToCancel | InputMode::Cancelling => {}
        }
        !self.slot.is_receiving()
    }

    /// Learns from a direct read, of `count` bytes or none, whether a receive would pay.
    pub(super) fn note_read(&mut self, count: usize, emptied: bool) {
        let left = &mut self.slot.small_reads_left;
        if count >= BUFFER_SIZE {
            *left = SMALL_READS_AFTER_LARGE;
        } else if emptied {
            *left = left.checked_sub(1).unwrap_or(SMALL_READS_AT_FIRST - 1);
            if *left == 0 {
                self.slot.input = InputMode::ToArm;
                self.list();
            }
        }
    }

    /// A send takes the error of a reset off the socket, where a read then finds only EOF.
    pub(super) fn send_error(&self) -> Option<Errno> {
        let error = self.slot.buffers.as_ref()?.write_error;
        error.filter(|errno| *errno != Errno::PIPE)
    }

    /// Passes on the `count` of a read, but replaces EOF with that error. As with the system, a write then gets `EPIPE`.
    #[inline]
    pub(super) fn unless_reset(&mut self, count: usize) -> io::Result<usize> {
        let Some(errno) = self.send_error().filter(|_| count == 0) else {
            return Ok(count);
        };
        self.buffers().write_error = Some(Errno::PIPE);
        Err(errno.into())
    }

    /// Takes all of a small write, unless it `may_fail`. `None` means that it is to go to the system.
    #[inline]
    pub(super) fn write(
        &mut self,
        slices: &[IoSlice<'_>],
        may_fail: bool,
    ) -> io::Result<Option<usize>> {
        let len = slices.iter().map(|slice| slice.len()).sum();
        let is_small = (1..=LARGEST_BUFFERED_WRITE).contains(&len);
        if self.slot.output_ended && self.slot.unsent() > 0 {
            return Err(Errno::PIPE.into());
        }
        if !is_small
            || may_fail
            || self.slot.output_ended
            || self.slot.unsent() + len > OUTPUT_LIMIT
        {
            return self.check_flushed().map(|()| None);
        }
        let buffers = self.buffers();
        slices
            .iter()
            .for_each(|slice| buffers.output.extend_from_slice(slice));
        if !buffers.is_blocked {
            self.list();
        }
        Ok(Some(len))
    }

    /// Fails with `WouldBlock` while there is output, and then once with the error of its send.
    #[inline]
    pub(super) fn check_flushed(&mut self) -> io::Result<()> {
        self.slot.has_unseen_flush = false;
        let Some(buffers) = &mut self.slot.buffers else {
            return Ok(());
        };
        if !buffers.output.is_empty() {
            buffers.is_awaited = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        buffers
            .write_error
            .take()
            .map_or(Ok(()), |errno| Err(errno.into()))
    }

    /// Gives the output to `send`, without waiting for the ring, and then is as `check_flushed`.
    pub(super) fn send_now(
        &mut self,
        send: impl FnOnce(&[u8]) -> io::Result<usize>,
    ) -> io::Result<()> {
        if let Some(buffers) = &mut self.slot.buffers
            && !buffers.output.is_empty()
        {
            buffers.output.drain(..send(&buffers.output)?);
        }
        self.check_flushed()
    }

    /// Whether EOF was to follow the output that `send_now` has sent, and is now the caller's to send.
    pub(super) fn take_owed_eof(&mut self) -> bool {
        (self.slot.buffers.as_mut()).is_some_and(|buffers| take(&mut buffers.owes_eof))
    }

    /// Ends the output. Returns whether the caller is to send EOF now. Otherwise EOF follows what is buffered.
    pub(super) fn end_output(&mut self) -> bool {
        self.slot.output_ended = true;
        if self.slot.unsent() > 0 {
            self.buffers().owes_eof = true;
        }
        self.slot.unsent() == 0
    }

    /// Returns how much is unread now.
    pub(super) fn add_input(&mut self, bytes: &[u8]) -> usize {
        let buffers = self.buffers();
        if buffers.consumed > 0 {
            buffers.input.drain(..take(&mut buffers.consumed));
        }
        buffers.input.extend_from_slice(bytes);
        buffers.input.len()
    }

    /// Has the next exchange with the ring look at this stream.
    #[inline]
    pub(super) fn list(&mut self) {
        if !std::mem::replace(&mut self.slot.is_listed, true) {
            self.listed.push(self.token);
        }
    }

    #[inline]
    pub(super) fn buffers(&mut self) -> &mut Buffers {
        (self.slot.buffers).get_or_insert_with(|| self.spares.pop().unwrap_or_default())
    }

    #[inline]
    pub(super) fn release_buffers(&mut self) {
        let is_empty = |it: &mut Box<Buffers>| {
            it.input.is_empty()
                && it.output.is_empty()
                && it.read_error.or(it.write_error).is_none()
        };
        if let Some(mut buffers) = self.slot.buffers.take_if(is_empty)
            && self.spares.len() < SPARES
            && buffers.input.capacity().max(buffers.output.capacity()) <= SPARE_ROOM
        {
            (buffers.is_blocked, buffers.is_awaited) = (false, false);
            self.spares.push(buffers);
        }
    }
}

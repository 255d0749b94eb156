//! What a loop holds for each of its streams, and what it has to ask of the ring. It does no I/O.

use std::io::{self, IoSlice};
use std::mem::take;
use std::os::fd::RawFd;

use rustix::io::Errno;

use super::ring::{BUFFER_SIZE, Outgoing, Received, Request, SUBMISSIONS};
use crate::sys::readiness::Ready;

/// A larger write goes straight to the system: its copy would cost more than its call.
const LARGEST_BUFFERED_WRITE: usize = 4096;
/// The most output that a stream holds.
const OUTPUT_LIMIT: usize = 16 * 1024;
/// With more unread input than this, a stream's receive is cancelled. What that receive may still
/// take is bounded by [`RECEIVE_LIMIT`](super::ring::RECEIVE_LIMIT).
const INPUT_LIMIT: usize = BUFFER_SIZE;
/// A stream gets a receive after this many small reads in a row, so a short-lived one never does.
const SMALL_READS_AT_FIRST: u8 = 3;
const SMALL_READS_AFTER_LARGE: u8 = 16;
/// How many emptied buffers are kept for the next stream, and the most room that one keeps.
const SPARES: usize = 512;
const SPARE_ROOM: usize = 4096;

#[derive(Default)]
pub(super) struct Streams {
    /// By token.
    slots: Vec<Slot>,
    /// The tokens of the streams that have something for the ring.
    listed: Vec<usize>,
    cancels: Vec<Request>,
    #[expect(clippy::vec_box, reason = "a slot takes the box as it is")]
    spares: Vec<Box<Buffers>>,
    receives_so_far: u32,
}

/// It is all that an idle stream costs.
#[derive(Default)]
struct Slot {
    /// Only while there is something in them.
    buffers: Option<Box<Buffers>>,
    /// Valid for as long as the slot is in use, since a stream is detached before it is closed.
    socket: RawFd,
    /// Tells this stream's receive from those of the token's earlier owners.
    serial: u32,
    input: InputMode,
    /// The next `note_read` that counts. Zero in a slot that has had none.
    small_reads_left: u8,
    is_listed: bool,
    /// After EOF or a failure, writes go to the system, which refuses them.
    output_ended: bool,
    /// A flush that had to wait is over, and has not been polled since.
    flush_is_news: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum InputMode {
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
struct Buffers {
    input: Vec<u8>,
    /// How much of `input` has been read.
    consumed: usize,
    /// It comes behind `input`.
    read_error: Option<Errno>,
    output: Vec<u8>,
    write_error: Option<Errno>,
    /// The system took no more, so the next send waits for mio's event.
    is_blocked: bool,
    /// Whether somebody waits for `output` to empty.
    is_awaited: bool,
    /// Whether EOF is to follow `output`.
    owes_eof: bool,
}

/// What the table asks of its owner, besides the ring.
pub(super) enum Effect {
    Ready(usize, Ready),
    SendEof(RawFd),
    /// Have mio report this socket's input, or stop.
    Watch {
        token: usize,
        socket: RawFd,
        input: bool,
    },
}

impl Streams {
    pub(super) fn stream(&mut self, token: usize, socket: RawFd) -> Buffered<'_> {
        if self.slots.len() <= token {
            self.slots.resize_with(token + 1, Slot::default);
        }
        self.slots[token].socket = socket;
        self.known(token)
    }

    fn known(&mut self, token: usize) -> Buffered<'_> {
        Buffered {
            token,
            slot: &mut self.slots[token],
            listed: &mut self.listed,
            spares: &mut self.spares,
        }
    }

    /// Forgets a stream that is about to be closed.
    pub(super) fn remove(&mut self, token: usize) {
        let Some(slot) = self.slots.get_mut(token).map(take) else {
            return;
        };
        if slot.is_receiving() {
            let id = receive_id(token, slot.serial);
            self.cancels.push(Request::Cancel { id });
        }
        while self.slots.pop_if(|slot| slot.is_vacant()).is_some() {}
        if self.slots.len() < self.slots.capacity() / 8 {
            self.slots.shrink_to(SPARES);
        }
    }

    pub(super) fn unsent(&self, token: usize) -> usize {
        let buffers = self.slots.get(token).and_then(|slot| slot.buffers.as_ref());
        buffers.map_or(0, |buffers| buffers.output.len())
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.listed.is_empty() || !self.cancels.is_empty()
    }

    /// mio says that the socket has room, or has failed.
    pub(super) fn note_writable(&mut self, token: usize) {
        let buffers = self
            .slots
            .get_mut(token)
            .and_then(|slot| slot.buffers.as_mut());
        if buffers.is_some_and(|buffers| take(&mut buffers.is_blocked)) {
            self.known(token).list();
        }
    }

    /// Has every stream try its output again, and returns how much there is in all.
    pub(super) fn retry_all(&mut self) -> usize {
        (0..self.slots.len()).for_each(|token| self.note_writable(token));
        let buffers = self.slots.iter().filter_map(|slot| slot.buffers.as_ref());
        buffers.map(|buffers| buffers.output.len()).sum()
    }

    /// Moves a batch of what the ring is to do to `requests` and `sends`. Each send must come back
    /// through `note_sent` before the table is unlocked. A batch is small, since a receive that
    /// is to be cancelled goes on until the next.
    pub(super) fn take_requests(
        &mut self,
        requests: &mut Vec<Request>,
        sends: &mut Vec<Outgoing>,
        effect: &mut impl FnMut(Effect),
    ) {
        requests.append(&mut self.cancels);
        for token in self
            .listed
            .drain(..self.listed.len().min(SUBMISSIONS as usize))
        {
            let Some(slot) = self.slots.get_mut(token).filter(|slot| slot.is_listed) else {
                continue;
            };
            slot.is_listed = false;
            let socket = slot.socket;
            if slot.input == InputMode::ToArm {
                effect(Effect::Watch {
                    token,
                    socket,
                    input: false,
                });
            }
            if let InputMode::ToArm | InputMode::ToRenew = slot.input {
                self.receives_so_far = self.receives_so_far.wrapping_add(1);
                (slot.input, slot.serial) = (InputMode::Armed, self.receives_so_far);
                let id = receive_id(token, slot.serial);
                requests.push(Request::Receive { id, socket });
            }
            if slot.input == InputMode::ToCancel {
                slot.input = InputMode::Cancelling;
                let id = receive_id(token, slot.serial);
                requests.push(Request::Cancel { id });
            }
            if let Some(buffers) = &mut slot.buffers
                && !buffers.output.is_empty()
            {
                let (bytes, sent) = (take(&mut buffers.output), Ok(0));
                sends.push(Outgoing {
                    token,
                    socket,
                    bytes,
                    sent,
                });
            }
        }
    }

    pub(super) fn note_sent(&mut self, send: Outgoing, effect: &mut impl FnMut(Effect)) {
        let Outgoing {
            token,
            socket,
            mut bytes,
            sent,
        } = send;
        let mut stream = self.known(token);
        match sent {
            Ok(count) if count == bytes.len() => bytes.clear(),
            Ok(count) => drop(bytes.drain(..count)),
            // With TCP Fast Open the first send starts the handshake, and may have to wait for it.
            Err(Errno::AGAIN | Errno::INPROGRESS) => {}
            Err(errno) => {
                bytes.clear();
                stream.slot.output_ended = true;
                stream.buffers().write_error = Some(errno);
            }
        }
        let buffers = stream.buffers();
        buffers.is_blocked = !bytes.is_empty();
        buffers.output = bytes;
        if !buffers.is_blocked && take(&mut buffers.owes_eof) {
            effect(Effect::SendEof(socket));
        }
        if !buffers.is_blocked && take(&mut buffers.is_awaited) {
            effect(Effect::Ready(token, Ready::WRITE));
            stream.slot.flush_is_news = true;
        } else if buffers.is_blocked {
            // Whoever waits for this output must begin to watch for a stall.
            effect(Effect::Ready(token, Ready::WRITE | Ready::BACKED_UP));
        }
        stream.release_buffers();
    }

    pub(super) fn note_received(
        &mut self,
        received: Received<'_>,
        effect: &mut impl FnMut(Effect),
    ) {
        let Received { id, bytes, is_last } = received;
        let (token, cancel) = ((id >> 32) as usize, Request::Cancel { id });
        let is_current = |slot: &Slot| slot.is_receiving() && slot.serial == id as u32;
        if !self.slots.get(token).is_some_and(is_current) {
            self.cancels.extend((!is_last).then_some(cancel));
            return;
        }
        let mut stream = self.known(token);
        let suits_the_ring = match bytes {
            Ok([]) | Err(Errno::CANCELED) => false,
            Ok(bytes) => stream.add_input(bytes) <= INPUT_LIMIT && bytes.len() < BUFFER_SIZE,
            Err(Errno::NOBUFS) => true,
            Err(errno) => {
                stream.buffers().read_error = Some(errno);
                false
            }
        };
        effect(Effect::Ready(token, Ready::READ));
        let goes_on = suits_the_ring && stream.slot.input == InputMode::Armed;
        match (is_last, goes_on) {
            (false, true) => {}
            (false, false) => {
                if std::mem::replace(&mut stream.slot.input, InputMode::Cancelling)
                    != InputMode::Cancelling
                {
                    self.cancels.push(cancel);
                }
            }
            (true, true) => {
                stream.slot.input = InputMode::ToRenew;
                stream.list();
            }
            (true, false) => {
                stream.slot.input = InputMode::Direct;
                stream.slot.small_reads_left = SMALL_READS_AFTER_LARGE;
                let socket = stream.slot.socket;
                effect(Effect::Watch {
                    token,
                    socket,
                    input: true,
                });
            }
        }
    }
}

fn receive_id(token: usize, serial: u32) -> u64 {
    (token as u64) << 32 | u64::from(serial)
}

impl Slot {
    fn is_receiving(&self) -> bool {
        !matches!(self.input, InputMode::Direct | InputMode::ToArm)
    }

    /// Whether a new slot would do as well.
    fn is_vacant(&self) -> bool {
        let is_idle = self.buffers.is_none() && self.input == InputMode::Direct;
        is_idle && self.small_reads_left == 0 && !self.output_ended
    }
}

/// One stream's part of the table.
pub(super) struct Buffered<'a> {
    token: usize,
    slot: &'a mut Slot,
    listed: &'a mut Vec<usize>,
    #[expect(clippy::vec_box, reason = "a slot takes the box as it is")]
    spares: &'a mut Vec<Box<Buffers>>,
}

impl Buffered<'_> {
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

    /// Fails once with `Interrupted` after a flush has ended unseen, so that the task goes round
    /// again. The input may be the answer to that output, which on mio never comes before the end
    /// of the flush: hyper would take a client that read its response and left for one that gave up.
    #[inline]
    pub(super) fn yield_to_flush(&mut self) -> io::Result<()> {
        match take(&mut self.slot.flush_is_news) {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => Ok(()),
        }
    }

    /// Whether [`input`](Self::input) has either to give. The error is left for it.
    pub(super) fn input_or_error(&mut self) -> io::Result<bool> {
        let has_error = self
            .slot
            .buffers
            .as_ref()
            .is_some_and(|it| it.read_error.is_some());
        Ok(has_error || self.input()?.is_some())
    }

    /// Returns whether the next read would have to wait for the ring.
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

    /// Gives a read that error. As with the system, a write then gets `EPIPE`.
    pub(super) fn check_eof(&mut self) -> io::Result<()> {
        let Some(errno) = self.send_error() else {
            return Ok(());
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
        if self.slot.output_ended && self.unsent() > 0 {
            return Err(Errno::PIPE.into());
        }
        if !is_small || may_fail || self.slot.output_ended || self.unsent() + len > OUTPUT_LIMIT {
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
        self.slot.flush_is_news = false;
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

    #[inline]
    fn unsent(&self) -> usize {
        self.slot.buffers.as_ref().map_or(0, |it| it.output.len())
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

    /// Returns whether the caller is to send EOF. Otherwise that follows the output.
    pub(super) fn end_output(&mut self) -> bool {
        self.slot.output_ended = true;
        if self.unsent() > 0 {
            self.buffers().owes_eof = true;
        }
        self.unsent() == 0
    }

    /// Returns how much is unread now.
    fn add_input(&mut self, bytes: &[u8]) -> usize {
        let buffers = self.buffers();
        if buffers.consumed > 0 {
            buffers.input.drain(..take(&mut buffers.consumed));
        }
        buffers.input.extend_from_slice(bytes);
        buffers.input.len()
    }

    #[inline]
    fn list(&mut self) {
        if !std::mem::replace(&mut self.slot.is_listed, true) {
            self.listed.push(self.token);
        }
    }

    #[inline]
    fn buffers(&mut self) -> &mut Buffers {
        (self.slot.buffers).get_or_insert_with(|| self.spares.pop().unwrap_or_default())
    }

    #[inline]
    fn release_buffers(&mut self) {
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

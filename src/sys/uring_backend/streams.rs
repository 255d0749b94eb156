//! The table of a loop's streams. It turns their needs into requests for the ring, and takes in the
//! completions. It does no I/O.

use std::mem::take;
use std::net::TcpStream;
use std::os::fd::RawFd;

use mio::Interest;
use rustix::io::Errno;

use super::entry::{Buffers, InputMode, SMALL_READS_AFTER_LARGE, SPARES, Slot, StreamEntry};
use super::ring::{BUFFER_SIZE, Outgoing, Received, Request, SUBMISSIONS};
use crate::sys::mio_backend::SocketKind;
use crate::sys::readiness::Ready;

/// With more unread input than this, a stream's receive is cancelled. What that receive may still
/// take is bounded by [`RECEIVE_LIMIT`](super::ring::RECEIVE_LIMIT).
const INPUT_LIMIT: usize = BUFFER_SIZE;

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

/// What the table asks of its owner, besides the ring.
pub(super) enum Effect {
    Ready(usize, Ready),
    SendEof(RawFd),
    /// Have mio report these events of the socket with this token. It leaves input out while the ring receives.
    Watch(usize, RawFd, Interest),
}

impl Streams {
    pub(super) fn stream(&mut self, token: usize, socket: RawFd) -> StreamEntry<'_> {
        if self.slots.len() <= token {
            self.slots.resize_with(token + 1, Slot::default);
        }
        self.slots[token].socket = socket;
        self.known(token)
    }

    fn known(&mut self, token: usize) -> StreamEntry<'_> {
        StreamEntry {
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
        self.slots.get(token).map_or(0, Slot::unsent)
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
        self.slots.iter().map(Slot::unsent).sum()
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
                effect(Effect::Watch(token, socket, Interest::WRITABLE));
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
        let (token, mut bytes) = (send.token, send.bytes);
        let mut stream = self.known(token);
        match send.sent {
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
            effect(Effect::SendEof(send.socket));
        }
        if !buffers.is_blocked && take(&mut buffers.is_awaited) {
            effect(Effect::Ready(token, Ready::WRITE));
            stream.slot.has_unseen_flush = true;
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
                effect(Effect::Watch(
                    token,
                    stream.slot.socket,
                    TcpStream::INTEREST,
                ));
            }
        }
    }
}

fn receive_id(token: usize, serial: u32) -> u64 {
    (token as u64) << 32 | u64::from(serial)
}

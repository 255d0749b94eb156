//! The connection that lies under every protocol: its counters, whether its output is whole,
//! and why it closed.
//!
//! A raw handler, a pipeline, TLS, HTTP and a relay all reach it through a [`ChannelInfo`]. They
//! only say what they mean, and [`ending`](super::ending) carries that out once the channel has
//! been dropped:
//!
//! | They | The peer gets |
//! | --- | --- |
//! | Just drop the channel | All that was written, and then EOF |
//! | Call [`cut_short`](ChannelInfo::cut_short) | All that was written, and then a reset |
//! | Call [`abandon`](ChannelInfo::abandon) | A reset at once |

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::task::{Poll, Waker};

use super::close_reason::CloseReason;
use super::info::{ChannelExtras, ChannelInfo};
use crate::event_loop::{EventSource, cancel, local};
use crate::io_error::timed_out;
use crate::panic;
use crate::sync::lock;
use crate::sys::Ready;

/// What has happened to a connection so far.
pub(super) mod flag {
    /// Something counts the connection's reads and writes: its socket, or a wrapper around a
    /// stream of another crate's.
    pub(crate) const TRACKED: u16 = 1;
    /// A listener accepted it.
    pub(crate) const ACCEPTED: u16 = 1 << 1;
    /// A server's task runs its handler, and will wait for its ending.
    pub(crate) const SERVED: u16 = 1 << 2;
    /// A read has found EOF.
    pub(crate) const INPUT_ENDED: u16 = 1 << 3;
    /// EOF has been sent, so the output is whole.
    pub(crate) const OUTPUT_ENDED: u16 = 1 << 4;
    /// The last write left some of its bytes with the writer.
    pub(crate) const MID_WRITE: u16 = 1 << 5;
    /// The timer of the stall deadline is running.
    pub(crate) const BLOCKED: u16 = 1 << 6;
    /// A wrapper that was dropped has left output with the connection, which is to be sent first.
    pub(crate) const HANDED_OVER: u16 = 1 << 7;
    /// The system has reported a reset or a timeout, which it does only once.
    pub(crate) const BROKEN: u16 = 1 << 8;
    /// Nothing more may be written, and the connection ends in a reset.
    pub(crate) const CUT_SHORT: u16 = 1 << 9;
    /// That reset does not wait for the output to be delivered.
    pub(crate) const ABANDONED: u16 = 1 << 10;
    /// The channel has been dropped, and the loop has its socket.
    pub(crate) const DROPPED: u16 = 1 << 11;
    /// The socket has been closed.
    pub(crate) const CLOSED: u16 = 1 << 12;
    /// Some input came with the socket, and is to be read first.
    pub(crate) const EARLIER_INPUT: u16 = 1 << 13;
    /// A drain that is running out of time has shortened the stall timeout.
    pub(crate) const HURRIED: u16 = 1 << 14;
}

/// What a user can read and do.
impl ChannelInfo {
    /// How many bytes have been read from the connection. Under TLS they are the encrypted ones.
    pub fn bytes_read(&self) -> u64 {
        self.total(&self.0.bytes_read, |it| &it.read_off_loop)
    }

    /// How many bytes have been written to the connection, [queued](Self::queued_bytes) ones included.
    pub fn bytes_written(&self) -> u64 {
        self.total(&self.0.bytes_written, |it| &it.written_off_loop)
    }

    /// How many of the written bytes the peer has not taken yet. It costs a system call.
    ///
    /// For TCP those are the bytes that it has not acknowledged. For a Unix socket it is the memory
    /// taken by what it has not read, which falls in steps of up to 36 KiB. What a pipeline has not
    /// written yet is not counted. Only Linux tells, and only until the socket has been closed.
    pub fn queued_bytes(&self) -> Option<usize> {
        let queued = self.0.socket.queued(&self.event_loop().shared.selector)?;
        let extras = self.0.extras.get();
        Some(queued + extras.map_or(0, |extras| lock(&extras.handed_over).len()))
    }

    /// Why the connection has closed, or has begun to. It is `None` while the connection is open.
    pub fn close_reason(&self) -> Option<CloseReason> {
        let index = self.0.reason.load(Relaxed).checked_sub(1)?;
        Some(CloseReason::ALL[usize::from(index)])
    }

    /// Gives the connection up, from any thread. Its reads and writes fail from now on, and when
    /// the channel is dropped a TCP peer gets a reset, so that it does not take a part for the whole.
    pub fn abort(&self) {
        self.abandon(CloseReason::Aborted);
    }
}

/// How the connection is to end.
impl ChannelInfo {
    #[inline]
    pub(super) fn has(&self, any_of: u16) -> bool {
        // Relaxed: the flags guard no data. Where their order matters, there is a fence.
        self.0.flags.load(Relaxed) & any_of != 0
    }

    /// Sets `flags`, and returns all the flags as they were before.
    pub(super) fn raise(&self, flags: u16) -> u16 {
        self.0.flags.fetch_or(flags, Relaxed)
    }

    pub(super) fn lower(&self, flags: u16) -> u16 {
        self.0.flags.fetch_and(!flags, Relaxed)
    }

    /// Records why the connection is closing, and changes nothing else.
    pub(crate) fn note_closing(&self, reason: CloseReason) {
        let replace = |code: u8| {
            let known = code.checked_sub(1).map(|it| CloseReason::ALL[it as usize]);
            let wins = known.is_none_or(|known| reason.is_failure() && !known.is_failure());
            wins.then_some(reason as u8 + 1)
        };
        let is_new = (self.0.reason.fetch_update(Relaxed, Relaxed, replace)).is_ok();
        if is_new && reason == CloseReason::Stalled {
            self.event_loop().shared.counters.stalled_peers.increment();
        }
    }

    /// The output is not whole. What has been written is still delivered, but nothing more can be
    /// written, not even EOF, and a reset follows.
    pub(crate) fn cut_short(&self, reason: CloseReason) {
        self.note_closing(reason);
        self.raise(flag::CUT_SHORT);
    }

    /// Gives up the output. Every operation fails from now on, and the drop resets the connection.
    pub(crate) fn abandon(&self, reason: CloseReason) {
        if self.has(flag::CLOSED) {
            return;
        }
        self.note_closing(reason);
        self.raise(flag::CUT_SHORT | flag::ABANDONED);
        self.announce(Ready::STOPPED);
    }

    /// Records an event as the selector would, and wakes those who wait for it.
    pub(crate) fn announce(&self, ready: Ready) {
        let mut woken = Vec::new();
        self.0.record(ready, &mut woken);
        woken.into_iter().for_each(panic::wake);
        if ready.ends_wait_for(Ready::READ) && !self.event_loop().in_event_loop() {
            let info = self.clone();
            local::run_on(self.event_loop().id(), move |_| info.announce(ready));
        }
    }

    pub(crate) fn ends_in_reset(&self) -> bool {
        self.has(flag::CUT_SHORT)
    }

    /// Whether the system has reported the peer's reset, after which nothing can reach the peer.
    pub(super) fn was_reset_by_peer(&self) -> bool {
        self.has(flag::BROKEN) && self.close_reason() == Some(CloseReason::PeerReset)
    }

    /// The channel or its writing half is being dropped. In a panic, in a cancellation or in the middle
    /// of a write, that gives the output up.
    pub(crate) fn note_writer_dropped(&self) {
        if self.has(flag::OUTPUT_ENDED | flag::ABANDONED) {
            return;
        }
        if std::thread::panicking() {
            self.abandon(CloseReason::Panicked);
        } else if cancel::is_cancelling() || self.has(flag::MID_WRITE) && !self.ends_in_reset() {
            self.abandon(CloseReason::Cut);
        }
    }

    /// Fails if the connection may take no more output.
    #[inline]
    pub(crate) fn check_writable(&self) -> io::Result<()> {
        match self.ends_in_reset() {
            true => Err(self.reset_error()),
            false => Ok(()),
        }
    }

    #[cold]
    pub(super) fn reset_error(&self) -> io::Error {
        match (self.close_reason(), self.stall_timeout()) {
            (Some(CloseReason::Stalled), Some(limit)) => {
                timed_out(format!("the peer has taken no output for {limit:?}"))
            }
            (reason, _) => {
                let reason = reason.unwrap_or(CloseReason::Aborted);
                let problem = format!("{self} has been given up: {reason}");
                io::Error::new(ErrorKind::ConnectionAborted, problem)
            }
        }
    }

    /// Replaces the blank error of an operation on a source that has been stopped.
    #[cold]
    pub(super) fn explain(&self, error: io::Error) -> io::Error {
        match self.0.readiness.snapshot().has(Ready::STOPPED) {
            true if self.has(flag::ABANDONED) => self.reset_error(),
            true => self.event_loop().stopped_error(),
            false => error,
        }
    }

    /// Whether the connection is an open socket of this crate's, which ends itself when dropped.
    pub(crate) fn has_socket(&self) -> bool {
        self.0.socket.is_open()
    }

    /// Whether the selector has heard that the peer will send no more. If it hears so later,
    /// `waker` is woken.
    pub(crate) fn has_peer_closed(&self, waker: &Waker) -> bool {
        self.has_heard(Ready::PEER_CLOSED, waker)
    }

    /// As `has_peer_closed`, but for a reset, which no read reports once the peer has sent EOF.
    pub(super) fn has_failed(&self, waker: &Waker) -> bool {
        self.has_heard(Ready::FAILED, waker) || self.has(flag::ABANDONED)
    }

    fn has_heard(&self, news: Ready, waker: &Waker) -> bool {
        matches!(self.0.readiness.poll(news, waker, None), Poll::Ready(seen) if seen.has(news))
    }

    /// If the channel has been dropped, waits until the loop has carried out its ending.
    ///
    /// Fails if the peer stalled, so that output was given up.
    pub(crate) async fn ending(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_ended(cx.waker())).await;
        match self.close_reason() {
            Some(CloseReason::Stalled) => Err(self.reset_error()),
            _ => Ok(()),
        }
    }

    pub(super) fn poll_ended(&self, waker: &Waker) -> Poll<()> {
        if !self.has(flag::DROPPED) || self.has(flag::CLOSED) {
            return Poll::Ready(());
        }
        let mut waiting = lock(&self.extras().awaiting_close);
        if !waiting.iter().any(|known| known.will_wake(waker)) {
            waiting.push(waker.clone());
        }
        fence(SeqCst); // Pairs with the fence in `note_closed`.
        match self.has(flag::CLOSED) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    }

    pub(super) fn note_closed(&self) {
        if let Some(reason) = self.close_reason() {
            self.event_loop().shared.counters.closes[reason as usize].fetch_add(1, Relaxed);
        }
        self.raise(flag::CLOSED);
        fence(SeqCst); // Either `poll_ended` sees the flag, or this sees its waker.
        if let Some(extras) = self.0.extras.get() {
            drop(std::mem::take(&mut *lock(&extras.handed_over)));
            let waiting = std::mem::take(&mut *lock(&extras.awaiting_close));
            waiting.into_iter().for_each(panic::wake);
        }
    }
}

/// Picks the part of a count that other threads add to.
type OffLoop = fn(&ChannelExtras) -> &AtomicU64;

/// The counters. Each has a part that only the loop adds to, which needs no locked instruction.
impl ChannelInfo {
    #[inline]
    pub(super) fn count(&self, bytes: usize, on_loop: &AtomicU64, off_loop: OffLoop) {
        if self.event_loop().in_event_loop() {
            on_loop.store(on_loop.load(Relaxed) + bytes as u64, Relaxed);
        } else {
            std::hint::cold_path();
            off_loop(self.extras()).fetch_add(bytes as u64, Relaxed);
        }
    }

    fn total(&self, on_loop: &AtomicU64, off_loop: OffLoop) -> u64 {
        let extras = self.0.extras.get();
        on_loop.load(Relaxed) + extras.map_or(0, |it| off_loop(it).load(Relaxed))
    }
}

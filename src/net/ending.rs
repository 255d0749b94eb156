//! How a connection ends after its channel has been dropped.
//!
//! Closing a socket at once would be wrong in two ways. If input is unread, or more arrives, the
//! system resets the connection and destroys the output that it has not delivered. And if the
//! output is not whole, the peer gets an EOF that says that it is. So the loop keeps the socket,
//! discards its input, and closes it when that can do no harm. Most endings are over at their first
//! step, within the drop. The others become tasks.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::buffers;
use super::close_reason::CloseReason;
use super::connection::flag;
use super::delivery::Delivery;
use super::info::ChannelInfo;
use super::registered::Registered;
use super::serving::after_handler_poll;
use crate::event_loop::{TaskInfo, local};
use crate::sync::lock;
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;
use crate::sys::{self, Ready, Socket, StreamKind};
use crate::task::NewTask;
use crate::time::{self, Sleep};

/// A peer that has sent nothing for this long has stopped sending.
const QUIET: Duration = Duration::from_millis(250);
/// How long a peer that has all the output may go on sending. It may not read until it has finished.
const LONGEST_LINGER: Duration = Duration::from_secs(2);
/// How long the end of `block_on` waits for a peer that takes none of the output in our buffers.
const LAST_STALL: Duration = Duration::from_secs(1);
/// No event tells of an acknowledgement, so it is looked for, after pauses that grow up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(64);
const READS_PER_STEP: usize = 16;

/// A dropped channel's socket. Dropping this closes it.
pub(super) struct SocketEnding<K: StreamKind> {
    /// It is `None` only within the drop.
    io: Option<Registered<Socket<K>>>,
    /// Whether a server's task waits for this, so that a drain need not count it again.
    is_awaited: bool,
    /// Whether a peer that goes on sending gets [`LONGEST_LINGER`]. A client that just drops a download
    /// wants it to stop.
    lingers: bool,
    has_input_ended: bool,
    is_over: bool,
    /// When input last came. This and `delivery` go by the system's clock, since a paused one would
    /// leave a real peer no time at all.
    input_at: Option<Instant>,
    delivery: Option<Delivery>,
    /// The latest pause between two steps. It is zero until this has become a task.
    pause: Duration,
    timer: Option<Sleep>,
}

impl<K: StreamKind> SocketEnding<K> {
    /// Takes the socket of a channel that is being dropped.
    pub(super) fn begin(io: Registered<Socket<K>>) {
        let info = io.info().clone();
        info.note_writer_dropped();
        info.end_stall();
        let has_input_ended = info.has(flag::INPUT_ENDED);
        info.note_closing(match has_input_ended {
            true => CloseReason::PeerClosed,
            false => CloseReason::Finished,
        });
        let ending = Self {
            is_awaited: info.raise(flag::DROPPED) & flag::SERVED != 0,
            lingers: info.has(flag::ACCEPTED | flag::OUTPUT_ENDED),
            has_input_ended,
            is_over: false,
            input_at: None,
            delivery: None,
            pause: Duration::ZERO,
            timer: None,
            io: Some(io),
        };
        after_handler_poll(&info, move || ending.run());
    }

    fn run(mut self) {
        self.step();
        if !self.is_over {
            let task = match self.is_awaited {
                true => task_info().in_background(),
                false => task_info(),
            };
            NewTask::runtime(task).spawn(&self.info().event_loop().clone(), self);
        }
    }

    fn io(&self) -> &Registered<Socket<K>> {
        self.io.as_ref().expect("only the drop takes the socket")
    }

    fn info(&self) -> &ChannelInfo {
        self.io().info()
    }

    /// Does what can be done without waiting.
    fn step(&mut self) {
        self.is_over = self.info().has(flag::ABANDONED | flag::BROKEN)
            || self.try_step().unwrap_or_else(|error| {
                let info = self.info();
                if info.close_reason() != Some(CloseReason::PeerClosed) {
                    info.note_error(error);
                }
                if info.has(flag::HANDED_OVER) {
                    info.cut_short(CloseReason::Cut);
                }
                true
            });
    }

    /// Returns whether the socket is to be closed now.
    fn try_step(&mut self) -> io::Result<bool> {
        let is_flushed = self.flush()?;
        let (io, info) = (self.io(), self.info());
        if is_flushed && !info.ends_in_reset() {
            // After the peer's EOF nothing can provoke a reset, so the system can do the rest. And with
            // no output at stake, a reset is how a sender learns that its input was not read.
            if self.has_input_ended || info.bytes_written() == 0 {
                return Ok(true);
            }
            if !info.has(flag::OUTPUT_ENDED) {
                // The program has asked for a reset, through the socket's options.
                if io.source().options().resets_on_close() {
                    info.abandon(CloseReason::Aborted);
                    return Ok(true);
                }
                info.raise(flag::OUTPUT_ENDED);
                io.attempt(Socket::shut_down_writing)?;
            }
        }
        let now = sys::now();
        self.discard_input(now)?;
        if self.info().0.readiness.snapshot().has(Ready::FAILED) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let is_safe = is_flushed && self.has_input_ended && !self.info().ends_in_reset();
        Ok(is_safe || self.has_waited_enough(is_flushed, now))
    }

    /// Hands the system what is in our own buffers. Returns whether it has taken all.
    fn flush(&self) -> io::Result<bool> {
        let io = self.io();
        let flushed = io.attempt(|socket, cx| {
            if io.info().has(flag::HANDED_OVER) {
                let mut handed_over = lock(&io.info().extras().handed_over);
                while !handed_over.is_empty() {
                    socket.try_flush(cx)?;
                    let count = socket.try_write(cx, &handed_over)?;
                    bytes::Buf::advance(&mut *handed_over, count);
                }
                io.info().lower(flag::HANDED_OVER);
            }
            socket.try_flush(cx)
        });
        match flushed {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            flushed => flushed.map(|()| true),
        }
    }

    fn discard_input(&mut self, now: Instant) -> io::Result<()> {
        for _ in 0..READS_PER_STEP {
            if self.has_input_ended {
                break;
            }
            let read = |buf: &mut [u8]| self.io().attempt(|socket, cx| socket.try_read(cx, buf));
            match buffers::lend(buffers::SIZE, read) {
                Ok(0) => self.has_input_ended = true,
                Ok(_) => self.input_at = Some(now),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether the peer has all the output and is not sending, or has run out of time.
    fn has_waited_enough(&mut self, is_flushed: bool, now: Instant) -> bool {
        let info = self.io().info().clone();
        let queued = info.queued_bytes();
        if queued.is_none() && self.delivery.is_none() && info.bytes_written() > 0 {
            // The system does not tell what has been delivered, so silence is the only evidence.
            (self.input_at, self.lingers) = (Some(now), true);
        }
        let delivery = self.delivery.get_or_insert_with(|| Delivery::new(now));
        delivery.look(now, queued.unwrap_or(0) as u64); // Nothing is written any more.
        let still_for = now - delivery.moved_at();

        let eof = info.has(flag::OUTPUT_ENDED);
        if is_flushed && !self.io().source().could_lose(queued.unwrap_or(0), eof) {
            let is_sending = self.input_at.is_some_and(|at| now - at < QUIET);
            return !is_sending
                || !self.lingers
                || self.has_input_ended
                || still_for >= LONGEST_LINGER;
        }
        let limit = info.stall_timeout();
        if still_for < limit.unwrap_or(DEFAULT_STALL_TIMEOUT) {
            return false;
        }
        // With no limit on stalls, what the system holds is left for it to deliver.
        if limit.is_some() || !is_flushed {
            log!(
                debug,
                "resetting {info}, which has not taken its last output"
            );
            info.abandon(CloseReason::Stalled);
        }
        true
    }

    /// The loop is stopping. The system delivers what it holds even after the close, but what is
    /// still in our buffers must be handed to it now. A group's drain has waited for that already.
    fn finish_before_stop(&mut self) {
        let may_wait = local::with(|local| local.is_standalone.get()) == Some(true);
        loop {
            self.step();
            if self.is_over || self.flush().unwrap_or(true) {
                return;
            }
            let moved_at = self.delivery.as_ref().map(Delivery::moved_at);
            let has_time = moved_at.is_some_and(|at| sys::now() - at < LAST_STALL);
            if !may_wait || !has_time || !self.io().source().is_real() {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let info = self.info();
        log!(
            warn,
            "resetting {info}, whose loop has stopped with its output unsent"
        );
        info.abandon(CloseReason::Cut);
        // An ending that has run as a task is in the shutdown's report already.
        if self.pause.is_zero() {
            info.event_loop().shared.tasks.note_cut(task_info());
        }
    }
}

#[track_caller]
fn task_info() -> TaskInfo {
    TaskInfo::here().named("the unflushed output of a dropped channel")
}

/// No field is ever pinned, so this holds whatever the socket's type.
impl<K: StreamKind> Unpin for SocketEnding<K> {}

impl<K: StreamKind> Future for SocketEnding<K> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.step();
        if self.is_over {
            return Poll::Ready(());
        }
        if !self.has_input_ended && self.io().poll(cx, Socket::poll_readable).is_ready() {
            cx.waker().wake_by_ref();
        }
        if local::require("an ending").clock.is_paused() {
            local::retry_later(cx.waker());
            return Poll::Pending;
        }
        let this = &mut *self;
        while (this.timer.as_mut()).is_none_or(|timer| Pin::new(timer).poll(cx).is_ready()) {
            this.pause = (this.pause * 2).clamp(Duration::from_millis(1), LONGEST_PAUSE);
            this.timer = Some(time::sleep(this.pause));
        }
        Poll::Pending
    }
}

impl<K: StreamKind> Drop for SocketEnding<K> {
    fn drop(&mut self) {
        if !self.is_over {
            self.finish_before_stop();
        }
        let Some(io) = self.io.take() else { return };
        let info = io.info().clone();
        if info.ends_in_reset() && !info.was_reset_by_peer() {
            io.with_context(Waker::noop(), Socket::reset);
        }
        drop(io);
        info.note_closed();
    }
}

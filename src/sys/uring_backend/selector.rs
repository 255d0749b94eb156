//! A loop's ring and its mio selector, and waiting for both.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use mio::Token;
use mio::unix::SourceFd;
use nix::sys::socket::{Shutdown, shutdown};
use rustix::io::Errno;

use super::entry::StreamEntry;
use super::ring::{Outgoing, Request, Ring};
use super::streams::{Effect, Streams};
use crate::io_error::Doing;
use crate::sync::{Mutex, lock};
use crate::sys::mio_backend::{MioHandle, MioSelector, Wait};
use crate::sys::now;
use crate::sys::readiness::Ready;

/// Recent kernels do the work of about this many receives in one call, and leave the rest.
const RECEIVES_PER_CALL: usize = 20;
/// How long a loop that ends waits for peers that take none of its output.
const LAST_STALL: Duration = Duration::from_secs(1);

pub(crate) struct UringSelector {
    pub(in crate::sys) mio: MioSelector,
    epoll: RawFd,
    ring: Ring,
    handle: UringHandle,
    /// These three are empty between waits, and are kept for their allocations.
    requests: Vec<Request>,
    sends: Vec<Outgoing>,
    writable: Vec<usize>,
}

#[derive(Clone)]
pub(crate) struct UringHandle(Arc<UringShared>);

struct UringShared {
    mio: MioHandle,
    reads_ahead: bool,
    state: Mutex<UringState>,
}

#[derive(Default)]
struct UringState {
    streams: Streams,
    /// While the loop is asleep, whoever gives it work must wake it.
    is_asleep: bool,
}

impl UringSelector {
    /// Only a loop that does its own waiting can hear of receives, so only that reads ahead.
    pub(crate) fn open(waits_itself: bool) -> io::Result<(Self, UringHandle)> {
        let (mio, handle) = MioSelector::open()?;
        let Some(epoll) = epoll_of(&mio) else {
            let cause = "the io_uring back end needs mio to use epoll";
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        };
        let ring = Ring::open();
        let hint = ring.as_ref().err().map_or("", hint_for);
        let ring = ring.doing(|| format!("cannot set up io_uring{hint}"))?;
        let handle = UringHandle(Arc::new(UringShared {
            mio: handle,
            reads_ahead: waits_itself,
            state: Mutex::default(),
        }));
        let selector = Self {
            mio,
            epoll,
            ring,
            handle: handle.clone(),
            requests: Vec::new(),
            sends: Vec::new(),
            writable: Vec::new(),
        };
        Ok((selector, handle))
    }

    /// Shortens `wait` to what the streams allow, and has whoever gives them work end it.
    pub(crate) fn fall_asleep(&mut self, wait: Wait) -> Wait {
        if wait == Wait::No {
            return wait;
        }
        let mut state = lock(&self.handle.0.state);
        state.is_asleep = !state.streams.has_requests();
        if state.is_asleep { wait } else { Wait::No }
    }

    /// Sends the last turn's output, waits unless that has brought news, and receives.
    pub(crate) fn wait(
        &mut self,
        wait: Wait,
        sources: usize,
        mut record: impl FnMut(usize, Ready),
    ) -> io::Result<()> {
        let has_news = self.exchange(sources, &mut record)?;
        let mut wait = self.fall_asleep(if has_news { Wait::No } else { wait });
        if wait != Wait::No && self.ring.is_busy() {
            let timeout = self.mio.prepare_wait(wait);
            self.ring.sleep(self.epoll, timeout)?;
            self.exchange(sources, &mut record)?;
            wait = Wait::No;
        }
        if self.ring.is_watching() {
            return Ok(());
        }
        self.mio.wait(wait, sources, |token, ready| {
            if ready.intersects(Ready::WRITE) {
                self.writable.push(token);
            }
            record(token, ready);
        })?;
        if wait != Wait::No || !self.writable.is_empty() {
            self.exchange(sources, &mut record)?;
        }
        Ok(())
    }

    /// Enters the ring until it has no more to do, or every source has had its chance. Returns
    /// whether anything was recorded.
    fn exchange(
        &mut self,
        sources: usize,
        record: &mut impl FnMut(usize, Ready),
    ) -> io::Result<bool> {
        let (shared, mut recorded) = (&*self.handle.0, false);
        let mut state = lock(&shared.state);
        state.is_asleep = false;
        let streams = &mut state.streams;
        self.writable
            .drain(..)
            .for_each(|token| streams.note_writable(token));
        let effect = &mut |effect| match effect {
            Effect::Ready(token, ready) => {
                recorded = true;
                record(token, ready);
            }
            // This fails only if the peer has gone.
            Effect::SendEof(socket) => _ = shutdown(socket, Shutdown::Write),
            Effect::Watch(token, socket, interest) => {
                // epoll allocates nothing for a change, so this fails only once it is closed.
                let _ = (shared.mio).with_registry(|it| {
                    it.reregister(&mut SourceFd(&socket), Token(token), interest)
                });
            }
        };
        for _ in 0..sources / RECEIVES_PER_CALL + 2 {
            if !streams.has_requests() && !self.ring.has_work() {
                break;
            }
            streams.take_requests(&mut self.requests, &mut self.sends, effect);
            let deliver =
                |received: super::ring::Received<'_>| streams.note_received(received, effect);
            let has_completed = (self.ring).exchange(&self.requests, &mut self.sends, deliver)?;
            self.requests.clear();
            self.sends
                .drain(..)
                .for_each(|send| streams.note_sent(send, effect));
            if !has_completed && !streams.has_requests() {
                break;
            }
        }
        Ok(recorded)
    }

    /// Blocks until the output of the channels that outlive the loop has been sent, or none has moved
    /// for a while. Returns whether all of it was sent.
    pub(crate) fn finish(mut self) -> bool {
        let (mut before, mut moved_at) = (usize::MAX, now());
        while self.exchange(usize::MAX, &mut |_, _| {}).is_ok() {
            let unsent = lock(&self.handle.0.state).streams.retry_all();
            if std::mem::replace(&mut before, unsent) != unsent {
                moved_at = now();
            }
            if unsent == 0 || now() - moved_at >= LAST_STALL {
                return unsent == 0;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        false
    }
}

fn epoll_of(_mio: &MioSelector) -> Option<RawFd> {
    #[cfg(not(mio_unsupported_force_poll_poll))]
    return Some(_mio.poll.as_raw_fd());
    #[cfg(mio_unsupported_force_poll_poll)]
    None
}

fn hint_for(error: &io::Error) -> &'static str {
    match Errno::from_io_error(error) {
        Some(Errno::INVAL) => " (it needs Linux 6.1 or later)",
        Some(Errno::PERM | Errno::NOSYS) => {
            " (the kernel, `kernel.io_uring_disabled` or a seccomp filter forbids it)"
        }
        Some(Errno::NOMEM) => " (locked memory has run out: see `ulimit -l`)",
        _ => "",
    }
}

impl UringHandle {
    #[inline]
    pub(crate) fn mio(&self) -> &MioHandle {
        &self.0.mio
    }

    #[inline]
    pub(super) fn reads_ahead(&self) -> bool {
        self.0.reads_ahead
    }

    pub(crate) fn close(&self) {
        self.0.mio.close();
    }

    /// Calls `code` with the table locked.
    #[inline]
    pub(super) fn with_stream<T>(
        &self,
        token: usize,
        socket: &impl AsFd,
        code: impl FnOnce(&mut StreamEntry<'_>) -> T,
    ) -> T {
        self.change(|state| code(&mut state.streams.stream(token, socket.as_fd().as_raw_fd())))
    }

    /// Must precede the closing of any socket.
    pub(crate) fn detach(&self, token: usize) {
        self.change(|state| state.streams.remove(token));
    }

    /// How much of a stream's output has not been handed to the system.
    pub(crate) fn unsent(&self, token: usize) -> usize {
        lock(&self.0.state).streams.unsent(token)
    }

    #[inline]
    fn change<T>(&self, code: impl FnOnce(&mut UringState) -> T) -> T {
        let mut state = lock(&self.0.state);
        let result = code(&mut state);
        if state.is_asleep && state.streams.has_requests() {
            state.is_asleep = false;
            // An eventfd's write fails only at a count that is never reached.
            let _ = self.0.mio.wake();
        }
        result
    }
}

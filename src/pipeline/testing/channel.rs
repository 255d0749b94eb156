//! The test's end of a connection in memory, and the loop that runs the other end.

use std::net::SocketAddr;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;

use super::stream::{TestPeer, TestStream};
use crate::event_loop::clock::after;
use crate::event_loop::{Driver, LoopConfig, budget, cancel};
use crate::net::ChannelInfo;
use crate::sync::lock;
use crate::sys::Wait;
use crate::task::{JoinHandle, spawn_local};

/// A handler that is still busy after this many polls is taken never to wait.
const MOST_POLLS: u64 = 1_000_000;

/// Runs a connection's handler on the calling thread, with the test as its peer.
///
/// The handler gets a real loop with a paused clock, so it may spawn local tasks and sleep. Each
/// method runs that loop until every task waits, and time moves only by [`advance`](Self::advance).
///
/// ```
/// use loopgroup::{codec::LinesCodec, pipeline::{Pipeline, TestChannel}};
/// use std::{io::ErrorKind, time::Duration};
///
/// let mut channel = TestChannel::new(async |stream| {
///     Pipeline::new(stream)
///         .idle_timeout(Duration::from_secs(3600))
///         .codec(LinesCodec::new(80))
///         .run(async |line, ctx| ctx.write(line.to_uppercase()).await)
///         .await
/// })?;
/// channel.push("hel");
/// channel.push("lo\n");
/// assert_eq!(channel.take(), "HELLO\n");
///
/// channel.advance(Duration::from_secs(3600));
/// assert!(channel.is_closed());
/// assert_eq!(channel.result().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// Any method passes on a panic of the handler's. It also panics if the tasks have not come to
/// wait after a million polls.
pub struct TestChannel {
    /// Only taken out by the drop.
    driver: Option<Driver>,
    peer: Arc<Mutex<TestPeer>>,
    info: ChannelInfo,
    handler: Option<JoinHandle<io::Result<()>>>,
    result: Option<io::Result<()>>,
}

impl TestChannel {
    /// Calls `handler` as a server would, and runs it until it waits.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot give the loop a selector.
    #[track_caller]
    pub fn new(
        handler: impl AsyncFnOnce(TestStream) -> io::Result<()> + 'static,
    ) -> io::Result<Self> {
        Self::start(None, None, handler)
    }

    /// As [`new`](Self::new), and the channel has these addresses. A datagram pipeline takes it for
    /// a socket that is connected to `peer`.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot give the loop a selector.
    #[track_caller]
    pub fn between(
        local: SocketAddr,
        peer: SocketAddr,
        handler: impl AsyncFnOnce(TestStream) -> io::Result<()> + 'static,
    ) -> io::Result<Self> {
        Self::start(Some(local), Some(peer), handler)
    }

    #[track_caller]
    fn start(
        local: Option<SocketAddr>,
        peer: Option<SocketAddr>,
        handler: impl AsyncFnOnce(TestStream) -> io::Result<()> + 'static,
    ) -> io::Result<Self> {
        let driver = Driver::standalone(LoopConfig::named("test-channel".to_owned()))?;
        let entered = driver.enter();
        driver.local.clock.pause();
        let info = ChannelInfo::new(local, peer)?;
        let peer = Arc::<Mutex<TestPeer>>::default();
        let stream = TestStream::new(peer.clone(), info.clone());
        let handler = Some(spawn_local(async move { handler(stream).await }));
        drop(entered);
        let mut channel = Self {
            driver: Some(driver),
            peer,
            info,
            handler,
            result: None,
        };
        channel.settle();
        Ok(channel)
    }

    /// The channel's id, loop and attributes, and any [addresses](Self::between).
    pub fn info(&self) -> &ChannelInfo {
        &self.info
    }

    /// Sends bytes to the handler.
    pub fn push(&mut self, bytes: impl AsRef<[u8]>) {
        self.act(|peer| peer.sent.extend_from_slice(bytes.as_ref()));
    }

    /// Sends a datagram to a [datagram pipeline](crate::pipeline::Pipeline::datagrams).
    pub fn push_datagram(&mut self, bytes: impl AsRef<[u8]>, sender: SocketAddr) {
        let datagram = (Bytes::copy_from_slice(bytes.as_ref()), sender);
        self.act(|peer| peer.sent_datagrams.push_back(datagram));
    }

    /// How many of the bytes that were pushed the handler has not read.
    pub fn unread_bytes(&mut self) -> usize {
        self.settle();
        let peer = lock(&self.peer);
        let in_datagrams = peer.sent_datagrams.iter().map(|(bytes, _)| bytes.len());
        peer.sent.len() + in_datagrams.sum::<usize>()
    }

    /// Closes the test's sending side. The handler can still write.
    pub fn push_eof(&mut self) {
        self.act(|peer| peer.sent_eof = true);
    }

    /// Resets the connection, so that the handler's reads and writes fail.
    pub fn reset(&mut self) {
        self.act(|peer| peer.reset = true);
    }

    /// Takes all that the handler has sent since the last call.
    pub fn take(&mut self) -> Bytes {
        self.settle();
        lock(&self.peer).received.split().freeze()
    }

    /// Takes the datagrams that the handler has sent since the last call, each with its target.
    pub fn take_datagrams(&mut self) -> Vec<(Bytes, SocketAddr)> {
        self.settle();
        std::mem::take(&mut lock(&self.peer).received_datagrams)
    }

    /// Stops reading, so that not one more byte can be sent to the test. As on an accepted
    /// connection, a write that then waits for 60 s fails, unless the handler sets another limit.
    pub fn stall(&mut self) {
        self.act(|peer| peer.stalled = true);
    }

    /// Reads again after a [`stall`](Self::stall).
    pub fn resume(&mut self) {
        self.act(|peer| peer.stalled = false);
    }

    /// Moves the clock ahead, and stops at each timer on the way to let its task run.
    pub fn advance(&mut self, duration: Duration) {
        self.settle();
        let local = self.driver().local.clone();
        let end = after(local.clock.now(), duration);
        while local.clock.now() < end {
            let next = local.timers.borrow_mut().next_deadline();
            let stop = next.map_or(end, |next| next.clamp(local.clock.now(), end));
            local.clock.jump_to(stop);
            self.settle();
        }
    }

    /// Begins a graceful shutdown, so that [`shutting_down`](crate::shutting_down) resolves.
    pub fn shutdown_gracefully(&mut self) {
        self.info.event_loop().notices().tell_all();
        self.settle();
    }

    /// Whether the handler has sent EOF, or dropped its stream.
    pub fn is_closed(&mut self) -> bool {
        self.settle();
        lock(&self.peer).received_eof
    }

    /// Whether the handler has dropped its stream in such a way that a TCP peer would get a reset: after
    /// an [abort](crate::pipeline::Context::abort), a stall, a panic or an error in mid-reply.
    pub fn is_aborted(&mut self) -> bool {
        self.settle();
        lock(&self.peer).received_reset
    }

    /// Takes what the handler returned. `None` while it is still running.
    pub fn result(&mut self) -> Option<io::Result<()>> {
        self.settle();
        self.result.take()
    }

    fn act(&mut self, action: impl FnOnce(&mut TestPeer)) {
        let mut peer = lock(&self.peer);
        action(&mut peer);
        let waiting = std::mem::take(&mut peer.waiting);
        drop(peer);
        waiting.into_iter().flatten().for_each(Waker::wake);
        self.settle();
    }

    fn driver(&mut self) -> &mut Driver {
        self.driver.as_mut().expect("only the drop takes it")
    }

    /// Runs the loop until all its tasks wait and no blocking job is left.
    fn settle(&mut self) {
        let driver = self.driver();
        let entered = driver.enter();
        let polls = |driver: &Driver| driver.local.shared().counters.polls.get();
        let (before, mut busy) = (polls(driver), true);
        let run = |task| budget::free_of_tokios(|| cancel::run(task));
        while busy && polls(driver) - before < MOST_POLLS {
            busy = match driver.wait(Wait::No).map(|()| driver.turn(run)) {
                Ok(false) if driver.local.clock.is_held() => {
                    driver.wait_and_turn(run).map(|()| true)
                }
                turned => turned,
            }
            .expect("the test channel's selector has failed");
        }
        drop(entered);
        assert!(
            !busy,
            "the handler is still busy after {MOST_POLLS} polls, and seems never to wait"
        );

        if let Some(mut handler) = self.handler.take_if(|handler| handler.is_finished())
            && let Poll::Ready(joined) =
                Pin::new(&mut handler).poll(&mut Context::from_waker(Waker::noop()))
        {
            let unjoined = |error: crate::task::JoinError| match error.try_into_panic() {
                Ok(payload) => resume_unwind(payload),
                Err(error) => Err(error.into()),
            };
            self.result = Some(joined.unwrap_or_else(unjoined));
        }
    }
}

impl Drop for TestChannel {
    fn drop(&mut self) {
        if let Some(driver) = self.driver.take() {
            let _entered = driver.enter();
            driver.shut_down();
        }
    }
}

impl fmt::Debug for TestChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TestChannel").field(&self.info).finish()
    }
}

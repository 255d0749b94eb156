//! QUIC through quinn 0.11. Needs the `quinn` feature.
//!
//! Depend on quinn with `default-features = false` and a crypto feature such as `rustls-ring`, and
//! pass [`runtime`] to `Endpoint::new`. `Endpoint::server` and `Endpoint::client` look for one of
//! quinn's own runtimes, and fail here.
//!
//! ```
//! use loopgroup::interop::quinn011;
//! use quinn::{Endpoint, EndpointConfig};
//!
//! # loopgroup::block_on(async {
//! let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
//! let endpoint = Endpoint::new(EndpointConfig::default(), None, socket, quinn011::runtime()?)?;
//! # std::io::Result::Ok(()) })?;
//! # std::io::Result::Ok(())
//! ```

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, UdpPoller};

use crate::event_loop::{EventLoop, TaskInfo, local};
use crate::net::UdpChannel;
use crate::sync::{Mutex, lock};
use crate::sys::Ready;
use crate::task::NewTask;
use crate::time::{self, Sleep};

/// The current loop as a runtime for quinn.
///
/// Make the endpoint on this loop. Its socket, its timers and the tasks that drive it and all its
/// connections then stay there, while its handles can be used from anywhere.
///
/// Those are [background](crate::task::Builder::background) tasks: they run for as long as any
/// other task of the group does, and do not hold up a graceful shutdown. So that peers hear of a
/// close, await `Endpoint::wait_idle` before the last task ends.
///
/// quinn-udp makes the system calls, with ECN and segmentation offload where the system has them. An
/// error in receiving does not end the endpoint. If it lasts, the socket is tried four times a second,
/// and one warning is logged.
///
/// # Errors
///
/// Fails if the calling thread runs no loop.
pub fn runtime() -> io::Result<Arc<dyn Runtime>> {
    Ok(Arc::new(OnLoop(local::check(
        "making a runtime for quinn",
    )?)))
}

#[derive(Debug)]
struct OnLoop(EventLoop);

impl Runtime for OnLoop {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(QuicTimer(time::sleep_until(deadline)))
    }

    fn spawn(&self, driver: Pin<Box<dyn Future<Output = ()> + Send>>) {
        // quinn could not be told of a refusal, so a limit on pending tasks must not apply.
        NewTask::runtime(TaskInfo::here().in_background()).spawn(&self.0, driver);
    }

    fn wrap_udp_socket(&self, socket: std::net::UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        if !self.0.in_event_loop() {
            let name = self.0.name();
            return Err(io::Error::other(format!(
                "this QUIC runtime belongs to event loop {name}: make or rebind its endpoint there"
            )));
        }
        let state = UdpSocketState::new((&socket).into())?;
        Ok(Arc::new(QuicSocket {
            channel: UdpChannel::from_std(socket)?,
            state,
            failures: Mutex::default(),
        }))
    }

    fn now(&self) -> Instant {
        time::now()
    }
}

#[derive(Debug)]
struct QuicTimer(Sleep);

impl AsyncTimer for QuicTimer {
    fn reset(mut self: Pin<&mut Self>, deadline: Instant) {
        self.0.reset(deadline);
    }

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx)
    }
}

/// quinn-udp makes the system calls, for ECN and segmentation offload. They go through mio's
/// `try_io`, which re-arms the selectors that are not edge-triggered.
#[derive(Debug)]
struct QuicSocket {
    channel: UdpChannel,
    state: UdpSocketState,
    /// Only the endpoint's driver receives, so nobody waits for this lock.
    failures: Mutex<ReceiveFailures>,
}

impl AsyncUdpSocket for QuicSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable(self))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.channel.io.attempt(|socket, cx| {
            socket.source.try_io(cx.mio(), Ready::WRITE, |socket| {
                socket.try_io(|| self.state.send(socket.into(), transmit))
            })
        })
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut failures = lock(&self.failures);
        ready!(failures.poll_pause(cx));
        self.channel.io.poll(cx, |socket, cx| {
            socket
                .source
                .poll_datagram(cx.mio(), Ready::READ, |socket| {
                    failures.filter(socket.try_io(|| self.state.recv(socket.into(), bufs, meta)))
                })
        })
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.channel.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}

/// The failures to receive since the socket last worked.
///
/// Such an error is mostly about one datagram, or passes on an ICMP message that anyone can send,
/// and quinn would end the whole endpoint over it. So the socket is tried again: at once at first,
/// and after ever longer pauses if the error lasts.
#[derive(Debug, Default)]
struct ReceiveFailures {
    in_a_row: u32,
    pause: Option<Sleep>,
}

impl ReceiveFailures {
    const RETRIED_AT_ONCE: u32 = 16;
    /// The pause doubles this often, from 1 ms to about a quarter of a second.
    const DOUBLINGS: u32 = 8;

    fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(pause) = &mut self.pause {
            ready!(Pin::new(pause).poll(cx));
            self.pause = None;
        }
        Poll::Ready(())
    }

    /// Turns a failure into `Interrupted`, which has the channel wake the task to try again.
    fn filter(&mut self, received: io::Result<usize>) -> io::Result<usize> {
        let error = match received {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => error,
            worked => {
                self.in_a_row = 0;
                return worked;
            }
        };
        let pauses = self.in_a_row.checked_sub(Self::RETRIED_AT_ONCE);
        self.in_a_row = self.in_a_row.saturating_add(1);
        if pauses == Some(Self::DOUBLINGS) {
            log!(
                warn,
                "a QUIC socket keeps failing to receive, and goes on trying: {error}"
            );
        } else {
            log!(
                debug,
                "a QUIC socket failed to receive, and goes on: {error}"
            );
        }
        let millis = pauses.map(|pauses| 1 << pauses.min(Self::DOUBLINGS));
        self.pause = millis.map(Duration::from_millis).map(time::sleep);
        Err(io::ErrorKind::Interrupted.into())
    }
}

/// A channel keeps a waker for each task that waits on it, so a poller needs no state of its own.
#[derive(Debug)]
struct Writable(Arc<QuicSocket>);

impl UdpPoller for Writable {
    fn poll_writable(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let io = &self.0.channel.io;
        io.poll(cx, |_, cx| cx.mio().poll_ready(Ready::WRITE).map_ok(drop))
    }
}

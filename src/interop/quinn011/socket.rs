//! A UDP channel, as quinn asks for it. quinn-udp makes the system calls, for ECN and segmentation offload.

use std::io::{self, ErrorKind, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, mem};

use quinn::{AsyncUdpSocket, UdpPoller};
use quinn_udp::{BATCH_SIZE, RecvMeta, Transmit, UdpSocketState};

use super::steering::Steering;
use crate::net::UdpChannel;
use crate::sync::{Mutex, lock};
use crate::sys::udp::{Batching, Route};
use crate::sys::{Ready, concerns_one_datagram};
use crate::time::{self, Sleep};

/// quinn ends a transmit at this many datagrams, so one that has them all is likely to be continued.
const FULL_TRANSMIT: usize = 10;
/// The most that one send may hold.
const LONGEST_SEND: usize = 65_507;

pub(super) struct QuicSocket {
    pub(super) channel: UdpChannel,
    /// quinn-udp's state for the system calls. A simulated socket has none.
    system: Option<UdpSocketState>,
    /// Only the endpoint's driver receives, so nobody waits for this lock.
    receiving: Mutex<(ReceiveFailures, Option<Steering>)>,
    held: Mutex<HeldTransmit>,
}

/// The start of a long send. The kernel takes six times as much in one call as quinn offers, and much of
/// its work is for each call. So full transmits wait here while their connection is making more.
#[derive(Default)]
struct HeldTransmit {
    contents: Vec<u8>,
    /// The transmit without its contents. It is `None` while nothing is held.
    header: Option<Transmit<'static>>,
    /// Whether it has grown since the endpoint's driver last looked.
    has_grown: bool,
    /// That driver sends it once it has stopped growing.
    driver: Option<Waker>,
}

impl HeldTransmit {
    fn is_continued_by(&self, next: &Transmit<'_>, most_segments: usize) -> bool {
        self.header.as_ref().is_some_and(|held| {
            let size = held.segment_size.unwrap_or(1);
            let total = self.contents.len() + next.contents.len();
            (held.destination, held.ecn, held.src_ip) == (next.destination, next.ecn, next.src_ip)
                && next
                    .segment_size
                    .map_or(next.contents.len() <= size, |its| its == size)
                && self.contents.len().is_multiple_of(size)
                && total <= LONGEST_SEND.min(most_segments * size)
        })
    }
}

impl QuicSocket {
    pub(super) fn new(channel: UdpChannel, steering: Option<Steering>) -> io::Result<Self> {
        let system =
            (channel.io.source().is_real()).then(|| UdpSocketState::new((&channel).into()));
        Ok(Self {
            system: system.transpose()?,
            channel,
            receiving: Mutex::new((ReceiveFailures::default(), steering)),
            held: Mutex::default(),
        })
    }

    /// A datagram that the system refuses counts as lost, since quinn would end its connection over an error.
    fn send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let (peer, local) = (transmit.destination, transmit.src_ip);
        let sent = self.channel.io.attempt(|socket, cx| {
            let sent = match &self.system {
                Some(system) => {
                    socket.poll_send_directly(cx, |socket| system.try_send(socket.into(), transmit))
                }
                None => {
                    let one = [(transmit.contents, Route { peer, local })];
                    (socket.poll_send_many(cx, &mut Batching::default(), &one)).map_ok(drop)
                }
            };
            match sent {
                Poll::Ready(sent) => sent,
                Poll::Pending => Err(ErrorKind::WouldBlock.into()),
            }
        });
        let (len, counts) = (transmit.contents.len(), &self.channel.counts);
        let datagrams = transmit.segment_size.map_or(1, |size| len.div_ceil(size));
        match sent {
            Ok(()) => counts.sent.add(datagrams),
            Err(error)
                if error.kind() != ErrorKind::WouldBlock && concerns_one_datagram(&error) =>
            {
                log!(debug, "a QUIC socket cannot send to {peer}: {error}");
                counts.dropped_outgoing.add(datagrams);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn send_held(&self, held: &mut HeldTransmit) -> io::Result<()> {
        if let Some(header) = &held.header {
            self.send(&Transmit {
                contents: &held.contents,
                ..*header
            })?;
            held.header = None;
            held.contents.clear();
        }
        Ok(())
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        (self.channel.io).poll(cx, |_, cx| cx.mio().poll_ready(Ready::WRITE).map_ok(drop))
    }

    /// Sends the held transmit unless it is still growing. The endpoint's driver calls this on each of its polls.
    fn send_held_once_complete(&self, cx: &mut Context<'_>) {
        let held = &mut *lock(&self.held);
        if !(held.driver.as_ref()).is_some_and(|known| known.will_wake(cx.waker())) {
            held.driver = Some(cx.waker().clone());
        }
        if mem::take(&mut held.has_grown) {
            return cx.waker().wake_by_ref();
        }
        while held.header.is_some()
            && let Poll::Ready(Ok(())) = self.poll_writable(cx)
            && (self.send_held(held)).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
        }
    }

    fn poll_socket(
        &self,
        cx: &mut Context<'_>,
        failures: &mut ReceiveFailures,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        ready!(failures.poll_pause(cx));
        let count = ready!(self.channel.io.poll(cx, |socket, cx| {
            match &self.system {
                Some(system) => socket.poll_batch(cx, bufs.len().min(BATCH_SIZE), |socket| {
                    failures.filter(system.recv(socket.into(), bufs, meta))
                }),
                None => socket
                    .poll_receive_one(cx, &mut bufs[0])
                    .map_ok(|(len, route)| {
                        let (addr, dst_ip) = (route.peer, route.local);
                        meta[0] = RecvMeta {
                            addr,
                            len,
                            stride: len,
                            ecn: None,
                            dst_ip,
                        };
                        1
                    }),
            }
        }))?;
        let datagrams = meta[..count]
            .iter()
            .map(|it| it.len.div_ceil(it.stride.max(1)));
        self.channel.counts.received.add(datagrams.sum());
        Poll::Ready(Ok(count))
    }
}

impl AsyncUdpSocket for QuicSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Writable(self))
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        let held = &mut *lock(&self.held);
        let is_full = (transmit.segment_size)
            .is_some_and(|size| transmit.contents.len() == FULL_TRANSMIT * size);
        if !held.is_continued_by(transmit, self.max_transmit_segments()) {
            self.send_held(held)?;
            let Some(driver) = held.driver.as_ref().filter(|_| is_full) else {
                return self.send(transmit);
            };
            driver.wake_by_ref();
            held.header = Some(Transmit {
                contents: &[],
                ..*transmit
            });
        }
        held.contents.extend_from_slice(transmit.contents);
        held.has_grown = is_full;
        match is_full {
            true => Ok(()),
            // If the socket is full, the driver sends it later.
            false => self.send_held(held).or(Ok(())),
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let (failures, steering) = &mut *lock(&self.receiving);
        let received = match steering {
            Some(steering) => {
                steering.poll_receive(cx, &self.channel, bufs, meta, |cx, bufs, meta| {
                    self.poll_socket(cx, failures, bufs, meta)
                })
            }
            None => self.poll_socket(cx, failures, bufs, meta),
        };
        self.send_held_once_complete(cx);
        received
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.channel.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.system
            .as_ref()
            .map_or(1, UdpSocketState::max_gso_segments)
    }

    fn max_receive_segments(&self) -> usize {
        self.system.as_ref().map_or(1, UdpSocketState::gro_segments)
    }

    fn may_fragment(&self) -> bool {
        self.system
            .as_ref()
            .is_some_and(UdpSocketState::may_fragment)
    }
}

impl fmt::Debug for QuicSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QuicSocket").field(&self.channel).finish()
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
        self.0.poll_writable(cx)
    }
}

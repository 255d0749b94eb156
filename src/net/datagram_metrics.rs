//! What a UDP socket has moved, and what it has dropped.

use std::iter::Sum;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::info::ChannelInfo;
use super::registered::Registered;
use crate::sync::lock;
use crate::sys::Socket;

/// The datagrams so far of a [UDP socket](ChannelInfo::datagram_metrics), or of all a
/// [server's](crate::ServerMetrics::datagrams).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramMetrics {
    /// Datagrams that the program has read from the socket.
    pub received: u64,
    /// Datagrams that the program has written to the socket.
    pub sent: u64,
    /// Those that reached the socket and no handler. Either its buffer was full, which only Linux tells, or
    /// they were waiting when their pipeline closed or failed.
    pub dropped_incoming: u64,
    /// Those that the system refused, or that were waiting when their pipeline failed.
    pub dropped_outgoing: u64,
    /// Errors that a pipeline has gone on after, and that no handler has taken: a decoder's, a handler's or the system's.
    pub errors: u64,
}

impl Sum for DatagramMetrics {
    fn sum<I: Iterator<Item = Self>>(readings: I) -> Self {
        readings.fold(Self::default(), |a, b| Self {
            received: a.received + b.received,
            sent: a.sent + b.sent,
            dropped_incoming: a.dropped_incoming + b.dropped_incoming,
            dropped_outgoing: a.dropped_outgoing + b.dropped_outgoing,
            errors: a.errors + b.errors,
        })
    }
}

impl ChannelInfo {
    /// Reads the counters of a [`UdpChannel`](super::UdpChannel), which costs a system call. It is `None`
    /// for any other channel.
    pub fn datagram_metrics(&self) -> Option<DatagramMetrics> {
        Some(self.attribute::<DatagramCounts>()?.read())
    }

    /// Counts an error that no handler took, and returns whether it is the socket's first.
    pub(crate) fn count_datagram_error(&self) -> bool {
        (self.attribute::<DatagramCounts>())
            .is_some_and(|it| it.errors.0.fetch_add(1, Relaxed) == 0)
    }
}

#[derive(Debug, Default)]
pub(crate) struct DatagramCount(AtomicU64);

impl DatagramCount {
    pub(crate) fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }
}

/// A UDP channel's counters. They are one of its attributes, so that its info can reach them.
#[derive(Default)]
pub(crate) struct DatagramCounts {
    pub(crate) received: DatagramCount,
    pub(crate) sent: DatagramCount,
    pub(crate) dropped_incoming: DatagramCount,
    pub(crate) dropped_outgoing: DatagramCount,
    errors: DatagramCount,
    socket: Weak<Registered<Socket<UdpSocket>>>,
    /// The system's count of drops at the last reading. An inherited socket's does not start at zero.
    overflows: Mutex<u32>,
}

impl DatagramCounts {
    pub(super) fn attach_to(socket: &Arc<Registered<Socket<UdpSocket>>>) -> Arc<Self> {
        let counts = Arc::new(Self {
            socket: Arc::downgrade(socket),
            overflows: socket.source().overflows().unwrap_or(0).into(),
            ..Self::default()
        });
        socket.info().attributes().insert_shared(counts.clone());
        counts
    }

    pub(super) fn note_send<T, E>(&self, sent: Result<T, E>) -> Result<T, E> {
        match sent {
            Ok(_) => self.sent.add(1),
            Err(_) => self.dropped_outgoing.add(1),
        }
        sent
    }

    pub(super) fn read_overflows(&self) {
        let mut known = lock(&self.overflows);
        if let Some(now) = self.socket.upgrade().and_then(|it| it.source().overflows()) {
            let new = now.wrapping_sub(std::mem::replace(&mut known, now));
            self.dropped_incoming.add(new as usize);
        }
    }

    fn read(&self) -> DatagramMetrics {
        self.read_overflows();
        DatagramMetrics {
            received: self.received.0.load(Relaxed),
            sent: self.sent.0.load(Relaxed),
            dropped_incoming: self.dropped_incoming.0.load(Relaxed),
            dropped_outgoing: self.dropped_outgoing.0.load(Relaxed),
            errors: self.errors.0.load(Relaxed),
        }
    }
}

//! One end of a TCP connection, as its kernel keeps it. Where systems differ, this follows Linux.
//!
//! Written bytes wait in the sender's buffer until the receiver's has room, travel as segments in
//! order, and leave the sender's buffer when they are acknowledged. No segment is lost: one that
//! cannot pass waits on its wire, which is what retransmission comes to.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use super::medium::{Arrival, EndId, HostId, Medium};
use super::notifier::Watcher;
use super::trace::Event;
use crate::sys::readiness::Ready;

/// Under a limited bandwidth, bytes trickle in as they would over Ethernet.
const SEGMENT_SIZE: usize = 1460;

pub(super) enum Segment {
    Syn,
    SynAck,
    Data(Vec<u8>),
    /// So many bytes have arrived.
    Ack(usize),
    /// So many have been read.
    Window(usize),
    /// Asks only for an answer.
    Probe,
    Fin,
    Reset,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum EndPhase {
    Connecting,
    Open,
    /// The kernel knows of no connection: not yet, or no longer.
    Closed,
}

pub(super) struct End {
    pub(super) id: EndId,
    /// This end's host, and its peer's.
    pub(super) hosts: (HostId, HostId),
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) phase: EndPhase,
    /// Whether a process or a listener's queue has it.
    pub(super) is_held: bool,
    pub(super) watcher: Watcher,
    /// The next operation fails with it.
    error: Option<ErrorKind>,

    capacity: usize,
    unsent: VecDeque<u8>,
    in_flight: usize,
    /// The room in the peer's buffer, as far as this end knows.
    window: usize,
    awaits_room: bool,
    is_shut_down: bool,
    has_sent_fin: bool,
    /// What is on its way to the peer, with the times of arrival.
    pub(super) wire: VecDeque<(Duration, Segment)>,
    /// While the wire is blocked: when the connection times out.
    pub(super) gives_up_at: Option<Duration>,
    /// When it last began to await an answer.
    pub(super) asked_at: Duration,

    received: VecDeque<u8>,
    has_seen_fin: bool,
}

impl End {
    pub(super) fn new(
        id: EndId,
        hosts: (HostId, HostId),
        (local, peer): (SocketAddr, SocketAddr),
        medium: &Medium,
    ) -> Self {
        let capacity = medium.link(hosts).buffer;
        Self {
            id,
            hosts,
            local,
            peer,
            phase: EndPhase::Closed,
            is_held: false,
            watcher: Watcher::default(),
            error: None,
            capacity,
            unsent: VecDeque::new(),
            in_flight: 0,
            window: capacity,
            awaits_room: false,
            is_shut_down: false,
            has_sent_fin: false,
            wire: VecDeque::new(),
            gives_up_at: None,
            asked_at: medium.now,
            received: VecDeque::new(),
            has_seen_fin: false,
        }
    }

    // What the process asks.

    pub(super) fn connected(&mut self) -> io::Result<()> {
        match self.phase {
            EndPhase::Connecting => Err(ErrorKind::WouldBlock.into()),
            EndPhase::Open => Ok(()),
            EndPhase::Closed => Err(self.error.take().unwrap_or(ErrorKind::NotConnected).into()),
        }
    }

    /// What arrived before a reset can still be read.
    pub(super) fn peek(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        if self.received.is_empty() && !self.has_seen_fin && !buf.is_empty() {
            return match self.error.take() {
                Some(kind) => Err(kind.into()),
                None if self.phase == EndPhase::Closed => Ok(0),
                None => Err(ErrorKind::WouldBlock.into()),
            };
        }
        let (front, back) = self.received.as_slices();
        let len = io::Read::read(&mut &*front, buf)?;
        Ok(len + io::Read::read(&mut &*back, &mut buf[len..])?)
    }

    pub(super) fn read(&mut self, buf: &mut [u8], medium: &mut Medium) -> io::Result<usize> {
        let available = self.peek(buf)?;
        let len = medium.portion((self.hosts.1, self.hosts.0), available);
        self.received.drain(..len);
        if len > 0 {
            medium.note(Event::Reads(len, self.peer));
        }
        if len > 0 && self.phase == EndPhase::Open {
            self.send(Segment::Window(len), medium);
        }
        Ok(len)
    }

    pub(super) fn room(&self) -> usize {
        self.capacity - self.unacknowledged()
    }

    pub(super) fn unacknowledged(&self) -> usize {
        self.unsent.len() + self.in_flight
    }

    pub(super) fn awaits_answer(&self) -> bool {
        let is_fin = |(_, segment): &(_, Segment)| matches!(segment, Segment::Fin);
        self.phase == EndPhase::Connecting
            || self.unacknowledged() > 0
            || (self.has_sent_fin && self.wire.iter().any(is_fin))
    }

    /// Must precede sending something that needs an answer.
    fn ask(&mut self, now: Duration) {
        if !self.awaits_answer() {
            self.asked_at = now;
        }
    }

    /// Stands for a retransmission or a window probe, which is how an end that awaits an answer finds out
    /// that none can come.
    pub(super) fn probe(&mut self, medium: &mut Medium) {
        if self.awaits_answer() {
            self.send(Segment::Probe, medium);
        }
    }

    pub(super) fn write(&mut self, bytes: &[u8], medium: &mut Medium) -> io::Result<usize> {
        if self.phase == EndPhase::Closed || self.is_shut_down {
            return Err(self.error.take().unwrap_or(ErrorKind::BrokenPipe).into());
        }
        if self.room() == 0 {
            self.awaits_room = true;
            return Err(ErrorKind::WouldBlock.into());
        }
        let bytes = &bytes[..medium.portion(self.hosts, bytes.len().min(self.room()))];
        medium.note(Event::Writes(medium.trace.payload(bytes), self.peer));
        self.ask(medium.now);
        self.unsent.extend(bytes);
        self.send_unsent(medium);
        Ok(bytes.len())
    }

    pub(super) fn shut_down_writing(&mut self, medium: &mut Medium) {
        if !std::mem::replace(&mut self.is_shut_down, true) && self.phase == EndPhase::Open {
            medium.note(Event::EndsOutput(self.peer));
            self.watcher.tell(Ready::WRITE);
            self.ask(medium.now);
            self.send_unsent(medium);
        }
    }

    /// The last descriptor is closed. With input unread, that resets the connection too.
    pub(super) fn release(&mut self, resets: bool, medium: &mut Medium) {
        (self.is_held, self.watcher) = (false, Watcher::default());
        let is_clean = !resets && self.received.is_empty();
        match self.phase {
            EndPhase::Closed => {}
            EndPhase::Open if is_clean => self.shut_down_writing(medium),
            EndPhase::Open | EndPhase::Connecting => {
                medium.note(format_args!("resets its connection to {}", self.peer));
                self.close(None);
                self.send(Segment::Reset, medium);
            }
        }
    }

    /// What a selector is told when this is attached to it.
    pub(super) fn readiness(&self) -> Ready {
        match self.phase {
            EndPhase::Connecting => Ready::NONE,
            EndPhase::Open if !self.has_seen_fin => Ready::READ | Ready::WRITE,
            EndPhase::Closed if self.error.is_some() => {
                Ready::READ | Ready::WRITE | Ready::PEER_CLOSED | Ready::FAILED
            }
            EndPhase::Open | EndPhase::Closed => Ready::READ | Ready::WRITE | Ready::PEER_CLOSED,
        }
    }

    // What the network brings.

    pub(super) fn send(&mut self, segment: Segment, medium: &mut Medium) {
        let len = match &segment {
            Segment::Data(bytes) => bytes.len(),
            _ => 0,
        };
        let behind = self.wire.back().map_or(Duration::ZERO, |(at, _)| *at);
        let at = medium.transmit(self.hosts, len).max(behind);
        self.wire.push_back((at, segment));
        medium.schedule(at, Arrival::Segments(self.id));
    }

    fn send_unsent(&mut self, medium: &mut Medium) {
        let longest = (medium.link(self.hosts).bandwidth).map_or(usize::MAX, |_| SEGMENT_SIZE);
        while let len @ 1.. = self.unsent.len().min(self.window).min(longest) {
            let len = medium.portion(self.hosts, len);
            self.window -= len;
            self.in_flight += len;
            let bytes = self.unsent.drain(..len).collect();
            self.send(Segment::Data(bytes), medium);
        }
        if self.is_shut_down && self.unsent.is_empty() && !self.has_sent_fin {
            self.has_sent_fin = true;
            self.send(Segment::Fin, medium);
        }
    }

    /// A `Syn` is for a listener, and never comes here.
    pub(super) fn receive(&mut self, segment: Segment, medium: &mut Medium) {
        match segment {
            Segment::Data(_) if self.phase == EndPhase::Closed || !self.is_held => {
                self.close(None);
                self.send(Segment::Reset, medium);
            }
            Segment::Fin | Segment::Probe if self.phase == EndPhase::Closed => {
                self.send(Segment::Reset, medium)
            }
            _ if self.phase == EndPhase::Closed => {}
            Segment::Syn => {}
            Segment::Probe => self.send(Segment::Ack(0), medium),
            Segment::SynAck => {
                self.phase = EndPhase::Open;
                self.watcher.tell(Ready::WRITE);
            }
            Segment::Data(bytes) => {
                self.send(Segment::Ack(bytes.len()), medium);
                self.received.extend(bytes);
                self.watcher.tell(Ready::READ);
            }
            Segment::Ack(len) => {
                self.in_flight -= len;
                if std::mem::take(&mut self.awaits_room) {
                    self.watcher.tell(Ready::WRITE);
                }
            }
            Segment::Window(len) => {
                self.window += len;
                self.send_unsent(medium);
            }
            Segment::Fin => {
                self.has_seen_fin = true;
                self.watcher.tell(Ready::READ | Ready::PEER_CLOSED);
            }
            Segment::Reset => self.fail(ErrorKind::ConnectionReset, medium),
        }
    }

    pub(super) fn fail(&mut self, kind: ErrorKind, medium: &mut Medium) {
        let kind = match (self.phase, kind) {
            (EndPhase::Closed, _) => return,
            (EndPhase::Connecting, ErrorKind::ConnectionReset) => ErrorKind::ConnectionRefused,
            (EndPhase::Open, ErrorKind::ConnectionReset) if self.has_seen_fin => {
                ErrorKind::BrokenPipe
            }
            _ => kind,
        };
        medium.note_at(
            self.hosts.0,
            format_args!("gets \"{kind}\" for {}", self.peer),
        );
        self.close(Some(kind));
    }

    /// Forgets the connection, and tells the peer nothing.
    pub(super) fn close(&mut self, error: Option<ErrorKind>) {
        if self.phase != EndPhase::Closed {
            (self.phase, self.error) = (EndPhase::Closed, error);
            (self.unsent, self.in_flight) = (VecDeque::new(), 0);
            self.watcher.tell(self.readiness());
        }
    }
}

//! The record of a run: all that the peer, the transport, the handler and the writers saw.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::{Duration, Instant};

use loopgroup::pipeline::{Ending, Idle};
use loopgroup::time;

/// The handler writes as this writer. Each task has a number of its own.
pub(super) const HANDLER: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Event {
    // The world.
    PeerSent(usize),
    /// How many more bytes the peer will take.
    PeerHasRoom(usize),
    PeerHalfClosed,
    PeerReset,
    Shutdown,
    CloseAsked,
    /// The handler has closed the channel, and so called its reply whole.
    ReplyClosed,
    /// Every task waits, and the next event is at this time.
    TimePasses(Duration),

    // The transport.
    Read(usize),
    /// `intact` is whether these were the next bytes that the encoder had made.
    Sent {
        count: usize,
        intact: bool,
    },
    Flushed,
    EofSent,
    TransportDropped,

    // The codec.
    /// The decoder is shown new bytes, or the EOF.
    Fed,
    Encoded(Message),
    Trailer,

    // The handler.
    Enter(Call),
    /// The call has returned, or has been dropped.
    Leave,
    ErrorNotTaken,
    Inactive,

    // Writers.
    Began(usize, Wait),
    Finished {
        writer: usize,
        ok: bool,
    },
    Accepted(Message),
    Refused(Message),

    /// What the handle's `closed` gave.
    OutputEnded(Result<(), Cause>),
    Returned(Result<(), Cause>),
    /// The last event of every trace.
    ScriptOver,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Message {
    pub(super) writer: usize,
    /// Rises with each write, whoever makes it.
    pub(super) number: usize,
    pub(super) size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    Active,
    /// With the low byte of the request's number.
    Message(u8),
    Idle(Idle),
    End(Ending),
    Error(Cause),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wait {
    /// A write through a context.
    Reply,
    /// A write through a handle.
    Write,
    Broadcast,
    Flush,
    Closing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Timeout(Timeout),
    Reset,
    SlowMember,
    /// The handler has failed on purpose, or has passed on the error of a write after a close.
    Handler,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Timeout {
    Idle,
    WriteStall,
    Close,
}

impl Cause {
    pub(super) fn of(error: &io::Error) -> Self {
        let says = |words| error.to_string().contains(words);
        match error.kind() {
            ErrorKind::TimedOut if says("closing") => Self::Timeout(Timeout::Close),
            ErrorKind::TimedOut if says("no output") => Self::Timeout(Timeout::WriteStall),
            ErrorKind::TimedOut if says("nothing was read") => Self::Timeout(Timeout::Idle),
            // A connection tells only of its first failure, so a stall after an error reads so.
            ErrorKind::ConnectionAborted if says("its owner failed") => {
                Self::Timeout(Timeout::WriteStall)
            }
            ErrorKind::ConnectionReset => Self::Reset,
            _ if says("too slowly") => Self::SlowMember,
            _ if says("on purpose") || says("is closed") => Self::Handler,
            _ => panic!("nothing in a script causes this error: {error}"),
        }
    }
}

/// Each event with its time since the start.
pub(super) type Trace = Vec<(Duration, Event)>;

#[derive(Clone)]
pub(super) struct Tracer {
    start: Instant,
    trace: Rc<RefCell<Trace>>,
}

impl Tracer {
    pub(super) fn new(trace: Rc<RefCell<Trace>>) -> Self {
        let start = time::now();
        Self { start, trace }
    }

    pub(super) fn note(&self, event: Event) {
        let (now, mut trace) = (time::now() - self.start, self.trace.borrow_mut());
        if let Some(&(before, _)) = trace.last().filter(|(before, _)| *before < now) {
            trace.push((before, Event::TimePasses(now)));
        }
        trace.push((now, event));
    }
}

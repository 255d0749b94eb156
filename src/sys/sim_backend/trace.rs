//! The record of a run: its latest events, and a digest of them all.
//!
//! Few events are ever read, so the common ones are kept as values, and put into words on demand.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::random::Random;

/// How much of a payload an event shows.
const SHOWN_BYTES: usize = 48;
const KEPT_LANDMARKS: usize = 30;

#[derive(Hash)]
pub(crate) enum Event {
    Connects {
        from: SocketAddr,
        to: SocketAddr,
    },
    Accepts(SocketAddr),
    Reads(usize, SocketAddr),
    Writes(SentBytes, SocketAddr),
    EndsOutput(SocketAddr),
    /// A datagram, and how many copies of it will arrive.
    Sends(SentBytes, SocketAddr, usize),
    Receives(usize, SocketAddr),
    Other(Cow<'static, str>),
}

impl From<fmt::Arguments<'_>> for Event {
    fn from(what: fmt::Arguments<'_>) -> Self {
        Self::Other((what.as_str()).map_or_else(|| what.to_string().into(), Cow::from))
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connects { from, to } => write!(f, "connects from {from} to {to}"),
            Self::Accepts(peer) => write!(f, "accepts {peer}"),
            Self::Reads(len, peer) => write!(f, "reads {len} B from {peer}"),
            Self::Writes(payload, peer) => write!(f, "writes {payload} to {peer}"),
            Self::EndsOutput(peer) => write!(f, "ends its output to {peer}"),
            Self::Sends(payload, peer, copies) => {
                let fate = [", which is lost", "", ", which is doubled"][*copies];
                write!(f, "sends {peer} a datagram of {payload}{fate}")
            }
            Self::Receives(len, peer) => write!(f, "receives a datagram of {len} B from {peer}"),
            Self::Other(text) => f.write_str(text),
        }
    }
}

#[derive(Hash)]
pub(crate) struct SentBytes {
    len: usize,
    /// If contents are recorded, its first bytes and a digest of the rest.
    contents: Option<(Box<[u8]>, u64)>,
}

impl fmt::Display for SentBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} B", self.len)?;
        match &self.contents {
            None => Ok(()),
            Some((all, _)) if all.len() == self.len => write!(f, " \"{}\"", all.escape_ascii()),
            Some((head, tail)) => write!(f, " \"{}\"..{tail:016x}", head.escape_ascii()),
        }
    }
}

#[derive(Hash)]
struct TimedEvent {
    at: Duration,
    actor: Arc<str>,
    event: Event,
}

impl fmt::Display for TimedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, actor, event } = self;
        let (seconds, micros) = (at.as_secs(), at.subsec_micros());
        write!(f, "{seconds:>4}.{micros:06}s  {actor:<22} {event}")
    }
}

pub(crate) struct Trace {
    entries: VecDeque<TimedEvent>,
    /// The latest faults and notes of the user's, each with its number among all events.
    pub(crate) landmarks: VecDeque<(usize, String)>,
    /// How many events there have been.
    pub(crate) count: usize,
    pub(crate) keep: usize,
    pub(crate) has_contents: bool,
    pub(crate) digest: Digest,
}

impl Trace {
    pub(super) fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            landmarks: VecDeque::new(),
            count: 0,
            keep: 1000,
            has_contents: false,
            digest: Digest(0),
        }
    }

    pub(super) fn record(&mut self, at: Duration, actor: Arc<str>, event: Event) {
        let entry = TimedEvent { at, actor, event };
        entry.hash(&mut self.digest);
        if self.entries.len() == self.keep {
            self.entries.pop_front();
        }
        self.entries.push_back(entry);
        self.count += 1;
    }

    pub(super) fn mark_last(&mut self) {
        let last = self
            .entries
            .back()
            .map(|it| (self.count - 1, it.to_string()));
        self.landmarks.extend(last);
        if self.landmarks.len() > KEPT_LANDMARKS {
            self.landmarks.pop_front();
        }
    }

    pub(crate) fn events(&self) -> Vec<String> {
        self.entries.iter().map(TimedEvent::to_string).collect()
    }

    pub(super) fn payload(&self, bytes: &[u8]) -> SentBytes {
        let contents = self.has_contents.then(|| {
            let ((head, tail), mut digest) =
                (bytes.split_at(bytes.len().min(SHOWN_BYTES)), Digest(0));
            digest.write(tail);
            (head.into(), digest.0)
        });
        let len = bytes.len();
        SentBytes { len, contents }
    }
}

/// Mixes in a word at a time. The standard library's hashers are slower, and may change with its version.
pub(crate) struct Digest(pub(crate) u64);

impl Hasher for Digest {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let word = (chunk.iter()).fold(0, |word, byte| word << 8 | u64::from(*byte));
            self.0 = Random::new(self.0 ^ word).next_u64();
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

//! The record of a run: its latest events, and a digest of them all.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

const FNV_BASIS: u64 = 0xCBF2_9CE4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01B3;
/// How much of a payload an event shows.
const SHOWN_BYTES: usize = 48;
const KEPT_LANDMARKS: usize = 30;

pub(crate) struct Trace {
    pub(crate) events: VecDeque<String>,
    /// The latest faults and notes of the user's, each with its number among all events.
    pub(crate) landmarks: VecDeque<(usize, String)>,
    /// How many events there have been.
    pub(crate) count: usize,
    pub(crate) keep: usize,
    pub(crate) has_contents: bool,
    pub(crate) digest: u64,
}

impl Trace {
    pub(super) fn new() -> Self {
        Self {
            events: VecDeque::new(),
            landmarks: VecDeque::new(),
            count: 0,
            keep: 1000,
            has_contents: false,
            digest: FNV_BASIS,
        }
    }

    pub(super) fn record(&mut self, now: Duration, actor: &str, what: fmt::Arguments<'_>) {
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let event = format!("{seconds:>4}.{micros:06}s  {actor:<22} {what}");
        self.digest = hash(self.digest, event.as_bytes());
        self.events.push_back(event);
        self.count += 1;
        let excess = self.events.len().saturating_sub(self.keep);
        self.events.drain(..excess);
    }

    pub(super) fn mark_last(&mut self) {
        let last = self.events.back().map(|it| (self.count - 1, it.clone()));
        self.landmarks.extend(last);
        if self.landmarks.len() > KEPT_LANDMARKS {
            self.landmarks.pop_front();
        }
    }

    /// How an event names a payload.
    pub(super) fn payload<'a>(&self, bytes: &'a [u8]) -> impl fmt::Display + use<'a> {
        let has_contents = self.has_contents;
        fmt::from_fn(move |f| {
            write!(f, "{} B", bytes.len())?;
            match bytes.split_at_checked(SHOWN_BYTES) {
                _ if !has_contents => Ok(()),
                None => write!(f, " \"{}\"", bytes.escape_ascii()),
                Some((head, tail)) => {
                    let tail = hash(FNV_BASIS, tail);
                    write!(f, " \"{}\"..{tail:016x}", head.escape_ascii())
                }
            }
        })
    }
}

/// FNV-1a. The standard library's hashers may change with its version.
fn hash(start: u64, bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
    bytes.iter().fold(start, step)
}

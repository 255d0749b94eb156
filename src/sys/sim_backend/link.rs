//! What the way from one host to another is like.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::random::checked;

/// How a simulated network treats what one host sends to another.
///
/// By default a packet takes 0.5 to 5 ms, bandwidth is unlimited, buffers hold 64 KiB, a tenth of reads
/// and writes are split, and nothing fails.
///
/// ```
/// use loopgroup::sim::{Link, Simulation};
/// use std::time::Duration;
///
/// let ms = Duration::from_millis;
/// Simulation::new(1).set_default_link(Link::new().delay(ms(20)..=ms(300)).bandwidth(50_000).loss_rate(0.05));
/// ```
///
/// # Panics
///
/// The setters panic at an empty range, a size of zero, or a probability outside 0 to 1.
#[derive(Clone, Debug)]
#[must_use]
pub struct Link {
    pub(super) delay: RangeInclusive<Duration>,
    pub(super) bandwidth: Option<u64>,
    pub(super) buffer: usize,
    pub(super) split: f64,
    pub(super) refuse: f64,
    pub(super) reset: f64,
    pub(super) lose: f64,
    pub(super) double: f64,
}

impl Link {
    /// A healthy link within a data centre.
    pub fn new() -> Self {
        Self {
            delay: Duration::from_micros(500)..=Duration::from_millis(5),
            bandwidth: None,
            buffer: 64 << 10,
            split: 0.1,
            refuse: 0.0,
            reset: 0.0,
            lose: 0.0,
            double: 0.0,
        }
    }

    /// The way from a host to itself, in a network whose other links are like this one.
    pub(super) fn loopback(&self) -> Self {
        let delay = Duration::from_micros(5)..=Duration::from_micros(50);
        (Self::new().delay(delay).buffer_size(self.buffer)).split_rate(self.split)
    }

    /// Each packet's time on the way is drawn from this range. A connection keeps its order, but
    /// datagrams overtake each other.
    #[track_caller]
    pub fn delay(self, delay: RangeInclusive<Duration>) -> Self {
        assert!(!delay.is_empty(), "a link's delay cannot be {delay:?}");
        Self { delay, ..self }
    }

    /// Bytes a second, shared by all that uses the link.
    #[track_caller]
    pub fn bandwidth(self, bytes_per_second: u64) -> Self {
        assert!(bytes_per_second > 0, "a link's bandwidth cannot be 0");
        let bandwidth = Some(bytes_per_second);
        Self { bandwidth, ..self }
    }

    /// The size of the sender's buffer and of the receiver's, for connections made from now on. A write
    /// waits when both are full. A datagram that finds this much queued before it is lost.
    #[track_caller]
    pub fn buffer_size(self, bytes: usize) -> Self {
        assert!(bytes > 0, "a link's buffer cannot be 0");
        let buffer = bytes;
        Self { buffer, ..self }
    }

    /// How likely a write takes only a part, a segment is cut in two, or a read gives only a part.
    #[track_caller]
    pub fn split_rate(self, probability: f64) -> Self {
        let split = checked(probability);
        Self { split, ..self }
    }

    /// How likely a connect is refused although something listens.
    #[track_caller]
    pub fn refusal_rate(self, probability: f64) -> Self {
        let refuse = checked(probability);
        Self { refuse, ..self }
    }

    /// How likely a segment of data resets its connection, at both ends, instead of arriving.
    #[track_caller]
    pub fn reset_rate(self, probability: f64) -> Self {
        let reset = checked(probability);
        Self { reset, ..self }
    }

    /// How likely a datagram is lost.
    #[track_caller]
    pub fn loss_rate(self, probability: f64) -> Self {
        let lose = checked(probability);
        Self { lose, ..self }
    }

    /// How likely a datagram arrives twice.
    #[track_caller]
    pub fn duplicate_rate(self, probability: f64) -> Self {
        let double = checked(probability);
        Self { double, ..self }
    }
}

impl Default for Link {
    fn default() -> Self {
        Self::new()
    }
}

//! The generator behind every choice in a simulation.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A seeded generator, from [`sim::random`](crate::sim::random) or
/// [`Simulation::random`](crate::sim::Simulation::random). It is SplitMix64, and no good for secrets.
///
/// To use another crate's generator, seed it with [`next_u64`](Self::next_u64).
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A generator whose draws leave this one's alone.
    pub(crate) fn fork(&mut self) -> Self {
        Self(self.next_u64())
    }

    /// Any number.
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// A number in `0..bound`.
    ///
    /// # Panics
    ///
    /// Panics if `bound` is zero.
    #[track_caller]
    pub fn below(&mut self, bound: usize) -> usize {
        assert!(bound > 0, "no number is below 0");
        ((u128::from(self.next_u64()) * bound as u128) >> 64) as usize
    }

    /// True with the given probability, from 0 for never to 1 for always.
    ///
    /// # Panics
    ///
    /// Panics if `probability` is outside that range.
    #[track_caller]
    pub fn chance(&mut self, probability: f64) -> bool {
        let probability = checked(probability);
        probability > 0.0 && ((self.next_u64() >> 11) as f64) < probability * (1u64 << 53) as f64
    }

    /// A duration in `range`.
    ///
    /// # Panics
    ///
    /// Panics if `range` is empty.
    #[track_caller]
    pub fn duration(&mut self, range: RangeInclusive<Duration>) -> Duration {
        assert!(!range.is_empty(), "no duration is in {range:?}");
        let span = (*range.end() - *range.start()).as_nanos();
        let nanos = (u128::from(self.next_u64() >> 32) * (span + 1)) >> 32;
        *range.start() + Duration::from_nanos_u128(nanos)
    }
}

#[track_caller]
pub(super) fn checked(probability: f64) -> f64 {
    let is_valid = (0.0..=1.0).contains(&probability);
    assert!(is_valid, "a probability is from 0 to 1, not {probability}");
    probability
}

//! The figures of a finished row, and their summaries.

use crate::process::Absence;
use crate::roster::Contestant;
use crate::rows::Row;

pub struct Standings<'a> {
    pub row: &'a Row,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub contestant: Contestant,
    /// For each round, for each of its turns, a figure for each of the row's metrics.
    pub rounds: Vec<Vec<Vec<f64>>>,
    pub absence: Option<Absence>,
}

impl Standings<'_> {
    /// The entries that went through every round.
    pub fn finishers(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.absence.is_none())
    }

    pub fn finisher(&self, who: Contestant) -> Option<&Entry> {
        self.finishers().find(|entry| entry.contestant == who)
    }

    /// How many times better `who` did than `other` in the headline figure, if both have one and
    /// neither is zero.
    ///
    /// Figures of the same turn are compared, so that a slow spell of the machine cancels.
    pub fn ratio(&self, who: Contestant, other: Contestant) -> Option<Spread> {
        let (mut over, mut under) = (self.finisher(other)?, self.finisher(who)?);
        if self.row.metrics[0].more_is_better {
            (over, under) = (under, over);
        }
        let rounds = over.rounds.iter().zip(&under.rounds).map(|(over, under)| {
            let turns = over.iter().zip(under).map(|(over, under)| {
                (over[0].min(under[0]) >= SMALLEST_SHOWN).then_some(over[0] / under[0])
            });
            turns.collect()
        });
        Some(Spread::of(rounds.collect::<Option<_>>()?))
    }

    /// The other runtime that did best, apart from the reference, and its ratio to that.
    pub fn best_peer(&self) -> Option<(Contestant, f64)> {
        let reference = self.row.reference;
        self.finishers()
            .map(|entry| entry.contestant)
            .filter(|&who| !who.is_ours() && !who.is_floor() && who != reference)
            .filter_map(|who| Some((who, self.ratio(who, reference)?.median)))
            .max_by(|(_, one), (_, other)| one.total_cmp(other))
    }
}

impl Entry {
    pub fn new(contestant: Contestant) -> Self {
        Self {
            contestant,
            rounds: Vec::new(),
            absence: None,
        }
    }

    pub fn begin_round(&mut self) {
        self.rounds.push(Vec::new());
    }

    pub fn spread(&self, column: usize) -> Spread {
        let column = |turns: &Vec<Vec<f64>>| turns.iter().map(|turn| turn[column]).collect();
        Spread::of(self.rounds.iter().map(column).collect())
    }
}

/// The median of all turns, between the least and the most of the rounds' medians.
#[derive(Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Spread {
    fn of(rounds: Vec<Vec<f64>>) -> Self {
        let medians = rounds.iter().cloned().map(median);
        Self {
            least: medians.clone().fold(f64::INFINITY, f64::min),
            median: median(rounds.concat()),
            most: medians.fold(0.0, f64::max),
        }
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    values[last / 2].midpoint(values[last.div_ceil(2)])
}

const SMALLEST_SHOWN: f64 = 0.005;

/// About three significant digits.
pub fn figure(value: f64) -> String {
    match value {
        999_500.0.. => format!("{}M", figure(value / 1e6)),
        9_999.5.. => format!("{}k", figure(value / 1e3)),
        99.95.. => format!("{value:.0}"),
        9.995.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roster::{LOOPGROUP, TOKIO};

    #[test]
    fn a_ratio_pairs_the_slices_of_one_turn() {
        let rows = crate::rows::all();
        let entry = |who, rounds: [[f64; 3]; 2]| Entry {
            rounds: rounds
                .map(|round| round.map(|cpu| vec![cpu]).to_vec())
                .to_vec(),
            ..Entry::new(who)
        };
        let ratio = |name| {
            let row = rows.iter().find(|row| row.name == name).unwrap();
            let entries = vec![
                entry(LOOPGROUP, [[1.0, 8.0, 2.0], [1.0, 1.0, 8.0]]),
                entry(TOKIO, [[2.0, 16.0, 1.0], [4.0, 4.0, 32.0]]),
            ];
            let spread = Standings { row, entries }.ratio(LOOPGROUP, TOKIO).unwrap();
            [spread.least, spread.median, spread.most]
        };
        assert_eq!(ratio("echo"), [2.0, 3.0, 4.0]);
        assert_eq!(ratio("round-trip"), [0.25, 0.375, 0.5], "more is better");
    }

    #[test]
    fn figures_round_into_the_next_unit() {
        let shown = [0.004, 9.996, 1170.4, 9999.6, 151_234.0, 999_999.0].map(figure);
        assert_eq!(shown, ["0.00", "10.0", "1170", "10.0k", "151k", "1.00M"]);
    }
}

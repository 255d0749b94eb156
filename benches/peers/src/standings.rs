//! The figures of a finished row, and their summaries.

use crate::process::Absence;
use crate::roster::{Contestant, FLOOR};
use crate::rows::{Metric, Row};

pub struct Standings<'a> {
    pub row: &'a Row,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub contestant: Contestant,
    /// For each round, a figure for each of the row's metrics.
    pub rounds: Vec<Vec<f64>>,
    pub absence: Option<Absence>,
}

impl Standings<'_> {
    /// The entries that went through every round.
    pub fn finishers(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.absence.is_none())
    }

    /// How many times better `ours` did than `theirs`, if the row has `metric` and neither is zero.
    ///
    /// Rounds are compared in pairs, so that a slow spell of the machine cancels.
    pub fn lead(&self, metric: Metric, ours: &Entry, theirs: &Entry) -> Option<Spread> {
        let column = self.row.metrics.iter().position(|&other| other == metric)?;
        let leads = ours
            .rounds
            .iter()
            .zip(&theirs.rounds)
            .map(|(ours, theirs)| {
                let (ours, theirs) = (ours[column], theirs[column]);
                let lead = if metric.more_is_better {
                    ours / theirs
                } else {
                    theirs / ours
                };
                (ours.min(theirs) >= SMALLEST_SHOWN).then_some(lead)
            });
        Some(Spread::of(leads.collect::<Option<_>>()?))
    }

    /// The runtime against which `ours` did worst. The floor is no runtime.
    pub fn best_peer(&self, ours: &Entry) -> Option<&Entry> {
        self.finishers()
            .filter(|entry| {
                !entry.contestant.is_ours() && entry.contestant.runtime != FLOOR.runtime
            })
            .filter_map(|entry| Some((entry, self.lead(self.row.metrics[0], ours, entry)?)))
            .min_by(|(_, one), (_, other)| one.median.total_cmp(&other.median))
            .map(|(entry, _)| entry)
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

    pub fn spread(&self, column: usize) -> Spread {
        Spread::of(self.rounds.iter().map(|figures| figures[column]).collect())
    }
}

#[derive(Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self {
            least: values[0],
            median,
            most: values[last],
        }
    }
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
    use crate::rows::{self, CPU};

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        let spread = Spread::of(vec![9.0, 1.0, 4.0, 2.0]);
        assert_eq!(
            spread,
            Spread {
                least: 1.0,
                median: 3.0,
                most: 9.0
            }
        );
        assert_eq!(Spread::of(vec![9.0, 1.0, 4.0]).median, 4.0);
    }

    #[test]
    fn a_lead_is_above_one_for_more_throughput_and_for_less_cpu() {
        let rows = rows::all();
        let row = rows.iter().find(|row| row.name == "echo").unwrap();
        let standings = Standings {
            row,
            entries: Vec::new(),
        };
        let ours = Entry {
            rounds: vec![vec![300.0, 2.0]],
            ..Entry::new(LOOPGROUP)
        };
        let theirs = Entry {
            rounds: vec![vec![100.0, 8.0]],
            ..Entry::new(TOKIO)
        };
        let lead = |metric| standings.lead(metric, &ours, &theirs).unwrap().median;
        assert_eq!([lead(row.metrics[0]), lead(CPU)], [3.0, 4.0]);
    }

    #[test]
    fn figures_round_into_the_next_unit() {
        let shown = [0.004, 9.996, 1170.4, 9999.6, 151_234.0, 999_999.0].map(figure);
        assert_eq!(shown, ["0.00", "10.0", "1170", "10.0k", "151k", "1.00M"]);
    }
}

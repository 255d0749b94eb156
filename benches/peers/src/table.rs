//! The results as Markdown.

use std::fmt::{self, Display, Formatter};

use crate::roster::*;
use crate::standings::{Entry, Spread, Standings, figure};

pub struct Table<'a> {
    /// Named facts about the run, such as the hardware.
    pub conditions: &'a [(&'a str, String)],
    pub results: &'a [Standings<'a>],
}

impl Display for Table<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for (name, value) in self.conditions {
            writeln!(out, "- {name}: {value}")?;
        }
        writeln!(
            out,
            "\nFigures are medians, with the least and the most of the rounds in brackets. A ratio \
             is how many times better a contestant did than tokio in the same turn: under 1 is a \
             loss. \"Over baseline\" and \"Over itself\" set loopgroup against another build and \
             against a second copy; the latter should be 1.00 ± 0.01.\n\n### Summary\n"
        )?;
        let lines = self.results.iter().map(summary_line).collect();
        grid(out, SUMMARY.map(String::from).to_vec(), lines)?;
        self.results
            .iter()
            .try_for_each(|standings| section(out, standings))
    }
}

const SUMMARY: [&str; 10] = [
    "Work",
    "tokio",
    "loopgroup",
    "On io_uring",
    "`with_tokio`",
    "mio floor",
    "io_uring floor",
    "Best other",
    "Over baseline",
    "Over itself",
];

fn summary_line(standings: &Standings<'_>) -> Vec<String> {
    let row = standings.row;
    let ratio = |who, other, digits: usize| {
        let ratio = standings.ratio(who, other);
        ratio.map(|ratio| format!("{:.digits$}×", ratio.median))
    };
    let unit = row.metrics[0].unit;
    let reference = standings.finisher(row.reference);
    let mut cells = vec![
        Some(row.title.to_owned()),
        reference.map(|entry| format!("{} {unit}", figure(entry.spread(0).median))),
    ];
    let columns = [LOOPGROUP, LOOPGROUP_URING, WITH_TOKIO, FLOOR, URING_FLOOR];
    cells.extend(columns.map(|who| ratio(who, row.reference, 2)));
    let best = standings.best_peer();
    cells.push(best.map(|(who, ratio)| format!("{ratio:.2}× {}", who.label)));
    cells.extend([BASELINE, TWIN].map(|other| ratio(LOOPGROUP, other, 3)));
    cells.into_iter().map(Option::unwrap_or_default).collect()
}

fn section(out: &mut Formatter<'_>, standings: &Standings<'_>) -> fmt::Result {
    let row = standings.row;
    let others = [row.reference, LOOPGROUP];
    let mut heads = vec!["Runtime".to_owned()];
    heads.extend(row.metrics.iter().map(|metric| metric.unit.to_owned()));
    heads.extend(others.map(|other| format!("Over {}", other.label)));
    let lines = standings.finishers().map(|entry| {
        let who = entry.contestant;
        let mut cells = vec![who.label.to_owned()];
        cells.extend((0..row.metrics.len()).map(|column| cell(entry, column)));
        cells.extend(
            others.map(|other| times(standings.ratio(who, other).filter(|_| who != other))),
        );
        cells
    });

    writeln!(out, "\n### {} (`{}`)\n", row.title, row.name)?;
    grid(out, heads, lines.collect())?;
    if !row.note.is_empty() {
        writeln!(out, "\n{}", row.note)?;
    }
    for entry in &standings.entries {
        if let Some(absence) = &entry.absence {
            writeln!(out, "\n{} {absence}", entry.contestant.label)?;
        }
    }
    Ok(())
}

fn cell(entry: &Entry, column: usize) -> String {
    let spread = entry.spread(column);
    match [spread.median, spread.least, spread.most].map(figure) {
        [median, least, most] if least == most => median,
        [median, least, most] => format!("{median} ({least}–{most})"),
    }
}

fn times(ratio: Option<Spread>) -> String {
    ratio.map_or_else(String::new, |ratio| {
        if ratio.least == ratio.most {
            format!("{:.3}×", ratio.median)
        } else {
            format!(
                "{:.3}× ({:.2}–{:.2})",
                ratio.median, ratio.least, ratio.most
            )
        }
    })
}

/// Columns are padded so that the table also reads well in a terminal. Empty ones are left out.
fn grid(out: &mut Formatter<'_>, heads: Vec<String>, mut lines: Vec<Vec<String>>) -> fmt::Result {
    let width = |column: usize| {
        let cells = lines.iter().chain([&heads]).map(|cells| &cells[column]);
        cells.map(|cell| cell.chars().count()).fold(3, usize::max)
    };
    let widths: Vec<_> = (0..heads.len()).map(width).collect();
    let filled: Vec<_> = (0..heads.len())
        .filter(|&column| lines.iter().any(|cells| !cells[column].is_empty()))
        .collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    lines.splice(..0, [heads, rule]);
    for cells in lines {
        for &column in &filled {
            write!(out, "| {:1$} ", cells[column], widths[column])?;
        }
        writeln!(out, "|")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_shows_losses_as_well_as_wins() {
        let rows = crate::rows::all();
        let row = rows.iter().find(|row| row.name == "echo").unwrap();
        let entry = |(contestant, cpu)| Entry {
            rounds: vec![vec![vec![cpu, 3.0]]],
            ..Entry::new(contestant)
        };
        let figures = [
            (LOOPGROUP, 5.0),
            (TWIN, 5.05),
            (BASELINE, 6.0),
            (TOKIO, 4.0),
            (SMOL, 8.0),
            (MONOIO, 2.0),
            (FLOOR, 1.0),
        ];
        let entries = figures.map(entry).into();
        let table = Table {
            conditions: &[],
            results: &[Standings { row, entries }],
        }
        .to_string();
        let table = table.split_whitespace().collect::<Vec<_>>().join(" ");
        for line in [
            "| loopgroup | mio floor | Best other | Over baseline | Over itself |",
            "| 4.00 CPU µs | 0.80× | 4.00× | 2.00× monoio | 1.200× | 1.010× |",
            "| smol | 8.00 | 3.00 | 0.500× | 0.625× |",
        ] {
            assert!(table.contains(line), "no `{line}` in {table}");
        }
    }
}

//! The results as Markdown.

use std::fmt::{self, Display, Formatter};

use crate::rows::CPU;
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
            "\nEach figure is the median of the rounds, with the least and the most in brackets. \
             A lead is how many times better loopgroup did in the same round, again as a median: \
             under 1 is a loss. The summary sets loopgroup against its usual rivals and against \
             the runtime that did best."
        )?;
        let summary: Vec<_> = self.results.iter().flat_map(summary_lines).collect();
        if !summary.is_empty() {
            let heads = [
                "Work",
                "Unit",
                "loopgroup",
                "Peer",
                "Peer's",
                "Lead",
                "Lead in server CPU",
            ];
            writeln!(out, "\n### Summary\n")?;
            grid(out, heads.map(String::from).to_vec(), summary)?;
        }
        self.results
            .iter()
            .try_for_each(|standings| section(out, standings))
    }
}

/// A line for each pairing of a loopgroup contestant with one of the row's rivals, or with the
/// best other runtime.
fn summary_lines(standings: &Standings<'_>) -> Vec<Vec<String>> {
    let row = standings.row;
    let mut lines = Vec::new();
    for ours in standings
        .finishers()
        .filter(|entry| entry.contestant.is_ours())
    {
        let set_up = ours
            .contestant
            .label
            .trim_start_matches(ours.contestant.runtime);
        let best = standings.best_peer(ours).map(|entry| entry.contestant);
        for rival in standings.finishers().filter(|entry| {
            row.rivals.contains(&entry.contestant) || Some(entry.contestant) == best
        }) {
            lines.push(vec![
                format!("{}{set_up}", row.title),
                row.metrics[0].unit.to_owned(),
                figure(ours.spread(0).median),
                rival.contestant.label.to_owned(),
                figure(rival.spread(0).median),
                times(standings.lead(row.metrics[0], ours, rival)),
                times(standings.lead(CPU, ours, rival)),
            ]);
        }
    }
    lines
}

fn section(out: &mut Formatter<'_>, standings: &Standings<'_>) -> fmt::Result {
    let row = standings.row;
    let ours = standings
        .finishers()
        .find(|entry| entry.contestant.is_ours());
    let mut heads = vec!["Runtime".to_owned()];
    heads.extend(row.metrics.iter().map(|metric| metric.unit.to_owned()));
    heads.extend(ours.map(|_| "Lead".to_owned()));
    let lines = standings.finishers().map(|entry| {
        let mut cells = vec![entry.contestant.label.to_owned()];
        cells.extend((0..row.metrics.len()).map(|column| cell(entry, column)));
        cells.extend(ours.map(|ours| {
            let lead = standings.lead(row.metrics[0], ours, entry);
            times(lead.filter(|_| !entry.contestant.is_ours()))
        }));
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

fn times(lead: Option<Spread>) -> String {
    lead.map_or_else(String::new, |lead| {
        if lead.least == lead.most {
            format!("{:.2}×", lead.median)
        } else {
            format!("{:.2}× ({:.2}–{:.2})", lead.median, lead.least, lead.most)
        }
    })
}

/// Columns are padded so that the table also reads well in a terminal.
fn grid(out: &mut Formatter<'_>, heads: Vec<String>, mut lines: Vec<Vec<String>>) -> fmt::Result {
    let width = |column: usize| {
        let cells = lines.iter().chain([&heads]).map(|cells| &cells[column]);
        cells.map(|cell| cell.chars().count()).fold(3, usize::max)
    };
    let widths: Vec<_> = (0..heads.len()).map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    lines.splice(..0, [heads, rule]);
    for cells in lines {
        for (cell, &width) in cells.iter().zip(&widths) {
            write!(out, "| {cell:width$} ")?;
        }
        writeln!(out, "|")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roster::{FLOOR, LOOPGROUP, LOOPGROUP_BUSY, SMOL, TOKIO};

    #[test]
    fn the_summary_shows_losses_as_well_as_wins() {
        let rows = crate::rows::all();
        let row = rows.iter().find(|row| row.name == "round-trip").unwrap();
        let entry = |contestant, rate, cpu| Entry {
            rounds: vec![vec![rate, cpu, 50.0, 3.0]],
            ..Entry::new(contestant)
        };
        let entries = vec![
            entry(LOOPGROUP, 300.0, 5.0),
            entry(LOOPGROUP_BUSY, 800.0, 20.0),
            entry(TOKIO, 400.0, 10.0),
            entry(SMOL, 600.0, 5.0),
            entry(FLOOR, 900.0, 5.0),
        ];
        let table = Table {
            conditions: &[],
            results: &[Standings { row, entries }],
        }
        .to_string();
        let table = table.split_whitespace().collect::<Vec<_>>().join(" ");
        for line in [
            "64 B | messages/s | 300 | tokio | 400 | 0.75× | 2.00× |",
            "64 B, busy polling | messages/s | 800 | tokio | 400 | 2.00× | 0.50× |",
            "64 B | messages/s | 300 | smol | 600 | 0.50× | 1.00× |",
            "| tokio | 400 | 10.0 | 50.0 | 3.00 | 0.75× |",
        ] {
            assert!(table.contains(line), "no `{line}` in {table}");
        }
    }
}

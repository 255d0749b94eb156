//! The results as SVG: a panel of bars for each row's headline figure.

use std::fmt::{self, Display, Formatter};

use crate::roster::{Contestant, LOOPGROUP, LOOPGROUP_URING, TOKIO_MT};
use crate::rows::HEADLINE;
use crate::standings::{Entry, Standings, figure};

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 460;
const HEADING_HEIGHT: usize = 56;
const BAR_PITCH: usize = 20;
const BARS_LEFT: f64 = 180.0;
const BARS_WIDTH: f64 = 215.0;

pub struct Chart<'a> {
    panels: Vec<&'a Standings<'a>>,
    shows: fn(Contestant) -> bool,
}

impl<'a> Chart<'a> {
    pub fn of_all(results: &'a [Standings<'a>]) -> Self {
        let panels = results
            .iter()
            .filter(|row| row.finishers().count() > 0)
            .collect();
        Self {
            panels,
            shows: |_| true,
        }
    }

    /// loopgroup on either back end, beside tokio's current-thread runtime.
    pub fn headline(results: &'a [Standings<'a>]) -> Self {
        let find = |name: &&str| results.iter().find(|it| it.row.name == *name);
        Self {
            panels: HEADLINE.iter().filter_map(find).collect(),
            shows: |who| {
                [LOOPGROUP, LOOPGROUP_URING].contains(&who)
                    || who.label.starts_with("tokio") && who != TOKIO_MT
            },
        }
    }

    fn bars(&self, standings: &'a Standings<'a>) -> Vec<&'a Entry> {
        standings
            .finishers()
            .filter(|it| (self.shows)(it.contestant))
            .collect()
    }

    fn band_height(&self, band: &[&'a Standings<'a>]) -> usize {
        let bars = band
            .iter()
            .map(|standings| self.bars(standings).len())
            .max();
        HEADING_HEIGHT + BAR_PITCH * bars.unwrap_or_default()
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let panels = &self.panels;
        let width = PANEL_WIDTH * panels.len().clamp(1, COLUMNS);
        let height = panels
            .chunks(COLUMNS)
            .map(|band| self.band_height(band))
            .sum::<usize>()
            + 44;
        writeln!(
            out,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>loopgroup beside other runtimes</title>
<rect width="100%" height="100%" fill="#fff"/>"##
        )?;
        let mut top = 0;
        for band in panels.chunks(COLUMNS) {
            for (column, standings) in band.iter().enumerate() {
                writeln!(
                    out,
                    r#"<g transform="translate({} {top})">"#,
                    column * PANEL_WIDTH
                )?;
                panel(out, standings, &self.bars(standings))?;
                writeln!(out, "</g>")?;
            }
            top += self.band_height(band);
        }
        writeln!(
            out,
            r##"<text x="16" y="{}" fill="#59636e">Bars are medians. Lines span the rounds, cut off at the edge.</text>
</svg>"##,
            top + 28
        )
    }
}

fn panel(out: &mut Formatter<'_>, standings: &Standings<'_>, bars: &[&Entry]) -> fmt::Result {
    let (title, metric) = (standings.row.title, standings.row.metrics[0]);
    let better = if metric.more_is_better {
        "more"
    } else {
        "less"
    };
    writeln!(
        out,
        r##"<text x="16" y="30" font-size="13" font-weight="bold">{title}</text>
<text x="16" y="46" fill="#59636e">{}, {better} is better</text>"##,
        metric.unit
    )?;
    // Medians set the scale, so that one wild round cannot shrink every bar. The lower bound keeps
    // a panel of near-zeros from being blown up to full width.
    let medians = bars.iter().map(|entry| entry.spread(0).median);
    let scale = 1.2 * medians.fold(1.0, f64::max);
    for (place, entry) in bars.iter().enumerate() {
        let spread = entry.spread(0);
        let [least, median, most] = [spread.least, spread.median, spread.most]
            .map(|value| (value / scale).min(1.0) * BARS_WIDTH);
        let colour = if entry.contestant.is_ours() {
            "#e8710a"
        } else {
            "#afb8c1"
        };
        writeln!(
            out,
            r##"<g transform="translate({BARS_LEFT} {})"><text x="-8" y="11" text-anchor="end">{}</text><rect width="{median:.1}" height="14" fill="{colour}"/><path d="M{least:.1} 7H{most:.1}" stroke="#1f2328"/><text x="{:.1}" y="11">{}</text></g>"##,
            HEADING_HEIGHT + place * BAR_PITCH,
            entry.contestant.label,
            most + 6.0,
            figure(spread.median),
        )?;
    }
    Ok(())
}

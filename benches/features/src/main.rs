//! Times each feature of loopgroup beside its counterpart in tokio, at a small size and a large one.
//!
//! `cargo run --release --manifest-path benches/features/Cargo.toml [-- PART_OF_A_NAME...]`
//!
//! A ratio is tokio's time over loopgroup's, so under 1 is a loss. It is the median of short rounds in
//! which the two take turns, and the middle half of those rounds is in brackets. To profile one side, set
//! `ONLY` to `loopgroup` or `tokio`.

mod codecs;
mod handles;
mod lap;
mod pools;
mod runtimes;
mod servers;
mod sockets;
mod tasks;

use std::time::Duration;
use std::{env, io};

use lap::Lap;

const ROUNDS: usize = 15;
/// About how long the slower side takes for one round.
const ROUND: Duration = Duration::from_millis(20);

/// Does the work of a `size` so many `times`, and checks its results.
type Side = fn(size: usize, times: usize) -> io::Result<Lap>;

struct Row {
    name: &'static str,
    /// What the sizes count.
    unit: &'static str,
    sizes: [usize; 2],
    /// loopgroup's, and then tokio's.
    sides: [Side; 2],
}

fn main() -> io::Result<()> {
    let filters: Vec<_> = env::args().skip(1).collect();
    let is_wanted =
        |row: &&Row| filters.is_empty() || filters.iter().any(|it| row.name.contains(it));
    let groups = [
        codecs::ROWS,
        sockets::ROWS,
        handles::ROWS,
        pools::ROWS,
        tasks::ROWS,
        servers::ROWS,
    ];
    println!("| Work | Small | loopgroup | tokio | Ratio | Large | loopgroup | tokio | Ratio |");
    println!("{}|", "| --- ".repeat(9));
    for row in groups.into_iter().flatten().filter(is_wanted) {
        let sides = match env::var("ONLY").as_deref() {
            Ok("loopgroup") => [row.sides[0]; 2],
            Ok("tokio") => [row.sides[1]; 2],
            _ => row.sides,
        };
        let mut line = format!("| {} |", row.name);
        for size in row.sizes {
            line += &format!(" {size} {} | {} |", row.unit, compare(sides, size)?);
        }
        println!("{line}");
    }
    Ok(())
}

/// The cells for one size: each side's time for one operation, and their ratio.
fn compare(sides: [Side; 2], size: usize) -> io::Result<String> {
    let times = times_for_a_round(sides, size)?;
    let mut rounds = [[0.0; 2]; ROUNDS];
    for (number, nanos) in rounds.iter_mut().enumerate() {
        for side in [number % 2, 1 - number % 2] {
            nanos[side] = sides[side](size, times)?.nanos_each;
        }
    }
    let [_, ours, _] = quartiles(rounds.map(|[ours, _]| ours));
    let [_, theirs, _] = quartiles(rounds.map(|[_, theirs]| theirs));
    let [low, ratio, high] = quartiles(rounds.map(|[ours, theirs]| theirs / ours));
    Ok(format!(
        "{ours:.0} ns | {theirs:.0} ns | {ratio:.2}× ({low:.2}–{high:.2})"
    ))
}

/// This warms both sides up too.
fn times_for_a_round([ours, theirs]: [Side; 2], size: usize) -> io::Result<usize> {
    let mut times = 1;
    loop {
        let slower = ours(size, times)?.elapsed.max(theirs(size, times)?.elapsed);
        if slower > ROUND / 4 {
            return Ok((times as f64 * ROUND.div_duration_f64(slower)).ceil() as usize);
        }
        times *= 4;
    }
}

fn quartiles(mut values: [f64; ROUNDS]) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[ROUNDS * quarter / 4])
}

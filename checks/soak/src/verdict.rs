//! What must be true when the last connection has gone.

use std::io;

use crate::client::{Ending, Plan};
use crate::ensure;
use crate::fleet::Fleet;
use crate::remote::Reading;
use crate::server::WORKERS;

/// A loop keeps up to 16 spare buffers, and how many it has and how far they have grown varies.
const SPARE_BLOCKS: u64 = 64 * WORKERS as u64;
const SPARE_BYTES: u64 = 1024 * 1024 * WORKERS as u64;

/// Every kind of event has happened, and both sides have counted the same.
pub fn on_events(fleet: &Fleet, server: &Reading) -> io::Result<()> {
    let ended = fleet.ended.borrow();
    let mut counts = vec![
        ("connections".to_owned(), fleet.opened.get()),
        ("bytes checked".to_owned(), fleet.bytes_checked.get()),
        ("descriptor exhaustions".to_owned(), fleet.exhaustions.get()),
    ];
    for (plan, &count) in ended.iter() {
        counts.push((format!("{:?}, {:?}", plan.ending, plan.kind), count));
    }
    for name in [
        "accept errors",
        "resets",
        "panics",
        "raw writes held up",
        "pipeline writes held up",
    ] {
        counts.push((format!("server: {name}"), server[name]));
    }
    for (name, count) in &counts {
        println!("{name:<32}{count:>12}");
    }
    for (name, count) in counts {
        ensure(count > 0, format_args!("the count of {name} is 0"))?;
    }
    ensure(
        ended.len() == Plan::COUNT,
        "some kind of connection never ended",
    )?;

    let count_of = |ending: Ending| {
        let plans = ended.iter().filter(|(plan, _)| plan.ending == ending);
        plans.map(|(_, count)| count).sum::<u64>()
    };
    for (name, expected) in [
        ("accepted", fleet.opened.get()),
        ("panics", count_of(Ending::Panic)),
        ("timeouts", count_of(Ending::Vanish)),
        ("errors", 0),
    ] {
        let counted = server[name];
        ensure(
            counted == expected,
            format_args!("the server counts {counted} {name}, not {expected}"),
        )?;
    }
    Ok(())
}

/// The server holds what it held before. A loop's tables keep the capacity of their peak, so the
/// heap is compared with its size after the warm-up, which has about the same peak. Churn can tip
/// them into doubling once, which the count of blocks does not feel.
pub fn on_resources([cold, warm, full, end]: [&Reading; 4]) -> io::Result<()> {
    println!(
        "{:<16}{:>12}{:>12}{:>12}{:>12}",
        "server", "at start", "warmed up", "all open", "at end"
    );
    let exact = ["descriptors", "tasks", "channels", "timers"];
    for name in exact
        .into_iter()
        .chain(["timerfds", "heap blocks", "heap bytes", "resident KiB"])
    {
        let [cold, warm, full, end] = [cold, warm, full, end].map(|reading| reading[name]);
        println!("{name:<16}{cold:>12}{warm:>12}{full:>12}{end:>12}");
    }
    let limits = exact.map(|name| (name, cold[name])).into_iter().chain([
        ("timerfds", 1 + WORKERS as u64),
        ("heap blocks", warm["heap blocks"] + SPARE_BLOCKS),
        ("heap bytes", warm["heap bytes"] + SPARE_BYTES),
    ]);
    for (name, limit) in limits {
        let left = end[name];
        ensure(
            left <= limit,
            format_args!("{left} {name} are left, and the limit is {limit}"),
        )?;
    }
    Ok(())
}

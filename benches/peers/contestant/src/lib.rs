//! What every contestant shares: the jobs, the workloads and the allocator.
//!
//! A contestant is a program that does one [`Order`] on one runtime. Its first line of output says
//! that it has started: `listening on ADDR` from a server, `started` from a workload, which later
//! prints its figures on a second line. It answers each line of input with its count of
//! allocations since the first such line, or `heap` with the bytes that it has allocated. It exits when its input closes.

mod allocator;
mod order;
pub mod server;
pub mod socket;
pub mod workload;

use std::{io, panic, process, thread};

pub use order::{Job, Order};

/// Runs `contestant` on the order given by the command line, and exits.
///
/// The work is on a thread of its own, as it must be for runtimes that start their own threads.
/// Both malloc and the kernel's descriptor table have shortcuts for a process with one thread,
/// which would otherwise favour the rest.
pub fn run(contestant: fn(Order) -> io::Result<()>) -> ! {
    let order = Order::from_args(std::env::args().skip(1)).unwrap_or_else(|error| fail(&error));
    thread::spawn(move || match panic::catch_unwind(|| contestant(order)) {
        Ok(Ok(())) => process::exit(0),
        Ok(Err(error)) => fail(&error),
        Err(_already_printed) => process::exit(1),
    });
    for question in io::stdin().lines().map_while(Result::ok) {
        match question.as_str() {
            "heap" => println!("{}", allocator::bytes_in_use()),
            _ => println!("{}", allocator::count()),
        }
    }
    process::exit(0)
}

fn fail(error: &io::Error) -> ! {
    eprintln!("{error}");
    process::exit(1)
}

/// The `percent`th percentile of `sorted`, by nearest rank.
///
/// # Panics
///
/// If `sorted` is empty.
pub fn percentile(sorted: &[f64], percent: f64) -> f64 {
    // Whole tenths of a percent keep rounding error out of the rank.
    let rank = (sorted.len() * (percent * 10.0).round() as usize).div_ceil(1000);
    sorted[rank.max(1) - 1]
}

/// The CPU time that this process has used.
fn cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Confines the calling thread, and whatever it starts from now on, to `cpus`.
pub fn pin(cpus: &[usize]) -> io::Result<()> {
    let mut set = rustix::thread::CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    Ok(rustix::thread::sched_setaffinity(None, &set)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_take_the_nearest_rank() {
        let values: Vec<f64> = (1..=1000).map(f64::from).collect();
        assert_eq!(percentile(&values, 0.0), 1.0);
        assert_eq!(percentile(&values, 99.0), 990.0);
        assert_eq!(percentile(&values, 99.9), 999.0);
        assert_eq!(percentile(&[7.0], 99.9), 7.0);
    }
}

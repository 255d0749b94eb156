//! The load generator: patterns of traffic, each of which ends with nothing in flight.

mod connection;
mod datagrams;
mod fleet;
mod protocol;
#[cfg(test)]
mod tests;

use std::io;
use std::time::{Duration, Instant};

pub use connection::{LINE, dial};
pub use datagrams::{QuicClients, QuicWork, datagrams};
pub use fleet::Fleet;
pub use protocol::{Protocol, Script, client_config, tls_client};

/// How long a contestant may stay silent before it is given up.
pub const PATIENCE: Duration = Duration::from_secs(15);

/// Keeps one message of `bytes` in flight on each connection while `more`, given the number sent,
/// says so. Gives the number answered.
pub fn ping_pong(fleet: &mut Fleet, bytes: usize, more: impl Fn(u64) -> bool) -> io::Result<u64> {
    for connection in &mut fleet.connections {
        connection.request(bytes)?;
    }
    let (mut sent, mut answered) = (fleet.connections.len() as u64, 0);
    while answered < sent {
        fleet.turn(|connection, _, _| {
            if connection.outstanding() == 0 {
                answered += 1;
                if more(sent) {
                    sent += 1;
                    connection.request(bytes)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(answered)
}

/// Makes one request on each connection, and the next only when that is answered. Gives their number.
pub fn one_by_one(fleet: &mut Fleet) -> io::Result<u64> {
    for index in 0..fleet.connections.len() {
        fleet.connections[index].request(LINE)?;
        while fleet.connections[index].outstanding() > 0 {
            fleet.turn(|_, _, _| Ok(()))?;
        }
    }
    Ok(fleet.connections.len() as u64)
}

/// Until `end`, replaces each connection with a new one as soon as it has echoed its line.
/// Gives the number opened.
pub fn reconnect(fleet: &mut Fleet, end: Instant) -> io::Result<u64> {
    let mut done: Vec<usize> = (0..fleet.connections.len()).collect();
    let mut opened = 0;
    while opened == 0 || Instant::now() < end {
        for index in done.drain(..) {
            fleet.connections[index] = fleet.connect(index)?;
            opened += 1;
        }
        fleet.turn(|connection, index, _| {
            done.extend((connection.outstanding() == 0).then_some(index));
            Ok(())
        })?;
    }
    fleet.drain()?;
    Ok(opened)
}

/// Until `end`, sends a line on the first connection and waits until all have it.
/// Gives the number of lines delivered.
pub fn broadcast(fleet: &mut Fleet, end: Instant) -> io::Result<u64> {
    let mut delivered = 0;
    while delivered == 0 || Instant::now() < end {
        let (speaker, audience) = fleet.connections.split_first_mut().expect("a connection");
        audience
            .iter_mut()
            .for_each(|member| member.overhear(speaker.position()));
        speaker.request(LINE)?;
        fleet.drain()?;
        delivered += fleet.connections.len() as u64;
    }
    Ok(delivered)
}

/// Messages sent by the clock, whether or not earlier ones have been answered.
pub struct Schedule {
    pub bytes: usize,
    pub per_second: u32,
    pub duration: Duration,
    /// Bytes that the last connection keeps in flight instead of taking part. Zero for no flood.
    pub flood: usize,
}

pub struct Latencies {
    /// Sorted microseconds from when each message was due, not from when it was sent, so that a
    /// stall on either side counts against every message that it delays.
    pub micros: Vec<f64>,
    /// Bytes echoed to the flooding connection within `elapsed`.
    pub flooded: usize,
    pub elapsed: Duration,
}

/// Sends on `schedule`, taking the connections in turn.
pub fn paced(fleet: &mut Fleet, schedule: &Schedule) -> io::Result<Latencies> {
    let &Schedule {
        bytes,
        per_second,
        duration,
        flood,
    } = schedule;
    fleet.spin();
    let lanes = fleet.connections.len() - usize::from(flood > 0);
    let total = (duration.as_secs_f64() * f64::from(per_second)).ceil() as usize;
    let mut latencies = Latencies {
        micros: Vec::with_capacity(total),
        flooded: 0,
        elapsed: Duration::ZERO,
    };
    let mut received = vec![0; lanes];
    if flood > 0 {
        fleet.connections[lanes].request(flood)?;
    }

    let start = Instant::now();
    let due = |message: usize| start + Duration::from_secs(message as u64) / per_second;
    let mut sent = 0;
    while latencies.micros.len() < total {
        let now = Instant::now();
        while sent < total && due(sent) <= now {
            fleet.connections[sent % lanes].request(bytes)?;
            sent += 1;
        }
        fleet.turn(|connection, lane, new| {
            if lane == lanes {
                latencies.flooded += new;
                return connection.request(new);
            }
            let completed = received[lane] / bytes..(received[lane] + new) / bytes;
            received[lane] += new;
            let waits = completed.map(|nth| due(nth * lanes + lane).elapsed());
            latencies
                .micros
                .extend(waits.map(|wait| wait.as_secs_f64() * 1e6));
            Ok(())
        })?;
    }
    latencies.elapsed = start.elapsed();
    if flood > 0 {
        // A line server holds back a line that the flood has only begun.
        let flooder = &mut fleet.connections[lanes];
        flooder.request(flooder.position().next_multiple_of(LINE) - flooder.position())?;
    }
    fleet.drain()?;
    latencies.micros.sort_by(f64::total_cmp);
    Ok(latencies)
}

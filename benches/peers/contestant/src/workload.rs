//! Measurements that need no socket, written once and handed each runtime's `spawn` or `sleep`.
//!
//! Each prints its figures, and panics if the runtime loses or hurries any of the work.

use std::future::poll_fn;
use std::hint::{black_box, spin_loop};
use std::io;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::{Order, cpu_seconds, percentile};

/// Spawns 1,000 trivial tasks and then joins them, repeatedly. Prints nanoseconds per task.
pub async fn spawn_and_join<H>(order: &Order, spawn: impl Fn(Task) -> H) -> io::Result<()>
where
    H: Future<Output = u64>,
{
    const TASKS: u64 = 1000;
    let mut handles = Vec::new();
    let mut watch = Stopwatch::start(order);
    loop {
        handles.extend((0..TASKS).map(|output| spawn(Task { yields: 0, output })));
        for (output, handle) in (0..).zip(handles.drain(..)) {
            assert_eq!(handle.await, output);
        }
        if watch.lap(TASKS).is_break() {
            return Ok(());
        }
    }
}

/// Runs 100 tasks that keep waking themselves. Prints nanoseconds per wake and poll.
pub async fn wake_and_poll<H>(order: &Order, spawn: impl Fn(Task) -> H) -> io::Result<()>
where
    H: Future<Output = u64>,
{
    const TASKS: u64 = 100;
    const YIELDS: u64 = 1000;
    let mut handles = Vec::new();
    let mut watch = Stopwatch::start(order);
    loop {
        handles.extend((0..TASKS).map(|output| {
            spawn(Task {
                yields: YIELDS,
                output,
            })
        }));
        for (output, handle) in (0..).zip(handles.drain(..)) {
            assert_eq!(handle.await, output);
        }
        if watch.lap(TASKS * YIELDS).is_break() {
            return Ok(());
        }
    }
}

/// From the load's core, spawns 10,000 detached tasks and waits until they have run, repeatedly.
/// Prints nanoseconds per task.
pub fn spawn_remotely(order: &Order, spawn: impl Fn(Tick)) -> io::Result<()> {
    const TASKS: u64 = 10_000;
    let mut spawned = 0;
    let mut spawn_and_wait = |tasks, wait: fn()| {
        (0..tasks).for_each(|_| spawn(Tick(())));
        spawned += tasks;
        while TICKS.load(Relaxed) < spawned {
            wait();
        }
    };
    // A runtime that starts its thread on first use must do so before this one changes core.
    spawn_and_wait(1, std::thread::yield_now);
    crate::pin(&[order.load_cpu])?;
    let mut watch = Stopwatch::start(order);
    loop {
        spawn_and_wait(TASKS, spin_loop);
        if watch.lap(TASKS).is_break() {
            return Ok(());
        }
    }
}

/// Among [`Order::size`] pending timers, makes one more, polls it and drops it, repeatedly.
/// Prints nanoseconds per timer.
pub async fn arm_and_cancel<S: Future>(
    order: &Order,
    sleep: impl Fn(Duration) -> S,
) -> io::Result<()> {
    // A large odd stride scatters deadlines over the second hour from now.
    let mut micros = 0;
    let mut delay = move || {
        micros = (micros + 2_224_922_359) % 3_600_000_000;
        Duration::from_secs(3600) + Duration::from_micros(micros)
    };
    let _pending = arm_all(order, || sleep(delay())).await;
    time_arming(order, |cx| arm(pin!(sleep(delay())), cx)).await
}

/// Among [`Order::size`] pending timers of one length, drops the oldest and polls a new one in its
/// place, repeatedly. Prints nanoseconds per timer.
pub async fn replace_oldest<S: Future>(
    order: &Order,
    sleep: impl Fn(Duration) -> S,
) -> io::Result<()> {
    const DELAY: Duration = Duration::from_secs(3600);
    let mut pending = arm_all(order, || sleep(DELAY)).await;
    let mut oldest = (0..pending.len()).cycle();
    time_arming(order, |cx| {
        let timer = &mut pending[oldest.next().expect("a size is at least 1")];
        timer.set(sleep(DELAY));
        arm(timer.as_mut(), cx);
    })
    .await
}

async fn time_arming(order: &Order, mut arm_one: impl FnMut(&mut Context<'_>)) -> io::Result<()> {
    const TIMERS: u64 = 1000;
    let mut watch = Stopwatch::start(order);
    loop {
        poll_fn(|cx| {
            (0..TIMERS).for_each(|_| arm_one(cx));
            Poll::Ready(())
        })
        .await;
        // A runtime that leaves the bookkeeping to its next turn pays for it here.
        yield_now().await;
        if watch.lap(TIMERS).is_break() {
            return Ok(());
        }
    }
}

async fn arm_all<S: Future>(order: &Order, mut sleep: impl FnMut() -> S) -> Vec<Pin<Box<S>>> {
    let mut pending: Vec<_> = (0..order.size).map(|_| Box::pin(sleep())).collect();
    poll_fn(|cx| {
        pending.iter_mut().for_each(|timer| arm(timer.as_mut(), cx));
        Poll::Ready(())
    })
    .await;
    yield_now().await;
    pending
}

fn arm(timer: Pin<&mut impl Future>, cx: &mut Context<'_>) {
    assert!(timer.poll(cx).is_pending(), "a timer fired an hour early");
}

/// Sleeps for 200 µs, repeatedly. Prints the median and 99th percentile of the lateness, and the
/// process's CPU time per sleep, in microseconds.
pub async fn lateness<S: Future>(order: &Order, sleep: impl Fn(Duration) -> S) -> io::Result<()> {
    const NAP: Duration = Duration::from_micros(200);
    println!("started");
    sleep(NAP).await;
    let mut micros = Vec::new();
    let (start, cpu_before) = (Instant::now(), cpu_seconds());
    while micros.is_empty() || start.elapsed() < order.duration() {
        let asleep = Instant::now();
        sleep(NAP).await;
        let late = asleep.elapsed().checked_sub(NAP);
        micros.push(late.expect("a sleep ended early").as_secs_f64() * 1e6);
    }
    let cpu = (cpu_seconds() - cpu_before) * 1e6 / micros.len() as f64;
    micros.sort_by(f64::total_cmp);
    println!(
        "{} {} {cpu}",
        percentile(&micros, 50.0),
        percentile(&micros, 99.0)
    );
    Ok(())
}

/// A future that wakes itself a number of times and then gives a number.
pub struct Task {
    yields: u64,
    output: u64,
}

impl Future for Task {
    type Output = u64;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<u64> {
        if self.yields == 0 {
            return Poll::Ready(black_box(self.output));
        }
        self.yields -= 1;
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

fn yield_now() -> Task {
    Task {
        yields: 1,
        output: 0,
    }
}

// Relaxed throughout: the count guards no other memory.
static TICKS: AtomicU64 = AtomicU64::new(0);

/// A future that only records that it ran.
pub struct Tick(());

impl Future for Tick {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        TICKS.fetch_add(1, Relaxed);
        Poll::Ready(())
    }
}

/// Times batches of operations, after a warm-up of a tenth as long.
struct Stopwatch {
    duration: Duration,
    start: Instant,
    warm: bool,
    operations: u64,
}

impl Stopwatch {
    fn start(order: &Order) -> Self {
        println!("started");
        Self {
            duration: order.duration(),
            start: Instant::now(),
            warm: false,
            operations: 0,
        }
    }

    /// Records a batch. When time is up, prints nanoseconds per operation and says to stop.
    fn lap(&mut self, operations: u64) -> ControlFlow<()> {
        let elapsed = self.start.elapsed();
        self.operations += operations;
        if !self.warm && elapsed >= self.duration / 10 {
            (self.warm, self.start, self.operations) = (true, Instant::now(), 0);
        } else if elapsed >= self.duration {
            println!("{}", elapsed.as_nanos() as f64 / self.operations as f64);
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }
}

//! Tasks beside tokio's current-thread runtime, and the time that an idle group takes to stop:
//! `cargo bench --bench tasks`.

use std::future::poll_fn;
use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use loopgroup::EventLoopGroup;
use tokio::runtime::{Builder, Runtime};

/// Tasks that are spawned before any is joined.
const BATCH: u64 = 1000;

fn tokio_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs a future as a task, where spawns and wakes take each runtime's local path.
fn on_loopgroup(work: impl Future<Output = Duration> + 'static) -> Duration {
    loopgroup::block_on(async { loopgroup::task::spawn_local(work).await.unwrap() })
}

fn on_tokio(work: impl Future<Output = Duration> + Send + 'static) -> Duration {
    tokio_runtime().block_on(async { tokio::spawn(work).await.unwrap() })
}

/// Times `count` tasks, which are spawned and joined in batches.
async fn spawn_and_join<H, E>(count: u64, spawn: impl Fn(u64) -> H) -> Duration
where
    H: Future<Output = Result<u64, E>>,
{
    let mut handles = Vec::new();
    let start = Instant::now();
    for first in (0..count).step_by(BATCH as usize) {
        handles.extend((first..count.min(first + BATCH)).map(&spawn));
        for (expected, handle) in (first..).zip(handles.drain(..)) {
            assert_eq!(handle.await.ok(), Some(expected));
        }
    }
    start.elapsed()
}

fn local_spawn(c: &mut Criterion) {
    let mut group = c.benchmark_group("local spawn and join");
    let task = async |output| black_box(output);
    group.bench_function("loopgroup", |b| {
        b.iter_custom(|count| {
            on_loopgroup(spawn_and_join(count, move |n| {
                loopgroup::task::spawn_local(task(n))
            }))
        });
    });
    group.bench_function("tokio", |b| {
        b.iter_custom(|count| {
            on_tokio(spawn_and_join(count, move |n| {
                tokio::spawn(async move { black_box(n) })
            }))
        });
    });
}

/// Times `count` polls of a task that wakes itself.
async fn wake_self(mut count: u64) -> Duration {
    let start = Instant::now();
    poll_fn(|cx| {
        if count == 0 {
            return Poll::Ready(start.elapsed());
        }
        count -= 1;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

fn wake_and_poll(c: &mut Criterion) {
    let mut group = c.benchmark_group("wake and poll");
    group.bench_function("loopgroup", |b| {
        b.iter_custom(|count| on_loopgroup(wake_self(count)))
    });
    group.bench_function("tokio", |b| {
        b.iter_custom(|count| on_tokio(wake_self(count)))
    });
}

static RAN: AtomicU64 = AtomicU64::new(0);

async fn count_one() {
    RAN.fetch_add(1, Ordering::Relaxed);
}

/// Times `count` detached tasks, from the first spawn until the last has run.
fn spawn_from_here(count: u64, spawn: impl Fn()) -> Duration {
    RAN.store(0, Ordering::Relaxed);
    let start = Instant::now();
    (0..count).for_each(|_| spawn());
    while RAN.load(Ordering::Relaxed) < count {
        spin_loop();
    }
    start.elapsed()
}

fn remote_spawn(c: &mut Criterion) {
    let mut group = c.benchmark_group("spawn from another thread");
    let loops = EventLoopGroup::new(1).unwrap();
    group.bench_function("loopgroup", |b| {
        b.iter_custom(|count| spawn_from_here(count, || drop(loops.spawn(count_one()))))
    });

    let runtime = tokio_runtime();
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    group.bench_function("tokio", |b| {
        b.iter_custom(|count| spawn_from_here(count, || drop(handle.spawn(count_one()))))
    });
}

fn idle_shutdown(c: &mut Criterion) {
    let stop_one = || {
        let group = EventLoopGroup::new(4).unwrap();
        loopgroup::block_on(async {
            for event_loop in group.loops() {
                event_loop.spawn(async {}).await.unwrap();
            }
            let start = Instant::now();
            assert!(group.shutdown_gracefully().await.is_clean());
            start.elapsed()
        })
    };
    c.bench_function("stop an idle group of four loops", |b| {
        b.iter_custom(|count| (0..count).map(|_| stop_one()).sum())
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    targets = local_spawn, wake_and_poll, remote_spawn, idle_shutdown
}
criterion_main!(benches);

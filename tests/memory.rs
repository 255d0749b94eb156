//! What a loop keeps after a burst. The whole process's heap is counted, so each test is isolated.

#![cfg(target_os = "linux")]

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use loopgroup::task::{JoinHandle, spawn_local};
use loopgroup::{EventLoop, EventLoopGroup, time, until_shutdown};

use support::{isolated, run};

const BURST: usize = 150_000;
/// The tasks that outlive the burst are spread over it, and the last task is one of them.
const SURVIVORS: usize = 5;
/// Less than a word for each task of the burst, so that any table which keeps its size shows.
const MOST_KEPT: usize = 1 << 20;
/// A loop needs two seconds at most. The rest is for a loaded machine.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const HOUR: Duration = Duration::from_secs(3600);

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Ordering::Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Ordering::Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `burst` on a loop, and watches the heap shrink from a thread that leaves that loop idle.
fn assert_gives_back(burst: impl AsyncFnOnce() + Send + 'static) {
    isolated(&[], || {
        let group = EventLoopGroup::new(1).unwrap();
        run(group.spawn(time::sleep(Duration::from_millis(1)))).unwrap();
        let before = LIVE_BYTES.load(Ordering::Relaxed);
        run(group.spawn_with(burst)).unwrap();

        let kept = || LIVE_BYTES.load(Ordering::Relaxed).saturating_sub(before);
        let start = Instant::now();
        while kept() > MOST_KEPT {
            assert!(start.elapsed() < LONGEST_WAIT, "{} bytes are kept", kept());
            thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(group.metrics().tasks_live, SURVIVORS as u64);
        // The loop can still find each of them.
        group.shutdown_now();
        run(group.terminated()).unwrap();
        assert_eq!(group.metrics().tasks_live, 0);
    });
}

fn burst<T>(spawn: impl Fn() -> JoinHandle<T>) -> Vec<JoinHandle<T>> {
    (0..BURST).map(|_| spawn()).collect()
}

/// Lets all the tasks wait at once, and then ends all but the survivors.
async fn thin_out<T>(tasks: Vec<JoinHandle<T>>) {
    while EventLoop::current().unwrap().metrics().polls < BURST as u64 {
        time::sleep(Duration::from_millis(1)).await;
    }
    let ends = |(number, _): &(usize, _)| !number.is_multiple_of(BURST / SURVIVORS);
    let ending: Vec<_> = (1..).zip(tasks).filter(ends).collect();
    ending.iter().for_each(|(_, task)| task.abort());
    for (_, task) in ending {
        assert!(task.await.is_err_and(|error| error.is_cancelled()));
    }
}

#[test]
fn the_memory_of_a_burst_of_tasks_is_given_back() {
    assert_gives_back(async || thin_out(burst(|| spawn_local(pending::<()>()))).await);
}

#[test]
fn the_memory_of_a_burst_of_closures_from_another_thread_is_given_back() {
    assert_gives_back(async || {
        let here = EventLoop::current().unwrap();
        let spawner = thread::spawn(move || burst(|| here.spawn_with(pending::<()>)));
        thin_out(spawner.join().unwrap()).await;
    });
}

#[test]
fn the_memory_of_a_burst_of_cancelled_timers_is_given_back() {
    assert_gives_back(async || thin_out(burst(|| spawn_local(time::sleep(HOUR)))).await);
}

#[test]
fn the_memory_of_a_burst_of_timers_that_fire_is_given_back() {
    assert_gives_back(async || {
        time::pause();
        let mut tasks = Vec::new();
        for number in 1..=BURST {
            if number.is_multiple_of(BURST / SURVIVORS) {
                spawn_local(time::sleep(HOUR));
            } else {
                let delay = Duration::from_millis(1 + number as u64 % 100);
                tasks.push(spawn_local(time::sleep(delay)));
            }
        }
        for task in tasks {
            task.await.unwrap();
        }
        time::resume();
    });
}

#[test]
fn the_memory_of_a_burst_of_waiters_for_the_shutdown_is_given_back() {
    assert_gives_back(async || {
        thin_out(burst(|| spawn_local(until_shutdown(pending::<()>())))).await
    });
}

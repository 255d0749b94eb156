//! A panic ends its own task, and nothing else. A mistake here aborts, so most tests are isolated.

use std::future::poll_fn;
use std::panic::panic_any;
use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use futures::{AsyncReadExt, AsyncWriteExt, FutureExt};
use loopgroup::net::UnixChannel;
use loopgroup::task::spawn_blocking;
use loopgroup::{LoopLocal, shutting_down, task, time};

use crate::fixtures::*;
use crate::support::{isolated, run};

fn bomb() -> impl Send {
    on_drop(|| panic!("in a destructor"))
}

/// A payload whose destructor panics with another like it.
struct Hydra;

impl Drop for Hydra {
    fn drop(&mut self) {
        panic_any(Hydra);
    }
}

/// A future that owns a [`bomb`] until it is dropped, and whose poll calls `poll`.
fn with_bomb<T>(poll: fn() -> T) -> impl Future<Output = T> + Send {
    let kept = bomb();
    poll_fn(move |_| {
        let _kept = &kept;
        Poll::Ready(poll())
    })
}

/// Leaves `future` with the only reference to a waker that calls `wake`.
#[track_caller]
fn wait_with(future: &mut (impl Future + Unpin), wake: impl Fn() + Send + Sync + 'static) {
    struct Calling<F>(F);

    impl<F: Fn()> Wake for Calling<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }

    let waker = Waker::from(Arc::new(Calling(wake)));
    let polled = Pin::new(future).poll(&mut Context::from_waker(&waker));
    assert!(polled.is_pending());
}

fn fail_to_wake() {
    panic!("in a waker");
}

#[test]
fn a_panic_is_returned_logged_and_counted() {
    isolated(&[], || {
        let (log, group) = (capture_log(), group(1));
        let named = task::Builder::new().name("parser");
        let error = run(named.spawn(&group.next(), async { panic!("bad {}", 7) })).unwrap_err();
        assert!(error.is_panic() && !error.is_cancelled());
        assert_eq!(error.to_string(), "the task panicked: bad 7");
        assert_says(
            &log.entries()[0],
            &format!("\"parser\" spawned at {}", file!()),
        );
        assert_says(&log.entries()[0], "panicked: bad 7");

        group.execute(|| panic!("executed")).unwrap();
        run(group.submit(|| current().dispatch(|| panic!("dispatched")).unwrap())).unwrap();
        assert_eq!((log.entries().len(), group.metrics().panics), (3, 3));
    });
}

#[test]
fn the_payload_of_a_panic_comes_back() {
    let error = run(group(1).spawn_with(async || panic_any(7u8))).unwrap_err();
    assert_eq!(error.try_into_panic().unwrap().downcast_ref(), Some(&7u8));
}

#[test]
fn a_panic_in_a_futures_destructor_reaches_its_handle_however_it_ends() {
    isolated(&[], || {
        let group = group(1);
        let finished = group.spawn(with_bomb(|| 7)).map(Result::unwrap_err);
        let aborted = group.spawn(hold(bomb()));
        let cut = group.spawn_with(async || hold(bomb()).await);
        settle(&group.next());
        aborted.abort();
        let (finished, aborted) = (run(finished), run(aborted).unwrap_err());
        terminate(&group);
        for error in [finished, aborted, run(cut).unwrap_err()] {
            assert!(error.is_panic(), "{error}");
            assert_says(error, "in a destructor");
        }
        assert_eq!(group.metrics().panics, 3);

        let refused = run(group.spawn(hold(bomb()))).unwrap_err();
        assert!(refused.rejection().is_some());
    });
}

#[test]
fn a_panic_in_the_destructor_of_a_future_that_was_never_polled_reaches_its_handle() {
    isolated(&[], || {
        let error = run(async {
            let task = task::spawn_local(hold(bomb()));
            task.abort();
            task.await.unwrap_err()
        });
        assert!(error.is_panic(), "{error}");
    });
}

#[test]
fn a_futures_destructor_may_panic_as_well_as_its_poll_or_its_output() {
    isolated(&[], || {
        let group = group(1);
        let panicked = group.spawn(with_bomb::<()>(|| panic!("in a poll")));
        assert_says(run(panicked).unwrap_err(), "in a poll");
        let finished = run(group.spawn(with_bomb(bomb)));
        assert!(finished.map(std::mem::forget).unwrap_err().is_panic());
        assert!(run(group.shutdown_gracefully()).is_clean());
    });
}

/// A value that notes whether its thread is unwinding when it is dropped, and then panics.
fn guard(seen: &Journal<bool>) -> impl Send + use<> {
    let seen = seen.clone();
    on_drop(move || {
        seen.note(std::thread::panicking());
        panic!("in a destructor");
    })
}

/// A hand-written future, which keeps its fields through a panic as an async block does not.
fn panics_holding<T>(guard: impl Send) -> impl Future<Output = T> + Send {
    poll_fn(move |_| {
        let _kept = &guard;
        panic!("in a poll")
    })
}

#[test]
fn a_task_that_panics_is_dropped_while_its_thread_unwinds() {
    isolated(&[], || {
        let (seen, group) = (Journal::new(), group(1));
        let [a, b, c, d, e] = [(); 5].map(|()| guard(&seen));
        let errors = run(async {
            let repeated = move || {
                let _kept = &e;
                panic!("in a poll")
            };
            let tasks: [task::JoinHandle<()>; _] = [
                group.spawn(panics_holding(a)),
                task::spawn_local(panics_holding(b)),
                group.spawn_with(|| panics_holding(c)),
                current().spawn_with(|| panics_holding(d)),
                group.next().schedule_at_fixed_rate(ms(0), HOUR, repeated),
            ];
            futures::future::join_all(tasks).await
        });
        for error in errors {
            assert_says(error.unwrap_err(), "in a poll");
        }
        assert_eq!(seen.entries(), [true; 5]);
        assert!(run(group.shutdown_gracefully()).is_clean());
    });
}

#[test]
fn a_loop_locals_set_up_or_clean_up_that_panics_is_dropped_while_its_thread_unwinds() {
    isolated(&[], || {
        let (seen, group) = (Journal::new(), group(1));
        let (first, second) = (seen.clone(), seen.clone());
        let make = move || panics_holding::<std::io::Result<()>>(guard(&first));
        assert_says(run(LoopLocal::new(&group, make)).unwrap_err(), "in a poll");
        let make = async || std::io::Result::Ok(());
        let clean_up = move |_| panics_holding(guard(&second));
        run(LoopLocal::with_clean_up(&group, make, clean_up)).unwrap();
        run(group.shutdown_gracefully());
        assert_eq!(seen.entries(), [true; 2]);
    });
}

#[test]
fn a_main_future_that_panics_is_dropped_while_its_thread_unwinds() {
    isolated(&[], || {
        let seen = Journal::new();
        let blocked = || loopgroup::block_on(panics_holding::<()>(guard(&seen)));
        assert_says(panic_of(blocked), "in a poll");
        let set_up = |_: &_| panics_holding::<std::io::Result<()>>(guard(&seen));
        assert_says(panic_of(|| loopgroup::run(set_up)), "in a poll");
        assert_eq!(seen.entries(), [true; 2]);
    });
}

#[test]
fn an_unread_output_or_payload_may_panic_when_dropped() {
    isolated(&[], || {
        let (log, group) = (capture_log(), group(1));
        let release = block(&group.next());
        drop(group.submit(bomb));
        drop(group.submit(|| panic_any(bomb())));
        let dropped_after_the_end = group.submit(bomb);
        drop(release);
        settle(&group.next());
        drop(dropped_after_the_end);
        assert!(run(group.shutdown_gracefully()).is_clean());
        let entries = log.entries().into_iter();
        assert_eq!(entries.filter(|entry| entry.contains("unread")).count(), 3);
    });
}

#[test]
fn the_payload_of_a_task_a_shutdown_hook_or_a_stop_hook_may_panic_when_dropped() {
    isolated(&[], || {
        let group = builder(1).on_thread_stop(|_| panic_any(Hydra));
        let group = group.build().unwrap();
        let release = block(&group.next());
        group.execute(|| panic_any(Hydra)).unwrap();
        group.next().on_shutdown(|| panic_any(Hydra)).unwrap();
        drop(release);
        assert_eq!(run(group.submit(|| 7)).unwrap(), 7);
        assert!(run(group.shutdown_gracefully()).is_clean());
    });
}

#[test]
fn the_payload_of_a_start_hook_may_panic_when_dropped() {
    isolated(&[], || {
        let group = builder(1).on_thread_start(|_| panic_any(Hydra));
        let group = group.build().unwrap();
        assert!(!run(group.submit(|| {})).unwrap_err().is_panic());
        assert_says(run(group.terminated()).unwrap_err(), "test-0 died");
    });
}

#[test]
fn the_payload_of_a_thread_factory_may_panic_when_dropped() {
    isolated(&[], || {
        let group = builder(1).thread_factory(|_| panic_any(Hydra));
        let group = group.build().unwrap();
        assert_says(group.execute(|| {}).unwrap_err(), "factory panicked");
        run(group.shutdown_gracefully());
        run(group.terminated()).unwrap();
    });
}

#[test]
fn the_only_blocking_thread_outlives_any_panic_of_its_jobs() {
    isolated(&[("BLOCKING_MAX_THREADS", "1")], || {
        run(async {
            let (release, released) = mpsc::channel::<()>();
            spawn_blocking(move || released.recv());
            let kept = bomb();
            let never_begun = spawn_blocking(move || drop(kept));
            never_begun.abort();
            never_begun.await.unwrap_err();
            spawn_blocking(|| panic_any(Hydra));
            spawn_blocking(bomb);
            drop(release);
            assert_eq!(spawn_blocking(|| 7).await.unwrap(), 7);
        });
    });
}

#[test]
fn a_sleeps_waker_may_panic() {
    paused(async {
        let mut sleep = time::sleep(ms(1));
        wait_with(&mut sleep, fail_to_wake);
        time::sleep(ms(2)).await;
        assert_eq!(current().metrics().panics, 1);
    });
}

#[test]
fn a_join_handles_waker_may_panic_and_the_result_is_kept() {
    isolated(&[], || {
        let group = group(1);
        let release = block(&group.next());
        let (mut finished, mut aborted) = (group.submit(|| 7), group.spawn(hold(())));
        wait_with(&mut finished, fail_to_wake);
        wait_with(&mut aborted, fail_to_wake);
        aborted.abort();
        drop(release);
        settle(&group.next());
        assert_eq!(run(finished).unwrap(), 7);
        assert!(run(aborted).unwrap_err().is_cancelled());
    });
}

#[test]
fn a_join_handles_waker_may_panic_when_dropped() {
    isolated(&[], || {
        let group = group(1);
        let release = block(&group.next());
        let (mut task, kept) = (group.submit(|| 7), on_drop(fail_to_wake));
        wait_with(&mut task, move || {
            let _kept = &kept;
        });
        drop(release);
        settle(&group.next());
        assert_eq!(run(task).unwrap(), 7);
    });
}

#[test]
fn a_blocking_jobs_waker_may_panic_and_the_result_is_kept() {
    isolated(&[], || {
        run(async {
            let (give, given) = mpsc::channel();
            let mut job = spawn_blocking(move || given.recv());
            wait_with(&mut job, fail_to_wake);
            give.send(7).unwrap();
            while !job.is_finished() {
                time::sleep(ms(1)).await;
            }
            assert_eq!(job.await.unwrap(), Ok(7));
        });
    });
}

#[test]
fn a_channels_waker_may_panic_and_its_other_waiters_are_served() {
    isolated(&[], || {
        run(async {
            let (near, mut far) = UnixChannel::pair().unwrap();
            let (mut faulty, mut sound, mut buf) = (&near, &near, [0]);
            let mut waiting = faulty.read(&mut buf);
            wait_with(&mut waiting, fail_to_wake);
            task::spawn_local(async move { far.write_all(b"xy").await });
            sound.read_exact(&mut [0]).await.unwrap();
            assert_eq!(waiting.await.unwrap(), 1);
        });
    });
}

#[test]
fn the_wakers_of_a_shutdown_may_panic_and_its_other_waiters_are_served() {
    isolated(&[], || {
        let group = group(1);
        let server = echo_server(&group, &group);
        let (mut closed, mut terminated) = (server.closed(), pin!(group.terminated()));
        wait_with(&mut closed, fail_to_wake);
        wait_with(&mut terminated, fail_to_wake);
        let told = group.spawn(async {
            let mut faulty = shutting_down();
            wait_with(&mut faulty, fail_to_wake);
            shutting_down().await;
        });
        settle(&group.next());

        let release = block(&group.next());
        let mut shutdown = group.shutdown_gracefully();
        wait_with(&mut shutdown, fail_to_wake);
        drop(release);
        assert!(run(group.shutdown_gracefully()).is_clean());
        run(told).unwrap();
        run(closed);
        run(terminated).unwrap();
        assert!(run(shutdown).is_clean());
    });
}

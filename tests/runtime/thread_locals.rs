//! The destructors of thread-locals: what they may do, and when a loop's have run.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc;
use std::{io, thread};

use futures::{SinkExt, StreamExt};
use loopgroup::codec::LinesCodec;
use loopgroup::net::UnixChannel;
use loopgroup::pipeline::{Framed, Pipeline};
use loopgroup::task::{spawn_blocking, spawn_local, yield_now};
use loopgroup::{EventLoopGroup, GroupBuilder, LoopThread, time};

use crate::fixtures::*;
use crate::support::{PATIENCE, isolated, run};

/// Has the destructor of one of the calling thread's thread-locals run `code`.
fn at_thread_exit(code: impl FnOnce() + 'static) {
    thread_local! {
        static KEPT: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
    }
    KEPT.with_borrow_mut(|kept| kept.push(Box::new(on_drop(code))));
}

/// The order of first use decides whether the runtime's own thread-locals are gone by then.
fn assert_works_at_thread_exit(work: impl AsyncFn() + Copy + Send + 'static) {
    isolated(&[], || {
        for (used_before, used_after) in [(false, false), (true, false), (false, true)] {
            let journal = Journal::new();
            let done = journal.noting("done");
            let thread = thread::spawn(move || {
                used_before.then(|| run(work()));
                at_thread_exit(move || {
                    run(work());
                    done();
                });
                used_after.then(|| run(work()));
            });
            thread.join().unwrap();
            assert_eq!(journal.entries(), ["done"]);
        }
    });
}

fn lines(channel: UnixChannel) -> Framed<UnixChannel, LinesCodec> {
    Framed::new(channel, LinesCodec::new(64))
}

#[test]
fn a_destructor_may_block_on_tasks_timers_and_jobs() {
    assert_works_at_thread_exit(async || {
        spawn_local(time::sleep(ms(1))).await.unwrap();
        assert_eq!(spawn_blocking(|| 7).await.unwrap(), 7);
    });
}

#[test]
fn a_destructor_may_block_on_framed_channels() {
    assert_works_at_thread_exit(async || {
        let (near, far) = UnixChannel::pair().unwrap();
        lines(near).send("bye".to_owned()).await.unwrap();
        assert_eq!(lines(far).next().await.unwrap().unwrap(), "bye");
    });
}

#[test]
fn a_destructor_may_block_on_a_pipeline() {
    assert_works_at_thread_exit(async || {
        let (near, far) = UnixChannel::pair().unwrap();
        let pipeline = Pipeline::new(far).codec(LinesCodec::new(64));
        let echo = spawn_local(pipeline.run(async |line, ctx| ctx.write(line).await));
        let mut near = lines(near);
        near.send("bye".to_owned()).await.unwrap();
        assert_eq!(near.next().await.unwrap().unwrap(), "bye");
        drop(near);
        echo.await.unwrap().unwrap();
    });
}

#[test]
fn a_destructor_may_block_on_a_closure_that_another_thread_spawns_on_its_loop() {
    assert_works_at_thread_exit(async || {
        let here = current();
        let spawn = async move {
            let task = here.spawn_with(async || {
                let local = Rc::new(7);
                yield_now().await;
                *local
            });
            task.await.unwrap()
        };
        assert_eq!(group(1).spawn(spawn).await.unwrap(), 7);
    });
}

/// Each loop of the group has a thread-local that is slow to drop, and gone once `end` returns.
fn assert_dropped_by(builder: GroupBuilder, end: fn(&EventLoopGroup)) {
    let (group, journal) = (builder.build().unwrap(), Journal::new());
    for event_loop in group.loops() {
        let flushed = journal.noting("flushed");
        let flush = || {
            thread::sleep(ms(100));
            flushed();
        };
        run(event_loop.submit(|| at_thread_exit(flush))).unwrap();
    }
    end(&group);
    assert_eq!(journal.entries().len(), group.loops().len());
}

fn shut_down(group: &EventLoopGroup) {
    assert!(run(group.shutdown_gracefully()).is_clean());
}

#[test]
fn a_loops_are_dropped_before_its_shutdown_resolves() {
    assert_dropped_by(builder(2), shut_down);
}

#[test]
fn a_loops_are_dropped_before_its_group_has_terminated() {
    assert_dropped_by(builder(2), terminate);
}

#[test]
fn those_of_a_factorys_thread_are_dropped_in_time_too() {
    let factory = |thread: LoopThread| thread.builder().spawn(|| thread.run()).map(drop);
    assert_dropped_by(builder(2).thread_factory(factory), shut_down);
    assert_dropped_by(builder(2).thread_factory(factory), terminate);
}

#[test]
fn a_loops_destructor_may_block_on_a_future() {
    isolated(&[], || {
        let (group, journal) = (group(1), Journal::new());
        let done = journal.noting("done");
        let farewell = || {
            run(time::sleep(ms(50)));
            done();
        };
        run(group.spawn_with(async || at_thread_exit(farewell))).unwrap();
        shut_down(&group);
        assert_eq!(journal.entries(), ["done"]);
    });
}

#[test]
fn a_destructor_that_is_stuck_does_not_hold_up_the_timeout() {
    let group = group(1);
    let (release, released) = mpsc::channel::<()>();
    let stuck = move || released.recv_timeout(PATIENCE).unwrap();
    run(group.submit(|| at_thread_exit(stuck))).unwrap();
    run(group.shutdown_within(ms(50)));
    release.send(()).expect("the destructor is still running");
    run(group.terminated()).unwrap();
}

#[test]
fn groups_terminate_on_a_thread_that_outlives_its_loops() {
    let (lend, lent) = mpsc::channel::<LoopThread>();
    let pooled = thread::spawn(|| lent.into_iter().for_each(LoopThread::run));
    for _ in 0..2 {
        let lend = lend.clone();
        let factory = move |thread| lend.send(thread).map_err(io::Error::other);
        let group = builder(1).thread_factory(factory).build().unwrap();
        assert_eq!(thread_of(&group.next()), pooled.thread().id());
        shut_down(&group);
        run(group.terminated()).unwrap();
    }
    assert!(!pooled.is_finished());
}

#[test]
fn a_slow_destructor_is_not_reported_as_a_stuck_loop() {
    let group = group(1);
    run(group.submit(|| at_thread_exit(|| thread::sleep(ms(500))))).unwrap();
    let report = run(group.shutdown_now());
    assert!(report.is_clean(), "{report}");
}

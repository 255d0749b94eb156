//! Random sequences of spawn, abort, wake, panic and shutdown.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use loopgroup::task::{self, JoinError, JoinHandle};
use loopgroup::{EventLoop, EventLoopGroup};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::fixtures::*;
use crate::support::run;

#[derive(Clone, Debug)]
enum Step {
    Spawn(Script),
    Abort(Index),
    Wake(Index),
    /// The same, from a task on some loop.
    WakeFromLoop(Index),
    LetLoopsCatchUp,
    ShutDownGracefully,
    ShutDownNow,
}

#[derive(Clone, Copy, Debug)]
struct Script {
    on: usize,
    not_send: bool,
    background: bool,
    waits: usize,
    panics_at_the_end: bool,
    panics_when_dropped: bool,
}

fn step() -> impl Strategy<Value = Step> {
    let script = (0..2usize, 0..3usize, any::<[bool; 4]>()).prop_map(|(on, waits, flags)| Script {
        on,
        not_send: flags[0],
        background: flags[1],
        waits,
        panics_at_the_end: flags[2],
        panics_when_dropped: flags[3],
    });
    prop_oneof![
        20 => script.prop_map(Step::Spawn),
        6 => any::<Index>().prop_map(Step::Abort),
        14 => any::<Index>().prop_map(Step::Wake),
        6 => any::<Index>().prop_map(Step::WakeFromLoop),
        6 => Just(Step::LetLoopsCatchUp),
        1 => Just(Step::ShutDownGracefully),
        1 => Just(Step::ShutDownNow),
    ]
}

/// What happened to one future.
#[derive(Debug, Default)]
struct Life {
    waker: Option<Waker>,
    polled_on: Vec<Option<EventLoop>>,
    dropped_on: Vec<Option<EventLoop>>,
}

struct Actor(Script, Arc<Mutex<Life>>);

/// Unlike `panic!`, it prints nothing.
fn fail() -> ! {
    resume_unwind(Box::new("as scripted"))
}

impl Future for Actor {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let mut life = self.1.lock().unwrap();
        life.waker = Some(cx.waker().clone());
        life.polled_on.push(EventLoop::current());
        if life.polled_on.len() <= self.0.waits {
            return Poll::Pending;
        }
        drop(life);
        if self.0.panics_at_the_end {
            fail()
        } else {
            Poll::Ready(())
        }
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        self.1.lock().unwrap().dropped_on.push(EventLoop::current());
        // Inside an async block, the end of the future and its drop are one poll.
        if self.0.panics_when_dropped && !self.0.not_send {
            fail();
        }
    }
}

struct Spawned {
    script: Script,
    life: Arc<Mutex<Life>>,
    handle: JoinHandle<()>,
}

impl Spawned {
    fn on(group: &EventLoopGroup, script: Script) -> Self {
        let (life, event_loop) = (Arc::<Mutex<Life>>::default(), &group.loops()[script.on]);
        let actor = Actor(script, life.clone());
        let builder = task::Builder::new().background(script.background);
        let handle = if script.not_send {
            builder.spawn_with(event_loop, async || (Rc::new(()), actor.await).1)
        } else {
            builder.spawn(event_loop, actor)
        };
        Self {
            script,
            life,
            handle,
        }
    }

    fn waker(&self) -> Waker {
        let waker = self.life.lock().unwrap().waker.clone();
        waker.unwrap_or_else(|| Waker::noop().clone())
    }
}

fn check(group: &EventLoopGroup, script: Script, life: &Life, result: Result<(), JoinError>) {
    let home = Some(group.loops()[script.on].clone());
    assert!(life.polled_on.iter().all(|polled_on| *polled_on == home));
    let reached_the_end = life.polled_on.len() == script.waits + 1;
    match result {
        Err(error) if error.rejection().is_some() => {
            assert!(life.polled_on.is_empty());
            return assert_eq!(life.dropped_on, [None], "dropped by its spawner");
        }
        result if script.panics_when_dropped && !script.not_send => {
            assert!(result.unwrap_err().is_panic());
        }
        Err(error) if error.is_cancelled() => assert!(life.polled_on.len() <= script.waits),
        result => assert!(reached_the_end && result.is_err() == script.panics_at_the_end),
    }
    assert_eq!(life.dropped_on, [home]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_future_is_dropped_once_on_its_loop_and_every_handle_resolves(
        steps in prop::collection::vec(step(), 1..80),
    ) {
        let group = builder(2).max_pending_tasks(4).build().unwrap();
        let mut tasks: Vec<Spawned> = Vec::new();
        for step in steps {
            match step {
                Step::Spawn(script) => tasks.push(Spawned::on(&group, script)),
                Step::ShutDownGracefully => drop(group.shutdown_gracefully()),
                Step::ShutDownNow => drop(group.shutdown_now()),
                _ if tasks.is_empty() => {}
                Step::Abort(index) => index.get(&tasks).handle.abort(),
                Step::Wake(index) => index.get(&tasks).waker().wake(),
                Step::WakeFromLoop(index) => {
                    let waker = index.get(&tasks).waker();
                    group.submit(|| waker.wake());
                }
                Step::LetLoopsCatchUp => drop(run(group.submit(|| {}))),
            }
        }
        terminate(&group);
        prop_assert_eq!(group.metrics().tasks_live, 0);
        for task in tasks {
            task.waker().wake();
            let result = run(task.handle);
            check(&group, task.script, &task.life.lock().unwrap(), result);
        }
    }
}

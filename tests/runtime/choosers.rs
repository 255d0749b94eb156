//! Which loop gets the next task or channel.

use std::future::pending;

use loopgroup::EventLoop;
use loopgroup::chooser::{Chooser, LeastLoadedChooser, RoundRobinChooser};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn tasks_and_channels_each_go_round_in_their_own_sequence() {
    for size in 1..=17 {
        let group = group(size);
        for pick in 0..3 * size {
            assert_eq!(group.next().index(), pick % size);
            assert_eq!(group.reserve().event_loop().index(), pick % size);
        }
    }
}

#[test]
fn threads_that_choose_at_once_share_the_loops_exactly() {
    for size in [3, 4] {
        let (group, picks) = (group(size), Journal::new());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..3000).for_each(|_| picks.note(group.next().index())));
            }
        });
        for index in 0..size {
            let picks = picks.entries().into_iter().filter(|pick| *pick == index);
            assert_eq!(picks.count(), 12_000 / size);
        }
    }
}

#[test]
fn a_chooser_of_the_users_own_decides() {
    struct Last(EventLoop);

    impl Chooser for Last {
        fn choose(&self) -> &EventLoop {
            &self.0
        }
    }

    let group = builder(3).chooser(|loops| Last(loops[2].clone()));
    let group = group.build().unwrap();
    assert_eq!(run(group.submit(current)).unwrap().index(), 2);
    assert_eq!(group.reserve().event_loop().index(), 2);
}

#[test]
fn the_least_loaded_counts_a_channel_from_its_reservation_to_its_drop() {
    let group = builder(4).chooser(LeastLoadedChooser::new).build().unwrap();
    let kept: Vec<_> = (0..400).map(|_| group.reserve()).step_by(4).collect();
    for event_loop in group.loops() {
        assert_eq!(event_loop.metrics().channels, 25);
    }
    drop(kept);
    assert_eq!(group.metrics().channels, 0);
}

#[test]
fn the_least_loaded_avoids_a_loop_with_tasks() {
    let group = builder(2).chooser(LeastLoadedChooser::new).build().unwrap();
    group.loops()[0].spawn(pending::<()>());
    assert_eq!([group.next().index(), group.next().index()], [1, 1]);
    terminate(&group);
}

#[test]
fn a_chooser_refuses_a_size_that_it_cannot_serve() {
    assert_says(
        panic_of(|| RoundRobinChooser::new(&[])),
        "at least one loop",
    );
}

#[test]
fn the_least_busy_chooser_passes_over_a_loop_that_is_stuck_in_a_turn() {
    let builder = loopgroup::EventLoopGroup::builder().size(3);
    let group = builder
        .chooser(loopgroup::chooser::LeastBusyChooser::new)
        .build()
        .unwrap();
    let (release, held) = std::sync::mpsc::channel::<()>();
    let stuck = group.loops()[1].submit(move || held.recv());
    crate::support::eventually("a burst goes to the other two alike", || {
        let mut counts = [0; 3];
        (0..100).for_each(|_| counts[group.next().index()] += 1);
        counts[1] <= 1 && counts[0] >= 49 && counts[2] >= 49
    });
    drop(release);
    assert!(crate::support::run(stuck).is_ok());
}

#[test]
fn round_robin_takes_each_loop_in_turn_whatever_their_number() {
    let group = group(17);
    for size in 1..=17 {
        let chooser = RoundRobinChooser::new(&group.loops()[..size]);
        for pick in 0..40 {
            assert_eq!(chooser.choose().index(), pick % size, "with {size} loops");
        }
    }
}

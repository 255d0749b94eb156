//! A group goes on without a loop whose start hook has panicked.

use futures::task::Spawn;
use loopgroup::chooser::{Chooser, LeastLoadedChooser};
use loopgroup::{EventLoop, EventLoopGroup, GroupBuilder, ServerBootstrap};

use crate::fixtures::*;
use crate::support::run;

const CAUSE: &str = "event loop test-0 died: it panicked: no licence";

/// Knows nothing of deaths.
struct AlwaysFirst(EventLoop);

impl Chooser for AlwaysFirst {
    fn choose(&self) -> &EventLoop {
        &self.0
    }
}

fn first_dies(size: usize) -> GroupBuilder {
    builder(size).on_thread_start(|event_loop| assert!(event_loop.index() > 0, "no licence"))
}

/// A group for each kind of chooser, whose first loop will die when it is first used.
fn doomed_groups() -> [EventLoopGroup; 4] {
    let builders = [
        first_dies(2),
        first_dies(3),
        first_dies(3).chooser(LeastLoadedChooser::new),
        first_dies(3).chooser(|loops| AlwaysFirst(loops[0].clone())),
    ];
    builders.map(|builder| builder.build().unwrap())
}

fn kill(event_loop: &EventLoop) {
    run(event_loop.submit(|| {})).unwrap_err();
}

#[test]
fn every_chooser_passes_over_a_dead_loop() {
    for group in doomed_groups() {
        kill(&group.loops()[0]);
        for _ in 0..10 {
            assert_ne!(run(group.submit(current)).unwrap().index(), 0);
        }
        for _ in 0..10 {
            assert_ne!(group.next().index(), 0);
            assert_ne!(group.reserve().event_loop().index(), 0);
        }
    }
}

#[test]
fn a_worker_that_dies_costs_at_most_the_connection_that_started_it() {
    for workers in doomed_groups() {
        let server = echo_server(&group(1), &workers);
        let lost = (0..20).filter(|_| !is_served(server.local_addr())).count();
        assert!(lost <= 1, "{lost} of 20 were lost");
        server.close();
    }
}

#[test]
fn a_group_with_a_thread_for_each_channel_passes_over_a_dead_loop() {
    let workers = first_dies(0).build_thread_per_channel(100).unwrap();
    let bootstrap = ServerBootstrap::new(&group(1), &workers).child_handler(echo);
    let server = run(bootstrap.bind("127.0.0.1:0")).unwrap();
    let lost = (0..20).filter(|_| !is_served(server.local_addr())).count();
    assert!(lost <= 1, "{lost} of 20 were lost");
    server.close();
}

#[test]
fn servers_listen_on_the_bosses_that_live() {
    let (bosses, workers) = (first_dies(2).build().unwrap(), group(1));
    kill(&bosses.loops()[0]);
    for _ in 0..4 {
        greet(serve_echo(&bosses, &workers));
    }
    terminate(&workers);
}

#[test]
fn a_group_with_a_living_loop_is_still_a_spawner() {
    let group = first_dies(2).build().unwrap();
    kill(&group.loops()[0]);
    assert!(group.status().is_ok());
}

#[test]
fn a_death_that_was_passed_over_is_still_told_of_at_the_end() {
    let group = first_dies(2).build().unwrap();
    kill(&group.loops()[0]);
    for _ in 0..4 {
        run(group.submit(|| {})).unwrap();
    }
    assert_says(run(group.shutdown_gracefully()), CAUSE);
    assert_says(run(group.terminated()).unwrap_err(), CAUSE);
}

#[test]
fn when_all_loops_are_dead_a_spawn_fails_with_the_cause() {
    let group = builder(3).on_thread_start(|_| panic!("no licence"));
    let group = group.build().unwrap();
    group.loops().iter().for_each(kill);
    for _ in 0..4 {
        assert_says(group.execute(|| {}).unwrap_err(), "no licence");
        assert_says(run(group.spawn(async {})).unwrap_err(), "no licence");
    }
    assert!(group.status().is_err());
}

#[test]
fn a_server_listens_though_binding_starts_the_loop_that_dies() {
    for reuse_port in [false, true] {
        let (bosses, workers) = (first_dies(2).build().unwrap(), first_dies(2));
        let workers = match reuse_port {
            true => workers.build().unwrap(),
            false => group(1),
        };
        let bootstrap = ServerBootstrap::new(&bosses, &workers).reuse_port(reuse_port);
        let server = run(bootstrap.child_handler(echo).bind("127.0.0.1:0")).unwrap();
        assert!((0..20).all(|_| is_served(server.local_addr())));
        server.close();
    }
}

#[test]
fn a_bind_that_finds_no_living_loop_names_the_address_and_the_hook() {
    for reuse_port in [false, true] {
        let group = first_dies(1).build().unwrap();
        let bootstrap = ServerBootstrap::new(&group, &group).reuse_port(reuse_port);
        let error = run(bootstrap.child_handler(echo).bind("127.0.0.1:0")).unwrap_err();
        for part in ["127.0.0.1:", CAUSE, "start hook"] {
            assert_says(&error, part);
        }
    }
}

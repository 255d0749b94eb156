//! A log subscriber that panics at every event, as one does whose disk is full.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use loopgroup::codec::LinesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::net::socket2::{Domain, Socket, Type};
use loopgroup::pipeline::Pipeline;
use loopgroup::{Server, ServerBootstrap};

use crate::fixtures::*;
use crate::support::{PATIENCE, eventually, isolated, on_log, run, set_descriptor_limit};

static EVENTS: AtomicUsize = AtomicUsize::new(0);

/// Runs `test` under a subscriber that panics, and checks that it was given something to fail at.
fn with_faulty_log(test: impl FnOnce()) {
    isolated(&[], || {
        on_log(|_| {
            EVENTS.fetch_add(1, Ordering::Relaxed);
            panic!("in the subscriber");
        });
        test();
        await_events(1);
    });
}

fn await_events(count: usize) {
    eventually("it is logged", || EVENTS.load(Ordering::Relaxed) >= count);
}

fn bootstrap() -> ServerBootstrap {
    ServerBootstrap::new(&group(1), &group(1))
}

fn bind(bootstrap: ServerBootstrap<TcpChannel>) -> (Server, SocketAddr) {
    let server = run(bootstrap.bind("127.0.0.1:0")).unwrap();
    let addr = server.local_addr();
    (server, addr)
}

fn is_first_call() -> bool {
    static CALLED: AtomicBool = AtomicBool::new(false);
    !CALLED.swap(true, Ordering::Relaxed)
}

fn assert_loses_only_its_first_connection(bootstrap: ServerBootstrap<TcpChannel>) {
    let (server, addr) = bind(bootstrap);
    assert!(!is_served(addr));
    assert!(is_served(addr));
    assert!(run(server.shutdown_gracefully()).is_clean());
}

#[test]
fn a_tasks_panic_still_reaches_its_handle() {
    with_faulty_log(|| {
        let group = group(1);
        assert_says(run(group.submit(|| panic!("oops"))).unwrap_err(), "oops");
        assert_eq!(run(group.submit(|| 7)).unwrap(), 7);
        assert!(run(group.shutdown_gracefully()).is_clean());
    });
}

#[test]
fn a_panic_in_a_destructor_or_a_hook_still_goes_no_further() {
    with_faulty_log(|| {
        let group = builder(1).on_thread_stop(|_| panic!("oops"));
        let group = group.build().unwrap();
        let release = block(&group.next());
        drop(group.submit(|| on_drop(|| panic!("oops"))));
        group.next().on_shutdown(|| panic!("oops")).unwrap();
        drop(release);
        assert!(run(group.shutdown_gracefully()).is_clean());
        run(group.terminated()).unwrap();
    });
}

#[test]
fn a_handlers_error_costs_its_own_connection() {
    with_faulty_log(|| {
        let handler = async |channel: TcpChannel| {
            if is_first_call() {
                return Err(io::Error::other("oops"));
            }
            echo(channel).await
        };
        assert_loses_only_its_first_connection(bootstrap().child_handler(handler));
    });
}

#[test]
fn a_handlers_panic_costs_its_own_connection() {
    with_faulty_log(|| {
        let handler = async |channel: TcpChannel| {
            assert!(!is_first_call());
            echo(channel).await
        };
        assert_loses_only_its_first_connection(bootstrap().child_handler(handler));
    });
}

#[test]
fn a_refusal_on_the_worker_costs_its_own_connection() {
    with_faulty_log(|| {
        let bootstrap = bootstrap().child_option(|_| {
            if is_first_call() {
                return Err(io::Error::other("oops"));
            }
            Ok(())
        });
        assert_loses_only_its_first_connection(bootstrap.child_handler(echo));
    });
}

#[test]
fn a_refusal_on_the_boss_costs_its_own_connection() {
    with_faulty_log(|| {
        let workers = builder(0).build_thread_per_channel(1).unwrap();
        let (server, addr) = bind(ServerBootstrap::new(&group(1), &workers).child_handler(echo));
        let only_place = workers.reserve().unwrap();
        assert!(!is_served(addr));
        drop(only_place);
        assert!(is_served(addr));
        assert_eq!(server.metrics().refused, 1);
    });
}

#[test]
fn a_pipelines_error_costs_its_own_connection() {
    with_faulty_log(|| {
        let (server, addr) = bind(bootstrap().child_handler(async |channel: TcpChannel| {
            let lines = Pipeline::new(channel).codec(LinesCodec::new(16));
            lines.run(async |line, ctx| ctx.write(line).await).await
        }));
        let connect = || TcpStream::connect(addr).unwrap();
        let (earlier, mut bad) = (connect(), connect());
        bad.write_all(&[b'x'; 100]).unwrap();
        drop(bad);
        await_events(1);
        for mut client in [earlier, connect()] {
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            client.write_all(b"hi\n").unwrap();
            client.read_exact(&mut [0; 3]).unwrap();
        }
        assert!(run(server.shutdown_gracefully()).is_clean());
    });
}

#[test]
fn a_listener_that_is_out_of_descriptors_keeps_trying() {
    with_faulty_log(|| {
        set_descriptor_limit(128);
        let boss = group(1);
        let addr = serve_echo(&boss, &boss);
        let client = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        // An attempt to accept holds a descriptor while it lasts.
        settle(&boss.next());
        let hoard = crate::support::hoard_descriptors();
        client.connect(&addr.into()).unwrap();
        await_events(1);
        drop(hoard);
        assert!(is_served(addr));
    });
}

#[test]
fn an_unclean_shutdown_still_gives_its_report() {
    with_faulty_log(|| {
        let (group, workers) = (group(1), group(1));
        let bootstrap = ServerBootstrap::new(&group, &workers);
        let (server, addr) = bind(bootstrap.child_handler(async |channel: TcpChannel| {
            hold(channel).await;
            Ok(())
        }));
        let _client = TcpStream::connect(addr).unwrap();
        eventually("it is served", || workers.metrics().channels == 1);
        assert_eq!(run(server.shutdown_within(ms(10))).cut_tasks().count(), 1);

        group.spawn(hold(()));
        assert!(!run(group.shutdown_within(ms(10))).is_clean());
        run(group.terminated()).unwrap();
    });
}

#[test]
fn a_loops_death_still_ends_its_group() {
    with_faulty_log(|| {
        let group = builder(1).on_thread_start(|_| panic!("no licence"));
        let group = group.build().unwrap();
        run(group.submit(|| {})).unwrap_err();
        assert_says(run(group.terminated()).unwrap_err(), "no licence");
    });
}

#[test]
fn the_watchdog_goes_on_watching() {
    with_faulty_log(|| {
        let group = builder(1).stall_threshold(ms(5)).build().unwrap();
        for _ in 0..3 {
            let before = group.metrics().stalls;
            let _release = block(&group.next());
            eventually("it is found", || group.metrics().stalls > before);
        }
    });
}

//! A panic in the code that a server calls costs one connection at most.
//!
//! A mistake here may abort, so the tests are isolated.

use std::error::Error;
use std::panic::panic_any;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, io};

use futures::AsyncReadExt;
use loopgroup::chooser::Chooser;
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoop, EventLoopGroup, Server, ServerBootstrap};
use tracing::Level;

use crate::fixtures::*;
use crate::logs::Log;
use crate::support::{isolated, run};

/// How many of the next calls of [`trip`] panic.
static ARMED: AtomicUsize = AtomicUsize::new(0);

fn arm(panics: usize) {
    ARMED.store(panics, Ordering::SeqCst);
}

fn is_due() -> bool {
    let count_down = |left: usize| left.checked_sub(1);
    let counted = ARMED.fetch_update(Ordering::SeqCst, Ordering::SeqCst, count_down);
    counted.is_ok()
}

fn trip() {
    assert!(!is_due(), "tripped");
}

async fn all_have_tripped() {
    until(|| ARMED.load(Ordering::SeqCst) == 0).await;
}

struct TripsOnClone;

impl Clone for TripsOnClone {
    fn clone(&self) -> Self {
        trip();
        Self
    }
}

#[derive(Clone)]
struct TripsOnDrop;

impl Drop for TripsOnDrop {
    fn drop(&mut self) {
        trip();
    }
}

/// An echo handler that owns `value`.
fn owning<T: Clone + Send + 'static>(
    value: T,
) -> impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send {
    async move |channel| {
        let _value = value;
        echo(channel).await
    }
}

/// With room for two connections, a place that is not given back soon shows.
async fn serve(bootstrap: ServerBootstrap<TcpChannel>) -> Server {
    bootstrap.max_connections(2).bind(ANY_PORT).await.unwrap()
}

async fn served_client(server: &Server) -> TcpChannel {
    let mut client = connect(server.local_addr()).await;
    assert_echoes(&mut client).await;
    client
}

/// Three connections meet `panics` panics each, and are closed. An earlier and a later one are
/// served.
async fn lose_three_connections(server: &Server, panics: usize) {
    let mut earlier = served_client(server).await;
    for _ in 0..3 {
        arm(panics);
        match TcpChannel::connect(server.local_addr()).await {
            Ok(mut lost) => assert_eq!(lost.read(&mut [0]).await.unwrap_or(0), 0),
            Err(error) => assert_eq!(error.kind(), io::ErrorKind::ConnectionReset),
        }
        all_have_tripped().await;
    }
    served_client(server).await;
    assert_echoes(&mut earlier).await;
}

fn assert_panics_refuse(panics: usize, bootstrap: impl FnOnce() -> ServerBootstrap<TcpChannel>) {
    isolated(&[], || {
        run(async {
            let server = serve(bootstrap()).await;
            lose_three_connections(&server, panics).await;
            assert!(server.shutdown_gracefully().await.is_clean());
            let metrics = server.metrics();
            assert_eq!((metrics.accepted, metrics.refused, metrics.open), (5, 3, 0));
        });
    });
}

/// A group of one loop, whose choosers first call `before`.
fn choosing_after(before: fn()) -> EventLoopGroup {
    struct Only(EventLoop, fn());

    impl Chooser for Only {
        fn choose(&self) -> &EventLoop {
            self.1();
            &self.0
        }
    }

    let builder = EventLoopGroup::builder().size(1);
    let builder = builder.chooser(move |loops| Only(loops[0].clone(), before));
    builder.build().unwrap()
}

#[test]
fn a_panic_in_the_chooser_refuses_one_connection() {
    assert_panics_refuse(1, || {
        ServerBootstrap::new(&group("boss", 1), &choosing_after(trip)).child_handler(echo)
    });
}

#[test]
fn the_payload_of_the_choosers_panic_may_panic_when_dropped() {
    assert_panics_refuse(2, || {
        let workers = choosing_after(|| {
            if is_due() {
                panic_any(TripsOnDrop);
            }
        });
        ServerBootstrap::new(&group("boss", 1), &workers).child_handler(echo)
    });
}

#[test]
fn a_panic_in_the_handlers_clone_refuses_one_connection() {
    assert_panics_refuse(1, || bootstrap(1).child_handler(owning(TripsOnClone)));
}

#[test]
fn a_panic_in_a_child_option_refuses_one_connection() {
    assert_panics_refuse(1, || {
        let bootstrap = bootstrap(1).child_option(|_| {
            trip();
            Ok(())
        });
        bootstrap.child_handler(echo)
    });
}

#[test]
fn the_handler_of_a_connection_that_a_panic_refused_may_panic_when_dropped() {
    assert_panics_refuse(2, || {
        let bootstrap = bootstrap(1).child_option(|_| {
            trip();
            Ok(())
        });
        bootstrap.child_handler(owning(TripsOnDrop))
    });
}

/// The end of one connection meets a panic, and the others are none the worse.
fn assert_survives_an_end(bootstrap: impl FnOnce() -> ServerBootstrap<TcpChannel>) {
    isolated(&[], || {
        run(async {
            let server = serve(bootstrap()).await;
            let mut earlier = served_client(&server).await;
            for _ in 0..3 {
                let leaving = served_client(&server).await;
                arm(1);
                drop(leaving);
                all_have_tripped().await;
            }
            assert_echoes(&mut earlier).await;
            drop(earlier);
            assert!(server.shutdown_gracefully().await.is_clean());
        });
    });
}

#[test]
fn a_connections_handler_may_panic_when_dropped() {
    assert_survives_an_end(|| bootstrap(1).child_handler(owning(TripsOnDrop)));
}

#[test]
fn a_connections_attribute_may_panic_when_dropped() {
    assert_survives_an_end(|| {
        bootstrap(1).child_handler(async |channel: TcpChannel| {
            channel.attributes().insert(TripsOnDrop);
            echo(channel).await
        })
    });
}

#[test]
fn a_handlers_error_may_panic_when_it_is_logged() {
    #[derive(Debug)]
    struct TripsOnDisplay;

    impl fmt::Display for TripsOnDisplay {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            trip();
            f.write_str("an error")
        }
    }

    impl Error for TripsOnDisplay {}

    assert_survives_an_end(|| {
        Log::start();
        bootstrap(1).child_handler(async |channel: TcpChannel| {
            echo(channel).await?;
            Err(io::Error::other(TripsOnDisplay))
        })
    });
}

#[test]
fn the_handler_and_the_attribute_of_a_connection_that_is_cut_may_both_panic_when_dropped() {
    isolated(&[], || {
        run(async {
            let workers = group("worker", 1);
            let handler = async |channel: TcpChannel| {
                channel.attributes().insert(TripsOnDrop);
                let _dropped_first = TripsOnDrop;
                futures::io::copy(&channel, &mut &channel).await.map(drop)
            };
            let server = serve(ServerBootstrap::new(&workers, &workers).child_handler(handler));
            let server = server.await;
            let client = served_client(&server).await;
            arm(2);
            server.shutdown_within(Duration::ZERO).await;
            assert_is_reset(client).await;
            all_have_tripped().await;
            assert!(workers.shutdown_gracefully().await.is_clean());
        });
    });
}

#[test]
fn a_server_closes_though_its_handler_and_its_attribute_both_panic_when_dropped() {
    isolated(&[], || {
        run(async {
            let group = group("both", 1);
            let bootstrap = ServerBootstrap::new(&group, &group).child_attribute(TripsOnDrop);
            let server = serve(bootstrap.child_handler(owning(TripsOnDrop))).await;
            arm(2);
            server.close().await;
            all_have_tripped().await;
            assert!(group.shutdown_gracefully().await.is_clean());
        });
    });
}

#[test]
fn a_worker_that_dies_is_logged_as_an_error_while_its_group_goes_on() {
    run(async {
        let log = Log::start();
        let workers = EventLoopGroup::builder().name("mortal").size(2);
        let workers = workers.on_thread_start(|on| assert!(on.index() > 0, "no licence"));
        let workers = workers.build().unwrap();
        workers.loops()[0].submit(|| {}).await.unwrap_err();
        let (level, line) = log.find("mortal-0 died").await;
        assert_eq!(level, Level::ERROR);
        assert!(line.contains("no licence"), "{line}");
    });
}

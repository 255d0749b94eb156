//! Database clients against real servers. `scripts/real-clients` starts those, and runs these tests.

use std::collections::HashSet;
use std::env;
use std::rc::Rc;

use deadpool_postgres::{Manager, Pool};
use loopgroup::{EventLoopGroup, LoopLocal};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, AsyncTypedCommands, RedisResult, cmd};
use tokio_postgres::NoTls;
use tokio_postgres::error::SqlState;

use crate::fixtures::SOON;
use crate::support::run;
use crate::tokio_crates::tokio_group;

const LOOPS: usize = 3;

fn url(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run scripts/real-clients"))
}

/// Runs `test` on a loop outside the group that it is given, so that it can await that group's drain.
fn with_group(test: impl AsyncFnOnce(EventLoopGroup) + Send + 'static) {
    let outside = tokio_group(1);
    run(outside.spawn_with(async || test(tokio_group(LOOPS)).await)).unwrap();
}

async fn redis() -> RedisResult<MultiplexedConnection> {
    let patient = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let client = redis::Client::open(url("LOOPGROUP_TEST_REDIS"))?;
    let connecting = client.get_multiplexed_async_connection_with_config(&patient);
    connecting.await
}

async fn await_blocked_clients(redis: &mut MultiplexedConnection, count: usize) {
    let (mut info, wanted) = (String::new(), format!("\nblocked_clients:{count}\r"));
    while !info.contains(&wanted) {
        tokio::time::sleep(SOON).await;
        info = cmd("INFO").query_async(redis).await.unwrap();
    }
}

#[test]
#[ignore = "needs a server: run scripts/real-clients"]
fn redis_answers_every_loop_on_one_shared_connection() {
    with_group(async |group| {
        let mut shared = group.spawn_with(redis).await.unwrap().unwrap();
        shared.del("count").await.unwrap();
        let counted = group.on_each_loop(async move || shared.incr("count", 1).await.unwrap());
        let mut counts = counted.await.unwrap();
        counts.sort();
        assert_eq!(counts, [1, 2, 3]);
    });
}

#[test]
#[ignore = "needs a server: run scripts/real-clients"]
fn redis_reports_a_connection_that_the_server_cuts() {
    with_group(async |_| {
        let (mut cut, mut admin) = (redis().await.unwrap(), redis().await.unwrap());
        let id = cut.client_id().await.unwrap();
        let kill = async {
            await_blocked_clients(&mut admin, 1).await;
            let mut kill = cmd("CLIENT");
            kill.arg("KILL").arg("ID").arg(id);
            kill.exec_async(&mut admin).await.unwrap();
        };
        let error = futures::join!(cut.blpop("never", 0.0), kill).0.unwrap_err();
        assert!(error.is_connection_dropped(), "{error}");
    });
}

#[test]
#[ignore = "needs a server: run scripts/real-clients"]
fn redis_finishes_commands_in_flight_through_a_drain_and_serves_the_clean_up() {
    with_group(async |group| {
        let mut admin = redis().await.unwrap();
        admin.del("goodbyes").await.unwrap();
        let goodbye = async |redis: Rc<MultiplexedConnection>| {
            (*redis).clone().incr("goodbyes", 1).await.unwrap();
        };
        let connections = LoopLocal::with_clean_up(&group, redis, goodbye);
        let connections = connections.await.unwrap();
        let popped = group.on_each_loop(async move || {
            let mut redis = (*connections.get()).clone();
            redis.blpop("jobs", 0.0).await.unwrap().unwrap()
        });
        await_blocked_clients(&mut admin, LOOPS).await;

        let drained = group.shutdown_gracefully();
        admin.rpush("jobs", &["job"; LOOPS]).await.unwrap();
        assert_eq!(popped.await.unwrap(), [["jobs", "job"]; LOOPS]);
        assert!(drained.await.is_clean());
        assert_eq!(admin.get_int("goodbyes").await.unwrap(), Some(3));
    });
}

/// A pool of one connection, so that each query shows what became of the last one's.
async fn pool() -> Result<Pool, axum::BoxError> {
    let manager = Manager::new(url("LOOPGROUP_TEST_POSTGRES").parse()?, NoTls);
    Ok(Pool::builder(manager).max_size(1).build()?)
}

async fn backend(pool: &Pool) -> i32 {
    let client = pool.get().await.unwrap();
    let row = client.query_one("SELECT pg_backend_pid()", &[]).await;
    row.unwrap().get(0)
}

async fn await_sessions_behind_a_lock(admin: &tokio_postgres::Client, count: usize) {
    let waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted";
    while admin.query(waiting, &[]).await.unwrap().len() != count {
        tokio::time::sleep(SOON).await;
    }
}

#[test]
#[ignore = "needs a server: run scripts/real-clients"]
fn deadpool_keeps_a_connection_for_each_loop_and_replaces_those_that_the_server_cuts() {
    with_group(async |group| {
        let pools = LoopLocal::new(&group, pool).await.unwrap();
        let backends = || group.on_each_loop(async move || backend(&pools.get()).await);
        let first = backends().await.unwrap();
        assert_eq!(first.iter().collect::<HashSet<_>>().len(), LOOPS);
        assert_eq!(backends().await.unwrap(), first);

        let cut = group.on_each_loop(async move || {
            let client = pools.get().get().await.unwrap();
            let leave = "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)";
            let error = client.batch_execute(leave).await.unwrap_err();
            assert_eq!(error.code(), Some(&SqlState::ADMIN_SHUTDOWN));
            while !client.is_closed() {
                tokio::time::sleep(SOON).await;
            }
        });
        cut.await.unwrap();
        let second = backends().await.unwrap();
        assert!(second.iter().all(|pid| !first.contains(pid)));
    });
}

#[test]
#[ignore = "needs a server: run scripts/real-clients"]
fn deadpool_shared_by_every_loop_finishes_its_queries_through_a_drain() {
    with_group(async |group| {
        let admin = pool().await.unwrap().get().await.unwrap();
        let lock = "SELECT pg_advisory_lock(1)";
        admin.batch_execute(lock).await.unwrap();

        // One loop's query waits for the lock, and the other loops wait for that connection.
        let shared = pool().await.unwrap();
        let queried = group.on_each_loop(async move || {
            let client = shared.get().await.unwrap();
            let query = "SELECT pg_backend_pid(), pg_advisory_xact_lock(1)";
            client.query_one(query, &[]).await.unwrap().get::<_, i32>(0)
        });
        await_sessions_behind_a_lock(&admin, 1).await;

        let drained = group.shutdown_gracefully();
        let unlock = "SELECT pg_advisory_unlock(1)";
        admin.batch_execute(unlock).await.unwrap();
        let backends = queried.await.unwrap();
        assert_eq!(backends, [backends[0]; LOOPS]);
        assert!(drained.await.is_clean());
    });
}

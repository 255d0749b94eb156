//! The drain, pipelines, the pool and relays keep their promises under faults, seed after seed.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::join_all;
use futures::io::BufReader;
use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, join};
use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, TcpChannel, close_gracefully, relay};
use loopgroup::pipeline::{Context, Pipeline};
use loopgroup::sim::{self, Fault, Link, Simulation};
use loopgroup::{Pool, block_on, task, time};

use crate::fixtures::*;
use crate::support::seeds;

/// Faults that only delay.
const DELAYS: &[Fault] = &[Fault::Partition, Fault::OneWayPartition, Fault::Pause];

fn draw_links(sim: &mut Simulation) -> Link {
    let mut random = sim.random();
    let link = Link::new().delay(ms(0)..=ms(1 << random.below(5)));
    let link = link
        .buffer_size(64 << random.below(8))
        .split_rate(random.below(3) as f64 / 4.0);
    sim.set_default_link(link.clone());
    link
}

async fn dawdle(most_millis: u64) {
    time::sleep(sim::random().duration(ms(0)..=ms(most_millis))).await;
}

/// Echoes each line after a while, and counts those that it has begun on.
fn line_server(handled: &Arc<AtomicUsize>) -> io::Result<()> {
    loopgroup::run(async |groups| {
        let handled = handled.clone();
        let serve = async move |channel: TcpChannel| {
            let echo = async |line: String, ctx: &Context<String>| {
                handled.fetch_add(1, Relaxed);
                dawdle(10).await;
                ctx.write(line).await
            };
            Pipeline::new(channel)
                .codec(LinesCodec::new(100))
                .run(echo)
                .await
        };
        groups.server().child_handler(serve).bind("0.0.0.0:7").await
    })
}

/// Sends numbered lines while it reads. Returns how many came back, which must be in order.
async fn converse(lines: usize) -> io::Result<usize> {
    let channel = connect().await?;
    let send = async {
        for number in 0..lines {
            (&channel)
                .write_all(format!("{number:040}\n").as_bytes())
                .await?;
            dawdle(8).await;
        }
        (&channel).close().await
    };
    let mut replies = Vec::new();
    let mut reader = &channel;
    let _ = join!(send, reader.read_to_end(&mut replies));
    let expected: String = (0..lines).map(|number| format!("{number:040}\n")).collect();
    assert!(expected.as_bytes().starts_with(&replies));
    Ok(replies.len() / 41)
}

#[test]
fn a_pipeline_answers_every_line_in_order_whatever_is_delayed() {
    let explored = explore(seeds(), |sim| {
        _ = draw_links(sim);
        sim.add_host("server", || line_server(&Arc::default()));
        add_client(sim, "client", async || {
            for answered in join_all([converse(20), converse(20)]).await {
                assert_eq!(answered?, 20);
            }
            Ok(())
        });
        sim.run_for(ms(5))?;
        sim.run_with_faults(ms(500), &["server", "client"], DELAYS)?;
        sim.run_until_exit("client")?;
        sim.terminate("server");
        Ok(sim.run()?)
    });
    explored.unwrap();
}

#[test]
fn a_drain_delivers_the_reply_to_every_request_that_was_begun() {
    let explored = explore(seeds(), |sim| {
        _ = draw_links(sim);
        let [handled, answered] = <[Arc<AtomicUsize>; 2]>::default();
        let (counter, total) = (handled.clone(), answered.clone());
        sim.add_host("server", move || line_server(&counter));
        add_client(sim, "client", async move || {
            let client = async |_| {
                dawdle(100).await;
                total.fetch_add(converse(30).await.unwrap_or(0), Relaxed);
            };
            join_all((0..3).map(client)).await;
            Ok(())
        });
        let calm = sim.random().duration(ms(5)..=ms(200));
        sim.run_for(calm)?;
        sim.terminate("server");
        sim.run_with_faults(secs(1), &["server", "client"], DELAYS)?;
        sim.run()?;
        assert_eq!(answered.load(Relaxed), handled.load(Relaxed));
        Ok(())
    });
    explored.unwrap();
}

#[test]
fn a_pool_keeps_its_limit_mixes_up_no_replies_and_recovers() {
    async fn ask(pool: &Pool<(), TcpChannel>, number: usize) -> io::Result<()> {
        let (mut lease, mut reply) = (pool.acquire(()).await?, String::new());
        lease.write_all(format!("{number}\n").as_bytes()).await?;
        BufReader::new(&mut *lease).read_line(&mut reply).await?;
        let reply = reply
            .strip_suffix('\n')
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        assert_eq!(reply, number.to_string());
        lease.release();
        Ok(())
    }

    let explored = explore(seeds(), |sim| {
        let link = draw_links(sim);
        sim.add_host("server", || {
            line_server(&Arc::default()).or(io::Result::Ok(()))
        });
        add_client(sim, "client", async || {
            let made = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
            let pool = Pool::builder(async move |()| {
                let channel = connect().await?;
                // One that has been dropped may still be delivering its last request.
                let mut open = made.borrow_mut();
                open.push(channel.info().clone());
                open.retain(|it| it.close_reason().is_none());
                assert!(open.len() <= 2);
                Ok(channel)
            });
            let pool = pool
                .max_connections(2)
                .max_waiters(2)
                .idle_timeout(ms(80))
                .max_age(ms(300))
                .build();
            let user = async |user: usize| {
                for round in 0..8 {
                    let patience = sim::random().duration(ms(0)..=ms(100));
                    _ = time::timeout(patience, ask(&pool, 10 * user + round)).await;
                    dawdle(100).await;
                }
            };
            join_all((0..5).map(user)).await;
            time::sleep(secs(5)).await;
            let metrics = pool.metrics();
            assert_eq!((metrics.in_use, metrics.idle, metrics.waiting), (0, 0, 0));
            futures::future::try_join_all((0..4).map(|number| ask(&pool, number))).await?;
            Ok(())
        });
        sim.set_default_link(link.clone().refusal_rate(0.1).reset_rate(0.02));
        sim.run_with_faults(secs(1), &["server"], Fault::ALL)?;
        sim.set_default_link(link);
        Ok(sim.run_until_exit("client")?)
    });
    explored.unwrap();
}

#[test]
fn a_relay_never_passes_a_part_off_as_the_whole() {
    const LEN: usize = 3000;
    let explored = explore(seeds(), |sim| {
        let link = draw_links(sim);
        sim.add_host("origin", || {
            block_on(async {
                let listener = loopgroup::net::TcpListener::bind("0.0.0.0:7").await?;
                while let Ok((mut channel, _)) = listener.accept().await {
                    task::spawn_local(async {
                        channel.write_all(&pattern(LEN)).await?;
                        close_gracefully(channel).await
                    });
                }
                io::Result::Ok(())
            })
        });
        sim.add_host("proxy", || {
            loopgroup::run(async |groups| {
                let forward = async |client: TcpChannel| {
                    let upstream = TcpChannel::connect("origin:7").await?;
                    relay(client, upstream)
                        .idle_timeout(secs(5))
                        .await
                        .map(drop)
                };
                groups
                    .server()
                    .child_handler(forward)
                    .bind("0.0.0.0:7")
                    .await
            })
        });
        add_client(sim, "client", async || {
            let channel = match TcpChannel::connect("proxy:7").await {
                // The reset can come right behind the answer to the connect.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(()),
                connected => connected?,
            };
            let mut received = Vec::new();
            let upload = async {
                for _ in 0..10 {
                    dawdle(10).await;
                    (&channel).write_all(b"more").await?;
                }
                io::Result::Ok(())
            };
            let mut reader = &channel;
            let (uploaded, read) = join!(upload, reader.read_to_end(&mut received));
            assert!(pattern(LEN).starts_with(&received));
            assert!(received.len() == LEN || read.is_err() || uploaded.is_err());
            Ok(())
        });
        sim.set_link("origin", "proxy", link.clone().reset_rate(0.05));
        sim.set_link("proxy", "origin", link.reset_rate(0.05));
        sim.run_until_exit("client")?;
        sim.terminate("proxy");
        Ok(sim.run_until_exit("proxy")?)
    });
    explored.unwrap();
}

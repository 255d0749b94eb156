//! What a graceful shutdown does for a pipeline's peer.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{io, thread};

use futures::channel::oneshot;
use futures::future::{join, join_all};
use futures::{AsyncWriteExt, StreamExt};
use loopgroup::codec::{BytesCodec, LinesCodec};
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Framed, Pipeline};
use loopgroup::{task, time};
use socket2::SockRef;

use crate::fixtures::*;
use crate::spy::Spy;
use crate::support::{eventually, run};

#[test]
fn the_message_in_hand_is_finished_and_no_other_begun() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a"))
            .run(async |line, ctx| {
                time::sleep(secs(5)).await;
                ctx.write(line).await
            })
            .await
    });
    channel.push("1\n2\n");
    channel.shutdown_gracefully();
    assert!(!channel.is_closed());
    channel.advance(secs(5));
    assert_eq!(channel.take(), "1\n");
    assert_ended_well(&mut channel);
    assert_eq!(log.take(), ["a active", "a read 1", "a inactive"]);
}

#[test]
fn an_idle_channel_closes_with_no_time_passing() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo).await);
    channel.push("half a li");
    channel.shutdown_gracefully();
    assert_ended_well(&mut channel);
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_socket_closes_with_no_time_passing_though_its_peer_stays() {
    use loopgroup::net::{Channel, TcpListener};

    let group = loopgroup::EventLoopGroup::new(1).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = Client::connect(listener.local_addr().unwrap());
    let (acknowledged, is_idle) = std::sync::mpsc::channel();
    let closing_time = group.spawn_with(async move || {
        let (channel, _) = TcpListener::from_std(listener)?.accept().await?;
        let pipeline = lines(&channel).run(echo);
        let watch = async {
            (&channel).write_all(b"hello\n").await?;
            while channel.info().queued_bytes() != Some(0) {
                time::sleep(Duration::from_millis(1)).await;
            }
            time::pause();
            acknowledged.send(()).unwrap();
            io::Result::Ok(time::now())
        };
        let ((), paused_at) = futures::try_join!(pipeline, watch)?;
        io::Result::Ok(time::now() - paused_at)
    });
    assert_eq!(client.line(), "hello");
    is_idle.recv().unwrap();
    stop(&group);
    assert_eq!(run(closing_time).unwrap().unwrap(), Duration::ZERO);
    assert_eq!(client.rest(), b"");
}

#[test]
fn idle_connections_get_eof_and_do_not_hold_up_the_group() {
    let (group, server) = serve(2, async |channel: TcpChannel| {
        lines(channel).run(echo).await
    });
    let mut clients = Vec::from_iter((0..50).map(|_| Client::connect(server.local_addr())));
    clients
        .iter_mut()
        .for_each(|client| assert_eq!(client.ask("x"), "x"));
    stop(&group);
    clients
        .iter_mut()
        .for_each(|client| assert_eq!(client.rest(), b""));
}

/// Sends `bytes` again and again, until the socket is shut.
fn flood(client: &Client, bytes: Vec<u8>) -> thread::JoinHandle<()> {
    let mut socket = client.socket().try_clone().unwrap();
    thread::spawn(move || while socket.write_all(&bytes).is_ok() {})
}

fn end_flood(client: Client, flood: thread::JoinHandle<()>) {
    // It fails if the server, having delivered everything, has gone already.
    let _ = client.socket().shutdown(std::net::Shutdown::Both);
    flood.join().unwrap();
}

#[test]
fn a_peer_that_is_still_sending_gets_every_reply_whole_and_then_eof() {
    let written = Arc::new(AtomicUsize::new(0));
    let its_count = written.clone();
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        lines(channel)
            .run(async |line, ctx| {
                ctx.write(format!("{} {line}", its_count.fetch_add(1, SeqCst)))
                    .await
            })
            .await
    });
    let mut client = Client::connect(server.local_addr());
    let flood = flood(&client, "request\n".repeat(1000).into());
    let mut received = 0;
    while let Some(line) = client.next_line() {
        assert_eq!(line, format!("{received} request"));
        received += 1;
        if received == 5000 {
            group.shutdown_gracefully();
        }
    }
    assert_eq!(received, written.load(SeqCst));
    end_flood(client, flood);
    stop(&group);
}

#[test]
fn a_slow_reader_that_is_still_sending_gets_the_megabytes_that_were_queued() {
    let spy = Spy::default();
    let its_spy = spy.clone();
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        let mut reply = Some(pattern(16 * MIB));
        Pipeline::new(its_spy.on(channel))
            .codec(BytesCodec::new())
            .run(async |_, ctx| match reply.take() {
                Some(reply) => ctx.write(reply).await,
                None => Ok(()),
            })
            .await
    });
    let mut client = Client::connect(server.local_addr());
    client.send("x");
    eventually("the system's buffers fill", || spy.calls().blocked);
    group.shutdown_gracefully();
    let mut received = vec![0; 16 * KIB];
    for expected in pattern(16 * MIB).chunks(received.len()) {
        // Once every byte has been delivered the server may go, and then this fails.
        let _ = client.socket().write(b"more");
        client.0.read_exact(&mut received).unwrap();
        assert!(received == expected);
    }
    assert_eq!(client.rest(), b"");
    drop(client);
    stop(&group);
}

/// Keeps eight requests under way until EOF, and returns the number of replies. It reports the
/// `nth` of them.
async fn converse(channel: TcpChannel, nth: usize, reached: oneshot::Sender<()>) -> usize {
    // Thousands of closed connections must not use up the ports.
    SockRef::from(&channel)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    let ask = async |number: usize| {
        // This fails once the server has gone. Its replies must be there to read all the same.
        let _ = (&channel).write_all(format!("{number}\n").as_bytes()).await;
    };
    for number in 0..8 {
        ask(number).await;
    }
    let (mut replies, mut reached) = (Framed::new(&channel, LinesCodec::new(80)), Some(reached));
    let mut count = 0;
    while let Some(reply) = replies.next().await {
        assert_eq!(reply.unwrap(), count.to_string());
        if count == nth {
            reached.take().unwrap().send(()).unwrap();
        }
        ask(count + 8).await;
        count += 1;
    }
    count
}

#[test]
fn a_thousand_shutdowns_amid_traffic_lose_no_reply_to_a_request_that_was_read() {
    for round in 0..1000 {
        let read = Arc::new(AtomicUsize::new(0));
        let its_count = read.clone();
        let (group, server) = serve(1 + round % 2, async move |channel: TcpChannel| {
            lines(channel)
                .run(async |line, ctx| {
                    its_count.fetch_add(1, SeqCst);
                    if round % 3 == 0 {
                        task::yield_now().await;
                    }
                    ctx.write(line).await
                })
                .await
        });
        let (replies, report) = run(async {
            let (mut clients, mut reached) = (Vec::new(), Vec::new());
            for _ in 0..2 {
                let channel = TcpChannel::connect(server.local_addr()).await.unwrap();
                let (sender, receiver) = oneshot::channel();
                clients.push(converse(channel, round % 7, sender));
                reached.push(receiver);
            }
            let shut_down = async {
                join_all(reached).await;
                group.shutdown_gracefully().await
            };
            join(join_all(clients), shut_down).await
        });
        assert!(report.is_clean(), "round {round}: {report:?}");
        assert_eq!(
            replies.iter().sum::<usize>(),
            read.load(SeqCst),
            "round {round}"
        );
    }
}

#[test]
fn a_server_is_drained_alone_while_its_group_serves_on() {
    let (open, gate) = async_channel::bounded::<()>(1);
    let (group, staying) = serve(1, async |channel: TcpChannel| {
        lines(channel).run(echo).await
    });
    let leaving = serve_on(&group, async move |channel: TcpChannel| {
        lines(channel)
            .run(async |_, ctx| {
                ctx.write("begun").await?;
                gate.recv().await.unwrap_err();
                ctx.write("done").await
            })
            .await
    });
    let (mut busy, mut other) = (
        Client::connect(leaving.local_addr()),
        Client::connect(staying.local_addr()),
    );
    assert_eq!(busy.ask("1\n2"), "begun");
    let drained = leaving.shutdown_gracefully();
    assert_eq!(other.ask("during"), "during");
    drop(open);
    assert_eq!(busy.rest(), b"done\n");
    assert!(run(drained).is_clean());
    assert_eq!(other.ask("after"), "after");
    stop(&group);
}

#[test]
fn a_pipeline_can_go_on_through_a_shutdown() {
    let (mut channel, _) =
        start(async |stream, _| lines(stream).close_on_shutdown(false).run(echo).await);
    channel.shutdown_gracefully();
    channel.push("still here\n");
    assert_eq!(channel.take(), "still here\n");
    channel.push_eof();
    assert_ended_well(&mut channel);
}

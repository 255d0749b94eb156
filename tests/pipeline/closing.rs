//! Half-close, and how long a close waits.

use std::io::{self, ErrorKind};
use std::net::Shutdown;

use loopgroup::codec::BytesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Context, Pipeline};
use loopgroup::{task, time};

use crate::fixtures::*;
use crate::metered::Metered;
use crate::spy::Spy;

#[test]
fn replies_that_are_queued_at_the_peers_eof_are_delivered() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo).await);
    channel.stall();
    channel.push("1\n2\n");
    channel.push_eof();
    assert!(!channel.is_closed());
    channel.resume();
    assert_eq!(channel.take(), "1\n2\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_clone_of_a_context_keeps_the_channel_open_for_its_reply() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo_later).await);
    channel.push("20\n40\n");
    channel.push_eof();
    channel.advance(secs(39));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    assert_eq!(channel.take(), "20\n40\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_clone_that_never_replies_is_named_at_the_close_timeout() {
    let (mut channel, _) =
        start(async |stream, _| lines(stream).close_timeout(secs(5)).run(echo_later).await);
    channel.push("99\n");
    channel.push_eof();
    channel.advance(secs(5));
    assert_eq!(
        failure(&mut channel).to_string(),
        "a clone of a context has kept the channel from closing for 5s"
    );
}

#[test]
fn a_task_learns_that_the_channel_is_closing_and_has_the_last_word() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .run(async |_, ctx| {
                let ctx = ctx.clone();
                task::spawn_local(async move {
                    ctx.closing().await;
                    ctx.write("bye").await
                });
                Ok(())
            })
            .await
    });
    channel.push("\n");
    assert_eq!(channel.take(), "");
    channel.push_eof();
    assert_eq!(channel.take(), "bye\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_close_gives_up_on_a_peer_that_takes_nothing_for_30_seconds() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo).await);
    channel.stall();
    channel.push("x\n");
    channel.push_eof();
    channel.advance(secs(29));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn a_close_waits_for_a_slow_peer_for_as_long_as_it_reads() {
    let (mut channel, _) = start(async |stream, _| {
        lines(Metered::new(stream))
            .run(async |_, ctx| ctx.write("x".repeat(100 * KIB)).await)
            .await
    });
    channel.push("\n");
    channel.push_eof();
    channel.advance(secs(101));
    assert_eq!(channel.take().len(), 100 * KIB + 1);
    assert_ended_well(&mut channel);
}

#[test]
fn a_peer_that_sends_100_kib_and_closes_while_a_handler_awaits_loses_no_byte() {
    let (mut channel, _) = start(async |stream, _| {
        Pipeline::new(stream)
            .codec(BytesCodec::new())
            .run(async |bytes, ctx| {
                time::sleep(secs(1)).await;
                ctx.write(bytes).await
            })
            .await
    });
    let sent = pattern(100 * KIB);
    channel.push(&sent[..1]);
    channel.push(&sent[1..]);
    channel.push_eof();
    channel.advance(secs(10));
    assert!(channel.take() == sent);
    assert_ended_well(&mut channel);
}

#[test]
fn the_same_holds_on_a_socket_whose_eof_is_announced_before_it_is_read() {
    let (open, gate) = async_channel::bounded::<()>(1);
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        socket2::SockRef::from(&channel).set_recv_buffer_size(200 * KIB)?;
        Pipeline::new(channel)
            .codec(BytesCodec::new())
            .run(async |bytes, ctx| {
                ctx.write(bytes).await?;
                gate.recv().await.unwrap_err();
                Ok(())
            })
            .await
    });
    let (mut client, sent) = (Client::connect(server.local_addr()), pattern(100 * KIB));
    client.send(&sent[..1]);
    assert_eq!(client.bytes(1), sent[..1]);
    client.send(&sent[1..]);
    client.socket().shutdown(Shutdown::Write).unwrap();
    drop(open);
    assert!(client.rest() == sent[1..]);
    stop(&group);
}

#[test]
fn a_peer_that_reads_only_after_its_upload_gets_the_reply_of_a_closing_channel() {
    let (group, server) = serve(1, async |channel: TcpChannel| {
        Pipeline::new(channel)
            .codec(BytesCodec::new())
            .run(async |_, ctx| {
                ctx.write(pattern(16 * MIB)).await?;
                ctx.close();
                Ok(())
            })
            .await
    });
    let mut client = Client::connect(server.local_addr());
    client.send(vec![0; 64 * MIB]);
    assert!(client.rest() == pattern(16 * MIB));
    drop(client);
    stop(&group);
}

/// Answers "wait" only when the channel is closing, and echoes other lines.
async fn long_poll(line: String, ctx: &Context<String>) -> io::Result<()> {
    if line == "wait" {
        ctx.closing().await;
    }
    ctx.write(line).await
}

#[test]
fn a_handler_that_awaits_closing_hears_of_eof_and_no_message_is_lost() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(long_poll).await);
    channel.push("wait\n1\n");
    channel.push("2\n");
    assert_eq!(channel.take(), "");
    channel.push_eof();
    assert_eq!(channel.take(), "wait\n1\n2\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_handler_that_awaits_closing_hears_of_a_reset() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(long_poll).await);
    channel.push("wait\n");
    channel.reset();
    assert_eq!(failure(&mut channel).kind(), ErrorKind::ConnectionReset);
}

#[test]
fn a_handler_that_awaits_closing_has_at_most_64_kib_read_past_it() {
    let spy = Spy::default();
    let its_spy = spy.clone();
    let (mut channel, _) =
        start(async move |stream, _| lines(its_spy.on(stream)).run(long_poll).await);
    channel.push("wait\n");
    for _ in 0..200 {
        channel.push([b'\n'; KIB]);
    }
    assert!(spy.calls().reads <= 1 + 64);
}

#[test]
#[cfg(target_os = "linux")]
fn a_handler_that_awaits_closing_hears_of_a_sockets_eof_behind_a_backlog() {
    let (group, server) = serve(1, async |channel: TcpChannel| {
        lines(channel).run(long_poll).await
    });
    let mut client = Client::connect(server.local_addr());
    // More than is read ahead, and little enough for the system to hold the rest.
    let input = "wait\n".to_owned() + &"123456789\n".repeat(7 * KIB);
    client.send(&input);
    client.socket().shutdown(Shutdown::Write).unwrap();
    assert!(client.rest() == input.as_bytes());
    stop(&group);
}

/// Its reply fits in the system's buffers, and not in the client's window.
fn narrow_client(server: &loopgroup::Server) -> Client {
    let client = Client::connect(server.local_addr());
    let socket = socket2::SockRef::from(client.socket());
    socket.set_recv_buffer_size(64 * KIB).unwrap();
    client
}

#[test]
fn an_eof_behind_much_unread_input_does_not_cut_the_reply() {
    let (group, server) = serve(1, async |channel: TcpChannel| {
        let reply = async |_, ctx: &Context<bytes::Bytes>| {
            ctx.write(&b"?"[..]).await?;
            ctx.closing().await;
            ctx.write(pattern(MIB)).await?;
            ctx.close();
            Ok(())
        };
        Pipeline::new(channel)
            .codec(BytesCodec::new())
            .run(reply)
            .await
    });
    let mut client = narrow_client(&server);
    client.send("!");
    client.bytes(1);
    client.send(pattern(100 * KIB));
    client.socket().shutdown(Shutdown::Write).unwrap();
    crate::support::eventually("the server is done", || server.metrics().open == 0);
    assert!(client.rest() == pattern(MIB));
    stop(&group);
}

#[test]
fn the_timeouts_end_the_wait_for_a_reply_that_only_the_system_still_holds() {
    let limit = std::time::Duration::from_millis(50);
    for (is_idle, closes) in [(true, false), (true, true), (false, true)] {
        let (sender, results) = std::sync::mpsc::channel();
        let (group, server) = serve(1, async move |channel: TcpChannel| {
            let pipeline = Pipeline::new(channel).codec(BytesCodec::new());
            let pipeline = match is_idle {
                true => pipeline.idle_timeout(limit),
                false => pipeline.write_stall_timeout(limit),
            };
            let pipeline = pipeline.close_timeout(crate::support::NEVER);
            pipeline.handle().write(pattern(512 * KIB)).await?;
            if closes {
                drop(pipeline.handle().close());
            }
            sender
                .send(pipeline.run(async |_, _| Ok(())).await)
                .unwrap();
            Ok(())
        });
        let _stalled = narrow_client(&server);
        let result = results.recv_timeout(crate::support::PATIENCE).unwrap();
        assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
        stop(&group);
    }
}

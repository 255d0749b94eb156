//! Pipelines over UDP.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::pin::pin;
use std::sync::mpsc;

use loopgroup::EventLoopGroup;
use loopgroup::codec::{BytesCodec, LinesCodec, Stacked};
use loopgroup::net::UdpChannel;
use loopgroup::pipeline::{
    ChannelHandle, Context, Handler, Next, Pipeline, PipelineTransport, Stages, TestChannel,
    UdpTransport, UserEvent,
};

use crate::batching::batches;
use crate::fixtures::*;
use crate::stacked::Holder;
use crate::support::{PATIENCE, eventually, run};

fn peer(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

fn datagram_lines(
    socket: impl UdpTransport,
) -> Pipeline<impl PipelineTransport, impl Stages<Message = String, Reply = String>> {
    Pipeline::datagrams(socket, LinesCodec::new(80))
}

/// Each datagram as its target's port and its text.
fn sent(channel: &mut TestChannel) -> Vec<String> {
    let datagrams = channel.take_datagrams().into_iter();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    (datagrams.map(|(bytes, to)| format!("{} {}", to.port(), text(&bytes)))).collect()
}

#[test]
fn each_frame_knows_its_sender_and_each_reply_is_a_datagram_to_it() {
    let (mut channel, _) = start(async |socket, _| {
        let tell = async |line, ctx: &Context<String>| {
            ctx.write(format!("{line} from {}", ctx.peer_addr().unwrap().port()))
                .await
        };
        datagram_lines(socket).run(tell).await
    });
    channel.push_datagram("a\nb\n", peer(1));
    channel.push_datagram("", peer(2));
    channel.push_datagram("c\n", peer(3));
    assert_eq!(
        sent(&mut channel),
        ["1 a from 1", "1 b from 1", "3 c from 3"]
    );
    channel.shutdown_gracefully();
    assert_ended_well(&mut channel);
}

#[test]
fn an_error_costs_at_most_its_datagram_and_leaves_no_state_for_the_next() {
    let (mut channel, log) = start(async |socket, log| {
        let picky = async |line: String, ctx: &Context<String>| match &*line {
            "fail" => Err(ErrorKind::PermissionDenied.into()),
            _ => ctx.write(line).await,
        };
        datagram_lines(socket)
            .handler(log.recorder("a"))
            .run(picky)
            .await
    });
    let long = "x".repeat(200);
    for bad in [
        &b"cut"[..],
        b"cut",
        long.as_bytes(),
        b"\xff\nlost\n",
        b"fail\n",
    ] {
        channel.push_datagram(bad, peer(1));
    }
    channel.push_datagram("good\n", peer(2));
    assert_eq!(sent(&mut channel), ["2 good"]);
    let errors = log.take().into_iter().filter(|it| it.contains("error"));
    assert_eq!(errors.count(), 5);
}

/// Answers by a timer, a handle or a handle's event, as the line says. It knows of no datagrams.
#[derive(Default)]
struct Indirect(Vec<ChannelHandle<String>>);

impl Handler<String, String> for Indirect {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        ctx: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        match &*line {
            "timer" => _ = ctx.set_timer(secs(3), line),
            "join" => self.0.push(ctx.handle()),
            "all" => {
                for member in &self.0 {
                    member.write("written").await?;
                    member.send_event("sent".to_owned()).await?;
                }
            }
            _ => next.send(line).await?,
        }
        Ok(())
    }

    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        ctx: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        ctx.write(event.take::<String>().unwrap()).await
    }

    async fn on_error(&mut self, error: io::Error, ctx: &Context<String>) -> io::Result<()> {
        ctx.write(format!("{:?}", error.kind())).await
    }
}

#[test]
fn clones_timers_handles_and_errors_remember_their_sender() {
    let (mut channel, _) = start(async |socket, _| {
        let pipeline = datagram_lines(socket).handler(Indirect::default());
        pipeline.run(echo_later).await
    });
    for (port, text) in (1..).zip(["2\n", "1\n", "timer\n", "join\n", "all\n", "cut"]) {
        channel.push_datagram(text, peer(port));
    }
    channel.advance(secs(3));
    let expected = [
        "4 written",
        "4 sent",
        "6 UnexpectedEof",
        "2 1",
        "1 2",
        "3 timer",
    ];
    assert_eq!(sent(&mut channel), expected);
}

#[test]
fn a_write_with_no_peer_fails_and_never_goes_to_the_sender_in_hand() {
    let (mut channel, handle, _) = start_with_handle(
        |socket, _| datagram_lines(socket),
        async |line, ctx| {
            ctx.to(peer(7)).write(&line).await?;
            loopgroup::time::sleep(secs(1)).await;
            ctx.write(line).await
        },
    );
    channel.push_datagram("relayed\n", peer(1));
    let mut aimless = pin!(handle.write("secret"));
    assert!(poll_once(&mut aimless).is_none());
    handle.to(peer(8)).try_write("aimed").unwrap();
    channel.advance(secs(1));
    assert_eq!(sent(&mut channel), ["7 relayed", "8 aimed", "1 relayed"]);
    assert!(run(aimless).unwrap_err().to_string().contains("no peer"));
}

#[test]
fn a_stream_cannot_write_to_an_address() {
    let (mut channel, handle, _) = start_with_handle(
        |stream, _| lines(stream),
        async |line, ctx| ctx.to(peer(1)).write(line).await,
    );
    let aimed = handle.to(peer(1));
    let mut written = pin!(aimed.write("x"));
    assert!(poll_once(&mut written).is_none());
    channel.push("x\n");
    assert_eq!(failure(&mut channel).kind(), ErrorKind::InvalidInput);
    assert_eq!(run(written).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(channel.take(), "");
}

#[test]
fn nothing_is_held_from_one_peers_datagram_for_anothers() {
    let (mut channel, _) = start(async |socket, _| {
        let codec = Stacked::new(Holder::default(), LinesCodec::new(80));
        let pipeline = Pipeline::datagrams(socket, codec).outbound(batches(","));
        let both = async |line: String, ctx: &Context<String>| {
            ctx.write(&line).await?;
            ctx.to(peer(2)).write(line).await
        };
        pipeline.run(both).await
    });
    channel.push_datagram("a\n", peer(1));
    assert_eq!(sent(&mut channel), ["1 a\n.", "2 a\n."]);
}

#[test]
fn a_socket_that_takes_nothing_stops_the_reading_even_if_replies_are_empty() {
    let (mut channel, _) = start(async |socket, _| {
        let pipeline = Pipeline::datagrams(socket, BytesCodec::new());
        pipeline.run(async |_, ctx| ctx.write("").await).await
    });
    channel.stall();
    (0..3000).for_each(|_| channel.push_datagram("x", peer(1)));
    assert!(channel.unread_bytes() > 1000);
    channel.resume();
    assert_eq!(channel.take_datagrams().len(), 3000);
}

#[test]
fn a_test_channel_with_addresses_is_a_connected_socket() {
    let channel = TestChannel::between(peer(1), peer(2), async |socket| {
        let pipeline = datagram_lines(socket);
        assert_eq!(pipeline.handle().info().local_addr(), Some(peer(1)));
        pipeline.handle().write("hello").await?;
        pipeline.run(echo).await
    });
    assert_eq!(sent(&mut channel.unwrap()), ["2 hello"]);
}

/// An echo of lines on a real socket, with a recorder.
fn on_udp(socket: UdpSocket) -> (EventLoopGroup, ChannelHandle<String>, Log) {
    let (group, log) = (EventLoopGroup::new(1).unwrap(), Log::default());
    let (recorder, (sender, handles)) = (log.recorder("a"), mpsc::channel());
    group.spawn_with(async move || {
        let pipeline = datagram_lines(UdpChannel::from_std(socket)?).handler(recorder);
        sender.send(pipeline.handle()).unwrap();
        pipeline.run(echo).await
    });
    (group, handles.recv().unwrap(), log)
}

fn bound() -> UdpSocket {
    let socket = UdpSocket::bind(peer(0)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[test]
fn a_real_socket_outlives_datagrams_that_cannot_be_sent() {
    let (client, (group, handle, _)) = (bound(), on_udp(bound()));
    let to_client = handle.to(client.local_addr().unwrap());
    // Until the pipeline runs, a write is only queued.
    run(handle.flush()).unwrap();
    let error = run(to_client.write("x".repeat(65_507))).unwrap_err();
    assert!(error.to_string().contains("limit of 65507"), "{error}");
    // A socket of one family cannot send to the other.
    let astray = handle.to("[::1]:9".parse().unwrap());
    let (before, refused, after) = run(futures::future::join3(
        to_client.write_and_flush("before"),
        astray.write_and_flush("x"),
        to_client.write_and_flush("after"),
    ));
    before.and(after).unwrap();
    assert!(refused.unwrap_err().to_string().contains("to [::1]:9"));

    client
        .send_to(b"echo\n", handle.info().local_addr().unwrap())
        .unwrap();
    for expected in ["before\n", "after\n", "echo\n"] {
        let mut buf = [0; 16];
        let len = client.recv(&mut buf).unwrap();
        assert_eq!(&buf[..len], expected.as_bytes());
    }
    stop(&group);
}

#[test]
fn a_connected_socket_hears_of_a_refusal_and_goes_on() {
    // The port stays ours, and refuses all but the peer that it is connected to.
    let (near, far, other) = (bound(), bound(), bound());
    let near_addr = near.local_addr().unwrap();
    near.connect(far.local_addr().unwrap()).unwrap();
    far.connect(other.local_addr().unwrap()).unwrap();
    let (group, handle, log) = on_udp(near);
    run(handle.write_and_flush("anyone?")).unwrap();
    eventually("the refusal comes", || {
        log.take().contains(&"a error ConnectionRefused".into())
    });
    far.connect(near_addr).unwrap();
    far.send(b"here\n").unwrap();
    assert_eq!(far.recv(&mut [0; 16]).unwrap(), 5);
    stop(&group);
}

#[test]
fn a_panic_in_a_stage_leaves_nothing_held_for_the_next_peer() {
    let (mut channel, _) = start(async |socket, _| {
        let faulty = |line: String, next: &mut loopgroup::pipeline::Emitter<'_, String>| {
            next.write(&line)?;
            assert!(line != "0", "as planned");
            Ok(())
        };
        let pipeline = datagram_lines(socket).outbound(batches(","));
        pipeline.outbound_fn(faulty).run(echo_later).await
    });
    channel.push_datagram("0\n", peer(1));
    channel.push_datagram("00\n", peer(2));
    assert_eq!(sent(&mut channel), ["2 00"]);
    // A trailer would have no peer.
    channel.shutdown_gracefully();
    assert_eq!(sent(&mut channel), [""; 0]);
    assert_ended_well(&mut channel);
}

#[test]
fn a_timeout_is_not_told_to_the_last_sender() {
    let (mut channel, _) = start(async |socket, _| {
        let pause = async |_, ctx: &Context<String>| {
            ctx.pause_reading();
            Ok(())
        };
        let pipeline = datagram_lines(socket).idle_timeout(secs(1));
        pipeline.handler(Indirect::default()).run(pause).await
    });
    channel.push_datagram("x\n", peer(1));
    channel.advance(secs(1));
    assert!(channel.result().is_some());
    assert_eq!(sent(&mut channel), [""; 0]);
}

#[test]
fn a_handle_that_is_made_after_the_end_keeps_no_stage_alive() {
    let held = std::sync::Arc::new(());
    let in_stage = held.clone();
    let (mut channel, _) = start(async move |socket, _| {
        let mut kept = None;
        let keep = async |_, ctx: &Context<String>| {
            kept = Some(ctx.clone());
            ctx.close();
            Ok(())
        };
        let pipeline = datagram_lines(socket).outbound_fn(move |line: String, next| {
            let _ = &in_stage;
            next.write(line)
        });
        pipeline.run(keep).await?;
        assert!(kept.unwrap().handle().is_closed());
        Ok(())
    });
    channel.push_datagram("x\n", peer(1));
    assert_ended_well(&mut channel);
    assert_eq!(std::sync::Arc::strong_count(&held), 1);
}

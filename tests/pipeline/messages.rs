//! Pipelines over a transport of messages, and over a boxed channel.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;

use bytes::Bytes;
use futures::{AsyncRead, AsyncWrite};
use loopgroup::codec::{ByteLinesCodec, LinesCodec};
use loopgroup::net::{BoxChannel, Channel, MessageChannel, TcpChannel, UnixChannel};
use loopgroup::pipeline::{
    ChannelSet, Context, Framed, Pipeline, PipelineTransport, Stages, TestChannel, TestStream,
};
use loopgroup::time;

use crate::fixtures::*;
use crate::support::{eventually, run};

fn whole_lines(
    stream: TestStream,
) -> Pipeline<impl PipelineTransport, impl Stages<Message = String, Reply = String>> {
    let info = stream.info().clone();
    let transport = Framed::new(stream, LinesCodec::new(80));
    Pipeline::messages(MessageChannel::new(transport, info), String::len)
}

#[test]
fn messages_of_any_size_pass_whole_and_in_order_and_replies_outlast_the_peers_end() {
    let (mut channel, _) = start(async |stream, _| {
        let repeat = async |size: String, ctx: &Context<String>| {
            ctx.write("x".repeat(size.parse().unwrap())).await
        };
        whole_lines(stream).run(repeat).await
    });
    let sizes = [0, 1, 4096, 0, 16 * KIB, MIB + 1, 2];
    channel.stall();
    channel.push(sizes.map(|size| format!("{size}\n")).concat());
    channel.push_eof();
    channel.resume();
    assert!(channel.take() == sizes.map(|size| "x".repeat(size) + "\n").concat());
    assert_ended_well(&mut channel);
}

#[test]
fn the_watermarks_and_the_stall_timeout_hold() {
    let (mut channel, log) = start(async |stream, log| {
        let flood = async |_, ctx: &Context<String>| loop {
            ctx.write("x".repeat(10 * KIB)).await?;
            log.push("written");
        };
        let pipeline = whole_lines(stream).write_stall_timeout(secs(5));
        pipeline.run(flood).await
    });
    channel.stall();
    channel.push("go\n");
    // The high watermark, and as much again in the transport's own buffer.
    assert_eq!(log.take().len(), 14);
    channel.advance(secs(5));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn nothing_of_a_write_that_fails_half_way_is_sent() {
    let (mut channel, _) = start(async |stream, _| {
        whole_lines(stream)
            .outbound_fn(|line: String, next| {
                next.write(&line)?;
                line.parse::<u8>().map(drop).map_err(io::Error::other)
            })
            .run(async |line, ctx| {
                for word in line.split(' ') {
                    let _ = ctx.write(word).await;
                }
                Ok(())
            })
            .await
    });
    channel.push("no 1 never nor 2 not\n3\n");
    assert_eq!(channel.take(), "1\n2\n3\n");
}

#[test]
fn few_messages_are_read_past_a_busy_handler_and_none_is_lost() {
    let (mut channel, _) = start(async |stream, _| {
        let wait = async |line: String, ctx: &Context<String>| {
            if line == "wait" {
                let _ = time::timeout(secs(1), ctx.closing()).await;
            }
            ctx.write(line).await
        };
        whole_lines(stream).run(wait).await
    });
    let input = "wait\n".to_owned() + &"more\n".repeat(30_000);
    channel.push(&input);
    assert_eq!(channel.unread_bytes(), input.len() - 64 * KIB);
    channel.advance(secs(1));
    assert!(channel.take() == input);
}

#[test]
fn a_close_an_abort_and_an_error_reach_the_channel_beneath() {
    let (mut closed, handle, _) = start_with_handle(|stream, _| whole_lines(stream), echo);
    assert_eq!(handle.info().id(), closed.info().id());
    handle.write_and_close("bye");
    assert_eq!(closed.take(), "bye\n");
    assert_ended_well(&mut closed);

    let (mut aborted, handle, _) = start_with_handle(|stream, _| whole_lines(stream), echo);
    handle.abort();
    assert!(aborted.is_aborted());

    let (mut reset, ..) = start_with_handle(|stream, _| whole_lines(stream), echo);
    reset.reset();
    assert_eq!(failure(&mut reset).kind(), ErrorKind::ConnectionReset);
}

#[test]
fn there_is_no_switch_of_protocol() {
    let (mut channel, _) = start(async |stream, _| {
        let switch = async |_, ctx: &Context<String>| {
            ctx.switch_protocol();
            Ok(())
        };
        whole_lines(stream).run_until_switch(switch).await.map(drop)
    });
    channel.push("go\n");
    assert!(
        failure(&mut channel)
            .to_string()
            .contains("only a pipeline over a stream")
    );
}

/// Each line carries bytes, with `;` for a line ending. `!` is an error.
fn carried_in_lines(
    channel: impl Channel + AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> BoxChannel {
    let swap = |bytes: Bytes, from, to| {
        bytes
            .iter()
            .map(|&it| if it == from { to } else { it })
            .collect()
    };
    let unwrap = move |line: Bytes| match &line[..] {
        b"!" => Err(ErrorKind::InvalidData.into()),
        _ => Ok(swap(line, b';', b'\n')),
    };
    let info = channel.info().clone();
    let transport = Framed::new(channel, ByteLinesCodec::new(MIB));
    MessageChannel::new(transport, info).into_byte_channel(unwrap, move |it| swap(it, b'\n', b';'))
}

#[test]
fn carried_bytes_ignore_the_messages_boundaries_and_empty_ones() {
    let (mut channel, _) = start(async |stream, _| lines(carried_in_lines(stream)).run(echo).await);
    channel.push("\n".repeat(1000) + "o\nne;two;t\n\nhree;\n!\n");
    assert_eq!(channel.take(), "one;two;\nthree;\n");
    assert_eq!(failure(&mut channel).kind(), ErrorKind::InvalidData);
}

#[test]
fn one_pipeline_and_one_set_serve_every_kind_of_channel() {
    async fn member(channel: BoxChannel, room: ChannelSet<String>) -> io::Result<()> {
        let pipeline = lines(channel);
        room.insert(pipeline.handle());
        pipeline.run(echo).await
    }

    let room = ChannelSet::new();
    let (for_tcp, for_unix, for_messages) = (room.clone(), room.clone(), room.clone());
    let (group, server) = serve(2, async move |channel| {
        let boxed = BoxChannel::new(channel);
        assert!(boxed.downcast_ref::<TcpChannel>().is_some());
        assert!(boxed.downcast_ref::<UnixChannel>().is_none());
        member(boxed, for_tcp).await
    });
    let mut tcp = Client::connect(server.local_addr());
    let (near, mut unix) = UnixStream::pair().unwrap();
    group
        .spawn_with(async || member(BoxChannel::new(UnixChannel::from_std(near)?), for_unix).await);
    let mut messages =
        TestChannel::new(async |stream| member(carried_in_lines(stream), for_messages).await)
            .unwrap();
    eventually("all have joined", || room.len() == 3);

    run(room.broadcast("hello"));
    assert_eq!(tcp.line(), "hello");
    assert_eq!(messages.take(), "hello;\n");
    unix.write_all(b"echo\n").unwrap();
    unix.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(unix).unwrap(), "hello\necho\n");
    stop(&group);
}

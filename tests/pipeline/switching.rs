//! Going on with another protocol.

use std::io;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::codec::LengthFieldCodec;
use loopgroup::net::Channel;
use loopgroup::pipeline::{Context, Pipeline};
use loopgroup::{task, time};

use crate::fixtures::*;

async fn accept(line: String, ctx: &Context<String>) -> io::Result<()> {
    ctx.switch_protocol();
    ctx.write(format!("OK {line}")).await
}

#[test]
fn the_line_and_then_the_whole_payload_arrive_once_wherever_the_input_is_split() {
    let input = b"BINARY\n\0\0\0\x04a\n\xFFb";
    for split in 0..=input.len() {
        let (mut channel, log) = start(async |stream, log| {
            let id = stream.info().id();
            let greeting = lines(stream).handler(log.recorder("a"));
            let stream = greeting.run_until_switch(accept).await?.unwrap();
            assert_eq!(stream.info().id(), id);
            Pipeline::new(stream)
                .codec(LengthFieldCodec::new(80))
                .run(async |frame, ctx| ctx.write(frame).await)
                .await
        });
        channel.push(&input[..split]);
        channel.push(&input[split..]);
        channel.push_eof();
        assert_eq!(channel.take(), b"OK BINARY\n\0\0\0\x04a\n\xFFb"[..]);
        assert_eq!(log.take(), ["a active", "a read BINARY", "a inactive"]);
        assert_ended_well(&mut channel);
    }
}

#[test]
fn a_switch_waits_for_the_old_output_and_keeps_what_arrives_meanwhile() {
    let (mut channel, _) = start(async |stream, _| {
        let mut stream = lines(stream).run_until_switch(accept).await?.unwrap();
        assert_eq!(stream.unread(), b"early ");
        let mut rest = Vec::new();
        stream.read_to_end(&mut rest).await?;
        stream.write_all(&rest).await
    });
    channel.stall();
    channel.push("RAW\nearly ");
    channel.push(pattern(200 * KIB));
    channel.push_eof();
    channel.resume();
    assert!(channel.take() == [&b"OK RAW\nearly "[..], &pattern(200 * KIB)].concat());
    assert_ended_well(&mut channel);
}

#[test]
fn a_channel_that_closes_instead_gives_none() {
    let (mut channel, _) = start(async |stream, _| {
        assert!(lines(stream).run_until_switch(accept).await?.is_none());
        Ok(())
    });
    channel.push_eof();
    assert_ended_well(&mut channel);
}

#[test]
fn a_switch_that_comes_after_a_shutdown_has_discarded_input_closes_instead() {
    let (mut channel, _) = start(async |stream, _| {
        let switched = lines(stream).run_until_switch(async |_, ctx| {
            let ctx = ctx.clone();
            task::spawn_local(async move {
                time::sleep(secs(1)).await;
                ctx.switch_protocol();
            });
            Ok(())
        });
        assert!(switched.await?.is_none());
        Ok(())
    });
    channel.push("RAW\n");
    channel.shutdown_gracefully();
    channel.push("discarded");
    channel.advance(secs(1));
    assert_ended_well(&mut channel);
}

#[test]
fn a_switch_under_plain_run_is_an_error_that_says_what_to_call() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(accept).await);
    channel.push("RAW\n");
    assert!(
        failure(&mut channel)
            .to_string()
            .contains("run_until_switch")
    );
}

//! The `Stream + Sink` view.

use std::io::ErrorKind;

use futures::{SinkExt, StreamExt, TryStreamExt};
use loopgroup::codec::{BytesCodec, FixedLengthCodec, LinesCodec};
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Framed;
use loopgroup::time;

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_client_uses_the_servers_codec_from_a_send_task() {
    let (group, server) = serve(1, async |channel: TcpChannel| {
        lines(channel).run(echo).await
    });
    let replies = group.spawn(async move {
        let mut framed = Framed::new(
            TcpChannel::connect(server.local_addr()).await?,
            LinesCodec::new(80),
        );
        framed.feed("one".into()).await?;
        framed.feed("two".into()).await?;
        framed.close().await?;
        framed.try_collect::<Vec<_>>().await
    });
    assert_eq!(run(replies).unwrap().unwrap(), ["one", "two"]);
    stop(&group);
}

#[test]
fn the_stream_goes_on_after_a_bad_frame_and_ends_after_eof_or_a_failure() {
    for reset in [false, true] {
        let (mut channel, log) = start(async |stream, log| {
            let mut framed = Framed::new(stream, LinesCodec::new(3));
            while let Some(line) = framed.next().await {
                log.push(line.unwrap_or_else(|error| format!("{:?}", error.kind())));
            }
            Ok(())
        });
        channel.push("a\ntoo long\nb\nc");
        if reset {
            channel.reset()
        } else {
            channel.push_eof()
        }
        let last = if reset {
            "ConnectionReset"
        } else {
            "UnexpectedEof"
        };
        assert_eq!(log.take(), ["a", "InvalidData", "b", last]);
        assert_ended_well(&mut channel);
    }
}

#[test]
fn a_cancelled_next_loses_no_input() {
    let (mut channel, log) = start(async |stream, log| {
        let mut framed = Framed::new(stream, LinesCodec::new(80));
        assert!(time::timeout(secs(1), framed.next()).await.is_err());
        log.push(framed.try_next().await?.unwrap());
        Ok(())
    });
    channel.push("hel");
    channel.advance(secs(1));
    channel.push("lo\n");
    assert_eq!(log.take(), ["hello"]);
}

#[test]
fn the_sink_holds_no_more_than_64_kib_and_one_message() {
    let (mut channel, log) = start(async |stream, log| {
        let mut framed = Framed::new(stream, BytesCodec::new());
        framed.next().await;
        for piece in pattern(200 * KIB).chunks(KIB) {
            framed.feed(piece.to_vec().into()).await?;
            log.push("fed");
        }
        framed.close().await
    });
    channel.stall();
    channel.push("x");
    assert_eq!(log.take().len(), 65);
    channel.resume();
    assert!(channel.take() == pattern(200 * KIB));
    assert_ended_well(&mut channel);
}

#[test]
fn another_codec_or_the_caller_takes_over_the_unread_bytes() {
    let (mut channel, _) = start(async |stream, _| {
        let mut framed = Framed::new(stream, LinesCodec::new(80));
        assert_eq!(framed.try_next().await?.unwrap(), "hello");
        let mut framed = framed.with_codec(FixedLengthCodec::new(2));
        assert_eq!(framed.try_next().await?.unwrap(), "ab");
        assert_eq!(framed.into_parts().1, "cde");
        Ok(())
    });
    channel.push("hello\nabcde");
    assert_ended_well(&mut channel);
}

#[test]
fn another_codec_takes_over_from_one_that_gave_up() {
    let (mut channel, _) = start(async |stream, _| {
        let mut framed = Framed::new(stream, LinesCodec::new(80)).max_unread(3);
        assert_eq!(
            framed.try_next().await.unwrap_err().kind(),
            ErrorKind::InvalidData
        );
        assert_eq!(
            framed
                .with_codec(BytesCodec::new())
                .try_next()
                .await?
                .unwrap(),
            "binary"
        );
        Ok(())
    });
    channel.push("binary");
    assert_ended_well(&mut channel);
}

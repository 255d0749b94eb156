//! Where errors go: those of stages, of the codec and of the transport.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{self, Poll};

use bytes::BytesMut;
use futures::{AsyncRead, AsyncWrite};
use loopgroup::codec::{Decoder, FrameError, LinesCodec};
use loopgroup::net::{ChannelInfo, WithInfo};
use loopgroup::pipeline::{Context, Emitter, Outbound, Pipeline, TestChannel};
use tokio_test::io::{Builder, Mock};

use crate::fixtures::*;
use crate::support::run;

async fn echo_unless_bad(line: String, ctx: &Context<String>) -> io::Result<()> {
    match &*line {
        "bad" => Err(io::Error::new(ErrorKind::PermissionDenied, "not that")),
        _ => ctx.write(line).await,
    }
}

#[test]
fn an_error_travels_down_the_handlers_until_one_takes_it() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a"))
            .handler(log.recorder("b").taking_errors())
            .handler(log.recorder("c"))
            .run(echo_unless_bad)
            .await
    });
    channel.push("bad\n");
    assert_eq!(
        log.take()[6..],
        ["a error PermissionDenied", "b error PermissionDenied"]
    );
    channel.push("good\n");
    assert_eq!(channel.take(), "good\n");
}

#[test]
fn an_error_that_none_takes_is_returned_after_earlier_replies_are_sent() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a"))
            .run(echo_unless_bad)
            .await
    });
    channel.push("good\nbad\nunseen\n");
    assert_eq!(channel.take(), "good\n");
    assert_eq!(failure(&mut channel).to_string(), "not that");
    assert_eq!(
        log.take()[2..],
        ["a read bad", "a error PermissionDenied", "a inactive"]
    );
}

#[test]
fn an_error_of_the_active_hook_is_offered_like_any_other() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(Refuse("no"))
            .handler(log.recorder("a"))
            .run(echo)
            .await
    });
    assert_eq!(failure(&mut channel).kind(), ErrorKind::PermissionDenied);
    assert_eq!(
        log.take(),
        ["a active", "a error PermissionDenied", "a inactive"]
    );
}

#[test]
fn a_bad_frame_that_is_taken_costs_only_that_frame() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a").taking_errors())
            .run(echo)
            .await
    });
    channel.push([&[b'x'; 81][..], b"\n1\n\xFF\n2\n"].concat());
    assert_eq!(channel.take(), "1\n2\n");
    assert_eq!(
        log.take()[1..],
        [
            "a error InvalidData",
            "a read 1",
            "a error InvalidData",
            "a read 2"
        ]
    );
}

#[test]
fn eof_in_mid_frame_is_an_error_that_says_so() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo).await);
    channel.push("whole\nhal");
    channel.push_eof();
    assert_eq!(channel.take(), "whole\n");
    assert_eq!(
        FrameError::of(&failure(&mut channel)),
        Some(&FrameError::Truncated { received: 3 })
    );
}

/// Never consumes anything.
struct Hopeless(fn() -> io::Result<Option<String>>);

impl Decoder for Hopeless {
    type Item = String;

    fn decode(&mut self, _: &mut BytesMut) -> io::Result<Option<String>> {
        self.0()
    }
}

#[test]
fn input_that_the_decoder_cannot_get_past_closes_even_if_the_error_is_taken() {
    let (mut channel, log) = start(async |stream, log| {
        Pipeline::new(stream)
            .codec((
                Hopeless(|| Err(ErrorKind::InvalidData.into())),
                LinesCodec::new(80),
            ))
            .handler(log.recorder("a").taking_errors())
            .run(echo)
            .await
    });
    channel.push("x");
    assert_ended_well(&mut channel);
    assert_eq!(
        log.take()[1..],
        ["a error InvalidData", "a error InvalidData", "a inactive"]
    );
}

#[test]
fn a_decoder_with_no_limit_of_its_own_is_stopped_at_max_unread() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = Pipeline::new(stream).max_unread(2000);
        pipeline
            .codec((Hopeless(|| Ok(None)), LinesCodec::new(80)))
            .run(echo)
            .await
    });
    channel.push([0; 2000]);
    assert!(!channel.is_closed());
    channel.push([0]);
    assert_eq!(
        failure(&mut channel).to_string(),
        "the decoder has found no frame in 2001 bytes, and the limit is 2000"
    );
}

#[test]
fn a_write_that_is_refused_half_way_sends_nothing() {
    struct Each;

    impl Outbound<String> for Each {
        type In = [&'static str; 2];

        fn on_write(&mut self, pair: Self::In, next: &mut Emitter<'_, String>) -> io::Result<()> {
            pair.into_iter().try_for_each(|line| next.write(line))
        }
    }

    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .outbound(Each)
            .run(async |_, ctx| {
                ctx.write(["1", "2"]).await?;
                let refused = ctx.write(["fine", "not\nfine"]).await.unwrap_err();
                assert_eq!(refused.kind(), ErrorKind::InvalidInput);
                ctx.write(["3", "4"]).await
            })
            .await
    });
    channel.push("\n");
    assert_eq!(channel.take(), "1\n2\n3\n4\n");
}

#[test]
fn a_reset_wakes_a_suspended_writer_and_is_reported_once() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .watermarks(0, 0)
            .handler(log.recorder("a"))
            .run(echo)
            .await
    });
    channel.stall();
    channel.push("1\n2\n3\n");
    channel.reset();
    assert_eq!(failure(&mut channel).kind(), ErrorKind::ConnectionReset);
    assert_eq!(
        log.take()[2..],
        ["a read 2", "a error ConnectionReset", "a inactive"]
    );
}

/// A script as a `futures` stream. It panics if it is dropped before its end.
struct Scripted(Mock);

impl AsyncRead for Scripted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buf = tokio::io::ReadBuf::new(buf);
        tokio::io::AsyncRead::poll_read(Pin::new(&mut self.0), cx, &mut buf)
            .map_ok(|()| buf.filled().len())
    }
}

impl AsyncWrite for Scripted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        tokio::io::AsyncWrite::poll_write(Pin::new(&mut self.0), cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

fn echo_over(script: Mock, recorder: Recorder) -> io::Result<()> {
    run(async {
        Pipeline::new(WithInfo::new(
            Scripted(script),
            ChannelInfo::new(None, None)?,
        ))
        .codec(LinesCodec::new(80))
        .handler(recorder)
        .run(echo)
        .await
    })
}

#[test]
fn split_reads_and_short_writes_lose_nothing() {
    let mut script = Builder::new();
    script
        .read(b"hel")
        .read(b"lo\nwor")
        .write(b"he")
        .write(b"llo\n")
        .read(b"ld\n")
        .write(b"world\n");
    let log = Log::default();
    echo_over(script.build(), log.recorder("a")).unwrap();
    assert_eq!(
        log.take(),
        ["a active", "a read hello", "a read world", "a inactive"]
    );
}

#[test]
fn a_failed_read_or_write_reaches_the_handlers_and_is_returned_as_it_was() {
    const EIO: i32 = 5;
    let error = || io::Error::from_raw_os_error(EIO);
    let (mut reading, mut writing) = (Builder::new(), Builder::new());
    reading.read(b"one\n").write(b"one\n").read_error(error());
    writing.read(b"one\n").write(b"o").write_error(error());
    for script in [reading, writing] {
        // The script hands over its error only if no builder shares it.
        let (script, log) = ({ script }.build(), Log::default());
        let result = echo_over(script, log.recorder("a"));
        assert_eq!(result.unwrap_err().raw_os_error(), Some(EIO));
        let offered = format!("a error {:?}", error().kind());
        assert_eq!(
            log.take(),
            ["a active", "a read one", &offered, "a inactive"]
        );
    }
}

#[test]
fn a_failure_of_the_transport_closes_even_if_it_is_taken() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a").taking_errors())
            .run(echo)
            .await
    });
    channel.reset();
    assert_ended_well(&mut channel);
    assert_eq!(
        log.take(),
        ["a active", "a error ConnectionReset", "a inactive"]
    );
}

#[test]
fn an_encoder_that_panics_in_another_task_leaves_no_half_frame() {
    use loopgroup::codec::{Encoder, WriteBuf};

    struct Fragile;

    impl Encoder for Fragile {
        type In = String;

        fn encode(&mut self, line: String, dst: &mut WriteBuf) -> std::io::Result<()> {
            dst.put_slice(line.as_bytes());
            assert_ne!(line, "bad");
            dst.put_slice(b"\n");
            Ok(())
        }
    }

    let mut channel = TestChannel::new(async |stream| {
        Pipeline::new(stream)
            .codec((LinesCodec::new(80), Fragile))
            .run(async |line, ctx| {
                let ctx = ctx.clone();
                loopgroup::task::spawn_local(async move { ctx.write(line).await });
                Ok(())
            })
            .await
    })
    .unwrap();
    channel.push("one\nbad\ntwo\n");
    assert_eq!(channel.take(), "one\ntwo\n");
}

#[test]
fn a_handlers_own_error_is_kept_though_the_channel_fails_with_the_same_kind() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .run(async |line, ctx| {
                ctx.write(line).await?;
                assert!(ctx.flush().await.is_err());
                Err(io::Error::new(ErrorKind::ConnectionReset, "the backend"))
            })
            .await
    });
    channel.stall();
    channel.push("x\n");
    channel.reset();
    assert_eq!(failure(&mut channel).to_string(), "the backend");
}

#[test]
fn another_channels_failure_is_not_taken_for_a_repetition_of_this_ones() {
    let (mut backend, handle) = echo_with_handle();
    backend.reset();
    let (mut channel, log) = start(async move |stream, log| {
        lines(stream)
            .handler(log.recorder("a").taking_errors())
            .run(async |line, ctx| {
                ctx.write("relaying").await?;
                assert!(ctx.flush().await.is_err());
                handle.write(line).await
            })
            .await
    });
    channel.stall();
    channel.push("x\n");
    channel.reset();
    let reset = "a error ConnectionReset";
    assert_eq!(log.take()[2..], [reset, reset, "a inactive"]);
}

//! The closing handshake, hang-ups and dead peers.

use std::io::ErrorKind;

use loopgroup::net::CloseReason;
use loopgroup::pipeline::{ChannelSet, Pipeline, TestChannel};
use loopgroup::websocket::{Close, Message, WebSocket};

use crate::fixtures::*;
use crate::support::secs;

#[test]
fn a_close_is_answered_once_behind_the_replies_and_nothing_after_it_is_handled() {
    for (payload, code, reason) in [(&b"\x0F\xA1done"[..], 4001, "done"), (b"", 1005, "")] {
        let mut channel = open(WebSocket::new());
        let after = [frame(FIN | TEXT, "ignored"), frame(CLOSE, payload)].concat();
        channel.push([frame(FIN | TEXT, "late"), frame(CLOSE, payload), after].concat());
        channel.advance(secs(5));
        let answer = payload.get(..2).unwrap_or_default().to_vec();
        assert_eq!(
            frames(&channel.take()),
            [(FIN | TEXT, b"late".to_vec()), (CLOSE, answer)]
        );
        channel.result().unwrap().unwrap();
        let close = channel.info().attributes().get::<Close>().unwrap();
        assert_eq!((close.code, &*close.reason), (code, reason));
    }
}

#[test]
fn each_ending_has_its_code_and_waits_a_moment_for_the_peer() {
    type End = fn(&mut TestChannel);
    let endings: [(End, u16); 4] = [
        (|it| it.push(frame(FIN | TEXT, "close")), 1000),
        (TestChannel::shutdown_gracefully, 1001),
        (|it| it.push(frame(FIN | TEXT, "fail")), 1011),
        (
            |it| it.push([frame(FIN | TEXT, "kick"), frame(FIN | TEXT, "fail")].concat()),
            4000,
        ),
    ];
    for (end, code) in endings {
        for answers in [true, false] {
            let mut channel = open(WebSocket::new());
            end(&mut channel);
            assert_eq!(close_code(&mut channel), code);
            assert!(channel.result().is_none());
            match answers {
                true => channel.push_eof(),
                false => channel.advance(secs(1)),
            }
            assert_eq!(channel.result().unwrap().is_ok(), code != 1011);
        }
    }
}

#[test]
fn a_close_that_cannot_be_sent_is_refused_and_the_channel_goes_on() {
    let channel = TestChannel::new(async |stream| {
        let pipeline = WebSocket::new().accept(stream).await?;
        pipeline
            .run(async |message, ctx| {
                for close in [
                    Message::close(1006, ""),
                    Message::close(1000, "x".repeat(124)),
                ] {
                    assert_eq!(
                        ctx.write(close).await.unwrap_err().kind(),
                        ErrorKind::InvalidInput
                    );
                }
                ctx.write(message).await
            })
            .await
    });
    let mut channel = channel.unwrap();
    channel.push([request("").into_bytes(), frame(FIN | TEXT, "on")].concat());
    assert!(channel.take().ends_with(b"\r\n\r\n\x81\x02on"));
}

#[test]
fn a_hang_up_is_an_error_only_in_mid_message() {
    for (input, expected) in [
        (vec![], Ok(())),
        (frame(TEXT, "a"), Err(ErrorKind::ConnectionAborted)),
        (vec![FIN | TEXT], Err(ErrorKind::ConnectionAborted)),
    ] {
        let mut channel = open(WebSocket::new());
        channel.push(input);
        channel.push_eof();
        assert_eq!(channel.result().unwrap().map_err(|it| it.kind()), expected);
        assert!(channel.take().is_empty() && channel.info().attributes().get::<Close>().is_none());
    }
}

#[test]
fn a_silent_peer_is_pinged_and_is_given_up_only_if_it_does_not_answer() {
    let mut channel = open(WebSocket::new());
    for _ in 0..10 {
        channel.advance(secs(30));
        assert_eq!(frames(&channel.take()), [(PING, vec![])]);
        channel.push(frame(PONG, ""));
    }
    channel.advance(secs(59));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    assert!(channel.is_aborted());
    assert_eq!(
        channel.result().unwrap().unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    assert_eq!(channel.info().close_reason(), Some(CloseReason::Stalled));

    let mut channel = open(WebSocket::new().ping_interval(None));
    channel.advance(secs(3600));
    assert!(channel.take().is_empty() && !channel.is_closed());
}

#[test]
fn a_broadcast_close_closes_every_member_once() {
    for more in [None, Some("too late")] {
        let room = ChannelSet::new();
        let members = [(); 3].map(|()| {
            let room = room.clone();
            open_with(move |pipeline| {
                room.insert(pipeline.handle());
                pipeline
            })
        });
        let messages = ["last".into(), Message::close(4000, "")].into_iter();
        for message in messages.chain(more.map(Message::from)) {
            room.broadcast_now(message);
        }
        for mut member in members {
            assert!(member.is_closed());
            assert_eq!(
                frames(&member.take()),
                [(FIN | TEXT, b"last".to_vec()), (CLOSE, vec![0x0F, 0xA0])]
            );
        }
    }
}

#[test]
fn an_error_behind_the_handlers_own_close_is_no_cause_for_a_reset() {
    let mut channel = open(WebSocket::new());
    channel.push(frame(FIN | TEXT, "kick and fail"));
    channel.push_eof();
    assert_eq!(close_code(&mut channel), 4000);
    assert!(channel.result().unwrap().is_err() && !channel.is_aborted());
}

#[test]
fn the_idle_timeout_and_the_maximum_age_close_with_1001_even_in_mid_message() {
    for limit in [Pipeline::idle_timeout, Pipeline::max_age] {
        let mut channel = open_with(move |pipeline| limit(pipeline, secs(10)));
        channel.push(frame(TEXT, "begun"));
        channel.advance(secs(11));
        assert_eq!(close_code(&mut channel), 1001);
        assert!(channel.result().is_some() && !channel.is_aborted());
    }
}

#[test]
fn a_peer_is_not_given_up_while_reading_is_paused() {
    let mut channel = open_with(|pipeline| {
        pipeline.handle().pause_reading();
        pipeline
    });
    channel.advance(secs(3600));
    assert!(channel.take().is_empty() && !channel.is_closed());
    channel.shutdown_gracefully();
    assert_eq!(close_code(&mut channel), 1001);
}

#[test]
fn a_short_close_timeout_does_not_fail_a_close_that_the_peer_leaves_unanswered() {
    let mut channel = open_with(|it| it.close_timeout(crate::support::ms(200)));
    channel.push(frame(FIN | TEXT, "close"));
    for _ in 0..20 {
        channel.advance(crate::support::ms(50));
    }
    channel.result().unwrap().unwrap();
}

#[test]
fn a_file_is_refused_since_its_bytes_would_be_no_frame() {
    let mut channel = TestChannel::new(async |stream| {
        let pipeline = WebSocket::new().accept(stream).await?;
        let passing = pipeline.outbound_fn(|message: Message, next| next.write(message));
        let sending = passing.run(async |_, ctx| {
            let file = std::fs::File::open(std::env::current_exe()?)?;
            ctx.write_file(loopgroup::net::FileRegion::new(file, 0..4))
                .await
        });
        sending.await
    })
    .unwrap();
    channel.push(request(""));
    channel.take();
    channel.push([frame(FIN | TEXT, "file"), frame(CLOSE, "")].concat());
    assert_eq!(
        frames(&channel.take()),
        [(CLOSE, 1011u16.to_be_bytes().into())]
    );
}

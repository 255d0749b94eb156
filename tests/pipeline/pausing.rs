//! Pausing and resuming reading.

use std::io;

use loopgroup::pipeline::{Context, Idle};
use loopgroup::{task, time};

use crate::fixtures::*;

async fn echo_or_pause(line: String, ctx: &Context<String>) -> io::Result<()> {
    if line == "pause" {
        ctx.pause_reading();
    }
    ctx.write(line).await
}

#[test]
fn a_pause_holds_back_what_was_read_and_what_was_not_and_loses_neither() {
    let (mut channel, handle, _) = start_with_handle(|stream, _| lines(stream), echo_or_pause);
    channel.push("one\npause\ntwo\npause\nthr");
    channel.push("ee\n");
    channel.push_eof();
    assert_eq!(
        (channel.take(), channel.unread_bytes()),
        ("one\npause\n".into(), 3)
    );
    handle.resume_reading();
    assert_eq!(
        (channel.take(), channel.unread_bytes()),
        ("two\npause\n".into(), 3)
    );
    handle.resume_reading();
    assert_eq!(channel.take(), "three\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_handle_pauses_an_idle_pipeline_and_writes_and_events_go_on() {
    let (mut channel, handle, log) =
        start_with_handle(|stream, log| lines(stream).handler(log.recorder("a")), echo);
    handle.pause_reading();
    channel.push("held\n");
    handle.try_write("written").unwrap();
    handle.try_send_event("x".to_owned()).unwrap();
    assert_eq!(channel.take(), "written\n");
    assert_eq!(log.take(), ["a active", "a event x"]);
    handle.resume_reading();
    assert_eq!(channel.take(), "held\n");
}

#[test]
fn a_local_task_resumes() {
    let (mut channel, _) = start(async |stream, _| {
        let throttle = async |line, ctx: &Context<String>| {
            ctx.pause_reading();
            let later = ctx.clone();
            task::spawn_local(async move {
                time::sleep(secs(1)).await;
                later.resume_reading();
            });
            ctx.write(line).await
        };
        lines(stream).run(throttle).await
    });
    channel.push("a\nb\nc\n");
    for line in ["a\n", "b\n", "c\n", ""] {
        assert_eq!(channel.take(), line);
        channel.advance(secs(1));
    }
}

#[test]
fn a_paused_pipeline_has_heartbeats_and_timeouts_but_does_not_call_its_peer_silent() {
    let (mut channel, log) = start(async |stream, log| {
        (lines(stream).idle_timeout(secs(10)))
            .idle_event(Idle::Reader, secs(1))
            .idle_event(Idle::Writer, secs(6))
            .handler(log.recorder("a"))
            .run(echo_or_pause)
            .await
    });
    channel.push("pause\n");
    log.take();
    channel.advance(secs(10));
    assert_eq!(
        log.take(),
        ["a idle Writer", "a error TimedOut", "a inactive"]
    );
}

#[test]
fn a_shutdown_closes_a_paused_pipeline() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo_or_pause).await);
    channel.push("pause\nnever\n");
    channel.shutdown_gracefully();
    assert_eq!(channel.take(), "pause\n");
    assert_ended_well(&mut channel);
}

#[test]
fn closing_sees_the_peers_end_through_a_pause() {
    for resets in [false, true] {
        let (mut channel, _) = start(async |stream, _| {
            let pause_until_closing = async |line: String, ctx: &Context<String>| {
                let watcher = ctx.clone();
                task::spawn_local(async move {
                    watcher.closing().await;
                    watcher.resume_reading();
                });
                echo_or_pause(line, ctx).await
            };
            lines(stream).run(pause_until_closing).await
        });
        channel.push("pause\n");
        channel.push("behind\n");
        assert_eq!(channel.take(), "pause\n");
        if resets {
            channel.reset();
            assert_eq!(failure(&mut channel).kind(), io::ErrorKind::ConnectionReset);
        } else {
            channel.push_eof();
            assert_eq!(channel.take(), "behind\n");
            assert_ended_well(&mut channel);
        }
    }
}

#[test]
fn the_last_pause_or_resume_holds_whoever_asked_for_it() {
    for (orders, is_paused) in [
        ("Hc", false),
        ("hC", true),
        ("Oh", false),
        ("Ho", false),
        ("cH", true),
    ] {
        let (mut channel, _) = start(async move |stream, _| {
            let pipeline = lines(stream);
            let other = pipeline.handle();
            let obey = async move |line: String, ctx: &Context<String>| {
                for order in orders.chars().filter(|_| line == "go") {
                    match order {
                        'C' => ctx.pause_reading(),
                        'c' => ctx.resume_reading(),
                        'H' => ctx.handle().pause_reading(),
                        'h' => ctx.handle().resume_reading(),
                        'O' => other.pause_reading(),
                        _ => other.resume_reading(),
                    }
                }
                ctx.write(line).await
            };
            let pipeline = pipeline.outbound_fn(|line: String, next| next.write(line));
            pipeline.run(obey).await
        });
        channel.push("go\n");
        channel.push("next\n");
        assert_eq!(channel.unread_bytes() > 0, is_paused, "{orders}");
    }
}

//! Writing and closing from other threads.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::thread;

use futures::FutureExt;
use futures::executor::block_on;
use loopgroup::net::Channel;
use loopgroup::pipeline::{ChannelHandle, ChannelSet, Logging, TryWriteError};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_write_from_another_thread_stays_ahead_of_a_later_one_on_the_loop() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .run(async |_, ctx| {
                let handle = ctx.handle();
                thread::scope(|scope| scope.spawn(|| handle.try_write("A")).join().unwrap())?;
                handle.write("B").await
            })
            .await
    });
    channel.push("\n");
    assert_eq!(channel.take(), "A\nB\n");
}

#[test]
fn writes_through_contexts_handles_and_sets_keep_their_order() {
    for high_watermark in [0, 64 * KIB] {
        let (mut channel, _) = start(async move |stream, _| {
            let (set, pipeline) = (
                ChannelSet::new(),
                lines(stream).watermarks(0, high_watermark),
            );
            let earlier = pipeline.handle();
            set.insert(earlier.clone());
            let pipeline = pipeline.outbound(Logging::new("between"));
            pipeline
                .run(async |_, ctx| {
                    ctx.handle().try_write("1")?;
                    earlier.try_write("2")?;
                    ctx.write("3").await?;
                    set.broadcast("4").await;
                    ctx.write("5").await?;
                    ctx.handle().try_write("6")?;
                    earlier.try_write("7")?;
                    ctx.write_and_close("8")
                })
                .await
        });
        channel.push("\n");
        assert_eq!(channel.take(), "1\n2\n3\n4\n5\n6\n7\n8\n");
    }
}

#[test]
fn each_of_several_threads_keeps_its_order_and_close_comes_after_all() {
    let (group, mut client, handle) = connect_with_handle(lines, echo);
    let writers = thread::spawn(move || {
        thread::scope(|scope| {
            for writer in 0..4 {
                let handle = handle.clone();
                scope.spawn(move || {
                    (0..500).for_each(|number| {
                        block_on(handle.write(format!("{writer} {number}"))).unwrap()
                    });
                });
            }
        });
        block_on(handle.close())
    });
    let mut next = [0; 4];
    while let Some(line) = client.next_line() {
        let writer: usize = line[..1].parse().unwrap();
        assert_eq!(line, format!("{writer} {}", next[writer]));
        next[writer] += 1;
    }
    assert_eq!(next, [500; 4]);
    writers.join().unwrap().unwrap();
    stop(&group);
}

#[test]
fn a_full_mailbox_refuses_or_suspends_and_a_close_still_sends_all_of_it() {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    let large = "x".repeat(64 * KIB);
    handle.try_write(&large).unwrap();
    assert_eq!(channel.take(), "");
    let is_taken = |number: &usize| handle.try_write(number.to_string()).is_ok();
    let count = (0..).take_while(is_taken).count();
    assert!(!handle.is_writable());
    assert!(matches!(handle.try_write("extra"), Err(TryWriteError::Full(line)) if line == "extra"));
    let mut suspended = pin!(handle.write("extra"));
    assert!(suspended.as_mut().now_or_never().is_none());

    let mut closed = pin!(handle.close());
    assert_eq!(
        suspended.now_or_never().unwrap().unwrap_err().kind(),
        ErrorKind::BrokenPipe
    );
    assert!(!channel.is_closed() && closed.as_mut().now_or_never().is_none());
    channel.resume();
    let numbers: String = (0..count).map(|number| format!("{number}\n")).collect();
    assert!(channel.take() == format!("{large}\n{numbers}"));
    closed.now_or_never().unwrap().unwrap();
    assert_ended_well(&mut channel);
}

#[test]
fn the_writer_hears_that_the_encoder_refused_its_message() {
    let (group, mut client, handle) = connect_with_handle(lines, echo);
    // Before the pipeline runs, a refusal is only logged.
    assert_eq!(client.ask("running"), "running");
    assert_eq!(
        run(handle.write("two\nlines")).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    run(handle.write("one line")).unwrap();
    assert_eq!(client.line(), "one line");
    stop(&group);
}

#[test]
fn a_waiting_writer_and_closed_hear_why_the_channel_failed() {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    handle.try_write("x".repeat(64 * KIB)).unwrap();
    let mut waiting = pin!(handle.write("behind"));
    assert!(waiting.as_mut().now_or_never().is_none());
    channel.reset();
    assert_eq!(
        waiting.now_or_never().unwrap().unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
    assert_eq!(
        handle.closed().now_or_never().unwrap().unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn a_handle_does_not_keep_its_channel_open() {
    let (mut channel, handle) = echo_with_handle();
    assert_eq!(handle.info().id(), channel.info().id());
    channel.push_eof();
    assert_ended_well(&mut channel);
    assert!(handle.is_closed());
}

#[test]
fn a_write_after_the_loop_has_stopped_is_an_error() {
    for graceful in [true, false] {
        let (group, mut client, handle) = connect_with_handle(lines, echo);
        assert_eq!(client.ask("x"), "x");
        if graceful {
            stop(&group)
        } else {
            drop(group.shutdown_now())
        }
        run(group.terminated()).unwrap();
        assert_eq!(
            run(handle.write("late")).unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
        assert!(matches!(
            handle.try_write("late"),
            Err(TryWriteError::Closed(line, _)) if line == "late"
        ));
        assert!(handle.is_closed() && !handle.is_writable());
        // An idle channel may close cleanly even before a forced stop reaches it.
        assert!(run(handle.close()).is_ok() || !graceful);
    }
}

#[test]
fn a_writer_that_is_busy_when_the_loop_stops_gets_an_error() {
    let (group, mut client, handle) = connect_with_handle(lines, echo);
    let writer = thread::spawn(move || {
        run(async {
            loop {
                if let Err(error) = handle.write("x".repeat(64 * KIB)).await {
                    return error;
                }
            }
        })
    });
    client.line();
    group.shutdown_now();
    assert_eq!(writer.join().unwrap().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn the_handles_of_a_pipeline_that_never_ran_fail() {
    let (mut channel, _) = start(async |stream, _| {
        let handle = lines(stream).handle();
        handle.write("x").await
    });
    assert!(failure(&mut channel).to_string().ends_with("was dropped"));
}

#[test]
fn a_greeting_written_before_run_is_sent_first() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream);
        pipeline.handle().write("220 hello").await?;
        pipeline.run(echo).await
    });
    channel.push("x\n");
    assert_eq!(channel.take(), "220 hello\nx\n");
}

#[test]
fn a_handle_among_the_channels_attributes_does_not_keep_them_alive() {
    let session = Arc::new(());
    let attribute = session.clone();
    let (mut channel, _) = start(async move |stream, _| {
        stream.info().attributes().insert(attribute);
        lines(stream)
            .run(async |_, ctx| {
                ctx.info().attributes().insert(ctx.handle());
                Ok(())
            })
            .await
    });
    channel.push("x\n");
    let attributes = channel.info().attributes();
    assert!(attributes.get::<ChannelHandle<String>>().is_some());
    channel.push_eof();
    assert_ended_well(&mut channel);
    drop(channel);
    assert_eq!(Arc::strong_count(&session), 1);
}

//! Writes that tell whether they went out, and writes that close.

use std::io::ErrorKind;
use std::pin::pin;

use loopgroup::pipeline::Context;

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_write_is_confirmed_only_once_the_transport_has_it() {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    let mut written = pin!(handle.write_and_flush("one"));
    assert!(poll_once(&mut written).is_none());
    channel.take();
    assert!(poll_once(&mut written).is_none());
    channel.resume();
    assert_eq!(channel.take(), "one\n");
    // What becomes of later output is not its concern.
    channel.stall();
    let mut lost = pin!(handle.write_and_flush("two"));
    assert!(poll_once(&mut lost).is_none());
    channel.take();
    channel.reset();
    run(written).unwrap();
    assert_eq!(run(lost).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(
        run(handle.flush()).unwrap_err().kind(),
        ErrorKind::ConnectionReset
    );
}

#[test]
fn a_refused_write_is_not_confirmed() {
    let (mut channel, handle) = echo_with_handle();
    let mut written = pin!(handle.write_and_flush("two\nlines"));
    assert!(poll_once(&mut written).is_none());
    assert!(!channel.is_closed());
    assert_eq!(run(written).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_handles_flush_covers_what_is_still_in_the_mailbox() {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    for _ in 0..4 {
        handle.try_write("x".repeat(50 * KIB - 1)).unwrap();
    }
    let mut flushed = pin!(handle.flush());
    assert!(poll_once(&mut flushed).is_none());
    channel.take();
    assert!(poll_once(&mut flushed).is_none());
    channel.resume();
    assert_eq!(channel.take().len(), 200 * KIB);
    run(flushed).unwrap();
    channel.push_eof();
    run(handle.flush()).unwrap();
}

#[test]
fn a_last_write_gets_into_a_full_mailbox_and_nothing_follows_it() {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    let count = fill(&handle, KIB);
    let mut closed = handle.write_and_close("bye");
    let too_late = handle.write_and_close("again");
    assert!(handle.try_write("more").is_err());
    channel.take();
    assert!(poll_once(&mut closed).is_none());
    channel.resume();
    assert!(channel.take() == ("x".repeat(KIB) + "\n").repeat(count) + "bye\n");
    run(closed).unwrap();
    assert_eq!(run(too_late).unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_ended_well(&mut channel);
}

#[test]
fn a_last_write_to_a_stalled_peer_ends_at_the_close_timeout() {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    let closed = handle.write_and_close("bye");
    channel.advance(secs(30));
    assert_eq!(run(closed).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_refused_last_write_still_closes() {
    let (mut channel, handle) = echo_with_handle();
    let closed = handle.write_and_close("two\nlines");
    assert_ended_well(&mut channel);
    assert_eq!(run(closed).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_contexts_last_write_does_not_wait_for_room() {
    let (mut channel, log) = start(async |stream, log| {
        let leave = async |line, ctx: &Context<String>| {
            ctx.write(line).await?;
            ctx.write_and_close("bye")?;
            log.push("returned");
            Ok(())
        };
        lines(stream).watermarks(0, 1).run(leave).await
    });
    channel.stall();
    channel.push("one\ntwo\n");
    assert_eq!(log.take(), ["returned"]);
    channel.resume();
    assert_eq!(channel.take(), "one\nbye\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_flush_reports_the_refusal_of_a_write_that_did_not_wait() {
    let (mut channel, handle) = echo_with_handle();
    handle.try_write("two\nlines").unwrap();
    for is_refused in [true, false] {
        let mut flushed = pin!(handle.flush());
        assert!(poll_once(&mut flushed).is_none());
        assert!(!channel.is_closed());
        assert_eq!(run(flushed).is_err(), is_refused);
    }
}

//! How much may wait behind a handle or a set.

use std::pin::pin;
use std::sync::Arc;

use loopgroup::net::CloseReason;
use loopgroup::pipeline::{ChannelHandle, ChannelSet, Context, SlowMember, TestChannel};

use crate::fixtures::*;
use crate::metered::Metered;
use crate::support::run;

/// A channel whose peer and write queue take no more.
fn stuck() -> (TestChannel, ChannelHandle<String>) {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    handle.try_write("x".repeat(100 * KIB - 1)).unwrap();
    channel.take();
    (channel, handle)
}

#[test]
fn a_byte_limit_counts_each_messages_size_and_its_place() {
    for (size, least, most) in [(2 * MIB, 1, 1), (300 * KIB, 4, 4), (0, 10_000, 50_000)] {
        let (mut channel, handle) = stuck();
        handle.clone().set_byte_limit(MIB, String::len);
        let count = fill(&handle, size);
        assert!((least..=most).contains(&count), "{count} of {size}");
        assert!(!handle.is_writable());
        channel.resume();
        assert_eq!(channel.take().len(), 100 * KIB + count * (size + 1));
        assert_eq!(fill(&handle, size), count);
    }
}

#[test]
fn a_new_limit_counts_what_waits_and_a_higher_one_lets_writers_in() {
    let (mut channel, handle) = stuck();
    handle.try_write("x".repeat(MIB)).unwrap();
    handle.set_byte_limit(MIB, String::len);
    let mut waiting = pin!(handle.write("late"));
    assert!(poll_once(&mut waiting).is_none());
    handle.set_byte_limit(2 * MIB, String::len);
    assert!(poll_once(&mut waiting).is_none());
    channel.resume();
    assert!(channel.take().ends_with(b"late\n"));
    run(waiting).unwrap();
}

#[test]
fn a_set_gives_its_limit_to_members_old_and_new_and_drops_the_slow_at_it() {
    let ((mut old, one), (mut new, two)) = (stuck(), stuck());
    let set = ChannelSet::new();
    set.insert(one);
    set.set_byte_limit(MIB, String::len);
    set.insert(two);
    let slow: Vec<_> = (0..4)
        .map(|_| run(set.broadcast("x".repeat(400 * KIB))).slow)
        .collect();
    assert_eq!(slow, [0, 0, 0, 2]);
    for member in [&mut old, &mut new] {
        let error = failure(member).to_string();
        assert!(error.ends_with("it is 1048576 bytes behind"), "{error}");
        assert!(member.is_aborted());
        assert_eq!(member.info().close_reason(), Some(CloseReason::SlowMember));
    }
}

#[test]
fn a_member_at_its_limit_is_waited_for_if_only_its_loop_is_behind() {
    let (mut channel, handle) = echo_with_handle();
    let set = ChannelSet::with_policy(SlowMember::Disconnect);
    set.set_byte_limit(1, String::len);
    set.insert(handle);
    run(set.broadcast("one"));
    let mut second = pin!(set.broadcast("two"));
    assert!(poll_once(&mut second).is_none());
    assert_eq!(channel.take(), "one\n");
    assert_eq!(run(second).queued, 1);
    assert_eq!(channel.take(), "two\n");
}

#[test]
fn the_members_of_a_set_share_one_copy_of_what_waits() {
    let (set, payload) = (ChannelSet::new(), Arc::new("x".repeat(100 * KIB)));
    let member = |_| {
        let (mut channel, handle, _) = start_with_handle(
            |stream, _| lines(stream).outbound_fn(|it: Arc<String>, next| next.write(&**it)),
            async |_, _| Ok(()),
        );
        channel.stall();
        handle.try_write(payload.clone()).unwrap();
        set.insert(handle);
        channel.take();
        channel
    };
    let members: Vec<_> = (0..10).map(member).collect();
    run(set.broadcast(payload.clone()));
    assert_eq!(Arc::strong_count(&payload), 2);
    for mut member in members {
        member.resume();
        assert_eq!(member.take().len(), 200 * KIB + 2);
    }
    assert_eq!(Arc::strong_count(&payload), 1);
}

#[test]
fn a_broadcast_whose_clone_panics_costs_no_connection() {
    struct Faulty(String);

    impl Clone for Faulty {
        fn clone(&self) -> Self {
            assert!(self.0 != "bad", "as planned");
            Self(self.0.clone())
        }
    }

    let (mut channel, handle, _) = start_with_handle(
        |stream, _| lines(stream).outbound_fn(|it: Faulty, next| next.write(it.0)),
        async |_, _| Ok(()),
    );
    let set = ChannelSet::new();
    set.insert(handle);
    run(set.broadcast(Faulty("bad".into())));
    run(set.broadcast(Faulty("good".into())));
    assert_eq!(channel.take(), "good\n");
}

#[test]
#[should_panic(expected = "byte limit is 0")]
fn a_limit_of_zero_is_refused() {
    ChannelSet::new().set_byte_limit(0, String::len);
}

#[test]
fn a_broadcast_whose_last_copy_panics_when_dropped_costs_no_connection() {
    struct Faulty(bool);

    impl Clone for Faulty {
        fn clone(&self) -> Self {
            Self(false)
        }
    }

    impl Drop for Faulty {
        fn drop(&mut self) {
            assert!(!self.0, "as planned");
        }
    }

    let (mut channel, handle, _) = start_with_handle(
        |stream, _| lines(stream).outbound_fn(|_: Faulty, next| next.write("sent")),
        async |_, _| Ok(()),
    );
    let set = ChannelSet::new();
    set.insert(handle);
    run(set.broadcast(Faulty(true)));
    assert_eq!(
        (channel.take(), channel.is_closed()),
        ("sent\n".into(), false)
    );
}

#[test]
fn by_default_4_mib_may_wait_and_the_limit_can_be_turned_off() {
    let (_channel, handle) = stuck();
    assert_eq!(fill(&handle, MIB), 4);
    handle.set_byte_limit(usize::MAX, String::len);
    (0..20).for_each(|_| handle.try_write("x".repeat(MIB)).unwrap());
}

/// A type of which a mailbox knows nothing. It encodes to this many bytes.
#[derive(Clone)]
struct Own(usize);

fn stalled_with_own_type() -> (TestChannel, ChannelHandle<Own>) {
    let (mut channel, handle, _) = start_with_handle(
        |stream, _| lines(stream).outbound_fn(|it: Own, next| next.write("x".repeat(it.0 - 1))),
        async |_, _| Ok(()),
    );
    channel.stall();
    (channel, handle)
}

#[test]
fn messages_of_any_type_are_bounded_by_what_they_encode_to_whatever_came_before() {
    let (mut channel, handle) = stalled_with_own_type();
    let mut send = |size, most| {
        let is_taken = |_: &_| !channel.is_closed() && handle.try_write(Own(size)).is_ok();
        (0..most).take_while(is_taken).count()
    };
    assert_eq!(send(64, 4096), 4096);
    assert_eq!(send(MIB, 1000), 4);
    let mut waiting = pin!(handle.write(Own(1)));
    assert!(poll_once(&mut waiting).is_none());
    channel.resume();
    assert!(poll_once(&mut waiting).is_none());
    assert_eq!(channel.take().len(), 256 * KIB + 4 * MIB + 1);
    run(waiting).unwrap();
}

#[test]
fn a_burst_that_the_loop_has_not_seen_is_weighed_as_the_last_messages_were() {
    let (mut channel, handle) = stalled_with_own_type();
    handle.try_write(Own(MIB)).unwrap();
    channel.take();
    let is_taken = |_: &_| handle.try_write(Own(MIB)).is_ok();
    assert_eq!((0..1000).take_while(is_taken).count(), 4);
}

#[test]
fn a_member_with_a_type_of_its_own_is_slow_at_4_mib() {
    let ((mut channel, handle), set) = (stalled_with_own_type(), ChannelSet::new());
    set.insert(handle);
    let is_taken = |_: &_| !channel.is_closed() && run(set.broadcast(Own(MIB))).slow == 0;
    assert_eq!((0..1000).take_while(is_taken).count(), 4);
    assert!(channel.is_aborted());
}

#[test]
fn mail_that_is_encoded_to_be_weighed_does_not_keep_a_handler_waiting() {
    let (mut channel, handle, log) = start_with_handle(
        |stream, log| {
            let pipeline = lines(Metered::new(stream)).handler(log.recorder("a"));
            let encode = |it: Own, next: &mut loopgroup::pipeline::Emitter<'_, String>| {
                next.write("x".repeat(it.0 - 1))
            };
            pipeline.watermarks(0, 0).outbound_fn(encode)
        },
        async |_, ctx: &Context<Own>| ctx.write(Own(KIB)).await,
    );
    channel.push("1\n2\n3\n");
    for _ in 0..10 {
        handle.try_write(Own(2 * KIB)).unwrap();
        channel.advance(secs(1));
    }
    assert!(log.take().contains(&"a read 3".to_owned()));
}

#[test]
fn events_are_bounded_in_bytes_too() {
    let (_channel, handle) = echo_with_handle();
    let is_taken = |_: &_| handle.try_send_event(vec![0_u8; MIB]).is_ok();
    assert_eq!((0..1000).take_while(is_taken).count(), 4);
}

#[test]
fn a_burst_that_the_write_queue_takes_in_part_keeps_its_order_and_frees_only_that_room() {
    let (mut channel, handle) = echo_with_handle();
    handle.set_byte_limit(MIB, String::len);
    channel.stall();
    let line = |number: usize| format!("{number:999}");
    let mut sent = 0;
    let mut top_up = || {
        let before = sent;
        while handle.try_write(line(sent)).is_ok() {
            sent += 1;
        }
        sent - before
    };
    let room = top_up();
    channel.take();
    // The write queue takes lines of 1,000 bytes until it has passed 64 KiB.
    assert_eq!(top_up(), 66);
    channel.resume();
    let expected = String::from_iter((0..room + 66).map(|number| line(number) + "\n"));
    assert!(channel.take() == expected);
    assert_eq!(top_up(), room);
}

//! How much may wait behind a handle or a set.

use std::pin::pin;
use std::sync::Arc;

use loopgroup::pipeline::{ChannelHandle, ChannelSet, SlowMember, TestChannel};

use crate::fixtures::*;
use crate::support::run;

/// A channel whose peer and write queue take no more.
fn stuck() -> (TestChannel, ChannelHandle<String>) {
    let (mut channel, handle) = echo_with_handle();
    channel.stall();
    handle.try_write("x".repeat(100 * KIB - 1)).unwrap();
    channel.take();
    (channel, handle)
}

fn fill(handle: &ChannelHandle<String>, size: usize) -> usize {
    let taken = |_: &_| handle.try_write("x".repeat(size)).is_ok();
    (0..).take_while(taken).count()
}

#[test]
fn a_byte_limit_takes_the_place_of_the_count() {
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

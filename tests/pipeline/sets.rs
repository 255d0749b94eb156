//! Broadcasts, and what a slow member does to them.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;

use futures::FutureExt;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Broadcast, ChannelSet, SlowMember, TestChannel};
use loopgroup::{EventLoopGroup, task};

use crate::fixtures::*;
use crate::support::{eventually, run};

fn member_of(set: &ChannelSet<String>) -> TestChannel {
    let (channel, handle) = echo_with_handle();
    assert!(set.insert(handle));
    channel
}

fn counts(outcome: Broadcast) -> (usize, usize) {
    (outcome.queued, outcome.slow)
}

#[test]
fn members_are_found_chosen_and_removed_by_id() {
    let set = ChannelSet::new();
    let (mut one, mut two) = (member_of(&set), member_of(&set));
    let id = one.info().id();
    assert!(!set.insert(set.get(id).unwrap()));
    assert_eq!(counts(run(set.broadcast("all"))), (2, 0));
    assert_eq!(
        counts(run(set.broadcast_to(|member| member.id() == id, "one"))),
        (1, 0)
    );
    assert!(set.remove(id).is_some() && set.get(id).is_none());
    assert_eq!(counts(run(set.broadcast("rest"))), (1, 0));
    assert_eq!(one.take(), "all\none\n");
    assert_eq!(two.take(), "all\nrest\n");
    assert!(!one.is_closed());
}

#[test]
fn the_sender_of_a_broadcast_can_hear_that_it_was_refused() {
    let set = ChannelSet::new();
    let mut member = member_of(&set);
    let (refused, fine) = (run(set.broadcast("two\nlines")), run(set.broadcast("one")));
    let mut fine = pin!(fine.encoded());
    assert!(poll_once(&mut fine).is_none());
    assert_eq!(member.take(), "one\n");
    run(fine).unwrap();
    let error = run(refused.encoded()).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::InvalidInput);
}

#[test]
fn members_leave_however_they_close() {
    let set = ChannelSet::new();
    let (mut ended, mut reset, dropped) = (member_of(&set), member_of(&set), member_of(&set));
    let handle = set.get(ended.info().id()).unwrap();
    assert_eq!(set.len(), 3);
    ended.push_eof();
    reset.reset();
    drop(dropped);
    assert!(set.is_empty());
    assert!(!set.insert(handle));
}

/// A message that fills a mailbox.
fn filling() -> String {
    "x".repeat(4 * MIB) + "early"
}

/// A set with a healthy member, and one that cannot take another message.
fn with_a_slow_member(policy: SlowMember) -> (ChannelSet<String>, TestChannel, TestChannel) {
    let set = ChannelSet::with_policy(policy);
    let mut slow = member_of(&set);
    slow.stall();
    run(set.broadcast("x".repeat(64 * KIB)));
    assert_eq!(slow.take(), "");
    assert_eq!(counts(run(set.broadcast(filling()))), (1, 0));
    assert_eq!(slow.take(), "");
    let healthy = member_of(&set);
    (set, healthy, slow)
}

#[test]
fn a_slow_member_is_disconnected_by_default() {
    let (set, mut healthy, mut slow) = with_a_slow_member(SlowMember::default());
    assert_eq!(counts(run(set.broadcast("news"))), (1, 1));
    assert_eq!(healthy.take(), "news\n");
    assert!(failure(&mut slow).to_string().contains("reads too slowly"));
    assert_eq!(set.len(), 1);
}

#[test]
fn a_skipped_member_misses_only_what_came_while_it_was_slow() {
    let (set, mut healthy, mut slow) = with_a_slow_member(SlowMember::Skip);
    assert_eq!(counts(run(set.broadcast("missed"))), (1, 1));
    slow.resume();
    assert_eq!(counts(run(set.broadcast("news"))), (2, 0));
    assert_eq!(healthy.take(), "missed\nnews\n");
    assert!(slow.take().ends_with(b"early\nnews\n"));
}

#[test]
fn a_member_that_is_waited_for_holds_up_the_sender_but_not_the_others() {
    let (set, mut healthy, mut slow) = with_a_slow_member(SlowMember::Wait);
    let mut broadcast = pin!(set.broadcast("news"));
    assert!(broadcast.as_mut().now_or_never().is_none());
    assert_eq!(healthy.take(), "news\n");
    slow.resume();
    assert_eq!(counts(broadcast.now_or_never().unwrap()), (2, 0));
    assert!(slow.take().ends_with(b"early\nnews\n"));
}

#[test]
fn a_member_whose_loop_is_behind_is_waited_for_and_not_disconnected() {
    let set = ChannelSet::new();
    let mut member = member_of(&set);
    assert!(set.broadcast(filling()).now_or_never().is_some());
    let mut broadcast = pin!(set.broadcast("news"));
    assert!(broadcast.as_mut().now_or_never().is_none());
    assert!(member.take() == filling() + "\n");
    assert_eq!(counts(broadcast.now_or_never().unwrap()), (1, 0));
}

#[test]
fn a_member_that_is_not_being_run_holds_up_no_broadcast() {
    let set = ChannelSet::new();
    let joining = set.clone();
    let _joiner = TestChannel::new(async move |stream| {
        let pipeline = lines(stream);
        joining.insert(pipeline.handle());
        std::future::pending().await
    });
    assert_eq!(
        counts(set.broadcast(filling()).now_or_never().unwrap()),
        (1, 0)
    );
    assert_eq!(
        counts(set.broadcast("news").now_or_never().unwrap()),
        (0, 1)
    );
}

#[test]
fn a_broadcast_that_does_not_wait_takes_a_full_member_for_slow() {
    for (policy, stays) in [(SlowMember::Disconnect, false), (SlowMember::Wait, true)] {
        let set = ChannelSet::with_policy(policy);
        let mut member = member_of(&set);
        assert_eq!(counts(set.broadcast_now(filling())), (1, 0));
        assert_eq!(counts(set.broadcast_now("news")), (0, 1));
        assert_eq!(!member.is_closed(), stays);
    }
}

#[test]
fn a_set_lists_its_members_and_sends_them_events() {
    let set = ChannelSet::new();
    let (mut one, two) = (member_of(&set), member_of(&set));
    let ids = HashSet::<_>::from_iter(set.members().map(|member| member.info().id()));
    assert_eq!(ids, [one.info().id(), two.info().id()].into());
    assert_eq!(set.send_event("kick"), 2);
    one.push_eof();
    assert_eq!(set.send_event("kick"), 1);
}

#[test]
fn a_burst_is_encoded_once_for_each_encoding() {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use loopgroup::codec::{BytesCodec, Encoder, WriteBuf};

    static ENCODED: AtomicUsize = AtomicUsize::new(0);
    struct Ending(u8);

    impl Encoder for Ending {
        type In = String;

        fn encode(&mut self, text: String, dst: &mut WriteBuf) -> std::io::Result<()> {
            ENCODED.fetch_add(1, Relaxed);
            dst.put_slice(&[text.as_bytes(), &[self.0]].concat());
            Ok(())
        }

        fn encoding_id(&self) -> Option<u64> {
            Some(self.0.into())
        }
    }

    let set = ChannelSet::new();
    let members = b";;;!!".map(|ending| {
        let set = set.clone();
        let member = TestChannel::new(async move |stream| {
            let pipeline = loopgroup::pipeline::Pipeline::new(stream)
                .codec((BytesCodec::new(), Ending(ending)));
            set.insert(pipeline.handle());
            pipeline.run(async |_, _| Ok(())).await
        });
        (ending, member.unwrap())
    });
    for text in ["a", "b"] {
        assert_eq!(counts(set.broadcast_now(text)), (5, 0));
    }
    for (ending, mut member) in members {
        assert_eq!(member.take(), [b'a', ending, b'b', ending][..]);
    }
    assert_eq!(ENCODED.load(Relaxed), 4);
}

proptest::proptest! {
    #![proptest_config(crate::support::seeded(128))]

    #[test]
    fn broadcasts_keep_their_order_among_all_other_writes(steps in proptest::collection::vec((0..9u8, 0..3usize), 0..60)) {
        let sets = [(); 2].map(|()| ChannelSet::new());
        let mut members = [(); 3].map(|()| (echo_with_handle(), String::new(), String::new()));
        for ((_, handle), ..) in &members {
            sets.iter().for_each(|set| assert!(set.insert(handle.clone())));
        }
        for (number, (step, index)) in steps.into_iter().enumerate() {
            let (line, set, ((channel, handle), due, got)) = (format!("{number}\n"), &sets[index % 2], &mut members[index]);
            let id = handle.info().id();
            match step {
                0 => *due += handle.try_write(line.trim()).map(|()| &line).unwrap(),
                1 => *got += str::from_utf8(&channel.take()).unwrap(),
                2 => _ = set.remove(id).is_some() || set.insert(handle.clone()),
                _ => {
                    let takes = |member| set.get(member).is_some() && (step != 3 || member == id);
                    let outcome = match step {
                        3 => set.broadcast_to(|it| it.id() == id, line.trim()).now_or_never().unwrap(),
                        _ => set.broadcast_now(line.trim()),
                    };
                    let takers = members.iter_mut().filter(|((_, handle), ..)| takes(handle.info().id()));
                    assert_eq!(takers.map(|(_, due, _)| *due += &line).count(), outcome.queued);
                }
            }
        }
        for ((mut channel, _), due, got) in members {
            assert_eq!(got + str::from_utf8(&channel.take()).unwrap(), due);
        }
    }
}

#[test]
fn a_broadcast_does_not_overtake_a_write_while_a_burst_is_being_taken_out() {
    let set = ChannelSet::new();
    let (mut member, handle) = echo_with_handle();
    set.insert(handle.clone());
    handle.try_write(filling()).unwrap();
    // Each write that is taken out wakes a waiting writer, whose waker stands in for another thread.
    let (its_set, its_handle) = (set.clone(), handle.clone());
    let wakers = [
        on_wake(move || drop(set.broadcast_now("1"))),
        on_wake(move || {
            its_handle.try_write("2").unwrap();
            its_set.broadcast_now("3");
        }),
    ];
    let _writers = wakers.map(|waker| {
        let mut write = Box::pin(handle.write("never"));
        assert!(
            write
                .poll_unpin(&mut Context::from_waker(&waker))
                .is_pending()
        );
        write
    });
    assert_eq!(member.take().split_off(4 * MIB), "early\n1\n2\n3\n");
}

fn on_wake(action: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Action<F>(F);

    impl<F: Fn()> Wake for Action<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }

    Arc::new(Action(action)).into()
}

#[test]
fn a_sender_that_never_has_to_wait_lets_other_tasks_run() {
    run(async {
        let (set, other) = (ChannelSet::<String>::new(), task::spawn_local(async {}));
        for _ in 0..10_000 {
            set.broadcast("x").await;
        }
        assert!(other.is_finished());
    });
}

/// Four members on two loops.
fn room(set: &ChannelSet<String>) -> (EventLoopGroup, Vec<Client>) {
    let set = set.clone();
    let (group, server) = serve(2, async move |channel: TcpChannel| {
        let pipeline = lines(channel);
        set.insert(pipeline.handle());
        pipeline
            .run(async |_, ctx| ctx.write(ctx.info().event_loop().name()).await)
            .await
    });
    let mut clients = Vec::from_iter((0..4).map(|_| Client::connect(server.local_addr())));
    let loops: HashSet<_> = clients
        .iter_mut()
        .map(|client| client.ask("where"))
        .collect();
    assert_eq!(loops.len(), 2);
    (group, clients)
}

fn numbered(number: usize) -> String {
    format!("{number:08}") + &"x".repeat(8 * KIB)
}

#[test]
fn across_loops_a_member_that_does_not_read_stalls_no_other() {
    for policy in [SlowMember::Disconnect, SlowMember::Skip] {
        let set = ChannelSet::with_policy(policy);
        let (group, mut clients) = room(&set);
        let deaf = clients.pop();
        run(async {
            for number in 0.. {
                let outcome = set.broadcast(numbered(number)).await;
                clients
                    .iter_mut()
                    .for_each(|client| assert!(client.line() == numbered(number)));
                if outcome.slow > 0 {
                    assert_eq!(counts(outcome), (3, 1));
                    break;
                }
            }
        });
        let staying = if policy == SlowMember::Skip { 4 } else { 3 };
        eventually("the set has the members that stay", || set.len() == staying);
        drop(deaf);
        stop(&group);
    }
}

#[test]
fn across_loops_waiting_loses_nothing_and_close_all_comes_last() {
    const MESSAGES: usize = 2500;
    let set = ChannelSet::with_policy(SlowMember::Wait);
    let (group, clients) = room(&set);
    let its_set = set.clone();
    let sender = thread::spawn(move || {
        run(async {
            for number in 0..MESSAGES {
                assert_eq!(counts(its_set.broadcast(numbered(number)).await), (4, 0));
            }
            its_set.close_all().await;
        })
    });
    thread::scope(|scope| {
        for mut client in clients {
            scope.spawn(move || {
                (0..MESSAGES).for_each(|number| assert!(client.line() == numbered(number)));
                assert_eq!(client.rest(), b"");
            });
        }
    });
    sender.join().unwrap();
    eventually("the members leave", || set.is_empty());
    stop(&group);
}

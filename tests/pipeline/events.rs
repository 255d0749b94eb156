//! User events, timers, and idle periods that change.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::{io, thread};

use loopgroup::pipeline::{
    ChannelHandle, Context, Ending, Handler, Idle, Next, TestChannel, TimerId, TryWriteError,
    UserEvent,
};
use loopgroup::time;

use crate::fixtures::*;
use crate::support::run;

/// Two recorders, `a` and `b`, and a closure that does what each line says.
fn obeying() -> (TestChannel, ChannelHandle<String>, Log) {
    let mut timers = HashMap::new();
    let (channel, handle, log) = start_with_handle(
        |stream, log| (lines(stream).handler(log.recorder("a"))).handler(log.recorder("b")),
        async move |line: String, ctx| {
            let (order, text) = line.split_once(' ').unwrap_or((&line, ""));
            let period = || secs(text.parse().unwrap());
            match order {
                "send" => ctx.send_event(text.to_owned())?,
                "timer" => _ = timers.insert(period(), ctx.set_timer(period(), text.to_owned())),
                "cancel" => {
                    ctx.write(ctx.cancel_timer(timers[&period()]).to_string())
                        .await?
                }
                "sleep" => time::sleep(period()).await,
                "reader" => ctx.set_idle_event(Idle::Reader, period()),
                "timeout" => ctx.set_idle_timeout(period()),
                _ => {}
            }
            Ok(())
        },
    );
    log.take();
    (channel, handle, log)
}

fn seen_by_a(log: &Log) -> Vec<String> {
    let own = |entry: String| Some(entry.strip_prefix("a ")?.to_owned());
    log.take().into_iter().filter_map(own).collect()
}

#[test]
fn an_event_passes_every_handler_before_the_next_message_unless_one_takes_it() {
    let (mut channel, _, log) = obeying();
    channel.push("send x\nsend a\n");
    let first = ["a read send x", "b read send x", "a event x", "b event x"];
    let second = ["a read send a", "b read send a", "a event a"];
    assert_eq!(log.take(), [&first[..], &second].concat());
}

#[test]
fn timers_come_in_the_order_of_their_times_and_a_cancelled_one_does_not() {
    let (mut channel, _, log) = obeying();
    channel.push("timer 3\ntimer 1\ntimer 2\ncancel 2\ncancel 2\n");
    log.take();
    channel.advance(secs(2));
    assert_eq!(seen_by_a(&log), ["event 1"]);
    channel.advance(secs(1));
    channel.push("cancel 3\n");
    assert_eq!(seen_by_a(&log), ["event 3", "read cancel 3"]);
    assert_eq!(channel.take(), "true\nfalse\nfalse\n");
}

#[test]
fn a_handler_that_waits_holds_events_back_and_they_keep_their_order() {
    let (mut channel, handle, log) = obeying();
    channel.push("timer 1\ntimer 3\nsleep 5\nnext\n");
    log.take();
    channel.advance(secs(2));
    handle.try_send_event("2".to_owned()).unwrap();
    channel.advance(secs(2));
    assert_eq!(seen_by_a(&log), [""; 0]);
    channel.advance(secs(1));
    assert_eq!(
        seen_by_a(&log),
        ["event 1", "event 2", "event 3", "read next"]
    );
}

#[test]
fn a_timer_that_is_due_can_still_be_cancelled() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).handler(log.recorder("a"));
        let wait_and_cancel = async |_, ctx: &Context<String>| {
            let timer = ctx.set_timer(secs(1), "late".to_owned());
            time::sleep(secs(2)).await;
            ctx.write(ctx.cancel_timer(timer).to_string()).await
        };
        pipeline.run(wait_and_cancel).await
    });
    channel.push("go\n");
    channel.advance(secs(3));
    assert_eq!(channel.take(), "true\n");
    assert_eq!(seen_by_a(&log), ["active", "read go"]);
}

#[test]
fn a_handles_events_are_bounded_and_none_is_lost() {
    let (mut channel, handle, log) = obeying();
    channel.push("sleep 1\n");
    let mut sent = 0;
    for _ in 0..4 {
        while handle.try_send_event(sent.to_string()).is_ok() {
            sent += 1;
        }
        channel.take();
    }
    assert_eq!(sent, 2048);
    assert!(handle.is_writable());
    let mut waiting = pin!(handle.send_event(sent.to_string()));
    assert!(poll_once(&mut waiting).is_none());
    log.take();
    channel.advance(secs(1));
    run(waiting).unwrap();
    channel.take();
    let expected: Vec<_> = (0..=sent).map(|n| format!("event {n}")).collect();
    assert_eq!(seen_by_a(&log), expected);
}

#[test]
fn events_do_not_wait_behind_writes_to_a_stalled_peer() {
    let (mut channel, handle, log) = obeying();
    channel.stall();
    handle.try_write("x".repeat(100 * KIB)).unwrap();
    channel.take();
    while handle.try_write("more").is_ok() {}
    handle.try_send_event("a".to_owned()).unwrap();
    channel.take();
    assert_eq!(log.take(), ["a event a"]);
}

/// Writes each event and its end, and sends an event that says `again` again.
struct Teller;

impl Handler<String, String> for Teller {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        next.send(line).await
    }

    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        ctx: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        match event.take::<String>() {
            Some(text) if text == "again" => ctx.send_event(text),
            Some(text) if text == "fail" => Err(io::ErrorKind::InvalidData.into()),
            Some(text) => next.send(text).await,
            None => ctx.write(format!("{:?}", event.timer())).await,
        }
    }

    async fn on_idle(
        &mut self,
        _: Idle,
        ctx: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        ctx.write_and_close("idle")
    }

    async fn on_end(
        &mut self,
        _: Ending,
        ctx: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        let refused = ctx.send_event(()).is_err();
        ctx.write(format!("end {refused}")).await
    }
}

#[test]
fn the_events_that_were_taken_come_before_the_end_and_later_ones_are_refused() {
    let (mut channel, handle, _) = start_with_handle(
        |stream, _| lines(stream).handler(Teller),
        async |line, ctx| {
            time::sleep(secs(u64::from(line == "slow"))).await;
            ctx.write(line).await
        },
    );
    channel.push("slow\n");
    channel.shutdown_gracefully();
    handle.try_send_event("last".to_owned()).unwrap();
    channel.stall();
    channel.advance(secs(1));
    let refusal = handle.try_send_event(7);
    assert!(matches!(refusal, Err(TryWriteError::Closed(7, _))));
    channel.resume();
    assert_eq!(channel.take(), "slow\nlast\nend true\n");
    assert_ended_well(&mut channel);
}

#[test]
fn an_events_error_goes_to_the_handlers() {
    let (mut channel, handle, _) =
        start_with_handle(|stream, _| lines(stream).handler(Teller), echo);
    handle.try_send_event("fail".to_owned()).unwrap();
    assert_eq!(failure(&mut channel).kind(), io::ErrorKind::InvalidData);
}

#[test]
fn a_timer_tells_its_id_and_keeps_neither_the_channel_nor_its_value() {
    let value = Arc::new(());
    let held = value.clone();
    let (mut channel, log) = start(async |stream, log| {
        let set = async move |_, ctx: &Context<String>| {
            let id: TimerId = ctx.set_timer(secs(1), ());
            log.push(format!("{:?}\n", Some(id)));
            ctx.set_timer(secs(9), (ctx.clone(), held.clone()));
            Ok(())
        };
        lines(stream).handler(Teller).run(set).await
    });
    channel.push("go\n");
    channel.advance(secs(1));
    assert_eq!(channel.take(), log.take()[0]);
    channel.push_eof();
    assert_ended_well(&mut channel);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn endless_events_hold_back_neither_input_nor_idleness() {
    let (group, server) = serve(1, async |channel| {
        let obey = async |line: String, ctx: &Context<String>| {
            match &*line {
                "again" => ctx.send_event(line.clone())?,
                "watch" => ctx.set_idle_event(Idle::Reader, secs(1) / 100),
                _ => {}
            }
            ctx.write(line).await
        };
        lines(channel).handler(Teller).run(obey).await
    });
    let mut client = Client::connect(server.local_addr());
    for line in ["again", "heard", "watch"] {
        assert_eq!(client.ask(line), line);
    }
    assert_eq!(client.rest(), b"idle\n");
    stop(&group);
}

#[test]
fn each_threads_events_arrive_in_its_order() {
    let (group, server) = serve(1, async |channel| {
        let pipeline = lines(channel).handler(Teller);
        for sender in 0..4 {
            let handle = pipeline.handle();
            thread::spawn(move || {
                for number in 0..5000 {
                    run(handle.send_event(format!("{sender} {number}"))).unwrap();
                }
            });
        }
        pipeline.run(echo).await
    });
    let (mut client, mut counts) = (Client::connect(server.local_addr()), [0; 4]);
    while counts != [5000; 4] {
        let line = client.line();
        let sender: usize = line[..1].parse().unwrap();
        assert_eq!(line[2..], counts[sender].to_string());
        counts[sender] += 1;
    }
    stop(&group);
}

#[test]
fn an_idle_period_can_be_set_changed_and_turned_off() {
    let (mut channel, _, log) = obeying();
    for (period, events_in_a_minute) in [(20, 3), (60, 1), (5, 12), (0, 0)] {
        channel.push(format!("reader {period}\n"));
        log.take();
        channel.advance(secs(60));
        assert_eq!(seen_by_a(&log), vec!["idle Reader"; events_in_a_minute]);
    }
}

#[test]
fn the_idle_timeout_can_be_set_changed_and_turned_off() {
    let (mut channel, ..) = obeying();
    channel.push("timeout 5\ntimeout 0\n");
    channel.advance(secs(60));
    channel.push("timeout 5\ntimeout 10\nsleep 60\n");
    channel.advance(secs(9));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    assert_eq!(failure(&mut channel).kind(), io::ErrorKind::TimedOut);
}

#[test]
fn timers_whose_destructors_panic_cost_nothing() {
    struct Faulty;

    impl Drop for Faulty {
        fn drop(&mut self) {
            panic!("as planned");
        }
    }

    let (mut channel, _) = start(async |stream, _| {
        let set = async |_, ctx: &Context<String>| {
            ctx.set_timer(secs(9), Faulty);
            Ok(())
        };
        lines(stream).run(set).await
    });
    channel.push("one\ntwo\n");
    channel.push_eof();
    assert_ended_well(&mut channel);
}

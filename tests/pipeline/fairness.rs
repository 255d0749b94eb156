//! Neither direction starves the other, nobody waits for more than they must, and waking is cheap.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use loopgroup::pipeline::{ChannelSet, Context, SlowMember, TestChannel};
use loopgroup::task::spawn_local;
use loopgroup::time;

use crate::fixtures::*;
use crate::metered::Metered;
use crate::spy::Spy;

/// Answers the first of `count` lines with `size` bytes. Returns how many of those had been written
/// when each line was handled.
fn written_at_each_line(count: usize, size: usize) -> Vec<usize> {
    let (mut channel, log) = start(async move |stream, log| {
        let (spy, mut reply) = (Spy::default(), Some("x".repeat(size - 1)));
        lines(spy.on(Metered::bytewise(stream)))
            .run(async |_, ctx| {
                log.push(spy.calls().bytes_written.to_string());
                match reply.take() {
                    Some(reply) => ctx.write(reply).await,
                    None => Ok(()),
                }
            })
            .await
    });
    channel.push("\n".repeat(count));
    assert_eq!(channel.take().len(), size);
    log.take().iter().map(|it| it.parse().unwrap()).collect()
}

#[test]
fn heavy_output_does_not_starve_input() {
    let written = written_at_each_line(2, 20_000);
    assert!(written[1] < 1000, "{} writes came first", written[1]);
}

#[test]
fn heavy_input_does_not_starve_output() {
    let written = written_at_each_line(5000, 500);
    assert_eq!(written[1000], 500);
}

#[test]
fn a_member_that_floods_and_never_reads_does_not_hold_up_a_set() {
    const FLOOD: usize = 50_000;
    for policy in [SlowMember::Disconnect, SlowMember::Skip] {
        let (mut channel, log) = start(async move |stream, log| {
            let (set, pipeline) = (ChannelSet::with_policy(policy), lines(stream));
            set.set_byte_limit(64 * KIB, String::len);
            set.insert(pipeline.handle());
            let handled = Rc::new(Cell::new(0));
            let so_far = handled.clone();
            let mut announce = Some(async move {
                while set.broadcast("news").await.slow == 0 {}
                log.push(so_far.get().to_string());
            });
            let count = async |_, _: &Context<String>| {
                announce.take().map(spawn_local);
                handled.update(|handled| handled + 1);
                Ok(())
            };
            pipeline.watermarks(0, 0).run(count).await
        });
        channel.stall();
        channel.push("\n".repeat(FLOOD));
        let handled: usize = log.take()[0].parse().unwrap();
        assert!(
            handled < FLOOD / 2,
            "{policy:?}: found slow after {handled} lines"
        );
    }
}

#[test]
fn a_flush_does_not_wait_for_what_others_queue_behind_it() {
    let (mut channel, log) = start(async |stream, log| {
        lines(Metered::new(stream))
            .run(async |_, ctx| {
                let feed = ctx.clone();
                spawn_local(async move { while feed.write("y".repeat(KIB)).await.is_ok() {} });
                ctx.write("x".repeat(3 * KIB - 1)).await?;
                ctx.flush().await?;
                log.push("flushed");
                Ok(())
            })
            .await
    });
    channel.push("\n");
    channel.advance(secs(2));
    assert!(log.take().is_empty());
    channel.advance(secs(1));
    assert_eq!(log.take(), ["flushed"]);
}

/// Has `WAITERS` tasks each `wait` once, on a channel that sends 1 KiB a second. They must all get
/// through, at a few polls each.
#[track_caller]
fn assert_waking_is_linear(wait: impl AsyncFn(Context<String>) -> io::Result<()> + 'static) {
    const WAITERS: usize = 10_000;
    let (polls, done) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
    let (wait, counters) = (Rc::new(wait), (polls.clone(), done.clone()));
    let spawn_waiters = async move |_, ctx: &Context<String>| {
        for _ in 0..WAITERS {
            let (wait, ctx, (polls, done)) = (wait.clone(), ctx.clone(), counters.clone());
            let mut waiting = Box::pin(async move {
                wait(ctx).await.unwrap();
                done.update(|done| done + 1);
            });
            spawn_local(std::future::poll_fn(move |cx| {
                polls.update(|polls| polls + 1);
                waiting.as_mut().poll(cx)
            }));
        }
        // Traffic, which concerns only some kinds of waiter.
        for _ in 0..100 {
            time::sleep(secs(1)).await;
            ctx.write("x").await?;
        }
        Ok(())
    };
    let mut channel = TestChannel::new(async |stream| {
        let pipeline = lines(Metered::new(stream)).watermarks(KIB / 2, KIB);
        pipeline.run(spawn_waiters).await
    })
    .unwrap();
    channel.push("\n");
    channel.advance(secs(2000));
    channel.push_eof();
    assert_eq!(done.get(), WAITERS);
    assert!(polls.get() <= 5 * WAITERS, "{} polls", polls.get());
}

#[test]
fn waking_many_writers_on_the_loop_costs_no_more_than_their_number() {
    assert_waking_is_linear(async |ctx| ctx.write("x".repeat(99)).await);
}

#[test]
fn waking_many_writers_through_handles_costs_no_more_than_their_number() {
    assert_waking_is_linear(async |ctx| ctx.handle().write("x".repeat(99)).await);
}

#[test]
fn waking_many_broadcasts_costs_no_more_than_their_number() {
    let set = ChannelSet::with_policy(SlowMember::Wait);
    assert_waking_is_linear(async move |ctx| {
        set.insert(ctx.handle());
        assert_eq!(set.broadcast("x".repeat(99)).await.queued, 1);
        Ok(())
    });
}

#[test]
fn waking_many_flushes_costs_no_more_than_their_number() {
    assert_waking_is_linear(async |ctx| {
        ctx.write("x".repeat(99)).await?;
        ctx.flush().await
    });
}

#[test]
fn traffic_does_not_wake_those_who_wait_for_the_close() {
    assert_waking_is_linear(async |ctx| {
        ctx.closing().await;
        Ok(())
    });
}

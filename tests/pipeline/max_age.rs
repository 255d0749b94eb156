//! A pipeline's maximum age.

use std::io;

use loopgroup::pipeline::{Context, Ending, Handler, Next, TestChannel};
use loopgroup::time;

use crate::fixtures::*;

struct Farewell;

impl Handler<String, String> for Farewell {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        time::sleep(secs(line.parse().unwrap())).await;
        next.send(line).await
    }

    async fn on_end(
        &mut self,
        ending: Ending,
        ctx: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        ctx.write(format!("{ending:?}")).await
    }
}

fn ageing(age: u64) -> TestChannel {
    let pipeline = move |stream| lines(stream).max_age(secs(age));
    start(async move |stream, _| pipeline(stream).handler(Farewell).run(echo).await).0
}

#[test]
fn at_its_age_a_pipeline_finishes_the_message_in_hand_and_closes_in_good_order() {
    for (input, expected) in [("", "MaxAge\n"), ("6\n6\n6\n", "6\n6\nMaxAge\n")] {
        let mut channel = ageing(10);
        channel.push(input);
        channel.advance(secs(9));
        assert!(!channel.is_closed());
        channel.advance(secs(3));
        assert_eq!(channel.take(), expected);
        assert_ended_well(&mut channel);
        assert_eq!(channel.info().event_loop().metrics().aged_out, 1);
    }
}

#[test]
fn a_channel_that_was_closing_already_has_not_aged_out() {
    let mut channel = ageing(10);
    channel.push("20\n");
    channel.shutdown_gracefully();
    channel.advance(secs(20));
    assert_eq!(channel.take(), "20\nShutdown\n");
    assert_eq!(channel.info().event_loop().metrics().aged_out, 0);
}

#[test]
fn channels_close_all_over_the_last_tenth_of_the_age() {
    let mut closed_by_quarter = [0; 4];
    for _ in 0..100 {
        let mut channel = ageing(400);
        channel.advance(secs(360));
        assert!(!channel.is_closed());
        let has_closed = |_: &_| {
            channel.advance(secs(10));
            channel.is_closed()
        };
        closed_by_quarter[(0..4).find(has_closed).unwrap()] += 1;
    }
    assert!(
        closed_by_quarter.iter().all(|count| *count > 2),
        "{closed_by_quarter:?}"
    );
}

//! Stages that are chosen at run time.

use std::io;

use loopgroup::codec::{ByteLinesCodec, LengthFieldCodec};
use loopgroup::pipeline::{
    BoxStages, ChannelHandle, Context, Idle, Optional, Pipeline, TestChannel, TestStream,
};

use crate::fixtures::*;

type Lines = Pipeline<TestStream, BoxStages<String, String>>;

/// All that the recorders hear in a life with a message, an event, an idle period and an error.
fn history((mut channel, handle, log): (TestChannel, ChannelHandle<String>, Log)) -> Vec<String> {
    channel.push("hello\n");
    handle.try_send_event("x".to_owned()).unwrap();
    channel.advance(secs(1));
    channel.push(b"\xff\n");
    assert_eq!(channel.take(), "hello\n");
    assert_eq!(failure(&mut channel).kind(), io::ErrorKind::InvalidData);
    log.take()
}

#[test]
fn boxed_and_optional_stages_hear_exactly_what_static_ones_do() {
    let base = |stream| lines(stream).idle_event(Idle::Reader, secs(1));
    let fixed = history(start_with_handle(
        move |stream, log| (base(stream).handler(log.recorder("a"))).handler(log.recorder("b")),
        echo,
    ));
    assert_eq!(fixed.len(), 12);
    let listed = history(start_with_handle(
        move |stream, log| {
            let add = |pipeline: Lines, name| pipeline.handler(log.recorder(name)).boxed();
            ["a", "b"].into_iter().fold(base(stream).boxed(), add)
        },
        echo,
    ));
    assert_eq!(listed, fixed);
    let optional = history(start_with_handle(
        move |stream, log| {
            (base(stream).handler(Optional(Some(log.recorder("a")))))
                .handler(Optional(None::<Recorder>))
                .outbound(Optional(None::<crate::batching::Batches>))
                .handler(Optional(Some(log.recorder("b"))))
        },
        echo,
    ));
    assert_eq!(optional, fixed);
}

#[test]
fn a_listed_stage_writes_through_only_those_before_it() {
    let (mut channel, _) = start(async |stream, _| {
        let mut pipeline: Lines = lines(stream).boxed();
        for depth in 0..3 {
            let mut seen = 0;
            pipeline = pipeline
                .handler_fn(async move |line, ctx, next| {
                    seen += 1;
                    ctx.write(format!("{depth}:{seen}")).await?;
                    next.send(line).await
                })
                .outbound_fn(|line: String, next| next.write(format!("({line})")))
                .boxed();
        }
        pipeline.run(echo).await
    });
    channel.push("x\ny\n");
    let expected = "0:1\n(1:1)\n((2:1))\n(((x)))\n0:2\n(1:2)\n((2:2))\n(((y)))\n";
    assert_eq!(channel.take(), expected);
}

#[test]
fn a_closure_may_drop_multiply_or_refuse_a_message() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .handler_fn(async |line, _, next| {
                for word in line.split_whitespace() {
                    next.send(word.parse::<u8>().map_err(io::Error::other)?)
                        .await?;
                }
                Ok(())
            })
            .run(async |number, ctx: &Context<String>| ctx.write((number + 1).to_string()).await)
            .await
    });
    channel.push("\n1 2\nx\n");
    assert_eq!(channel.take(), "2\n3\n");
    assert!(failure(&mut channel).to_string().contains("invalid digit"));
}

#[test]
fn the_codec_can_be_chosen_at_run_time() {
    for (is_text, frame) in [(true, "hi\n"), (false, "\x02hi")] {
        let (mut channel, _) = start(async move |stream, _| {
            let pipeline = Pipeline::new(stream);
            let pipeline = match is_text {
                true => pipeline.codec(ByteLinesCodec::new(80)).boxed(),
                false => pipeline.codec(LengthFieldCodec::new(80).width(1)).boxed(),
            };
            pipeline.run(async |it, ctx| ctx.write(it).await).await
        });
        channel.push(frame);
        assert_eq!(channel.take(), frame);
    }
}

#[test]
fn a_list_of_a_hundred_stages_runs() {
    let (mut channel, log) = start(async |stream, log| {
        let add = |pipeline: Lines, _| pipeline.handler(log.recorder("a")).boxed();
        (0..100).fold(lines(stream).boxed(), add).run(echo).await
    });
    channel.push("x\n");
    assert_eq!((channel.take(), log.take().len()), ("x\n".into(), 200));
}

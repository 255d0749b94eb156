//! Outbound stages that hold messages back, and hear of flush and close.

use std::io;
use std::pin::pin;

use futures::AsyncWriteExt;
use loopgroup::pipeline::{Context, Emitter, Optional, Outbound};
use loopgroup::{task, time};

use crate::fixtures::*;

/// Joins what is written together with its name, which is also its trailer.
pub(crate) struct Batches(&'static str, Vec<String>);

pub(crate) fn batches(name: &'static str) -> Batches {
    Batches(name, Vec::new())
}

impl Outbound<String> for Batches {
    type In = String;

    fn on_write(&mut self, word: String, _: &mut Emitter<'_, String>) -> io::Result<()> {
        self.1.push(word);
        Ok(())
    }

    /// A flush with nothing held would show as an empty line.
    fn on_flush(&mut self, next: &mut Emitter<'_, String>) -> io::Result<()> {
        next.write(std::mem::take(&mut self.1).join(self.0))
    }

    fn on_close(&mut self, next: &mut Emitter<'_, String>) -> io::Result<()> {
        next.write(self.0)
    }
}

#[test]
fn the_replies_to_one_read_are_one_batch_and_trailers_come_last_from_the_inside_out() {
    let (mut channel, _) = start(async |stream, _| {
        let outer = lines(stream).outbound(Box::new(batches("+"))).boxed();
        outer.outbound(Optional(Some(batches(",")))).run(echo).await
    });
    channel.push("a\nb\n");
    channel.push("c\n");
    assert_eq!(channel.take(), "a,b\nc\n");
    channel.push_eof();
    assert_eq!(channel.take(), ",\n+\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_batch_goes_out_at_a_flush_when_a_handler_waits_and_after_another_tasks_write() {
    let (mut channel, _) = start(async |stream, _| {
        let write = async |_, ctx: &Context<String>| {
            ctx.write("a").await?;
            ctx.write_and_flush("b").await?;
            ctx.write("c").await?;
            time::sleep(secs(1)).await;
            let ctx = ctx.clone();
            task::spawn_local(async move { ctx.write("d").await });
            Ok(())
        };
        lines(stream).outbound(batches(",")).run(write).await
    });
    channel.push("go\n");
    assert_eq!(channel.take(), "a,b\nc\n");
    channel.advance(secs(1));
    assert_eq!(channel.take(), "d\n");
}

#[test]
fn a_handles_flush_waits_for_what_a_stage_held_and_its_mail_comes_before_the_trailer() {
    let (mut channel, handle, _) =
        start_with_handle(|stream, _| lines(stream).outbound(batches(",")), echo);
    channel.stall();
    handle.try_write("a").unwrap();
    let mut flushed = pin!(handle.flush());
    assert!(poll_once(&mut flushed).is_none());
    let long = "x".repeat(100 * KIB);
    handle.try_write(&long).unwrap();
    channel.take();
    handle.write_and_close("b");
    channel.take();
    assert!(poll_once(&mut flushed).is_none());
    channel.resume();
    assert!(channel.take() == format!("a\n{long}\nb\n,\n"));
    poll_once(&mut flushed).unwrap().unwrap();
}

#[test]
fn a_trailer_precedes_the_next_protocol_but_follows_no_unfinished_reply() {
    for (order, expected) in [("fail", "a\n"), ("switch", "a\n,\nnext"), ("abort", "")] {
        let (mut channel, _) = start(async |stream, _| {
            let obey = async |line: String, ctx: &Context<String>| {
                ctx.write("a").await?;
                match &*line {
                    "switch" => ctx.switch_protocol(),
                    "abort" => ctx.abort(),
                    _ => return Err(io::ErrorKind::InvalidData.into()),
                }
                Ok(())
            };
            let switched = lines(stream).outbound(batches(",")).run_until_switch(obey);
            switched.await?.unwrap().write_all(b"next").await
        });
        channel.push(format!("{order}\n"));
        assert_eq!(channel.take(), expected);
        assert!(channel.is_closed());
    }
}

#[test]
fn an_error_at_a_flush_ends_the_connection_and_reaches_whoever_waits() {
    let (mut channel, handle, _) =
        start_with_handle(|stream, _| lines(stream).outbound(batches("\n")), echo);
    handle.try_write("a").unwrap();
    let mut written = pin!(handle.write_and_flush("b"));
    assert!(poll_once(&mut written).is_none());
    assert_eq!(failure(&mut channel).kind(), io::ErrorKind::InvalidInput);
    let error = poll_once(&mut written).unwrap().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::InvalidInput);
}

//! The buffers, which a pipeline swaps and moves under its codec.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use loopgroup::codec::{ByteLinesCodec, BytesCodec, Decoder, Encoder, LinesCodec, WriteBuf};
use loopgroup::pipeline::Pipeline;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::fixtures::*;

/// What the handlers have seen once all the pieces are in, with no EOF to help.
fn seen<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = Pipeline::new(stream).codec(LinesCodec::new(2000));
        pipeline
            .handler(log.recorder("a").taking_errors())
            .run(async |_, _| Ok(()))
            .await
    });
    pieces.into_iter().for_each(|piece| channel.push(piece));
    log.take()
}

#[test]
fn frames_and_errors_are_the_same_however_the_input_is_split() {
    let config = Config {
        cases: 64,
        failure_persistence: None,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::default()));
    let lengths = vec(
        prop_oneof![0..5usize, 1020..1030usize, 1995..2005usize],
        1..8,
    );
    let check = |(lengths, step): (Vec<usize>, usize)| {
        let lines = lengths
            .iter()
            .zip('a'..)
            .map(|(length, letter)| letter.to_string().repeat(*length) + "\r\n");
        let input = lines.collect::<String>().into_bytes();
        let whole = seen([&input[..]]);
        prop_assert_eq!(whole.len(), 1 + lengths.len());
        prop_assert_eq!(seen(input.chunks(step)), whole);
        Ok(())
    };
    runner
        .run(&(lengths, prop_oneof![1..20usize, 20..3000usize]), check)
        .unwrap();
}

#[test]
fn a_long_frame_that_arrives_a_byte_at_a_time_is_not_copied_for_each() {
    const SIZE: usize = 16 * KIB;

    /// Counts how often a frame of over 2 KiB has changed its address.
    struct Moves(Rc<Cell<usize>>, *const u8);

    impl Decoder for Moves {
        type Item = Bytes;

        fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
            let moved = std::mem::replace(&mut self.1, src.as_ptr()) != src.as_ptr();
            self.0
                .update(|moves| moves + usize::from(moved && src.len() > 2 * KIB));
            Ok((src.len() == SIZE).then(|| src.split().freeze()))
        }
    }

    let moves = Rc::new(Cell::new(0));
    let codec = (Moves(moves.clone(), std::ptr::null()), BytesCodec::new());
    let (mut channel, _) = start(async |stream, _| {
        Pipeline::new(stream)
            .codec(codec)
            .run(async |frame, ctx| ctx.write(frame).await)
            .await
    });
    pattern(SIZE).chunks(1).for_each(|byte| channel.push(byte));
    assert!(channel.take() == pattern(SIZE));
    assert!(moves.get() < 10, "it was moved {} times", moves.get());
}

/// Frames lines by splitting them off, as a user's decoder would, and logs whether each buffer that
/// it is shown, to read from or to write to, has 16 KiB or more.
struct Measuring(Log);

impl Decoder for Measuring {
    type Item = Bytes;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        self.0.push(format!("read {}", src.try_reclaim(16 * KIB)));
        let end = src.iter().position(|byte| *byte == b'\n');
        Ok(end.map(|end| src.split_to(end + 1).freeze()))
    }
}

impl Encoder for Measuring {
    type In = Bytes;

    fn encode(&mut self, bytes: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        self.0
            .push(format!("write {}", dst.tail().capacity() >= 16 * KIB));
        dst.put_slice(&bytes);
        Ok(())
    }
}

fn measuring_echo() -> (loopgroup::pipeline::TestChannel, Log) {
    start(async |stream, log| {
        let pipeline = Pipeline::new(stream).codec(Measuring(log));
        pipeline.run(async |line, ctx| ctx.write(line).await).await
    })
}

#[test]
fn an_unfinished_frame_and_a_small_read_get_buffers_of_their_own_size() {
    let (mut channel, log) = measuring_echo();
    channel.push("x".repeat(60 * KIB) + "\n" + &"y".repeat(1536));
    for small in ["y\n", "z\n"] {
        log.take();
        channel.push(small);
        assert_eq!(log.take()[0], "read false");
    }
}

#[test]
fn a_little_unsent_output_leaves_the_loops_buffer_to_others() {
    let ((mut busy, log), (mut stalled, _)) = (measuring_echo(), measuring_echo());
    busy.push("x".repeat(60 * KIB) + "\n");
    stalled.stall();
    stalled.push("a\n");
    stalled.push("b\n");
    log.take();
    busy.push("c\n");
    assert!(log.take().contains(&"write true".to_owned()));
    stalled.resume();
    assert_eq!(stalled.take(), "a\nb\n");
}

#[test]
fn a_small_frame_that_is_kept_holds_only_its_own_bytes() {
    let mut input = BytesMut::from(&*"small\n".repeat(10_000));
    let frame = ByteLinesCodec::new(80).decode(&mut input).unwrap().unwrap();
    assert_eq!(frame.try_into_mut().unwrap().capacity(), 5);
}

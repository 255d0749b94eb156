//! One codec inside another.

use std::io::{self, ErrorKind};

use bytes::{Bytes, BytesMut};
use futures::SinkExt;
use loopgroup::codec::{
    BytesCodec, Decoder, Encoder, LengthFieldCodec, LinesCodec, Stacked, WriteBuf,
};
use loopgroup::pipeline::{Context, Framed, Pipeline};
use proptest::prelude::*;

use crate::fixtures::*;

fn lengths() -> LengthFieldCodec {
    LengthFieldCodec::new(255).width(1)
}

fn lines_in_frames() -> Stacked<LengthFieldCodec, LinesCodec> {
    Stacked::new(lengths(), LinesCodec::new(80))
}

fn frame(body: &[u8]) -> Vec<u8> {
    [&[body.len() as u8], body].concat()
}

/// Holds its output until a flush, and ends it with a dot.
#[derive(Clone, Default)]
pub(crate) struct Holder(Vec<u8>);

impl Decoder for Holder {
    type Item = BytesMut;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        Ok((!src.is_empty()).then(|| src.split()))
    }
}

impl Encoder for Holder {
    type In = Bytes;

    fn encode(&mut self, bytes: Bytes, _: &mut WriteBuf) -> io::Result<()> {
        self.0.extend(bytes);
        Ok(())
    }

    fn encode_flush(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        dst.put_slice(&std::mem::take(&mut self.0));
        Ok(())
    }

    fn encode_eof(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        dst.put_slice(b".");
        Ok(())
    }
}

fn three() -> impl Decoder<Item = String> + Encoder<In = String> {
    let held = Stacked::new(lengths(), Box::new(Holder::default())).max_encoded_frame(255);
    Stacked::new(held, LinesCodec::new(80))
}

proptest! {
    #[test]
    fn the_messages_are_the_same_however_frames_and_reads_cut_them(
        lines in prop::collection::vec("[a-z]{0,60}", 0..20),
        frame_size in 1..200_usize,
        read_size in 1..300_usize,
    ) {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        let wire: Vec<_> = text.as_bytes().chunks(frame_size).flat_map(frame).collect();
        let (mut codec, mut input, mut decoded) = (three(), BytesMut::new(), Vec::new());
        for read in wire.chunks(read_size) {
            input.extend_from_slice(read);
            decoded.extend(std::iter::from_fn(|| codec.decode(&mut input).unwrap()));
        }
        prop_assert_eq!(codec.decode_eof(&mut input).unwrap(), None);
        prop_assert_eq!(decoded, lines);
    }
}

#[test]
fn a_flush_and_the_end_pass_outwards_through_every_encoder() {
    let (mut channel, _) =
        start(async |stream, _| Pipeline::new(stream).codec(three()).run(echo).await);
    channel.push(b"\x03a\nb\x01\n");
    assert_eq!(channel.take(), "\x04a\nb\n");
    channel.push_eof();
    assert_eq!(channel.take(), "\x01.");
    assert_ended_well(&mut channel);
}

#[test]
fn framed_flushes_and_ends_its_encoder_once() {
    let (mut channel, _) = start(async |stream, _| {
        let mut framed = Framed::new(stream, three());
        framed.feed("a".into()).await?;
        framed.send("b".into()).await?;
        framed.feed("c".into()).await?;
        framed.close().await?;
        framed.close().await
    });
    assert_eq!(channel.take(), "\x04a\nb\n\x02c\n\x01.");
    assert_ended_well(&mut channel);
}

#[test]
fn a_large_message_is_one_frame() {
    let (outer, mut output) = (LengthFieldCodec::new(MIB), WriteBuf::new());
    let mut codec = Stacked::new(outer.clone(), outer);
    let message = Bytes::from(pattern(100 * KIB));
    codec.encode(message.clone(), &mut output).unwrap();
    let mut wire = BytesMut::new();
    bytes::BufMut::put(&mut wire, output);
    assert_eq!(wire.len(), message.len() + 8);
    assert!(codec.decode(&mut wire).unwrap() == Some(message));
}

#[test]
fn bad_messages_in_one_frame_cost_only_themselves() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = Pipeline::new(stream).codec(lines_in_frames()).boxed();
        let tolerant = log.recorder("a").taking_errors();
        pipeline.handler(tolerant).run(echo).await
    });
    channel.push(frame(b"a\n\xff\n\xff\n\xff\nb\ncut"));
    channel.push_eof();
    assert_eq!(channel.take(), "\x02a\n\x02b\n");
    let errors = log.take().into_iter().filter(|it| it.contains("error"));
    let kinds = ["InvalidData", "InvalidData", "InvalidData", "UnexpectedEof"];
    assert!(errors.eq(kinds.map(|kind| format!("a error {kind}"))));
    assert_ended_well(&mut channel);
}

#[test]
fn an_inner_decoder_that_finds_nothing_is_stopped_at_the_limit() {
    let (mut channel, _) = start(async |stream, log| {
        let codec = Stacked::new(lengths(), LinesCodec::new(MIB)).max_unread(1000);
        let tolerant = log.recorder("a").taking_errors();
        let pipeline = Pipeline::new(stream).codec(codec).handler(tolerant);
        pipeline.run(echo).await
    });
    channel.push(frame(&[b'x'; 250]).repeat(4));
    assert!(!channel.is_closed());
    channel.push(frame(b"x"));
    assert!(channel.is_closed());
}

#[test]
fn a_switch_that_would_lose_input_fails() {
    for (body, error) in [("go\n", None), ("go\nlost", Some(ErrorKind::InvalidData))] {
        let (mut channel, _) = start(async |stream, _| {
            let switch = async |_, ctx: &Context<String>| {
                ctx.switch_protocol();
                Ok(())
            };
            let pipeline = Pipeline::new(stream).codec(lines_in_frames());
            let switched = pipeline.run_until_switch(switch).await?;
            assert_eq!(switched.unwrap().unread(), b"next");
            Ok(())
        });
        channel.push([frame(body.as_bytes()), b"next".into()].concat());
        assert_eq!(channel.result().unwrap().err().map(|it| it.kind()), error);
    }
}

#[test]
fn the_pipelines_own_limit_counts_what_an_inner_decoder_holds() {
    let (mut channel, _) = start(async |stream, _| {
        let codec = Stacked::new(lengths(), LinesCodec::new(MIB));
        Pipeline::new(stream)
            .max_unread(400)
            .codec(codec)
            .run(echo)
            .await
    });
    channel.push(frame(&[b'x'; 250]).repeat(2));
    assert!(failure(&mut channel).to_string().contains("in 500 bytes"));
}

#[test]
fn a_message_is_never_joined_across_a_lost_frame() {
    let (mut channel, _) = start(async |stream, log| {
        let codec = Stacked::new(LengthFieldCodec::new(5).width(1), LinesCodec::new(80));
        let tolerant = log.recorder("a").taking_errors();
        Pipeline::new(stream)
            .codec(codec)
            .handler(tolerant)
            .run(echo)
            .await
    });
    channel.push(
        ["too long\n", "ok\n", "1", "too long\n", "2\n"]
            .map(|it| frame(it.as_bytes()))
            .concat(),
    );
    assert_eq!(channel.take(), "\x03ok\n");
    assert!(channel.is_closed());
}

#[test]
fn a_long_flush_is_cut_into_frames() {
    let (mut channel, _) = start(async |stream, _| {
        let held = Stacked::new(lengths(), Holder::default()).max_encoded_frame(4);
        Pipeline::new(stream)
            .codec(Stacked::new(held, LinesCodec::new(80)))
            .run(echo)
            .await
    });
    channel.push(frame(b"abc\ndefgh\n"));
    assert_eq!(channel.take(), "\x04abc\n\x04defg\x02h\n");
}

const WITH_EMPTY_FRAMES: &[u8] = b"\x00\x01a\x00\x00\x01b\x00";
const WITH_EMPTY_MESSAGES: [&str; 6] = ["", "a", "", "", "b", ""];

/// Codecs whose messages are the frames of [`lengths`], through every kind of wrapper.
fn whole_frames() -> impl Decoder<Item = Bytes> + Encoder<In = Bytes> {
    let inner = Stacked::new(BytesCodec::new(), (BytesCodec::new(), BytesCodec::new()));
    Stacked::new(Stacked::new(lengths(), BytesCodec::new()), Box::new(inner))
}

#[test]
fn an_empty_frame_is_decoded_as_an_empty_message() {
    let (mut codec, mut input) = (whole_frames(), BytesMut::from(WITH_EMPTY_FRAMES));
    let messages = std::iter::from_fn(|| codec.decode_eof(&mut input).unwrap());
    assert_eq!(Vec::from_iter(messages), WITH_EMPTY_MESSAGES);
}

#[test]
fn an_empty_message_is_encoded_as_an_empty_frame_and_a_flush_is_not() {
    let (mut codec, mut output) = (whole_frames(), WriteBuf::new());
    for message in WITH_EMPTY_MESSAGES {
        codec.encode(message.into(), &mut output).unwrap();
        codec.encode_flush(&mut output).unwrap();
    }
    codec.encode_eof(&mut output).unwrap();
    let mut wire = BytesMut::new();
    bytes::BufMut::put(&mut wire, output);
    assert_eq!(wire, WITH_EMPTY_FRAMES);
}

#[test]
fn an_empty_frame_means_nothing_to_a_decoder_that_finds_its_own_boundaries() {
    let (mut channel, _) = start(async |stream, _| {
        Pipeline::new(stream)
            .codec(lines_in_frames())
            .run(echo)
            .await
    });
    channel.push(b"\x00\x01a\x00\x01\n\x00");
    assert_eq!(channel.take(), "\x02a\n");
}

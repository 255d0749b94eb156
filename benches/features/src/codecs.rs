//! Each codec with no I/O, for each frame.
//!
//! tokio-util has no codec for a fixed length, and none that stacks. Those are written here as its users
//! would write them.

use std::fmt::Debug;
use std::hint::black_box;
use std::io;

use bytes::{Buf, Bytes, BytesMut};
use loopgroup::codec::{
    ByteLinesCodec, BytesCodec, Decoder, DelimiterCodec, Encoder, FixedLengthCodec,
    LengthFieldCodec, LinesCodec, Stacked, WriteBuf,
};
use tokio_util::codec::{self as theirs, AnyDelimiterCodec, LengthDelimitedCodec};

use crate::Row;
use crate::lap::{Lap, Stopwatch};

const MAX: usize = 1 << 20;
/// About how many bytes one read brings, or one write takes.
const BATCH: usize = 16 * 1024;

/// Two rows for each codec. Both sides decode what loopgroup's encoder has made.
macro_rules! rows {
    ($($name:literal: $frame:ident, |$size:ident| $ours:expr, $theirs:expr, $per_read:expr;)*) => {&[$(
        row(concat!($name, ", decode"), [
            |$size, times| {
                let mut codec = $ours;
                decode(&wire($ours, $frame($size), $per_read)?, $size, times, |src| codec.decode(src))
            },
            |$size, times| {
                let mut codec = $theirs;
                let wire = wire($ours, $frame($size), $per_read)?;
                decode(&wire, $size, times, |src| theirs::Decoder::decode(&mut codec, src))
            },
        ]),
        row(concat!($name, ", encode"), [
            |$size, times| {
                let (mut codec, wire) = ($ours, wire($ours, $frame($size), frames_in_batch($size))?);
                let discard = |dst: &mut WriteBuf| dst.advance(dst.len());
                encode(&wire, $frame($size), times, discard, |frame, dst| codec.encode(frame, dst))
            },
            |$size, times| {
                let (mut codec, wire) = ($theirs, wire($ours, $frame($size), frames_in_batch($size))?);
                encode(&wire, $frame($size), times, BytesMut::clear, |frame, dst| {
                    theirs::Encoder::encode(&mut codec, frame, dst)
                })
            },
        ]),
    )*]};
}

pub const ROWS: &[Row] = rows! {
    "`LinesCodec`": text, |size| LinesCodec::new(MAX), theirs::LinesCodec::new_with_max_length(MAX), frames_in_batch(size);
    "`ByteLinesCodec`": binary, |size| ByteLinesCodec::new(MAX), Delimited::by(b'\n'), frames_in_batch(size);
    "`DelimiterCodec`": binary, |size| DelimiterCodec::new("\0", MAX), Delimited::by(0), frames_in_batch(size);
    "`LengthFieldCodec`": binary, |size| LengthFieldCodec::new(MAX), LengthDelimitedCodec::new(), frames_in_batch(size);
    "`FixedLengthCodec`": binary, |size| FixedLengthCodec::new(size), Fixed(size), frames_in_batch(size);
    "`BytesCodec`": binary, |size| BytesCodec::new(), theirs::BytesCodec::new(), 1;
    "`Stacked`": text, |size| Stacked::new(LengthFieldCodec::new(MAX), LinesCodec::new(MAX)), LinesInFrames::default(), frames_in_batch(size);
};

const fn row(name: &'static str, sides: [crate::Side; 2]) -> Row {
    Row {
        name,
        unit: "B",
        sizes: [32, 8000],
        sides,
    }
}

fn frames_in_batch(size: usize) -> usize {
    BATCH / size
}

fn text(size: usize) -> String {
    "m".repeat(size)
}

/// Its clones count no references, which would be most of what is timed.
fn binary(size: usize) -> Bytes {
    static FILLER: [u8; BATCH] = [b'm'; BATCH];
    Bytes::from_static(&FILLER[..size])
}

/// Some equal frames, encoded.
struct Wire {
    bytes: Bytes,
    frames: usize,
}

fn wire<E: Encoder<In: Clone>>(mut encoder: E, frame: E::In, frames: usize) -> io::Result<Wire> {
    let mut output = WriteBuf::new();
    (0..frames).try_for_each(|_| encoder.encode(frame.clone(), &mut output))?;
    let bytes = output.copy_to_bytes(output.len());
    Ok(Wire { bytes, frames })
}

fn decode<T: AsRef<[u8]>, E: Debug>(
    wire: &Wire,
    size: usize,
    times: usize,
    mut next: impl FnMut(&mut BytesMut) -> Result<Option<T>, E>,
) -> io::Result<Lap> {
    let (mut input, mut decoded, watch) =
        (BytesMut::with_capacity(2 * BATCH), 0, Stopwatch::start());
    for _ in 0..times {
        input.extend_from_slice(&wire.bytes);
        while let Some(frame) = next(&mut input).expect("the input is well formed") {
            assert_eq!(black_box(frame.as_ref()).len(), size);
            decoded += 1;
        }
    }
    assert_eq!(decoded, times * wire.frames);
    Ok(watch.stop(decoded))
}

fn encode<T: Clone, B: Buf + Default, E: Debug>(
    wire: &Wire,
    frame: T,
    times: usize,
    discard: impl Fn(&mut B),
    mut put: impl FnMut(T, &mut B) -> Result<(), E>,
) -> io::Result<Lap> {
    let (mut output, watch) = (B::default(), Stopwatch::start());
    for _ in 0..times {
        discard(black_box(&mut output));
        for _ in 0..wire.frames {
            put(black_box(&frame).clone(), &mut output).expect("the frame is allowed");
        }
    }
    let lap = watch.stop(times * wire.frames);
    assert_eq!(output.copy_to_bytes(output.remaining()), wire.bytes);
    Ok(lap)
}

/// `AnyDelimiterCodec` encodes only text, so bytes are encoded here as it would encode that.
struct Delimited(AnyDelimiterCodec, u8);

impl Delimited {
    fn by(delimiter: u8) -> Self {
        Self(
            AnyDelimiterCodec::new_with_max_length(vec![delimiter], vec![delimiter], MAX),
            delimiter,
        )
    }
}

impl theirs::Decoder for Delimited {
    type Item = Bytes;
    type Error = theirs::AnyDelimiterCodecError;

    fn decode(&mut self, src: &mut BytesMut) -> Result<Option<Bytes>, Self::Error> {
        self.0.decode(src)
    }
}

impl theirs::Encoder<Bytes> for Delimited {
    type Error = io::Error;

    fn encode(&mut self, frame: Bytes, dst: &mut BytesMut) -> io::Result<()> {
        dst.extend_from_slice(&frame);
        dst.extend_from_slice(&[self.1]);
        Ok(())
    }
}

struct Fixed(usize);

impl theirs::Decoder for Fixed {
    type Item = BytesMut;
    type Error = io::Error;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        Ok((src.len() >= self.0).then(|| src.split_to(self.0)))
    }
}

impl theirs::Encoder<Bytes> for Fixed {
    type Error = io::Error;

    fn encode(&mut self, frame: Bytes, dst: &mut BytesMut) -> io::Result<()> {
        assert_eq!(frame.len(), self.0);
        dst.extend_from_slice(&frame);
        Ok(())
    }
}

#[derive(Default)]
struct LinesInFrames {
    frames: LengthDelimitedCodec,
    lines: theirs::LinesCodec,
    between: BytesMut,
}

impl theirs::Decoder for LinesInFrames {
    type Item = String;
    type Error = theirs::LinesCodecError;

    fn decode(&mut self, src: &mut BytesMut) -> Result<Option<String>, Self::Error> {
        loop {
            if let Some(line) = self.lines.decode(&mut self.between)? {
                return Ok(Some(line));
            }
            let Some(frame) = self.frames.decode(src)? else {
                return Ok(None);
            };
            self.between.extend_from_slice(&frame);
        }
    }
}

impl theirs::Encoder<String> for LinesInFrames {
    type Error = theirs::LinesCodecError;

    fn encode(&mut self, line: String, dst: &mut BytesMut) -> Result<(), Self::Error> {
        self.lines.encode(line, &mut self.between)?;
        Ok(self.frames.encode(self.between.split().freeze(), dst)?)
    }
}

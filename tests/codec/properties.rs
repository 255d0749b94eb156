//! Split invariance and round trips. Alphabets are tiny so that boundaries are common.

use std::ops::Range;

use bytes::Bytes;
use loopgroup::codec::{
    ByteLinesCodec, DelimiterCodec, FixedLengthCodec, LengthFieldCodec, LinesCodec,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::driver::{Event, decode_split};
use crate::{encode, frame, too_long, truncated};

fn bytes_of(alphabet: &'static [u8], len: Range<usize>) -> impl Strategy<Value = Vec<u8>> {
    vec(select(alphabet), len)
}

fn reads() -> impl Strategy<Value = Vec<u8>> {
    vec(0..10_u8, 0..16)
}

/// What whole frames must decode to.
fn limited(frames: &[impl AsRef<[u8]>], max: usize) -> Vec<Event> {
    let event = |bytes: &[u8]| {
        if bytes.len() > max {
            too_long(max as u64 + 1, max)
        } else {
            frame(bytes)
        }
    };
    frames.iter().map(AsRef::as_ref).map(event).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn lines_ignore_splits(
        input in bytes_of(b"aa\r\n\xC3\xA9", 0..60), max in 0..8_usize, reads in reads(),
    ) {
        decode_split(&LinesCodec::new(max), &input, &reads, max + 1);
        decode_split(&ByteLinesCodec::new(max), &input, &reads, max + 1);
    }

    #[test]
    fn lines_agree_with_std(input in "([aé\r]{0,6}\n){0,8}", max in 0..8_usize, reads in reads()) {
        let events = decode_split(&LinesCodec::new(max), input.as_bytes(), &reads, max + 1);
        prop_assert_eq!(events, limited(&input.lines().collect::<Vec<_>>(), max));
    }

    #[test]
    fn lines_with_an_unterminated_last_one_agree_with_std(
        input in "[aé\r\n]{0,30}", max in 0..8_usize, reads in reads(),
    ) {
        let expected = limited(&input.lines().collect::<Vec<_>>(), max);
        let text = LinesCodec::new(max).allow_unterminated();
        prop_assert_eq!(&decode_split(&text, input.as_bytes(), &reads, max + 1), &expected);
        let bytes = ByteLinesCodec::new(max).allow_unterminated();
        prop_assert_eq!(decode_split(&bytes, input.as_bytes(), &reads, max + 1), expected);
    }

    #[test]
    fn lines_round_trip(lines in vec("[aé\r]{0,4}", 0..8), reads in reads()) {
        let mut codec = LinesCodec::new(8);
        let wire: Vec<u8> = lines.iter().flat_map(|line| encode(&mut codec, line).unwrap()).collect();
        prop_assert_eq!(decode_split(&codec, &wire, &reads, 9), limited(&lines, 8));
    }

    #[test]
    fn delimited_frames_agree_with_std_however_split(
        input in "[ab]{0,60}", delimiter in "[ab]{1,4}", max in 0..8_usize, reads in reads(),
    ) {
        let codec = DelimiterCodec::new(&delimiter, max);
        let events = decode_split(&codec, input.as_bytes(), &reads, max + delimiter.len() - 1);

        let mut frames: Vec<_> = input.split(&delimiter).collect();
        let rest = frames.pop().unwrap();
        let mut expected = limited(&frames, max);
        let could_fit = |end: usize| rest.get(end..).is_some_and(|tail| delimiter.starts_with(tail));
        if !(0..=max).any(could_fit) {
            expected.extend(limited(&[rest], max));
        }
        if !rest.is_empty() {
            expected.push(truncated(rest.len() as u64));
        }
        prop_assert_eq!(events, expected);
    }

    #[test]
    fn a_delimited_frame_is_encoded_exactly_when_it_would_round_trip(
        item in "[ab]{0,6}", delimiter in "[ab]{1,4}",
    ) {
        let wire = format!("{item}{delimiter}");
        let intact = wire.find(&delimiter) == Some(item.len());
        let encoded = encode(&mut DelimiterCodec::new(delimiter, 8), item);
        prop_assert_eq!(encoded.ok(), intact.then(|| Bytes::from(wire)));
    }

    #[test]
    fn fixed_frames_agree_with_std_however_split(
        input in vec(any::<u8>(), 0..60), size in 1..8_usize, reads in reads(),
    ) {
        let event = |chunk: &[u8]| {
            if chunk.len() == size { frame(chunk) } else { truncated(chunk.len() as u64) }
        };
        let events = decode_split(&FixedLengthCodec::new(size), &input, &reads, size - 1);
        prop_assert_eq!(events, input.chunks(size).map(event).collect::<Vec<_>>());
    }

    #[test]
    fn length_fields_ignore_splits(
        input in bytes_of(&[0, 0, 0, 0, 1, 2, 3, 9], 0..80),
        (offset, width, strip) in (0..3_usize, 1..4_usize, 0..7_usize),
        adjustment in -2..3,
        max in 0..8_usize,
        reads in reads(),
    ) {
        let codec = LengthFieldCodec::new(max).offset(offset).width(width);
        let codec = codec.strip(strip).adjustment(adjustment);
        decode_split(&codec, &input, &reads, (max + strip).max(offset + width) - 1);
    }

    #[test]
    fn length_fields_round_trip(
        bodies in vec(vec(any::<u8>(), 3..20), 0..6),
        prefix in vec(any::<u8>(), 0..3),
        width in 1..=8_usize,
        little_endian: bool,
        adjustment in -8..=3,
        reads in reads(),
    ) {
        let codec = LengthFieldCodec::new(20).offset(prefix.len()).width(width).adjustment(adjustment);
        let mut codec = if little_endian { codec.little_endian() } else { codec };
        let wire: Vec<u8> = bodies
            .iter()
            .flat_map(|body| encode(&mut codec, [&prefix[..], body].concat()).unwrap())
            .collect();
        prop_assert_eq!(decode_split(&codec, &wire, &reads, 30), limited(&bodies, 20));
    }
}

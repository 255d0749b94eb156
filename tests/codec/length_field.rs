//! Frames with a length field.

use bytes::{Buf, Bytes, BytesMut};
use loopgroup::codec::{Decoder, Encoder, FrameError, LengthFieldCodec, WriteBuf};

use crate::driver::Driver;
use crate::{encode, frame, too_long, truncated};

fn codec(max: usize) -> LengthFieldCodec {
    LengthFieldCodec::new(max)
}

#[test]
fn the_documented_layouts_hold() {
    for (mut codec, wire, decoded, encoded_from) in [
        (codec(8), "\0\0\0\x02hi", "hi", "hi"),
        (codec(8).width(2).little_endian(), "\x02\0hi", "hi", "hi"),
        (codec(8).width(2).adjustment(-2), "\0\x04hi", "hi", "hi"),
        (codec(8).width(1).adjustment(1), "\x02Thi", "Thi", "Thi"),
        (
            codec(8).offset(1).width(1).strip(0),
            "T\x02hi",
            "T\x02hi",
            "Thi",
        ),
    ] {
        assert_eq!(encode(&mut codec, encoded_from), frame(wire));
        assert_eq!(Driver::new(codec).feed(wire), [frame(decoded)]);
    }
}

#[test]
fn the_frame_after_a_long_one_comes_in_the_same_read() {
    let mut frames = Driver::new(codec(4).width(1).strip(1));
    assert_eq!(frames.feed("\x06abcdef\x01x"), [too_long(6, 4), frame("x")]);
}

#[test]
fn the_limit_counts_the_bytes_that_are_delivered() {
    assert_eq!(Driver::new(codec(2).width(1)).feed("\x02hi"), [frame("hi")]);
    assert_eq!(
        Driver::new(codec(2).width(1).strip(0)).feed("\x02hi"),
        [too_long(3, 2)]
    );
}

#[test]
fn a_huge_length_is_reported_from_the_header_and_nothing_is_buffered() {
    for (length, adjustment) in [(1 << 63, 0), (u64::MAX, 0), (u64::MAX, i32::MAX)] {
        let mut frames = Driver::new(codec(1024).width(8).adjustment(adjustment));
        assert_eq!(frames.feed(length.to_be_bytes()), [too_long(length, 1024)]);
        assert!(frames.unread.capacity() <= 8);
        assert_eq!(frames.feed([0; 5000]), []);
        assert_eq!(frames.unread, "");
        assert_eq!(frames.finish(), [truncated(5008)]);
    }
}

#[test]
fn a_huge_length_within_the_limit_reserves_nothing() {
    let mut frames = Driver::new(codec(usize::MAX).width(8));
    assert_eq!(frames.feed((usize::MAX as u64).to_be_bytes()), []);
    assert_eq!(frames.unread.capacity(), 8);
}

#[test]
fn a_frame_shorter_than_the_strip_is_skipped() {
    let mut frames = Driver::new(codec(8).width(1).strip(3));
    let error = FrameError::TooShort {
        size: 2,
        minimum: 3,
    };
    assert_eq!(frames.feed("\x01a\x03abc"), [Err(error), frame("c")]);
}

#[test]
fn a_negative_body_fails_for_good_without_consuming() {
    let mut codec = codec(8).width(2).adjustment(-2);
    let mut src = BytesMut::from("\0\x01\0\x03x");
    for _ in 0..2 {
        let error = codec.decode(&mut src).unwrap_err();
        assert_eq!(
            error.to_string(),
            "length field of 1 is outside the range 2..=65535"
        );
        assert_eq!(src.len(), 5);
    }
}

#[test]
fn eof_in_the_header_or_the_body_is_an_error() {
    let wire = b"\0\0\0\x02hi";
    for received in 1..wire.len() {
        let mut frames = Driver::new(codec(8));
        assert_eq!(frames.feed(&wire[..received]), []);
        assert_eq!(frames.finish(), [truncated(received as u64)]);
    }
}

#[test]
fn a_frame_arriving_a_byte_at_a_time_is_never_moved_or_consumed() {
    let mut codec = codec(10_000);
    let wire = encode(&mut codec, vec![7; 10_000]).unwrap();
    let mut src = BytesMut::with_capacity(wire.len());
    let start = src.as_ptr();
    for (arrived, byte) in wire.chunks(1).enumerate() {
        assert_eq!(codec.decode(&mut src).unwrap(), None);
        assert_eq!((src.as_ptr(), src.len()), (start, arrived));
        src.extend_from_slice(byte);
    }
    let body = codec.decode(&mut src).unwrap().unwrap();
    assert_eq!((body.as_ptr(), body.len()), (start.wrapping_add(4), 10_000));
}

#[test]
fn the_encoder_refuses_what_the_layout_cannot_carry() {
    let out_of_range = |length| {
        Err(FrameError::LengthOutOfRange {
            length,
            minimum: 0,
            maximum: 255,
        })
    };
    let too_short = |size, minimum| Err(FrameError::TooShort { size, minimum });
    assert_eq!(encode(&mut codec(2), "abc"), too_long(3, 2));
    assert_eq!(
        encode(&mut codec(999).width(1), vec![0; 256]),
        out_of_range(256)
    );
    assert_eq!(
        encode(&mut codec(8).width(1).adjustment(2), "a"),
        out_of_range(-1)
    );
    assert_eq!(encode(&mut codec(8).offset(2), "a"), too_short(1, 2));
    assert_eq!(encode(&mut codec(8).strip(6), "a"), too_short(5, 6));
}

#[test]
fn a_large_body_is_encoded_without_a_copy() {
    let body = Bytes::from(vec![0; 100_000]);
    let mut dst = WriteBuf::new();
    codec(100_000).encode(body.clone(), &mut dst).unwrap();
    assert_eq!(dst.get_u32(), 100_000);
    assert_eq!(dst.chunk().as_ptr(), body.as_ptr());
}

#[test]
#[should_panic(expected = "width is 0, but must be in 1..=8")]
fn a_width_of_zero_panics() {
    let _ = codec(8).width(0);
}

#[test]
#[should_panic(expected = "width is 9, but must be in 1..=8")]
fn a_width_over_eight_panics() {
    let _ = codec(8).width(9);
}

#[test]
#[should_panic(expected = "offset is 65536, but must be at most 65535")]
fn a_huge_offset_panics() {
    let _ = codec(8).offset(65_536);
}

#[test]
#[should_panic(expected = "strip is 65536, but must be at most 65535")]
fn a_huge_strip_panics() {
    let _ = codec(8).strip(65_536);
}

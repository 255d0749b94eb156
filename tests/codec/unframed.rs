//! Codecs that put no mark in the stream: fixed length and pass-through.

use loopgroup::codec::{BytesCodec, FixedLengthCodec, FrameError};

use crate::driver::Driver;
use crate::{encode, frame, truncated};

#[test]
fn fixed_frames_span_reads_and_a_short_last_one_is_an_error() {
    let mut frames = Driver::new(FixedLengthCodec::new(3));
    assert_eq!(frames.feed("ab"), []);
    assert_eq!(frames.feed("cdefgh"), ["abc", "def"].map(frame));
    assert_eq!(frames.finish(), [truncated(2)]);
}

#[test]
fn only_frames_of_the_fixed_size_are_encoded() {
    let mut codec = FixedLengthCodec::new(3);
    assert_eq!(encode(&mut codec, "abc"), frame("abc"));
    for wrong in ["ab", "abcd"] {
        let error = FrameError::WrongSize {
            size: wrong.len(),
            expected: 3,
        };
        assert_eq!(encode(&mut codec, wrong), Err(error));
    }
}

#[test]
#[should_panic(expected = "the frame size is 0")]
fn a_fixed_size_of_zero_panics() {
    FixedLengthCodec::new(0);
}

#[test]
fn bytes_pass_through_as_they_arrive() {
    let mut bytes = Driver::new(BytesCodec::new());
    assert_eq!(bytes.feed(""), []);
    assert_eq!(bytes.feed("a\nb"), [frame("a\nb")]);
    assert_eq!(bytes.finish(), []);
    assert_eq!(encode(&mut BytesCodec::new(), "a\nb"), frame("a\nb"));
}

#[test]
fn a_read_over_the_maximum_passes_through_in_pieces() {
    let mut bytes = Driver::new(BytesCodec::new().max_frame(2));
    assert_eq!(bytes.feed("abcde"), ["ab", "cd", "e"].map(frame));
}

#[test]
#[should_panic(expected = "the maximum frame size is 0")]
fn a_maximum_of_zero_panics() {
    let _ = BytesCodec::new().max_frame(0);
}

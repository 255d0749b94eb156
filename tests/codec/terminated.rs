//! Lines and delimiters.

use bytes::Buf;
use loopgroup::codec::{
    ByteLinesCodec, Decoder, DelimiterCodec, Encoder, FrameError, LinesCodec, WriteBuf,
};

use crate::driver::{Driver, Event};
use crate::{encode, frame, too_long, truncated};

fn splits_at(offset: usize) -> Event {
    Err(FrameError::ContainsDelimiter { offset })
}

#[test]
fn lines_end_at_lf_or_crlf_but_not_at_cr() {
    let mut lines = Driver::new(LinesCodec::new(8));
    assert_eq!(
        lines.feed("a\nb\r\n\n\r\nc\rd\r\r\n"),
        ["a", "b", "", "", "c\rd\r"].map(frame)
    );
    assert_eq!(lines.finish(), []);
}

#[test]
fn a_line_at_the_limit_may_have_its_crlf_split() {
    let mut lines = Driver::new(LinesCodec::new(3));
    assert_eq!(lines.feed("abc\r"), []);
    assert_eq!(lines.feed("\nx\n"), ["abc", "x"].map(frame));
}

#[test]
fn a_long_line_is_reported_once_at_its_first_excess_byte_and_not_buffered() {
    let mut lines = Driver::new(LinesCodec::new(3));
    assert_eq!(lines.feed("abc"), []);
    assert_eq!(lines.feed("d"), [too_long(4, 3)]);
    assert_eq!(lines.feed([b'e'; 10_000]), []);
    assert_eq!(lines.unread, "");
    assert_eq!(lines.feed("\nx\n"), [frame("x")]);
}

#[test]
fn the_limit_may_be_zero_or_the_largest_usize() {
    assert_eq!(
        Driver::new(LinesCodec::new(0)).feed("\r\na\n"),
        [frame(""), too_long(1, 0)]
    );
    assert_eq!(
        Driver::new(LinesCodec::new(usize::MAX)).feed("a\nb"),
        [frame("a")]
    );
}

#[test]
fn invalid_utf8_fails_only_its_own_line_of_text() {
    let input = b"ab\xFF\n\xC3\xA9\n";
    let invalid = Err(FrameError::InvalidUtf8 { size: 3, offset: 2 });
    assert_eq!(
        Driver::new(LinesCodec::new(8)).feed(input),
        [invalid, frame("é")]
    );
    assert_eq!(
        Driver::new(ByteLinesCodec::new(8)).feed(input),
        [frame(b"ab\xFF"), frame("é")]
    );
}

#[test]
fn an_unterminated_last_line_is_an_error_that_says_so() {
    let mut codec = LinesCodec::new(8);
    let mut src = "a\nbcd".into();
    assert_eq!(codec.decode_eof(&mut src).unwrap().unwrap(), "a");
    let error = codec.decode_eof(&mut src).unwrap_err();
    assert_eq!(
        error.to_string(),
        "input ended in mid-frame, after 3 bytes of the frame"
    );
    assert_eq!(codec.decode_eof(&mut src).unwrap(), None);
}

#[test]
fn an_unterminated_last_line_can_be_allowed() {
    let cases: [(&str, &[Event]); 6] = [
        ("a\nbcd", &[frame("bcd")]),
        ("a\n", &[]),
        ("", &[]),
        ("ab\r", &[frame("ab\r")]),
        // Only the end of the input shows that this CR belongs to the line.
        ("abc\r", &[too_long(4, 3)]),
        // This one was reported when its fourth byte came.
        ("abcd\r", &[]),
    ];
    for (input, at_eof) in cases {
        let mut text = Driver::new(LinesCodec::new(3).allow_unterminated());
        let mut bytes = Driver::new(ByteLinesCodec::new(3).allow_unterminated());
        assert_eq!(text.feed(input), bytes.feed(input));
        assert_eq!(text.finish(), at_eof, "{input:?}");
        assert_eq!(bytes.finish(), at_eof, "{input:?}");
        assert_eq!(text.feed("x\n"), [frame("x")], "after {input:?}");
    }
}

#[test]
fn an_allowed_last_line_must_still_be_utf8() {
    let mut lines = Driver::new(LinesCodec::new(8).allow_unterminated());
    assert_eq!(lines.feed(b"ab\xC3"), []);
    let invalid = Err(FrameError::InvalidUtf8 { size: 3, offset: 2 });
    assert_eq!(lines.finish(), [invalid]);
}

#[test]
fn eof_inside_a_skipped_frame_is_an_error_too() {
    let mut frames = Driver::new(DelimiterCodec::new("##", 3));
    assert_eq!(frames.feed("abcdef#"), [too_long(4, 3)]);
    assert_eq!(frames.finish(), [truncated(7)]);
}

#[test]
fn the_bytes_after_a_line_are_left_for_the_next_codec() {
    let mut src = b"HELLO\r\n\x00\xFF\n\x01"[..].into();
    assert_eq!(
        LinesCodec::new(8).decode(&mut src).unwrap().unwrap(),
        "HELLO"
    );
    assert_eq!(src, b"\x00\xFF\n\x01"[..]);
}

#[test]
fn a_line_cannot_smuggle_another() {
    assert_eq!(encode(&mut LinesCodec::new(8), "a\nb"), splits_at(1));
    assert_eq!(encode(&mut LinesCodec::new(8), "ab\n"), splits_at(2));
    assert_eq!(encode(&mut ByteLinesCodec::new(8), "a\nb"), splits_at(1));
    assert_eq!(encode(&mut LinesCodec::new(8).crlf(), "a\nb"), splits_at(1));
    assert_eq!(encode(&mut LinesCodec::new(8).crlf(), "a\rb"), splits_at(1));
}

#[test]
fn encoded_lines_get_an_ending_that_keeps_them_intact() {
    assert_eq!(encode(&mut LinesCodec::new(8), "a"), frame("a\n"));
    assert_eq!(encode(&mut LinesCodec::new(8), "a\r"), frame("a\r\r\n"));
    assert_eq!(encode(&mut LinesCodec::new(8).crlf(), "a"), frame("a\r\n"));
}

#[test]
fn a_reply_may_be_longer_than_the_limit_on_requests() {
    assert_eq!(encode(&mut LinesCodec::new(1), "abc"), frame("abc\n"));
    assert_eq!(
        encode(&mut DelimiterCodec::new(";", 1), "abc"),
        frame("abc;")
    );
}

#[test]
fn a_large_line_is_encoded_without_a_copy() {
    let line = "a".repeat(100_000);
    let address = line.as_ptr();
    let mut dst = WriteBuf::new();
    LinesCodec::new(8).encode(line, &mut dst).unwrap();
    assert_eq!((dst.chunk().as_ptr(), dst.len()), (address, 100_001));
}

#[test]
fn a_split_delimiter_ends_a_skipped_frame() {
    let mut frames = Driver::new(DelimiterCodec::new("##", 3));
    assert_eq!(frames.feed("abcdef#"), [too_long(4, 3)]);
    assert_eq!(frames.feed("#x##y##"), ["x", "y"].map(frame));
}

#[test]
fn a_frame_is_too_long_as_soon_as_no_delimiter_can_save_it() {
    let mut frames = Driver::new(DelimiterCodec::new("<end>", 3));
    assert_eq!(frames.feed("abc<en"), []);
    assert_eq!(frames.feed("d>abc<"), [frame("abc")]);
    assert_eq!(frames.feed("x"), [too_long(4, 3)]);
}

#[test]
fn a_frame_cannot_contain_or_run_into_its_delimiter() {
    let mut codec = DelimiterCodec::new("##", 8);
    assert_eq!(encode(&mut codec, "a##b"), splits_at(1));
    assert_eq!(encode(&mut codec, "ab#"), splits_at(2));
    assert_eq!(encode(&mut codec, "#a"), frame("#a##"));
    assert_eq!(
        encode(&mut DelimiterCodec::new("#!", 8), "a#"),
        frame("a##!")
    );
}

#[test]
#[should_panic(expected = "the delimiter is empty")]
fn an_empty_delimiter_panics() {
    DelimiterCodec::new("", 8);
}

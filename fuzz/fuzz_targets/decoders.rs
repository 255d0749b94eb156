//! Checks that no decoder panics, buffers past its limit, or depends on how its input is split.
//!
//! ```text
//! RUSTC_BOOTSTRAP=1 cargo fuzz run --sanitizer none decoders -- -max_total_time=180 -max_len=512
//! ```
//!
//! An input is 8 bytes of settings, 8 sizes of reads, and then the stream.

#![no_main]

#[path = "../../tests/codec/driver.rs"]
mod driver;

use libfuzzer_sys::fuzz_target;
use loopgroup::codec::{
    ByteLinesCodec, BytesCodec, DelimiterCodec, FixedLengthCodec, LengthFieldCodec, LinesCodec,
};

use driver::{Driver, decode_split};

fuzz_target!(|data: &[u8]| {
    if let Some((settings, rest)) = data.split_first_chunk()
        && let Some((reads, input)) = rest.split_at_checked(8)
    {
        check(*settings, reads, input);
    }
});

fn check([codec, max, settings @ ..]: [u8; 8], reads: &[u8], input: &[u8]) {
    let max = if max == u8::MAX {
        usize::MAX
    } else {
        max.into()
    };
    let max_and = |extra: usize| max.saturating_add(extra);
    let events = match codec % 6 {
        0 => decode_split(&LinesCodec::new(max), input, reads, max_and(1)),
        1 => decode_split(&ByteLinesCodec::new(max), input, reads, max_and(1)),
        2 => {
            let delimiter = &settings[1..=1 + usize::from(settings[0] % 5)];
            let codec = DelimiterCodec::new(delimiter, max);
            decode_split(&codec, input, reads, max_and(delimiter.len() - 1))
        }
        3 => {
            let (codec, header) = length_field(max, settings);
            decode_split(&codec, input, reads, max_and(header))
        }
        4 if max > 0 => decode_split(&FixedLengthCodec::new(max), input, reads, max - 1),
        5 if max > 0 => {
            // Its frames follow the reads, so only their concatenation is invariant.
            let mut driver = Driver::new(BytesCodec::new().max_frame(max));
            for read in input.chunks(usize::from(reads[0]) + 1) {
                driver.feed(read);
                assert!(driver.unread.is_empty());
            }
            assert_eq!(driver.finish(), []);
            assert!(driver.events.iter().flatten().flatten().eq(input));
            driver.events
        }
        _ => return,
    };
    assert!(events.iter().flatten().all(|frame| frame.len() <= max));
}

/// Returns the codec, and how many bytes it may buffer beyond `max`.
fn length_field(max: usize, settings: [u8; 6]) -> (LengthFieldCodec, usize) {
    let [offset, width, adjustment, strip, order, _] = settings;
    let (offset, width) = (usize::from(offset % 8), usize::from(width % 8) + 1);
    let adjustment = match adjustment.cast_signed() {
        i8::MIN => i32::MIN,
        i8::MAX => i32::MAX,
        small => small.into(),
    };
    let mut codec = LengthFieldCodec::new(max)
        .offset(offset)
        .width(width)
        .adjustment(adjustment);
    if order % 2 == 1 {
        codec = codec.little_endian();
    }
    match usize::from(strip) {
        strip @ ..32 => (codec.strip(strip), strip.max(offset + width)),
        _ => (codec, offset + width),
    }
}

//! Checks that a record of a restart's handover, if it decodes, encodes to the same bytes.

#![no_main]

#[expect(dead_code)]
#[path = "../../src/sys/handover/format.rs"]
mod format;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    if let Some(fields) = format::decode(body) {
        assert_eq!(&format::encode(&fields)[format::LENGTH_SIZE..], body);
    }
});

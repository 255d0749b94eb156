use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    PutSlice(usize),
    PutBytes(usize),
    PutInTail(usize),
    Advance(usize),
    AdvanceOneChunk,
    DropLast(usize),
    Clear,
    Lend,
    TakeStorage,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || {
        prop_oneof![
            0..4_usize,
            COPY_LIMIT - 2..COPY_LIMIT + 2,
            0..3 * COPY_LIMIT
        ]
    };
    prop_oneof![
        3 => size().prop_map(Step::PutSlice),
        6 => size().prop_map(Step::PutBytes),
        2 => size().prop_map(Step::PutInTail),
        3 => size().prop_map(Step::Advance),
        2 => Just(Step::AdvanceOneChunk),
        3 => size().prop_map(Step::DropLast),
        1 => Just(Step::Clear),
        1 => Just(Step::Lend),
        1 => Just(Step::TakeStorage),
    ]
}

fn slices(buf: &WriteBuf, room: usize) -> Vec<Vec<u8>> {
    let mut slices = vec![IoSlice::new(&[]); room];
    let filled = buf.chunks_vectored(&mut slices);
    slices[..filled]
        .iter()
        .map(|slice| slice.to_vec())
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn behaves_as_a_vec_of_bytes(steps in prop::collection::vec(step(), 0..40)) {
        let mut buf = WriteBuf::new();
        let mut model = Vec::new();
        // A prime period, so that bytes out of place do not line up again.
        let mut source = (0..251).cycle();
        let mut append = |model: &mut Vec<u8>, size| {
            let bytes: Bytes = source.by_ref().take(size).collect();
            model.extend_from_slice(&bytes);
            bytes
        };
        for step in steps {
            match step {
                Step::PutSlice(size) => buf.put_slice(&append(&mut model, size)),
                Step::PutBytes(size) => buf.put_shared(append(&mut model, size)),
                Step::PutInTail(size) => buf.tail().extend_from_slice(&append(&mut model, size)),
                Step::Advance(count) => buf.advance(model.drain(..count.min(model.len())).len()),
                Step::AdvanceOneChunk => buf.advance(model.drain(..buf.chunk().len()).len()),
                Step::DropLast(count) => {
                    model.truncate(model.len().saturating_sub(count));
                    buf.truncate(model.len());
                }
                Step::Clear => {
                    model.clear();
                    buf.truncate(0);
                }
                Step::Lend => buf.lend(BytesMut::from("stale")),
                Step::TakeStorage => prop_assert!(buf.take_storage().is_empty()),
            }
            let all = slices(&buf, 100);
            prop_assert!(all.concat() == model);
            prop_assert!(all.iter().all(|slice| !slice.is_empty()));
            prop_assert!(slices(&buf, 2) == all[..all.len().min(2)]);
            prop_assert_eq!(buf.chunk(), all.first().map_or(&[][..], Vec::as_slice));
            prop_assert_eq!((buf.len(), buf.is_empty()), (model.len(), model.is_empty()));
        }
    }
}

#[test]
fn small_writes_are_gathered_and_large_ones_are_not_copied() {
    let large = Bytes::from(vec![7; COPY_LIMIT]);
    let mut buf = WriteBuf::new();
    buf.put_slice(b"a");
    buf.put_shared(large.slice(1..));
    assert!(buf.queue.is_none());
    buf.put_shared(large.clone());

    assert_eq!(slices(&buf, 8).len(), 2);
    buf.advance(COPY_LIMIT);
    assert_eq!(buf.chunk().as_ptr(), large.as_ptr());
}

#[test]
fn lent_storage_comes_back_whole_and_leaves_no_heap_memory() {
    for large in [0, COPY_LIMIT] {
        let mut buf = WriteBuf::new();
        buf.lend(BytesMut::with_capacity(1024));
        buf.put_slice(b"header");
        buf.put_shared(vec![0; large].into());
        buf.put_slice(b"trailer");
        buf.advance(buf.len() - 1);
        assert_eq!(buf.take_storage().capacity(), 1024);
        assert_eq!(buf.chunk(), b"r");
        buf.advance(1);

        assert_eq!(buf.take_storage().capacity(), 0);
        assert!(buf.queue.is_none());
        assert_eq!(buf.tail.capacity(), 0);
    }
}

#[test]
#[should_panic(expected = "cannot advance by 3 bytes in a buffer of 2")]
fn advancing_past_the_end_panics() {
    let mut buf = WriteBuf::new();
    buf.put_slice(b"ab");
    buf.advance(3);
}

#[test]
fn is_five_words() {
    assert!(size_of::<WriteBuf>() <= 5 * size_of::<usize>());
}

//! The built-in codecs, through their public API.

mod driver;
mod length_field;
mod properties;
mod terminated;
mod unframed;

use std::io::ErrorKind;

use bytes::{Buf, Bytes};
use loopgroup::codec::{Encoder, FrameError, WriteBuf};

use driver::Event;

fn frame(bytes: impl AsRef<[u8]>) -> Event {
    Ok(Bytes::copy_from_slice(bytes.as_ref()))
}

fn too_long(size: u64, limit: usize) -> Event {
    Err(FrameError::TooLong { size, limit })
}

fn truncated(received: u64) -> Event {
    Err(FrameError::Truncated { received })
}

/// Encodes one frame, and checks that a refusal writes nothing.
fn encode<E: Encoder>(encoder: &mut E, item: impl Into<E::In>) -> Event {
    let mut dst = WriteBuf::new();
    match encoder.encode(item.into(), &mut dst) {
        Ok(()) => Ok(dst.copy_to_bytes(dst.len())),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(dst.is_empty());
            Err(FrameError::of(&error).unwrap().clone())
        }
    }
}

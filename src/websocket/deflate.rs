//! permessage-deflate (RFC 7692) with no context takeover: agreeing on it, and one message in or out.

use std::cell::RefCell;

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

/// What a client offers, and a server answers.
pub(super) const TERMS: &str =
    "permessage-deflate; server_no_context_takeover; client_no_context_takeover";
/// The end of a flush, which the protocol leaves out.
const TAIL: [u8; 4] = [0, 0, 0xFF, 0xFF];
/// Resetting the compressor would cost more than such a message can gain.
const SMALLEST_COMPRESSED: usize = 128;

thread_local! {
    /// By the bits of their window.
    static COMPRESSORS: RefCell<[Option<Compress>; 16]> = const { RefCell::new([const { None }; 16]) };
    static INFLATER: RefCell<Decompress> = RefCell::new(Decompress::new(false));
}

/// The parameters of one offer or answer.
#[derive(Default)]
pub(super) struct Terms {
    pub(super) server_forgets: bool,
    pub(super) server_bits: Option<u8>,
    pub(super) client_bits: Option<u8>,
}

impl Terms {
    /// Gives `None` for another extension, or for a parameter that is unknown, repeated or out of range.
    pub(super) fn parse(extension: &str) -> Option<Self> {
        let mut parts = extension.split(';').map(str::trim);
        parts
            .next()
            .filter(|name| name.eq_ignore_ascii_case("permessage-deflate"))?;
        let (mut terms, mut seen) = (Self::default(), Vec::new());
        for part in parts {
            let (name, value) = part
                .split_once('=')
                .map_or((part, None), |(name, value)| (name.trim(), Some(value)));
            let bits = |value: &str| {
                (8..=15).find(|bits: &u8| bits.to_string() == value.trim().trim_matches('"'))
            };
            match (name, value) {
                _ if seen.contains(&name) => return None,
                ("server_no_context_takeover", None) => terms.server_forgets = true,
                ("client_no_context_takeover" | "client_max_window_bits", None) => {}
                ("server_max_window_bits", Some(value)) => terms.server_bits = Some(bits(value)?),
                ("client_max_window_bits", Some(value)) => terms.client_bits = Some(bits(value)?),
                _ => return None,
            }
            seen.push(name);
        }
        Some(terms)
    }
}

/// Gives `None` if the message is better sent as it is. zlib has no window of 8 bits.
pub(super) fn compress(message: &[u8], window_bits: u8) -> Option<Vec<u8>> {
    if message.len() < SMALLEST_COMPRESSED || window_bits <= 8 {
        return None;
    }
    let mut output = Vec::with_capacity(message.len());
    COMPRESSORS.with_borrow_mut(|all| {
        let new = || Compress::new_with_window_bits(Compression::fast(), false, window_bits);
        let compressor = all[usize::from(window_bits)].get_or_insert_with(new);
        compressor.reset();
        compressor
            .compress_vec(message, &mut output, FlushCompress::Sync)
            .ok()
    })?;
    // Only a flush that has ended leaves room.
    let has_shrunk = output.len() < message.len();
    output.truncate(output.len().saturating_sub(TAIL.len()));
    has_shrunk.then_some(output)
}

/// Stops once the message is longer than `limit`. Gives `None` if the data is damaged.
pub(super) fn inflate(mut data: Vec<u8>, limit: usize) -> Option<Vec<u8>> {
    data.extend(TAIL);
    INFLATER.with_borrow_mut(|inflater| {
        inflater.reset(false);
        let mut message = Vec::new();
        while message.len() == message.capacity() && message.len() <= limit {
            message.reserve_exact(
                message
                    .len()
                    .max(2 * data.len())
                    .min(limit - message.len() + 1),
            );
            let rest = &data[inflater.total_in() as usize..];
            if inflater
                .decompress_vec(rest, &mut message, FlushDecompress::Sync)
                .ok()?
                == Status::StreamEnd
            {
                // Only an empty block may follow a final one, since the rest would be lost.
                let unread = data.len() - inflater.total_in() as usize;
                return (unread <= 1 + TAIL.len()).then_some(message);
            }
        }
        Some(message)
    })
}

//! permessage-deflate (RFC 7692) with no context takeover: agreeing on it, and one message in or out.

use std::cell::RefCell;

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

/// What a client offers, and a server answers.
pub(super) const EXTENSION: &str =
    "permessage-deflate; server_no_context_takeover; client_no_context_takeover";
/// The bits of the largest window, which applies unless the peer asks for a smaller one.
pub(super) const FULL_WINDOW: u8 = 15;
/// The end of a flush, which the protocol leaves out.
const TAIL: [u8; 4] = [0, 0, 0xFF, 0xFF];
/// For a smaller message, resetting the compressor would cost more than it can gain.
const SMALLEST_COMPRESSED: usize = 128;

thread_local! {
    /// The loop's compressors, indexed by the bits of their window.
    static COMPRESSORS: RefCell<[Option<Compress>; 16]> = const { RefCell::new([const { None }; 16]) };
    static INFLATER: RefCell<Decompress> = RefCell::new(Decompress::new(false));
}

/// The parameters of one offer or answer.
#[derive(Default)]
pub(super) struct DeflateParams {
    pub(super) server_no_context_takeover: bool,
    pub(super) server_bits: Option<u8>,
    pub(super) client_bits: Option<u8>,
}

impl DeflateParams {
    /// Gives `None` for another extension, or for a parameter that is unknown, repeated or out of range.
    pub(super) fn parse(extension: &str) -> Option<Self> {
        let mut parts = extension.split(';').map(str::trim);
        if !parts.next()?.eq_ignore_ascii_case("permessage-deflate") {
            return None;
        }
        let (mut params, mut seen) = (Self::default(), Vec::new());
        for part in parts {
            let mut sides = part.splitn(2, '=').map(str::trim);
            let (name, value) = (sides.next()?, sides.next().map(|it| it.trim_matches('"')));
            let bits = |value: &str| (8..=15).find(|bits: &u8| bits.to_string() == value);
            match (name, value) {
                _ if seen.contains(&name) => return None,
                ("server_no_context_takeover", None) => params.server_no_context_takeover = true,
                ("client_no_context_takeover" | "client_max_window_bits", None) => {}
                ("server_max_window_bits", Some(value)) => params.server_bits = Some(bits(value)?),
                ("client_max_window_bits", Some(value)) => params.client_bits = Some(bits(value)?),
                _ => return None,
            }
            seen.push(name);
        }
        Some(params)
    }
}

/// Gives `None` if the message is better sent as it is. zlib has no window of 8 bits.
pub(super) fn compress(message: &[u8], window_bits: u8) -> Option<Vec<u8>> {
    if message.len() < SMALLEST_COMPRESSED || window_bits <= 8 {
        return None;
    }
    let mut output = Vec::with_capacity(message.len());
    COMPRESSORS
        .with_borrow_mut(|all| {
            let new = || Compress::new_with_window_bits(Compression::fast(), false, window_bits);
            let compressor = all[usize::from(window_bits)].get_or_insert_with(new);
            compressor.reset();
            compressor.compress_vec(message, &mut output, FlushCompress::Sync)
        })
        .ok()?;
    // The output has only the message's capacity. If it fills that, the flush may not have ended.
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
            let growth = message.len().max(2 * data.len());
            message.reserve_exact(growth.min(limit - message.len() + 1));
            let rest = &data[inflater.total_in() as usize..];
            let status = inflater.decompress_vec(rest, &mut message, FlushDecompress::Sync);
            if status.ok()? == Status::StreamEnd {
                // Only an empty block may follow a final one, since the rest would be lost.
                let unread = data.len() - inflater.total_in() as usize;
                return (unread <= 1 + TAIL.len()).then_some(message);
            }
        }
        Some(message)
    })
}

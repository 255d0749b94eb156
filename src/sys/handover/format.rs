//! The bytes that pass between two processes at a restart. No release may change this framing.
//!
//! ```text
//! stream = MAGIC record*        (the new process's answers have no MAGIC)
//! record = piece(field*)
//! field  = piece(any bytes)
//! piece  = length: 8 bytes, least significant first; then that many bytes
//! ```

pub(crate) const MAGIC: &[u8] = b"loopgroup handover\n";
pub(crate) const LENGTH_SIZE: usize = 8;

/// One record, with its length.
pub(crate) fn encode(fields: &[&[u8]]) -> Vec<u8> {
    let len: usize = fields.iter().map(|field| LENGTH_SIZE + field.len()).sum();
    let mut record = Vec::with_capacity(LENGTH_SIZE + len);
    record.extend((len as u64).to_le_bytes());
    for field in fields {
        record.extend((field.len() as u64).to_le_bytes());
        record.extend_from_slice(field);
    }
    record
}

/// The fields of what follows a record's length, unless the last is cut short.
pub(crate) fn decode(mut body: &[u8]) -> Option<Vec<&[u8]>> {
    let mut fields = Vec::new();
    while !body.is_empty() {
        let (len, rest) = body.split_first_chunk::<LENGTH_SIZE>()?;
        let (field, rest) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
        fields.push(field);
        body = rest;
    }
    Some(fields)
}

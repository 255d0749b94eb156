//! What goes over a connection: one byte of flags, then lines of text or HTTPS requests, which are echoed.

/// The flag that asks for a pipeline, which echoes whole lines. A raw channel echoes any byte.
pub const PIPELINE: u8 = 1;
/// The flag that announces a reset. On any other connection an error is a failure.
pub const WILL_RESET: u8 = 2;
/// The flag that asks for HTTP/1.1 over TLS. Each response has its request's body.
pub const HTTPS: u8 = 4;
/// The flag that announces silence in the middle of a body, which the server is then quick to give up.
pub const WILL_VANISH: u8 = 8;
/// The line that makes a handler panic.
pub const POISON: &[u8] = b"!\n";
/// The length of a line, with its end.
pub const LINE: u64 = 97;
/// Socket buffers are kept small, so that a slow reader soon holds the server up.
pub const SOCKET_BUFFER: usize = 32 * 1024;

/// The text differs by connection and by offset, so a lost, repeated or strayed byte shows.
pub fn byte_at(connection: u64, offset: u64) -> u8 {
    if offset % LINE == LINE - 1 {
        return b'\n';
    }
    let mixed = (connection << 32 | offset).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    b'0' + (mixed >> 58) as u8
}

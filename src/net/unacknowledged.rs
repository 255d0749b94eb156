//! How much of what was written to a TCP socket its peer has yet to acknowledge.

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no crate has a safe wrapper for SIOCOUTQ")]
pub(super) fn of(socket: &mio::net::TcpStream) -> Option<usize> {
    use rustix::ioctl::{Getter, Opcode, ioctl};

    /// tcp(7) gives `TIOCOUTQ` as its synonym.
    const SIOCOUTQ: Opcode = nix::libc::TIOCOUTQ as Opcode;
    // SAFETY: on a TCP socket this request writes one `int` and has no other effect, as tcp(7)
    // says, and the getter gives it room for one. The borrow keeps the descriptor open.
    let bytes = unsafe { ioctl(socket, Getter::<SIOCOUTQ, std::ffi::c_int>::new()) };
    bytes.ok()?.try_into().ok()
}

#[cfg(not(target_os = "linux"))]
pub(super) fn of(_: &mio::net::TcpStream) -> Option<usize> {
    None
}

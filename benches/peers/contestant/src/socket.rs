//! The cheapest way to read and write a socket, for the floor and for the load.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;

use rustix::net::{RecvFlags, SendFlags};

/// Reads by a bare system call, without the C library's bookkeeping for thread cancellation.
#[inline]
pub fn read(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(socket, buffer, RecvFlags::empty())?.0)
}

/// Writes by a bare system call.
#[inline]
pub fn write(socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, bytes, SendFlags::NOSIGNAL)?)
}

/// A buffer to read into, longer than the largest message.
///
/// It starts in the middle of a page. malloc puts a block this large 16 bytes into one, where the
/// kernel's copy into it is several times slower on some AMD processors.
#[derive(Default)]
pub struct Buffer(Box<Pages>);

#[repr(align(4096))]
struct Pages([u8; HALF_PAGE + Buffer::LENGTH]);

const HALF_PAGE: usize = 2048;

impl Buffer {
    /// Bytes in every buffer.
    pub const LENGTH: usize = 128 * 1024;
}

impl Default for Pages {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.0[HALF_PAGE..]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0.0[HALF_PAGE..]
    }
}

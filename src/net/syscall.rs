//! Reading and writing a stream socket.
//!
//! With epoll these are bare system calls, which skip the C library's bookkeeping for thread
//! cancellation: about 100 instructions for each echo. Other selectors need mio to see the call.

pub(super) use system::{read, write};

#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod system {
    use std::io;
    use std::os::fd::AsFd;

    use rustix::net::{RecvFlags, SendFlags, recv, send};

    #[inline]
    pub(in crate::net) fn read(socket: impl AsFd, buf: &mut [u8]) -> io::Result<usize> {
        Ok(recv(socket, buf, RecvFlags::empty())?.0)
    }

    #[inline]
    pub(in crate::net) fn write(socket: impl AsFd, buf: &[u8]) -> io::Result<usize> {
        Ok(send(socket, buf, SendFlags::NOSIGNAL)?)
    }
}

#[cfg(not(all(target_os = "linux", not(mio_unsupported_force_poll_poll))))]
mod system {
    use std::io::{self, Read, Write};

    pub(in crate::net) fn read(mut socket: impl Read, buf: &mut [u8]) -> io::Result<usize> {
        socket.read(buf)
    }

    pub(in crate::net) fn write(mut socket: impl Write, buf: &[u8]) -> io::Result<usize> {
        socket.write(buf)
    }
}

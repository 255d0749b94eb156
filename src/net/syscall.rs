//! Reading and writing a stream socket.
//!
//! With epoll these are bare system calls, which skip the C library's bookkeeping for thread
//! cancellation: about 100 instructions for each echo. Other selectors need mio to see the call.

pub(super) use system::{read, write, write_vectored};

#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod system {
    use std::io::{self, IoSlice};
    use std::os::fd::AsFd;

    use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags, recv, send, sendmsg};

    /// The kernel refuses more.
    const MOST_SLICES: usize = 1024;
    /// Up to this size, joining slices here costs less than having the kernel walk them.
    const JOINED: usize = 512;

    #[inline]
    pub(in crate::net) fn read(socket: impl AsFd, buf: &mut [u8]) -> io::Result<usize> {
        Ok(recv(socket, buf, RecvFlags::empty())?.0)
    }

    #[inline]
    pub(in crate::net) fn write(socket: impl AsFd, buf: &[u8]) -> io::Result<usize> {
        Ok(send(socket, buf, SendFlags::NOSIGNAL)?)
    }

    /// Not writev(2), which takes a detour through the file layer and can raise `SIGPIPE`.
    pub(in crate::net) fn write_vectored(
        socket: impl AsFd,
        bufs: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let bufs = &bufs[..bufs.len().min(MOST_SLICES)];
        if bufs.iter().map(|buf| buf.len()).sum::<usize>() > JOINED {
            return Ok(sendmsg(
                socket,
                bufs,
                &mut SendAncillaryBuffer::default(),
                SendFlags::NOSIGNAL,
            )?);
        }
        let mut joined = [0; JOINED];
        let len = io::Write::write_vectored(&mut &mut joined[..], bufs)?;
        write(socket, &joined[..len])
    }
}

#[cfg(not(all(target_os = "linux", not(mio_unsupported_force_poll_poll))))]
mod system {
    use std::io::{self, IoSlice, Read, Write};

    pub(in crate::net) fn read(mut socket: impl Read, buf: &mut [u8]) -> io::Result<usize> {
        socket.read(buf)
    }

    pub(in crate::net) fn write(mut socket: impl Write, buf: &[u8]) -> io::Result<usize> {
        socket.write(buf)
    }

    pub(in crate::net) fn write_vectored(
        mut socket: impl Write,
        bufs: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        socket.write_vectored(bufs)
    }
}

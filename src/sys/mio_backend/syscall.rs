//! The system calls that accept connections and move bytes. None of them raises `SIGPIPE`.

use std::io::{self, IoSliceMut, Read};
use std::net::{Shutdown, SocketAddr, TcpStream};
#[cfg(unix)]
pub(crate) use std::os::fd::AsFd as AsOsSocket;
#[cfg(windows)]
pub(crate) use std::os::windows::io::AsSocket as AsOsSocket;

pub(in crate::sys) use system::{read, write, write_vectored};

/// A socket whose options can be set. A simulated one has to open a descriptor for that.
pub(crate) trait AsSockRef {
    fn sock_ref(&self) -> socket2::SockRef<'_>;
}

impl<S: AsOsSocket> AsSockRef for S {
    fn sock_ref(&self) -> socket2::SockRef<'_> {
        self.into()
    }
}

/// `IOV_MAX`: the system refuses more buffers in one call.
const MOST_SLICES: usize = 1024;

/// Gives a nonblocking socket and its peer's address.
pub(in crate::sys) fn accept(
    listener: &mio::net::TcpListener,
) -> io::Result<(TcpStream, SocketAddr)> {
    // A selector that is not edge-triggered must be rearmed, which only mio's own call does.
    #[cfg(target_os = "linux")]
    if super::EDGE_TRIGGERED {
        return system::accept(listener);
    }
    let (stream, peer) = listener.accept()?;
    Ok((stream.into(), peer))
}

/// Succeeds once a connect has. Only a connected socket has a peer, and one that has neither peer nor
/// error is still trying.
pub(in crate::sys) fn check_connected(stream: &mio::net::TcpStream) -> io::Result<()> {
    let peer = stream.peer_addr();
    // Windows names the peer of a socket that has failed to connect, too.
    if (peer.is_err() || cfg!(windows))
        && let Some(error) = stream.take_error()?
    {
        return Err(error);
    }
    match peer {
        Err(error) if error.kind() == io::ErrorKind::NotConnected => stream.try_io(would_block),
        peer => peer.map(drop),
    }
}

/// Given to mio's `try_io`, this rearms a selector that is not edge-triggered.
pub(in crate::sys) fn would_block<T>() -> io::Result<T> {
    Err(io::ErrorKind::WouldBlock.into())
}

pub(in crate::sys) fn shut_down_writing(socket: &impl AsOsSocket) -> io::Result<()> {
    match socket.sock_ref().shutdown(Shutdown::Write) {
        Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
        result => result,
    }
}

pub(in crate::sys) fn read_vectored(
    socket: &impl AsOsSocket,
    bufs: &mut [IoSliceMut<'_>],
) -> io::Result<usize> {
    let most = bufs.len().min(MOST_SLICES);
    (&*socket2::SockRef::from(socket)).read_vectored(&mut bufs[..most])
}

/// Receives a datagram, of which `buf` gets as much as fits. Windows would give an error for a
/// longer one, and not say who sent it.
pub(in crate::sys) fn truncating<T>(
    buf: &mut [u8],
    receive: impl FnOnce(&mut [u8]) -> io::Result<(usize, T)>,
) -> io::Result<(usize, T)> {
    const LONGEST: usize = u16::MAX as usize;
    if !cfg!(windows) || buf.len() >= LONGEST {
        return receive(buf);
    }
    let mut whole = vec![0; LONGEST];
    let (len, sender) = receive(&mut whole)?;
    Ok(((&whole[..len]).read(buf)?, sender))
}

/// Bare system calls, which skip the C library's bookkeeping for thread cancellation: about 100
/// instructions for each echo.
#[cfg(target_os = "linux")]
mod system {
    use std::io::{self, IoSlice};
    use std::net::{SocketAddr, TcpStream};
    use std::os::fd::AsFd;

    use super::MOST_SLICES;
    use rustix::io::Errno;
    use rustix::net::{
        RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, acceptfrom_with, recv, send,
        sendmsg,
    };

    /// Up to this size, joining slices here costs less than having the kernel walk them.
    const JOINED: usize = 512;

    pub(super) fn accept(listener: &impl AsFd) -> io::Result<(TcpStream, SocketAddr)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (socket, peer) = acceptfrom_with(listener, flags)?;
        Ok((socket.into(), peer.ok_or(Errno::AFNOSUPPORT)?.try_into()?))
    }

    #[inline]
    pub(in crate::sys) fn read(socket: &impl AsFd, buf: &mut [u8]) -> io::Result<usize> {
        Ok(recv(socket, buf, RecvFlags::empty())?.0)
    }

    #[inline]
    pub(in crate::sys) fn write(socket: &impl AsFd, buf: &[u8]) -> io::Result<usize> {
        send(socket, buf, SendFlags::NOSIGNAL).map_err(write_error)
    }

    /// Not writev(2), which takes a detour through the file layer and can raise `SIGPIPE`.
    pub(in crate::sys) fn write_vectored(
        socket: &impl AsFd,
        bufs: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let bufs = &bufs[..bufs.len().min(MOST_SLICES)];
        if bufs.iter().map(|buf| buf.len()).sum::<usize>() > JOINED {
            let control = &mut SendAncillaryBuffer::default();
            return sendmsg(socket, bufs, control, SendFlags::NOSIGNAL).map_err(write_error);
        }
        let mut joined = [0; JOINED];
        let len = io::Write::write_vectored(&mut &mut joined[..], bufs)?;
        write(socket, &joined[..len])
    }

    /// With TCP Fast Open the first write starts the handshake, and may have to wait for it.
    #[cold]
    fn write_error(errno: Errno) -> io::Error {
        match errno {
            Errno::INPROGRESS => Errno::AGAIN.into(),
            other => other.into(),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::io::{self, IoSlice, Read};

    use socket2::SockRef;

    use super::{AsOsSocket, MOST_SLICES};

    #[cfg(unix)]
    const FLAGS: i32 = nix::libc::MSG_NOSIGNAL;
    #[cfg(windows)]
    const FLAGS: i32 = 0;

    pub(in crate::sys) fn read(socket: &impl AsOsSocket, buf: &mut [u8]) -> io::Result<usize> {
        (&*SockRef::from(socket)).read(buf)
    }

    pub(in crate::sys) fn write(socket: &impl AsOsSocket, buf: &[u8]) -> io::Result<usize> {
        SockRef::from(socket).send_with_flags(buf, FLAGS)
    }

    pub(in crate::sys) fn write_vectored(
        socket: &impl AsOsSocket,
        bufs: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let bufs = &bufs[..bufs.len().min(MOST_SLICES)];
        SockRef::from(socket).send_vectored_with_flags(bufs, FLAGS)
    }
}

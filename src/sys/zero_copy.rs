//! Moving bytes without copying them, which only Linux does here. Elsewhere the calls are refused.

use std::fs::File;
use std::io;

use socket2::SockRef;

pub(crate) const IS_SUPPORTED: bool = cfg!(target_os = "linux");

/// Reads at `offset`, so that any number of readers can share the file.
pub(crate) fn read_at(file: &File, buf: &mut [u8], offset: u64) -> io::Result<usize> {
    cfg_select! {
        unix => std::os::unix::fs::FileExt::read_at(file, buf, offset),
        _ => std::os::windows::fs::FileExt::seek_read(file, buf, offset),
    }
}

#[cfg(target_os = "linux")]
pub(crate) use linux::{Pipe, check_room, send_file};
#[cfg(not(target_os = "linux"))]
pub(crate) use other::{Pipe, check_room, send_file};

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::OwnedFd;

    use nix::libc;
    use nix::sys::signal::{SigSet, SigmaskHow, Signal};
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::io::Errno;
    use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

    use super::*;

    const PIPE_SIZE: usize = 512 * 1024;

    /// Fails with `Unsupported` for a file that has to be read instead.
    pub(crate) fn send_file(
        socket: SockRef<'_>,
        file: &File,
        mut offset: u64,
        len: usize,
    ) -> io::Result<usize> {
        let send = || rustix::fs::sendfile(&*socket, file, Some(&mut offset), len);
        without_sigpipe(len, send).map_err(|errno| match errno {
            Errno::INVAL | Errno::NOSYS | Errno::OPNOTSUPP => io::ErrorKind::Unsupported.into(),
            errno => errno.into(),
        })
    }

    /// Fails with `WouldBlock` if a write would, and an event then tells when there is room.
    pub(crate) fn check_room(socket: SockRef<'_>) -> io::Result<()> {
        let asked = &mut [PollFd::new(&*socket, PollFlags::OUT)];
        match poll(asked, Some(&Timespec::default()))? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        }
    }

    pub(crate) struct Pipe {
        reader: OwnedFd,
        writer: OwnedFd,
    }

    impl Pipe {
        pub(crate) fn new() -> io::Result<Self> {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            // A user who has many pipes is refused, and a small one still works.
            let _ = fcntl_setpipe_size(&writer, PIPE_SIZE);
            Ok(Self { reader, writer })
        }

        /// Returns 0 when only a read can tell what is next: no input, EOF, or urgent data.
        pub(crate) fn fill_from(&self, socket: SockRef<'_>) -> io::Result<usize> {
            let flags = SpliceFlags::NONBLOCK;
            match splice(&*socket, None, &self.writer, None, PIPE_SIZE, flags) {
                Err(Errno::AGAIN | Errno::INTR | Errno::INVAL | Errno::NOSYS) => Ok(0),
                moved => Ok(moved?),
            }
        }

        pub(crate) fn drain_to(&self, socket: SockRef<'_>, len: usize) -> io::Result<usize> {
            let flags = SpliceFlags::NONBLOCK;
            let send = || splice(&self.reader, None, &*socket, None, len, flags);
            Ok(without_sigpipe(len, send)?)
        }
    }

    /// Unlike `send`, these calls cannot be told not to raise SIGPIPE. One that fails after a part
    /// of its `len` bytes raises it too.
    #[expect(unsafe_code, reason = "no crate has a safe wrapper for sigtimedwait")]
    fn without_sigpipe(
        len: usize,
        send: impl FnOnce() -> Result<usize, Errno>,
    ) -> Result<usize, Errno> {
        let sigpipe = SigSet::from(Signal::SIGPIPE);
        let before = sigpipe.thread_swap_mask(SigmaskHow::SIG_BLOCK);
        let sent = send();
        if before.is_ok_and(|blocked| !blocked.contains(Signal::SIGPIPE)) {
            if sent != Ok(len) && sent != Err(Errno::AGAIN) {
                let at_once = nix::sys::time::TimeSpec::new(0, 0);
                // SAFETY: the set and the time are valid for the call, which only reads them, and
                // a null pointer asks for no details of the signal.
                unsafe {
                    libc::sigtimedwait(sigpipe.as_ref(), std::ptr::null_mut(), at_once.as_ref())
                };
            }
            let _ = sigpipe.thread_unblock();
        }
        sent
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use super::*;

    pub(crate) fn send_file(_: SockRef<'_>, _: &File, _: u64, _: usize) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn check_room(_: SockRef<'_>) -> io::Result<()> {
        Ok(())
    }

    pub(crate) enum Pipe {}

    impl Pipe {
        pub(crate) fn new() -> io::Result<Self> {
            Err(io::ErrorKind::Unsupported.into())
        }

        pub(crate) fn fill_from(&self, _: SockRef<'_>) -> io::Result<usize> {
            match *self {}
        }

        pub(crate) fn drain_to(&self, _: SockRef<'_>, _: usize) -> io::Result<usize> {
            match *self {}
        }
    }
}

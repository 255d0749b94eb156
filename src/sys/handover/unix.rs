//! The calls that a restart makes on Unix.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::{env, path};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use sd_notify::NotifyState;
use socket2::{Domain, Socket, Type};

use super::{MOST_SOCKETS, ServiceState};
use crate::io_error::Doing;

const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(MOST_SOCKETS));

/// How this process was started.
pub(crate) struct Program {
    path: PathBuf,
    arguments: Vec<OsString>,
    directory: PathBuf,
}

impl Program {
    pub(crate) fn of_this_process() -> io::Result<Self> {
        // `current_exe` follows links, and a deploy may have pointed one elsewhere by the restart.
        let path = cfg_select! {
            target_os = "linux" => <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(
                rustix::param::linux_execfn().to_bytes(),
            ),
            _ => env::current_exe()?,
        };
        Ok(Self {
            path: path::absolute(path)?,
            arguments: env::args_os().collect(),
            directory: env::current_dir()?,
        })
    }

    pub(crate) fn path(&self) -> &path::Path {
        &self.path
    }

    pub(super) fn start(&self, input: Socket) -> io::Result<Child> {
        let mut command = Command::new(&self.path);
        if let [name, arguments @ ..] = &self.arguments[..] {
            command.arg0(name).args(arguments);
        }
        if env::current_dir().is_ok_and(|now| now != self.directory) {
            command.current_dir(&self.directory);
        }
        let started = command.stdin(OwnedFd::from(input)).spawn();
        started.doing(|| format!("cannot start {}", self.path.display()))
    }
}

/// The child must not have been waited for, or its id may be another's by now.
pub(crate) fn terminate(child: &Child) {
    let _ = kill_process(Pid::from_child(child), Signal::TERM);
}

pub(super) fn pair() -> io::Result<(Socket, Socket)> {
    Socket::pair(Domain::UNIX, Type::STREAM, None)
}

pub(crate) fn standard_input() -> io::Result<Socket> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

pub(crate) fn restore_input(input: &Socket) -> io::Result<()> {
    Ok(rustix::stdio::dup2_stdin(input)?)
}

/// The peer must be this user's, since under inetd the standard input is a client's connection.
pub(super) fn input_if_it_starts_with(magic: &[u8]) -> Option<Socket> {
    let (input, mut start) = (io::stdin(), vec![0; magic.len()]);
    let (user, ..) = crate::sys::unix::peer_credentials(&input).ok()?;
    let peek = RecvFlags::PEEK | RecvFlags::DONTWAIT;
    let is_link = user == geteuid().as_raw()
        && rustix::net::recv(&input, &mut start[..], peek).is_ok()
        && start == magic;
    is_link.then(standard_input)?.ok()
}

/// The sockets travel with the first byte.
pub(super) fn send(link: &Socket, mut bytes: &[u8], sockets: &[&Socket]) -> io::Result<()> {
    let sockets = Vec::from_iter(sockets.iter().map(|socket| socket.as_fd()));
    let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(sockets.is_empty() || control.push(SendAncillaryMessage::ScmRights(&sockets)));
    let flags = cfg_select! {
        target_vendor = "apple" => SendFlags::empty(), // socket2 has set `SO_NOSIGPIPE`.
        _ => SendFlags::NOSIGNAL,
    };
    while !bytes.is_empty() {
        let send = || rustix::net::sendmsg(link, &[IoSlice::new(bytes)], &mut control, flags);
        bytes = &bytes[retry_on_intr(send)?..];
        control.clear();
    }
    Ok(())
}

/// Receives once, and gives the count of bytes with the sockets that came beside them.
pub(super) fn receive(link: &Socket, buf: &mut [u8]) -> io::Result<(usize, Vec<Socket>)> {
    let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = cfg_select! {
        target_vendor = "apple" => RecvFlags::empty(),
        _ => RecvFlags::CMSG_CLOEXEC,
    };
    let receive = || rustix::net::recvmsg(link, &mut [IoSliceMut::new(buf)], &mut control, flags);
    let (count, mut sockets) = (retry_on_intr(receive)?.bytes, Vec::<Socket>::new());
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            sockets.extend(received.map(Socket::from));
        }
    }
    #[cfg(target_vendor = "apple")]
    sockets.iter().try_for_each(|it| it.set_cloexec(true))?;
    Ok((count, sockets))
}

/// Copies of the sockets that systemd has passed. The originals stay open, since the program may take them itself.
#[expect(unsafe_code, reason = "only its number names an inherited descriptor")]
pub(crate) fn activated_sockets() -> Vec<Socket> {
    let copy = |number| {
        // SAFETY: systemd passes these descriptors open, and `listen_fds` has just set a flag on each, which
        // fails for a closed one. The borrow lasts for one `dup`, which neither changes nor closes the original.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        descriptor.try_clone_to_owned().map(Socket::from)
    };
    let copies = sd_notify::listen_fds().and_then(|numbers| numbers.map(copy).collect());
    copies.unwrap_or_else(|error| {
        log!(warn, "cannot use the sockets in LISTEN_FDS: {error}");
        Vec::new()
    })
}

/// It does nothing unless `NOTIFY_SOCKET` is set.
pub(crate) fn tell_manager(state: ServiceState) {
    if crate::sys::is_simulated() {
        return;
    }
    let told = match state {
        ServiceState::Ready(pid) => {
            sd_notify::notify(&[NotifyState::MainPid(pid), NotifyState::Ready])
        }
        ServiceState::Reloading => NotifyState::monotonic_usec_now()
            .and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now])),
        ServiceState::Stopping => sd_notify::notify(&[NotifyState::Stopping]),
    };
    if let Err(error) = told {
        log!(warn, "cannot write to NOTIFY_SOCKET: {error}");
    }
}

//! Windows has no restarts, and no systemd.

use std::io::{self, ErrorKind::Unsupported};
use std::process::Child;

use socket2::Socket;

use super::ServiceState;

pub(crate) struct Program;

impl Program {
    pub(crate) fn of_this_process() -> io::Result<Self> {
        Err(Unsupported.into())
    }

    pub(crate) fn path(&self) -> &std::path::Path {
        "".as_ref()
    }

    pub(super) fn start(&self, _: Socket) -> io::Result<Child> {
        Err(Unsupported.into())
    }
}

pub(crate) fn terminate(_: &Child) {}

pub(super) fn pair() -> io::Result<(Socket, Socket)> {
    Err(Unsupported.into())
}

pub(crate) fn standard_input() -> io::Result<Socket> {
    Err(Unsupported.into())
}

pub(crate) fn restore_input(_: &Socket) -> io::Result<()> {
    Err(Unsupported.into())
}

pub(super) fn input_if_it_starts_with(_: &[u8]) -> Option<Socket> {
    None
}

pub(super) fn send(_: &Socket, _: &[u8], _: &[&Socket]) -> io::Result<()> {
    Err(Unsupported.into())
}

pub(super) fn receive(_: &Socket, _: &mut [u8]) -> io::Result<(usize, Vec<Socket>)> {
    Err(Unsupported.into())
}

pub(crate) fn activated_sockets() -> Vec<Socket> {
    Vec::new()
}

pub(crate) fn tell_manager(_: ServiceState) {}

//! Looking up the names of hosts and of network interfaces. Both calls may block.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

/// The addresses of `host`, in the system's order of preference.
pub(crate) fn host_addrs(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if_simulated!(sim => sim.look_up(host, port));
    Ok((host, port).to_socket_addrs()?.collect())
}

/// Returns `None` if no interface has this name.
#[cfg(unix)]
pub(crate) fn interface_index(name: &str) -> io::Result<Option<u32>> {
    use nix::errno::Errno;

    match nix::net::if_::if_nametoindex(name) {
        Ok(index) => Ok(Some(index)),
        // Linux gives the first error, and the BSDs the second.
        Err(Errno::ENODEV | Errno::ENXIO) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(windows)]
pub(crate) fn interface_index(_: &str) -> io::Result<Option<u32>> {
    Err(io::Error::new(
        io::ErrorKind::InvalidInput,
        "on Windows a zone is the number of an interface",
    ))
}

//! The process's limit on descriptors. Windows and a simulation have none.

use socket2::SockRef;

/// Raises the soft limit as far as the system allows.
pub(crate) fn raise_limit() {
    #[cfg(unix)]
    if !super::is_simulated() {
        use rustix::process::{Resource, getrlimit, setrlimit};

        let mut limits = getrlimit(Resource::Nofile);
        let mut wanted = limits.maximum.unwrap_or(u64::MAX);
        if cfg!(target_vendor = "apple") {
            // macOS calls its hard limit infinite, but may refuse a soft one above `OPEN_MAX`.
            wanted = wanted.min(10_240);
        }
        if limits.current.is_some_and(|current| current < wanted) {
            limits.current = Some(wanted);
            if let Err(error) = setrlimit(Resource::Nofile, limits) {
                log!(
                    warn,
                    "cannot raise the descriptor limit to {wanted}: {error}"
                );
            }
        }
    }
}

/// The soft limit, which every descriptor's number is below.
pub(crate) fn limit() -> Option<u64> {
    if_simulated!(_ => None);
    cfg_select! {
        unix => rustix::process::getrlimit(rustix::process::Resource::Nofile).current,
        _ => None,
    }
}

/// At least how many descriptors were open once `socket` had been made. The system hands out the
/// lowest number that is free, so all those below the socket's were taken.
pub(crate) fn open_with(_socket: &SockRef<'_>) -> u64 {
    cfg_select! {
        unix => std::os::fd::AsRawFd::as_raw_fd(&**_socket) as u64 + 1,
        _ => 0,
    }
}

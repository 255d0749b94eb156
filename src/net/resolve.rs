//! From what a user calls an address to socket addresses, without blocking a loop.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::{fmt, io};

use crate::event_loop::io_error::{Doing, invalid};
use crate::task::unblock;

/// An address to bind or connect to: `"host:port"`, a `(host, port)` pair, or one or more socket
/// addresses. A host name is looked up on a [blocking thread](crate::task::spawn_blocking).
///
/// This trait is sealed.
pub trait ToAddrs: sealed::Sealed {}

impl<A: sealed::Sealed + ?Sized> ToAddrs for A {}

pub(crate) use sealed::Target;

mod sealed {
    #[derive(Clone, Debug)]
    pub enum Target {
        Known(Vec<super::SocketAddr>),
        /// `host:port`, or something that fails to be.
        Text(String),
    }

    #[diagnostic::on_unimplemented(
        message = "`{Self}` is not an address",
        label = "expected \"host:port\", a `(host, port)` pair, or one or more `SocketAddr`s"
    )]
    pub trait Sealed {
        fn target(&self) -> Target;
    }
}

macro_rules! targets {
    ($($type:ty => |$this:ident| $target:expr,)*) => {$(
        impl sealed::Sealed for $type {
            fn target(&self) -> Target {
                let $this = self;
                $target
            }
        }
    )*};
}

targets! {
    SocketAddr => |addr| Target::Known(vec![*addr]),
    SocketAddrV4 => |addr| SocketAddr::from(*addr).target(),
    SocketAddrV6 => |addr| SocketAddr::from(*addr).target(),
    (IpAddr, u16) => |pair| SocketAddr::from(*pair).target(),
    (Ipv4Addr, u16) => |pair| SocketAddr::from(*pair).target(),
    (Ipv6Addr, u16) => |pair| SocketAddr::from(*pair).target(),
    [SocketAddr] => |addrs| Target::Known(addrs.to_vec()),
    Vec<SocketAddr> => |addrs| Target::Known(addrs.clone()),
    str => |text| text.parse().map_or_else(|_| Target::Text(text.to_owned()), |addr| Target::Known(vec![addr])),
    String => |text| text.as_str().target(),
    (String, u16) => |pair| (pair.0.as_str(), pair.1).target(),
    (&str, u16) => |pair| match pair.0.parse::<IpAddr>() {
        Ok(ip) => (ip, pair.1).target(),
        Err(_) => format!("{}:{}", pair.0, pair.1).target(),
    },
}

impl<const N: usize> sealed::Sealed for [SocketAddr; N] {
    fn target(&self) -> Target {
        self[..].target()
    }
}

impl<A: sealed::Sealed + ?Sized> sealed::Sealed for &A {
    fn target(&self) -> Target {
        (**self).target()
    }
}

/// Looks up the socket addresses that `addr` stands for, in the system's order of preference.
///
/// ```
/// # loopgroup::block_on(async {
/// let addrs = loopgroup::net::resolve("localhost:80").await?;
/// assert!(addrs[0].ip().is_loopback());
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// Fails if `addr` is malformed, if the lookup fails, or if it gives no address.
pub async fn resolve(addr: impl ToAddrs) -> io::Result<Vec<SocketAddr>> {
    Target::of(addr).resolve().await
}

impl Target {
    pub(crate) fn of(addr: impl ToAddrs) -> Self {
        addr.target()
    }

    /// Never gives an empty list.
    pub(crate) async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let addrs = match self {
            Self::Known(addrs) => addrs.clone(),
            Self::Text(text) if !is_host_and_port(text) => {
                return Err(invalid(format!(
                    "invalid address {text:?}: expected HOST:PORT, with a port from 0 to 65535"
                )));
            }
            Self::Text(text) => {
                let name = text.clone();
                let found = unblock(move || name.to_socket_addrs()).await;
                found
                    .doing(|| format!("cannot resolve {text:?}"))?
                    .collect()
            }
        };
        if addrs.is_empty() {
            Err(invalid(format!("{self} stands for no address")))
        } else {
            Ok(addrs)
        }
    }

    /// Tries each address in turn, and returns the first success.
    pub(crate) async fn first_that_works<T>(
        &self,
        verb: &str,
        mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut failures = Vec::new();
        for addr in self.resolve().await? {
            match attempt(addr) {
                Ok(value) => return Ok(value),
                Err(error) => failures.push((addr, error)),
            }
        }
        self.all_failed(verb, failures)
    }

    /// An error that lists what was tried, and has the kind of the first failure.
    pub(crate) fn all_failed<T>(
        &self,
        verb: &str,
        mut failures: Vec<(SocketAddr, io::Error)>,
    ) -> io::Result<T> {
        if let (Self::Known(_), [_]) = (self, &failures[..]) {
            return Err(failures.remove(0).1).doing(|| format!("cannot {verb} {self}"));
        }
        let kind = failures
            .first()
            .map_or(io::ErrorKind::Other, |(_, error)| error.kind());
        let tried: Vec<_> = failures
            .iter()
            .map(|(addr, error)| format!("{addr}: {error}"))
            .collect();
        Err(io::Error::new(
            kind,
            format!("cannot {verb} {self}: tried {}", tried.join("; ")),
        ))
    }
}

fn is_host_and_port(text: &str) -> bool {
    text.rsplit_once(':')
        .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(addrs) if addrs.len() == 1 => addrs[0].fmt(f),
            Self::Known(addrs) => write!(f, "{addrs:?}"),
            Self::Text(text) => f.write_str(text),
        }
    }
}

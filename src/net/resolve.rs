//! From what a user calls an address to socket addresses, without blocking a loop.

use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::pin::Pin;
use std::sync::Arc;
use std::{fmt, io};

use crate::io_error::{Doing, invalid};
use crate::sys::{lookup, tcp};
use crate::task::unblock;

/// An address to bind or connect to: `"host:port"`, a `(host, port)` pair, or one or more socket
/// addresses. A host name is looked up on a [blocking thread](crate::task::spawn_blocking).
///
/// | Host | In a string | In a pair |
/// | --- | --- | --- |
/// | A name | `"localhost:80"` | `("localhost", 80)` |
/// | IPv4 | `"127.0.0.1:80"` | `("127.0.0.1", 80)` |
/// | IPv6 | `"[::1]:80"` | `("::1", 80)` |
/// | IPv6 with a zone | `"[fe80::1%eth0]:80"`, `"[fe80::1%2]:80"` | `("fe80::1%eth0", 80)` |
///
/// An IPv4 address is four decimal numbers with no leading zeros. Forms such as `127.0.0.010`, `0x7f.1`
/// and `10.1` are refused, since the system would read them as other addresses than people do.
/// On Windows a zone must be a number. Text that cannot be an address, such as a URL or a host
/// without a port, is never looked up: it gives an `InvalidInput` error that names the cause.
///
/// A server or a listener binds every address. A connect takes the first that answers. If every address fails,
/// the error lists the attempts, and has the kind of the one that got
/// furthest. So a refusal or a port in use outranks an address that this host cannot use at all.
///
/// This trait is sealed.
pub trait ToAddrs: sealed::Sealed {}

impl<A: sealed::Sealed + ?Sized> ToAddrs for A {}

pub(crate) use sealed::Target;

/// A user's replacement for the system's lookup of a host name and a port.
pub(crate) type Resolver = Arc<dyn Fn(String, u16) -> Lookup + Send + Sync>;
type Lookup = Pin<Box<dyn Future<Output = io::Result<Vec<SocketAddr>>> + Send>>;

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
        Err(_) if parse_ipv6(pair.0).is_some() => format!("[{}]:{}", pair.0, pair.1).target(),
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
    Target::of(addr).resolve(None).await
}

impl Target {
    pub(crate) fn of(addr: impl ToAddrs) -> Self {
        addr.target()
    }

    /// The addresses that this stands for, of which there is at least one.
    pub(crate) async fn resolve(&self, resolver: Option<&Resolver>) -> io::Result<Vec<SocketAddr>> {
        let addrs = match self {
            Self::Known(addrs) => addrs.clone(),
            Self::Text(text) => {
                let (host, port) = parse(text).map_err(|cause| {
                    invalid(format!(
                        "invalid address {text:?}: {cause}; expected HOST:PORT"
                    ))
                })?;
                let found = host.resolve(port, resolver).await;
                found.doing(|| format!("cannot resolve {text:?}"))?
            }
        };
        if addrs.is_empty() {
            Err(invalid(format!("{self} stands for no address")))
        } else {
            Ok(addrs)
        }
    }

    /// Tries each address in turn, and returns the first success. A port in use ends the search, or
    /// a second server on a name would quietly get its other address family.
    pub(crate) async fn first_that_works<T>(
        &self,
        verb: &str,
        mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut failures = Vec::new();
        for addr in self.resolve(None).await? {
            match attempt(addr) {
                Ok(value) => return Ok(value),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    return self.all_failed(verb, vec![(addr, error)]);
                }
                Err(error) => failures.push((addr, error)),
            }
        }
        self.all_failed(verb, failures)
    }

    /// Listens on every address that this host has, of which there must be one. For port 0 they all
    /// get the same port.
    ///
    /// `listen` is given an address, and whether its socket must be set to `IPV6_V6ONLY`. It returns
    /// the port that it got, with its listeners.
    pub(crate) async fn listen_on_all<T>(
        &self,
        mut listen: impl FnMut(SocketAddr, bool) -> io::Result<(u16, T)>,
    ) -> io::Result<Vec<T>> {
        let (mut addrs, mut seen) = (self.resolve(None).await?, HashSet::new());
        addrs.retain(|addr| seen.insert(*addr));
        let has_ipv4 = addrs.iter().any(SocketAddr::is_ipv4);
        // The port that the system chose for one address may be taken on another, where few are
        // free. So each try lets the next address choose.
        let mut tries = 0;
        'tries: loop {
            let (mut bound, mut absent, mut chosen_port) = (BTreeMap::new(), Vec::new(), 0);
            for index in (tries..tries + addrs.len()).map(|index| index % addrs.len()) {
                let mut addr = addrs[index];
                let takes_any_port = addr.port() == 0;
                if takes_any_port {
                    addr.set_port(chosen_port);
                }
                // By default `[::]` takes the port on IPv4 too.
                match listen(addr, has_ipv4 && addr.ip() == Ipv6Addr::UNSPECIFIED) {
                    Ok((port, listeners)) => {
                        chosen_port = if takes_any_port { port } else { chosen_port };
                        bound.insert(index, listeners);
                    }
                    Err(error) if tcp::is_absent_address(&error) => absent.push((addr, error)),
                    Err(error)
                        if error.kind() == ErrorKind::AddrInUse && takes_any_port && tries < 16 =>
                    {
                        tries += 1;
                        continue 'tries;
                    }
                    Err(error) => return self.all_failed("bind", vec![(addr, error)]),
                }
            }
            if bound.is_empty() {
                return self.all_failed("bind", absent);
            }
            for (addr, error) in absent {
                log!(warn, "the listener on {self} leaves out {addr}: {error}");
            }
            return Ok(bound.into_values().collect());
        }
    }

    /// An error that lists what was tried, and has the kind of the first of the failures that got
    /// furthest.
    pub(crate) fn all_failed<T>(
        &self,
        verb: &str,
        mut failures: Vec<(SocketAddr, io::Error)>,
    ) -> io::Result<T> {
        if let (Self::Known(known), [(addr, error)]) = (self, &failures[..])
            && known.len() == 1
        {
            let doing = format!("cannot {verb} {self}{}", hint(addr, error));
            return Err(failures.remove(0).1).doing(|| doing);
        }
        let kinds = failures.iter().map(|(_, error)| error.kind());
        let kind = kinds.min_by_key(rank).unwrap_or(ErrorKind::Other);
        let tried: Vec<_> = failures
            .iter()
            .map(|(addr, error)| format!("{addr}{}: {error}", hint(addr, error)))
            .collect();
        Err(io::Error::new(
            kind,
            format!("cannot {verb} {self}: tried {}", tried.join("; ")),
        ))
    }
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

/// Lower for an attempt that got further. A name often has addresses of a family that this host
/// cannot use, and their errors say nothing about the service.
fn rank(kind: &ErrorKind) -> u8 {
    match kind {
        ErrorKind::ConnectionRefused
        | ErrorKind::ConnectionReset
        | ErrorKind::ConnectionAborted
        | ErrorKind::TimedOut => 0,
        // `Other` never comes from the system, so it is the program's own, as from a socket option.
        ErrorKind::AddrInUse | ErrorKind::PermissionDenied | ErrorKind::Other => 1,
        ErrorKind::HostUnreachable => 2,
        ErrorKind::NetworkUnreachable | ErrorKind::NetworkDown => 3,
        ErrorKind::AddrNotAvailable => 4,
        _ => 5,
    }
}

/// Explains a missing zone, which the system reports only as an invalid argument.
fn hint(addr: &SocketAddr, error: &io::Error) -> &'static str {
    let lacks_zone = matches!(addr, SocketAddr::V6(addr)
        if addr.ip().is_unicast_link_local() && addr.scope_id() == 0);
    if lacks_zone && error.kind() == ErrorKind::InvalidInput {
        " (a link-local address needs a zone, as in [fe80::1%eth0])"
    } else {
        ""
    }
}

enum Host {
    Name(String),
    Ipv6 { ip: Ipv6Addr, zone: Option<String> },
}

impl Host {
    async fn resolve(self, port: u16, resolver: Option<&Resolver>) -> io::Result<Vec<SocketAddr>> {
        let (ip, scope_id) = match self {
            Self::Name(name) => {
                return match resolver {
                    Some(resolver) => resolver(name, port).await,
                    None if crate::sys::is_simulated() => lookup::host_addrs(&name, port),
                    None => unblock(move || lookup::host_addrs(&name, port)).await,
                };
            }
            Self::Ipv6 { ip, zone: None } => (ip, 0),
            Self::Ipv6 {
                ip,
                zone: Some(zone),
            } => match zone.parse() {
                Ok(index) => (ip, index),
                Err(_) => (ip, unblock(move || zone_index(&zone)).await?),
            },
        };
        Ok(vec![SocketAddrV6::new(ip, port, 0, scope_id).into()])
    }
}

fn zone_index(zone: &str) -> io::Result<u32> {
    lookup::interface_index(zone)?
        .ok_or_else(|| invalid(format!("there is no network interface {zone:?}")))
}

/// Splits `host:port`, or says what is wrong with it.
fn parse(text: &str) -> Result<(Host, u16), String> {
    if text.contains(char::is_whitespace) {
        return Err("it contains white space".into());
    }
    if text.contains("://") {
        return Err("it is a URL".into());
    }
    if text.parse::<u16>().is_ok() {
        return Err("it is only a port".into());
    }
    match text.strip_prefix('[').map(|rest| rest.split_once(']')) {
        Some(None) => return Err("its '[' is not closed".into()),
        Some(Some((_, after))) if !after.is_empty() && !after.starts_with(':') => {
            return Err("a ':' must follow its ']'".into());
        }
        _ => {}
    }
    let (host, port) = text.rsplit_once(':').unwrap_or((text, ""));
    // `2001:db8::1:2` is a whole address, so to take a port from it would dial another host.
    // `::1:8080` is one too, but of a deprecated kind: whoever writes it means the loopback address.
    if host != "::1" && parse_ipv6(text).is_some() {
        return Err("it has no port, which follows an IPv6 address in brackets: [::1]:80".into());
    }
    if port.is_empty() || text.ends_with(']') {
        return Err("it has no port".into());
    }
    let port = port
        .parse()
        .or(Err("the port is not a number from 0 to 65535"))?;
    Ok((parse_host(host)?, port))
}

fn parse_host(host: &str) -> Result<Host, String> {
    let bracketed = host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    match (parse_ipv6(bracketed.unwrap_or(host)), bracketed) {
        (Some((_, Some(""))), _) => Err("the zone is empty".into()),
        (Some((ip, zone)), _) => Ok(Host::Ipv6 {
            ip,
            zone: zone.map(str::to_owned),
        }),
        (None, Some(inner)) => Err(format!("{inner:?} is not an IPv6 address")),
        (None, None) => check_name(host).map(|()| Host::Name(host.to_owned())),
    }
}

/// Reads `ip` or `ip%zone`.
fn parse_ipv6(text: &str) -> Option<(Ipv6Addr, Option<&str>)> {
    match text.split_once('%') {
        None => Some((text.parse().ok()?, None)),
        Some((_, zone)) if zone.contains(':') => None,
        Some((ip, zone)) => Some((ip.parse().ok()?, Some(zone))),
    }
}

/// Refuses only what is surely a mistake, since a hosts file allows more names than DNS does.
fn check_name(name: &str) -> Result<(), String> {
    if matches!(name, "" | "*") {
        return Err("it has no host (to listen on every interface, write 0.0.0.0 or [::])".into());
    }
    let is_stray = |c: &char| c.is_control() || r#"/\:@?#%[]{}<>$=,;"'"#.contains(*c);
    if let Some(stray) = name.chars().find(is_stray) {
        return Err(format!("a host name cannot contain {stray:?}"));
    }
    if name.starts_with('.') || name.contains("..") {
        return Err("the host has an empty label".into());
    }
    if is_numeric(name) && name.parse::<Ipv4Addr>().is_err() {
        return Err(format!(
            "{name:?} is not an IPv4 address, which is four decimal numbers from 0 to 255 with no leading zeros"
        ));
    }
    Ok(())
}

/// Whether `host` is written as a number and not as a name. The system's resolver reads numbers as
/// inet_aton(3) does: in octal behind a zero, in hexadecimal behind `0x`, and in one to four parts.
fn is_numeric(host: &str) -> bool {
    let host = host.to_ascii_lowercase();
    let is_number = |part: &str| match part.strip_prefix("0x") {
        Some(digits) => digits.chars().all(|c| c.is_ascii_hexdigit()),
        None => part.chars().all(|c| c.is_ascii_digit()),
    };
    // A container's ID may be all digits. It is a name if it is too large for an address.
    let radix = if host.starts_with('0') { 8 } else { 10 };
    let is_id =
        host.chars().all(|c| c.is_ascii_digit()) && u32::from_str_radix(&host, radix).is_err();
    host.split('.').all(is_number) && !is_id
}

//! Channels: sockets and other sources, each registered with one loop for life.
//!
//! A channel belongs to the loop on which it was made, and making one on a thread that runs no
//! loop is an error. Channels are `Send + Sync + Unpin`. One that is polled from another thread
//! makes its system calls there, but still gets its events from its own loop, and fails once that
//! loop has stopped. Any number of tasks may wait on one channel.
//!
//! The error of a failed bind or connect names the address and keeps the `kind`. The system's own
//! error, with its `raw_os_error`, is the `source` if you gave one numeric address or a path.
//!
//! The options that have no method here are reached through [`socket2`]:
//!
//! ```
//! use loopgroup::net::{UdpChannel, socket2::SockRef};
//!
//! # loopgroup::block_on(async {
//! let channel = UdpChannel::bind("127.0.0.1:0").await?;
//! SockRef::from(&channel).set_recv_buffer_size(1 << 20)?;
//! # std::io::Result::Ok(()) })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! The [`socket2`] and [`mio`] here stay at 0.6 and 1. Channels, and the `Socket` that a bootstrap's
//! option steps are given, lend their descriptor, so any other version's `SockRef` takes them too.

#[macro_use]
mod macros;

mod addresses;
mod attributes;
mod boxed;
mod closed;
pub(crate) mod connect;
mod copy;
mod delivery;
mod file;
mod halves;
mod info;
pub(crate) mod linger;
mod messages;
mod options;
mod peekable;
mod pipes;
mod proxy_header;
mod registered;
mod relaying;
pub(crate) mod resolve;
pub(crate) mod scratch;
mod source;
mod tcp;
mod tcp_listener;
mod throttle;
mod udp;
#[cfg(unix)]
mod unix;
#[cfg(unix)]
mod unix_datagram;
#[cfg(unix)]
mod unix_listener;

pub use attributes::Attributes;
pub(crate) use attributes::Value as Attribute;
pub use boxed::BoxChannel;
pub use closed::Closed;
pub use copy::copy_bidirectional;
pub(crate) use delivery::{AsChannel, Delivery};
pub(crate) use file::FileSender;
pub use file::{FileRegion, send_file};
pub use halves::{ReadHalf, WriteHalf};
pub use info::{Channel, ChannelId, ChannelInfo, PlainTcp};
pub(crate) use info::{channel_through, write_through};
pub use linger::close_gracefully;
pub use messages::MessageChannel;
pub(crate) use options::SocketOptions;
pub use peekable::Peekable;
pub use proxy_header::ProxyHeader;
pub(crate) use registered::Registered;
pub use relaying::{Relay, relay};
pub use resolve::{ToAddrs, resolve};
pub use source::SourceChannel;
pub use tcp::TcpChannel;
pub use tcp_listener::TcpListener;
pub use throttle::{RateLimit, Throttled};
pub use udp::UdpChannel;
#[cfg(unix)]
pub use unix::{PeerCredentials, UnixChannel};
#[cfg(unix)]
pub use unix_datagram::UnixDatagramChannel;
#[cfg(unix)]
pub use unix_listener::UnixListener;
#[doc(no_inline)]
pub use {mio, socket2};

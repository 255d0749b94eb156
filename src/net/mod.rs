//! Channels: sockets and other sources, each registered with one loop for life.
//!
//! A channel belongs to the loop on which it was made, and making one on a thread that runs no
//! loop is an error. Channels are `Send + Sync + Unpin`. One that is polled from another thread
//! makes its system calls there, but still gets its events from its own loop, and fails once that
//! loop has stopped. Any number of tasks may wait on one channel.
//!
//! # How a connection ends
//!
//! A peer never takes a part of your output for the whole, and never loses what you wrote. That
//! holds for a raw channel as for TLS, a pipeline, HTTP or a relay over one:
//!
//! | The channel is dropped | The peer gets |
//! | --- | --- |
//! | In the ordinary way | Every byte and then EOF, even if input was left unread. If nothing was written, unread input brings a reset. |
//! | By a server's handler that returns an error, and had not closed it | Every byte, and then a reset |
//! | In a panic, with a task that is aborted or outlasts a shutdown, or while a write is unfinished | A reset |
//! | After [`abort`](ChannelInfo::abort) or a [stall](ChannelInfo::set_write_stall_timeout) | A reset |
//!
//! The loop carries the ending out after the drop. It discards input until the peer has all the
//! output, for as long as the stall timeout allows, or 60 s if there is none. A peer that has it all
//! and goes on sending gets 2 s. Meanwhile the connection counts against its server's limit, and a
//! graceful shutdown waits for it. [`ChannelInfo::close_reason`] tells why it closed.
//!
//! Unix sockets have no reset, so their peers see EOF in every case. Outside Linux a socket does not
//! tell what has been delivered, and is kept until its peer closes or has been silent for 250 ms.
//!
//! # Errors and options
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

// Read the files group by group, and within a group in the order in which its comment names them.

// 1. Any channel is a source that is `registered` with a loop. Its `info` is the data that it shares
// with that loop, and `channel` is the trait that reaches the info. `macros` gives the types their common methods.
#[macro_use]
mod macros;
mod addresses;
mod attributes;
mod channel;
mod info;
mod registered;

// 2. A TCP or Unix `stream` has a `connection`, whose state `tracking` updates at each read and write. `stall`
// gives up on a peer that takes no output, and `ending` closes the socket after the channel's drop.
pub(crate) mod buffers;
mod close_reason;
mod closed;
mod connection;
mod delivery;
mod ending;
mod halves;
mod moving;
mod serving;
mod stall;
mod stream;
mod tracking;

// 3. The channel types that users make, starting with `tcp`. `resolve` and `connect` lead from a name to a socket.
pub(crate) mod connect;
mod datagram_metrics;
mod options;
pub(crate) mod resolve;
mod source;
mod tcp;
mod tcp_listener;
mod udp;
#[cfg(unix)]
mod unix;
#[cfg(unix)]
mod unix_datagram;
#[cfg(unix)]
mod unix_listener;

// 4. What is built on channels. Nothing above needs these.
mod file;
mod proxy_header;
mod relaying;
mod wrappers;

pub use attributes::Attributes;
pub(crate) use attributes::Value as Attribute;
pub use channel::{Channel, PlainTcp, close_gracefully};
pub use close_reason::CloseReason;
pub use closed::Closed;
pub(crate) use datagram_metrics::DatagramCounts;
pub use datagram_metrics::DatagramMetrics;
pub(crate) use delivery::Delivery;
pub(crate) use file::FileSender;
pub use file::{FileRegion, send_file};
pub use halves::{ReadHalf, WriteHalf};
pub use info::{ChannelId, ChannelInfo};
pub(crate) use moving::{BareSocket, CarriedOver, Resumption};
pub(crate) use options::SocketOptions;
pub use proxy_header::ProxyHeader;
pub(crate) use registered::Registered;
pub use relaying::{Relay, relay};
pub use resolve::{ToAddrs, resolve};
pub use source::SourceChannel;
pub(crate) use stall::checked_stall_timeout;
#[cfg(feature = "hyper")]
pub(crate) use stream::by_end_of_turn;
#[cfg(feature = "rustls")]
pub(crate) use stream::handing_over;
pub use tcp::TcpChannel;
pub use tcp_listener::TcpListener;
pub use udp::UdpChannel;
#[cfg(unix)]
pub use unix::{PeerCredentials, UnixChannel};
#[cfg(unix)]
pub use unix_datagram::UnixDatagramChannel;
#[cfg(unix)]
pub use unix_listener::UnixListener;
pub(crate) use wrappers::write_through;
pub use wrappers::{boxed::BoxChannel, messages::MessageChannel, peekable::Peekable};
pub use wrappers::{rate_limit::RateLimit, throttled::Throttled, with_info::WithInfo};
#[doc(no_inline)]
pub use {mio, socket2};

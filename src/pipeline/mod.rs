//! Protocol servers as a chain of typed stages over a stream, a transport of
//! [messages](Pipeline::messages) or a [UDP socket](Pipeline::datagrams).
//!
//! ```text
//!            +-------+    +---------+    +---------+    +---------+
//!  bytes --> |       | -> | handler | -> | handler | -> | closure |    inbound: async, in order
//!            | codec |    +----+----+    +----+----+    +----+----+
//!  bytes <-- |       | <-------+-- outbound <-+--------------+         writes: at once, in reverse
//!            +-------+
//! ```
//!
//! ```
//! use loopgroup::{codec::LinesCodec, net::TcpChannel, pipeline::Pipeline};
//! use std::time::Duration;
//!
//! async fn shout(channel: TcpChannel) -> std::io::Result<()> {
//!     Pipeline::new(channel)
//!         .idle_timeout(Duration::from_secs(60))
//!         .codec(LinesCodec::new(8 * 1024))
//!         .run(async |line, ctx| ctx.write(line.to_uppercase()).await)
//!         .await
//! }
//! ```
//!
//! A pipeline takes care of these by itself:
//!
//! - **Order.** One message or [event](Handler::on_event) is handled at a time. Reading pauses while a handler awaits, and
//!   writing and timeouts go on.
//! - **Flushing.** Writes gather, and go out in one system call when the handlers have dealt with
//!   what was read, or have to wait.
//! - **Memory.** Above the high [watermark](Pipeline::watermarks) a write waits, and so reading
//!   does too. An idle connection holds no buffer: it borrows the loop's while it has bytes.
//! - **Closing.** After the peer's EOF, replies that are under way are still delivered. On
//!   [shutdown](crate::shutting_down) it finishes the message in hand. Then it flushes, sends EOF,
//!   and discards input until the peer has every reply, since closing over unread input would
//!   reset the connection. An idle connection closes at once.
//! - **TLS hang-ups.** A peer that leaves between frames without a close_notify alert counts as
//!   having sent EOF. So a protocol that must know that it got everything needs its own last
//!   message. Within a frame it is an `UnexpectedEof` error.

mod builder;
#[cfg(doctest)]
mod compile_fail;
mod context;
mod controls;
mod datagrams;
mod deadlines;
mod dispatch;
mod driver;
mod dynamic;
mod events;
mod failure;
mod files;
mod flushes;
mod framed;
mod handle;
mod handler;
mod input;
mod life;
mod logging;
mod mail;
mod mailbox;
mod mailbox_reader;
mod messages;
mod not_send;
mod outbound;
mod outbox;
mod output;
mod pool;
mod set;
mod stages;
mod switched;
mod test_channel;
mod test_stream;
mod transport;

pub use builder::Pipeline;
pub use context::Context;
pub use datagrams::UdpTransport;
pub use deadlines::Idle;
pub use dynamic::{BoxStages, DynNext, Optional};
pub use events::{TimerId, UserEvent};
pub use failure::TryWriteError;
pub use framed::Framed;
pub use handle::ChannelHandle;
pub use handler::{Ending, Handler, Next};
pub use logging::Logging;
pub use outbound::{Emitter, Outbound};
pub use set::{Broadcast, ChannelSet, SlowMember};
pub use stages::Stages;
pub use switched::Switched;
pub use test_channel::TestChannel;
pub use test_stream::TestStream;

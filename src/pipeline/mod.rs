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
//!   and waits until the peer has every reply. An idle connection closes at once.
//! - **Unfinished output.** If output is given up or a reply is left unfinished, as at a timeout, a
//!   panic or an error in mid-reply, the peer gets a reset, and no trailer and no EOF.
//! - **TLS hang-ups.** A peer that leaves between frames without a close_notify alert counts as
//!   having sent EOF. So a protocol that must know that it got everything needs its own last
//!   message. Within a frame it is an `UnexpectedEof` error.

// Each module uses only those above it. To follow one message, start at `driver/run.rs`, which is the pipeline's task,
// and go on to `stages/chain.rs` and `state/writing.rs`. `builder` puts those together. `input` holds the bytes that wait
// for the decoder, and `handles` is the way in from other threads. `framed` and `testing` can be read last.

mod input;

mod handles;

mod state;

mod stages;

mod driver;

mod builder;
mod framed;
mod testing;

pub use builder::Pipeline;
pub use driver::datagrams::UdpTransport;
pub use driver::transport::PipelineTransport;
pub use framed::Framed;
pub use handles::errors::TryWriteError;
pub use handles::handle::ChannelHandle;
pub use handles::set::{Broadcast, ChannelSet, SlowMember};
pub use stages::chain::Stages;
pub use stages::context::Context;
pub use stages::dynamic::{BoxStages, DynNext, Optional};
pub use stages::handler::{Ending, Handler, Next};
pub use stages::logging::Logging;
pub use stages::outbound::{Emitter, Outbound};
pub use state::deadlines::Idle;
pub use state::events::{TimerId, UserEvent};
pub use testing::channel::TestChannel;
pub use testing::stream::TestStream;

/// What a protocol of this crate's needs in order to be a pipeline's transport and first stage.
#[cfg(feature = "websocket")]
pub(crate) mod internals {
    pub(crate) use super::driver::transport::TransportIo;
    pub(crate) use super::handles::batch::Encoding;
    pub(crate) use super::stages::chain::StageEvent;
    pub(crate) use super::stages::handler::Sealed;
    pub(crate) use super::state::queue::{Boundary, Put, PutBoundary, WriteQueue};
    pub(crate) use super::state::shared::{HandlerCall, PipelineState, StateOwner};
}

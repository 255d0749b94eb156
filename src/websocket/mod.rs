//! WebSocket (RFC 6455), as the first stage of a [pipeline](crate::pipeline). Needs the `websocket` feature.
//!
//! A [`WebSocket`] holds the settings and makes the handshake, over TCP, TLS or any other stream channel.
//! The result is a pipeline of [`Message`]s, so handlers, timeouts, handles, sets, the test channel and the
//! drain work as they do for lines. An idle connection holds no buffer.
//!
//! ```
//! use loopgroup::{net::TcpChannel, websocket::WebSocket};
//!
//! async fn echo(channel: TcpChannel) -> std::io::Result<()> {
//!     let pipeline = WebSocket::new().accept(channel).await?;
//!     pipeline.run(async |message, ctx| ctx.write(message).await).await
//! }
//! ```
//!
//! Handlers get whole text and binary messages. The rest is done for them:
//!
//! - **Pings** are answered in their turn among the messages, so a handler that waits holds the answer back.
//!   A silent peer is [pinged](WebSocket::ping_interval), and given up if it stays silent.
//! - **The peer's Close** ends the input as an EOF does. Replies that are under way are delivered, and then
//!   it is answered. It is a [`Close`] among the channel's [attributes](crate::net::Attributes). A peer that just
//!   hangs up between messages has none, and is no error. A Close waits its turn too, so while a handler waits,
//!   [`closing`](crate::pipeline::Context::closing) resolves only if the peer also hangs up.
//! - **This side's Close** is sent whenever the pipeline ends in good order, and the peer then has a second to
//!   close too. Its answer is not kept. To choose the code, pass a [`Message::Close`] to `write_and_close`, which does
//!   not wait for a peer that has stopped reading. Output that is given up ends in a reset instead.
//!
//! | The pipeline ends | Code |
//! | --- | --- |
//! | By `close` | 1000 |
//! | At a shutdown, its maximum age or its idle timeout | 1001 |
//! | At a frame that breaks the protocol | 1002 |
//! | At text that is not UTF-8, or data that does not inflate | 1007 |
//! | At a message over the [limit](WebSocket::max_message_size) | 1009 |
//! | At a handler's error, if it has not begun to reply | 1011 |

// Read `frames` first, which is the wire format, with `message` and `deflate`. Then `stage` and `transport`
// put that in a pipeline. Last, `server` and `client` open one by the `settings`, and share `handshake`.

mod client;
mod deflate;
mod frames;
mod handshake;
mod message;
mod server;
mod settings;
mod stage;
mod transport;

pub use client::HandshakeRefused;
pub use message::{Close, Message};
pub use server::Handshake;
#[cfg(feature = "hyper")]
pub(crate) use server::refusing;
pub use settings::WebSocket;
pub use stage::WebSocketStage;
pub use transport::{WebSocketPipeline, WebSocketTransport};

#[doc(no_inline)]
pub use http;

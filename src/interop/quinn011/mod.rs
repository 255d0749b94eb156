//! QUIC through quinn 0.11. Needs the `quinn` feature.
//!
//! Depend on quinn with `default-features = false` and a crypto feature such as `rustls-ring`.
//!
//! A server is a [`ServerBootstrap`](crate::ServerBootstrap) whose handler takes a [`QuicChannel`]. It has an
//! endpoint on every worker, and each connection stays on one for life.
//!
//! ```no_run
//! use loopgroup::interop::quinn011::{QuicChannel, QuicSettings};
//! use quinn::{EndpointConfig, ServerConfig};
//!
//! async fn echo(connection: QuicChannel) -> std::io::Result<()> {
//!     connection.serve_streams(async |send, receive| {
//!         while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
//!             send.write_chunk(chunk.bytes).await?;
//!         }
//!         Ok(())
//!     }).await
//! }
//!
//! fn serve(config: ServerConfig) -> std::io::Result<()> {
//!     let settings = QuicSettings::new(EndpointConfig::default(), config);
//!     loopgroup::run(async |groups| groups.server().child_handler(echo).bind("[::]:4433", settings).await)
//! }
//! ```
//!
//! A client makes an [`endpoint`]. quinn's own `Endpoint::server` and `Endpoint::client` look for one of its
//! runtimes, and fail here.

// `runtime` and `socket` give quinn a loop's tasks, timers and UDP, which is all that a client needs. `server` starts an
// endpoint on each worker, `steering` gets each packet to the right one, and `channel` is a connection as its handler sees it.

mod channel;
mod runtime;
mod server;
mod socket;
mod steering;

pub use channel::QuicChannel;
pub use runtime::{endpoint, runtime};
pub use server::QuicSettings;

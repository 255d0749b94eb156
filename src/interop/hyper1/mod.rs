//! HTTP/1 and HTTP/2 through hyper 1. Needs the `hyper` feature.
//!
//! [`serve`] runs a hyper or tower service, such as an axum `Router`, on a channel, and [`Http`]
//! does so with other settings. [`client`] makes hyper-util's pooled client. To drive hyper's own
//! builders instead, give them an [`Io`], the [`Executor`] and the [`Timer`].
//!
//! ```
//! use axum::{Router, routing::get};
//! use bytes::Bytes;
//! use http_body_util::{BodyExt, Empty};
//! use loopgroup::interop::hyper1;
//! use loopgroup::{EventLoopGroup, ServerBootstrap, net::TcpChannel};
//!
//! let group = EventLoopGroup::new(1)?;
//! let app = Router::new().route("/", get(async || "Hello, World!"));
//! loopgroup::block_on(async {
//!     let server = ServerBootstrap::new(&group, &group)
//!         .child_handler(async |channel: TcpChannel| hyper1::serve(channel, app).await)
//!         .bind("127.0.0.1:0")
//!         .await?;
//!
//!     let url = format!("http://{}/", server.local_addr());
//!     let response = hyper1::client::<Empty<Bytes>>().get(url.parse()?).await?;
//!     assert_eq!(response.collect().await?.to_bytes(), "Hello, World!");
//!     assert!(group.shutdown_gracefully().await.is_clean());
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// Read the server from `server`, which has the call and its settings, to `connection`, the task that serves
// one client, and then `http1` and `http2`. hyper tells nothing of what it is doing. So the `transport` and the
// `exchange` that it is given report to a `state`, which that task reads. The transport reads and writes
// through `buffered`, and `streams` follows HTTP/2's frames as they pass. The other files each stand alone.

mod buffered;
mod client;
mod connection;
mod exchange;
mod http1;
mod http2;
mod io;
mod note;
mod offload;
mod runtime;
mod server;
mod service;
mod state;
mod streams;
mod transport;
#[cfg(feature = "websocket")]
mod websocket;

pub use client::{ClientStream, Connector, client, client_builder};
pub use io::Io;
pub use offload::{Offload, OffloadLayer, Offloaded};
pub use runtime::{Executor, Timer};
pub use server::{Http, serve};
pub use service::HttpService;

//! Adapters that run other crates on this crate's loops, with no second reactor.
//!
//! Each is behind a feature that is off by default. A module is named after the version that it
//! adapts. A later version gets a new module and a new feature, and the old ones keep their meaning.
//! hyper-util 0.1 appears in the API of `hyper1`, and is fixed with it.
//!
//! | Feature | Module | For |
//! | --- | --- | --- |
//! | `axum` | `hyper1` | axum 0.8's `ConnectInfo` in each request |
//! | `hyper` | `hyper1` | hyper 1 and what builds on it: axum, tonic, tower, hyper-util's client |
//! | `prometheus` | `prometheus026` | prometheus-client 0.26 |
//! | `quinn` | `quinn011` | quinn 0.11 |
//! | `rustls` | `rustls023` | rustls 0.23 |
//! | `tokio` | `tokio1` | crates written against tokio's I/O traits |
//! | `tokio-runtime` | `tokio1` | crates that need tokio's runtime |
//! | `tokio-util` | `tokio_util07` | codecs written for tokio-util 0.7 |
//!
//! A crate written against the `futures` traits needs no adapter. No adapter chooses a crypto provider
//! or starts a thread, though a client looks host names up on the blocking pool. hyper, quinn and
//! tokio-util depend on the tokio crate, and hyper-util's client has its runtime compiled, but only
//! `with_tokio` and `tokio1::block_on` start one.

#[cfg(any(feature = "hyper", feature = "tokio"))]
mod adapter;
#[cfg(feature = "hyper")]
pub mod hyper1;
#[cfg(feature = "prometheus")]
pub mod prometheus026;
#[cfg(feature = "quinn")]
pub mod quinn011;
#[cfg(feature = "rustls")]
pub mod rustls023;
#[cfg(feature = "tokio")]
pub mod tokio1;
#[cfg(feature = "tokio-util")]
pub mod tokio_util07;

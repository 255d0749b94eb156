//! Other crates on our loops: the adapters, the examples that use them, and those that need none.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod draining;
mod examples;
mod fixtures;
mod futures_crates;
mod hang_ups;
mod http1;
mod http2;
mod http_client;
mod mock_postgres;
mod pem;
mod pipelines;
mod quic;
mod reactors;
mod tls;
mod tokio_traits;
mod ways_round;

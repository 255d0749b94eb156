//! Other crates on our loops: the adapters, the examples that use them, and those that need none.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod certificates;
mod draining;
mod endings;
mod examples;
mod fixtures;
mod futures_crates;
mod gateway;
mod hang_ups;
mod http1;
mod http2;
mod http_client;
#[cfg(unix)]
mod memory;
mod mock_postgres;
mod naming;
mod offload;
mod pem;
mod pipelines;
mod prometheus;
mod quic;
mod quic_servers;
mod reactors;
#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
mod real_servers;
#[cfg(feature = "sim")]
mod seeded;
mod slow_clients;
mod stacks;
mod tls;
#[cfg(unix)]
mod tls_records;
#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
mod tokio_crates;
#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
mod tokio_files;
#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
mod tokio_streams;
mod tokio_traits;
mod websocket;

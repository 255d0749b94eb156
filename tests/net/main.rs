//! Channels, listeners, servers, clients and signals, used as a program uses them.
//!
//! All traffic stays on the loopback interface, which must have `::1`.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod child;
mod fixtures;
mod logs;

mod accepting;
mod addresses;
mod adopting;
mod backlog;
mod channels;
mod clients;
mod closing;
mod conformance;
mod connection;
mod cost;
mod draining;
mod examples;
mod files;
mod front_page;
#[cfg(feature = "io-uring")]
mod io_uring;
mod limits;
mod listeners;
mod model;
mod observing;
mod offload;
mod peeking;
mod peer_addrs;
mod per_channel;
mod pools;
mod proxy_headers;
mod readiness;
mod relay;
mod servers;
mod signals;
mod sources;
mod splicing;
mod throttling;
mod udp;
#[cfg(target_os = "linux")]
mod udp_servers;
mod unix;
mod unix_datagrams;

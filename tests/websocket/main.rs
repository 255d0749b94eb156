//! WebSocket, frame by frame on a test channel, and between its own two sides.

#[path = "../support/mod.rs"]
mod support;

mod closing;
mod fixtures;
mod framing;
mod handshake;

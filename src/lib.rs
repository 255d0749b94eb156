//! An async runtime with the threading model of Netty.

pub mod codec;

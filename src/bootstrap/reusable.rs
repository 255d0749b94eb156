//! What a pool asks of a connection.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_io::AsyncRead;

use crate::net::Channel;

/// A connection that can tell a [`Pool`](crate::Pool) when it is no longer fit for a request.
///
/// Every stream [channel](Channel) is one, and so is a [`Framed`](crate::pipeline::Framed) over one. A type
/// of your own can ask the stream that it holds:
///
/// ```
/// use loopgroup::{Reusable, net::TcpChannel};
/// use std::task::{Context, Poll};
///
/// struct Session(TcpChannel);
///
/// impl Reusable for Session {
///     fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
///         self.0.poll_broken(cx)
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "implement `Reusable` for a type of your own that holds the connection"
)]
pub trait Reusable: 'static {
    /// Resolves once the connection, which lies idle, has closed or failed, or has been sent
    /// something that no request asked for.
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

impl<S: Channel + AsyncRead + Unpin + 'static> Reusable for S {
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(self).poll_read(cx, &mut [0]).map(drop)
    }
}

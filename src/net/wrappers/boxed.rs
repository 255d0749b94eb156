//! Any stream channel, as one type.

use std::any::Any;
use std::fmt;
use std::io::{self, IoSliceMut};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use super::write_through;
use crate::net::{BareSocket, Channel, ChannelInfo, PlainTcp};

/// Any stream channel as one type: TCP, TLS, Unix, or a [WebSocket's bytes](crate::net::MessageChannel).
///
/// The code that takes it is compiled once, and each read and write is a dynamic call.
///
/// ```
/// use loopgroup::net::{BoxChannel, TcpChannel};
/// use loopgroup::{codec::LinesCodec, pipeline::Pipeline};
///
/// async fn serve(channel: BoxChannel) -> std::io::Result<()> {
///     let lines = Pipeline::new(channel).codec(LinesCodec::new(1024));
///     lines.run(async |line, ctx| ctx.write(line).await).await
/// }
///
/// async fn serve_tcp(channel: TcpChannel) -> std::io::Result<()> {
///     serve(BoxChannel::new(channel)).await
/// }
/// ```
pub struct BoxChannel(Box<dyn AnyStream>);

trait AnyStream: Channel + AsyncRead + AsyncWrite + Unpin + Send + Any {}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin + Send + Any> AnyStream for C {}

impl BoxChannel {
    /// Boxes `channel`.
    pub fn new(channel: impl Channel + AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Self {
        Self(Box::new(channel))
    }

    /// The channel inside, if it is a `C`.
    pub fn downcast_ref<C: 'static>(&self) -> Option<&C> {
        (&*self.0 as &dyn Any).downcast_ref()
    }
}

impl Channel for BoxChannel {
    fn info(&self) -> &ChannelInfo {
        self.0.info()
    }

    fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
        self.0.as_plain_tcp()
    }

    fn as_bare_socket(&self) -> Option<BareSocket<'_>> {
        (*self.0).as_bare_socket()
    }
}

impl AsyncRead for BoxChannel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }

    fn poll_read_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read_vectored(cx, bufs)
    }
}

impl AsyncWrite for BoxChannel {
    write_through!(0);
}

impl fmt::Debug for BoxChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BoxChannel").field(self.info()).finish()
    }
}

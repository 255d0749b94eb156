//! What all channel types have in common. Each keeps its [`Registered`](super::Registered) source
//! in a field named `io`.

/// The identity that every channel has.
macro_rules! channel {
    ($name:ident $(<$param:ident: $bound:path>)? $(, $unacknowledged:expr)?) => {
        impl$(<$param: $bound>)? $name$(<$param>)? {
            /// A number that no other channel in the process has.
            pub fn id(&self) -> $crate::net::ChannelId {
                self.io.info().id()
            }

            /// The loop that this belongs to for life.
            pub fn event_loop(&self) -> &$crate::EventLoop {
                self.io.info().event_loop()
            }

            /// Values that code has attached to this, by type.
            pub fn attributes(&self) -> &$crate::net::Attributes {
                self.io.info().attributes()
            }
        }

        impl$(<$param: $bound>)? $crate::net::Channel for $name$(<$param>)? {
            fn info(&self) -> &$crate::net::ChannelInfo {
                self.io.info()
            }

            $(fn unacknowledged_bytes(&self) -> Option<usize> {
                $unacknowledged(self.io.source().get_ref())
            }

            fn queued_bytes(&self) -> Option<usize> {
                $crate::sys::tcp::send_queue(self.io.source().get_ref())
            })?
        }

        impl$(<$param: $bound>)? std::fmt::Debug for $name$(<$param>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(self.io.info()).finish()
            }
        }
    };
}

/// A channel that is a socket.
macro_rules! socket_channel {
    ($name:ident $(, $unacknowledged:expr)?) => {
        channel!($name $(, $unacknowledged)?);

        #[cfg(unix)]
        impl std::os::fd::AsFd for $name {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.io.source().get_ref().as_fd()
            }
        }

        #[cfg(unix)]
        impl std::os::fd::AsRawFd for $name {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                self.io.source().get_ref().as_raw_fd()
            }
        }

        #[cfg(windows)]
        impl std::os::windows::io::AsSocket for $name {
            fn as_socket(&self) -> std::os::windows::io::BorrowedSocket<'_> {
                self.io.source().get_ref().as_socket()
            }
        }
    };
}

/// A socket that carries a stream of bytes.
macro_rules! stream_channel {
    ($name:ident, $unacknowledged:expr) => {
        socket_channel!($name, $unacknowledged);

        impl $name {
            /// Splits the channel into halves that can go to different tasks. It closes when both
            /// have been dropped. Within one task, `&channel` can read and write as it is.
            pub fn into_split(self) -> ($crate::net::ReadHalf<Self>, $crate::net::WriteHalf<Self>) {
                $crate::net::halves::split(self, Self::send_eof)
            }

            /// Resolves when the peer has gone, without reading what it sent.
            ///
            /// That is when it has closed or reset the connection, or only its sending side, since
            /// the two look the same from here. It also resolves if the channel's loop stops. A
            /// close that is queued behind more data than the buffers hold cannot be seen.
            ///
            /// # Cancel safety
            ///
            /// This future changes nothing, and may be dropped at any time.
            pub async fn closed(&self) {
                let closed = std::future::poll_fn(|cx| {
                    let closed = self.io.poll(cx, $crate::sys::Socket::poll_peer_closed);
                    if closed.is_pending() && !$crate::sys::EDGE_TRIGGERED {
                        $crate::event_loop::local::retry_later(cx.waker());
                    }
                    closed
                });
                let _ = closed.await;
            }

            fn send_eof(&self) -> std::io::Result<()> {
                self.io.source().shut_down_writing()
            }
        }

        stream_channel!(@read $name, this => this);
        stream_channel!(@read &$name, this => this);
        stream_channel!(@read $crate::net::ReadHalf<$name>, this => this.channel());
        stream_channel!(@write $name, this => this);
        stream_channel!(@write &$name, this => this);
        stream_channel!(@write $crate::net::WriteHalf<$name>, this => this.channel());
    };

    (@read $reader:ty, $this:ident => $channel:expr) => {
        impl futures_io::AsyncRead for $reader {
            #[inline]
            fn poll_read(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                buf: &mut [u8],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll(cx, |socket, cx| socket.poll_read(cx, buf))
            }

            fn poll_read_vectored(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                bufs: &mut [std::io::IoSliceMut<'_>],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll(cx, |socket, cx| socket.poll_read_vectored(cx, bufs))
            }
        }
    };

    (@write $writer:ty, $this:ident => $channel:expr) => {
        /// Nothing is buffered, so `flush` does nothing. `close` sends EOF and leaves reading open.
        impl futures_io::AsyncWrite for $writer {
            #[inline]
            fn poll_write(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                buf: &[u8],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll(cx, |socket, cx| socket.poll_write(cx, buf))
            }

            fn poll_write_vectored(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                bufs: &[std::io::IoSlice<'_>],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll(cx, |socket, cx| socket.poll_write_vectored(cx, bufs))
            }

            #[inline]
            fn poll_flush(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<std::io::Result<()>> {
                let $this = &*self;
                $channel.io.lend(cx.waker(), $crate::sys::Socket::poll_flush)
            }

            fn poll_close(
                self: std::pin::Pin<&mut Self>,
                _: &mut std::task::Context<'_>,
            ) -> std::task::Poll<std::io::Result<()>> {
                let $this = &*self;
                std::task::Poll::Ready($channel.send_eof())
            }
        }
    };
}

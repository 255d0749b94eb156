//! What all channel types have in common. Each keeps its [`Registered`](super::Registered) source
//! in a field named `io`.

/// The identity that every channel has.
macro_rules! channel {
    ($name:ident $(<$param:ident: $bound:path>)? $(, { $($more:item)* })?) => {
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

            $($($more)*)?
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
    ($name:ident $(, $more:tt)?) => {
        channel!($name $(, $more)?);

        #[cfg(unix)]
        impl std::os::fd::AsFd for $name {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.io.source().options().as_fd()
            }
        }

        #[cfg(unix)]
        impl std::os::fd::AsRawFd for $name {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsFd::as_fd(self).as_raw_fd()
            }
        }

        #[cfg(windows)]
        impl std::os::windows::io::AsSocket for $name {
            fn as_socket(&self) -> std::os::windows::io::BorrowedSocket<'_> {
                self.io.source().options().as_socket()
            }
        }
    };
}

/// A socket that carries a stream of bytes.
macro_rules! stream_channel {
    ($name:ident, $std:ty $(, plain: $plain:expr)?) => {
        socket_channel!($name, {
            $(fn as_plain_tcp(&self) -> Option<$crate::net::PlainTcp<'_>> {
                $plain(self)
            })?

            fn as_bare_socket(&self) -> Option<$crate::net::BareSocket<'_>> {
                self.io.bare()
            }
        });

        impl $name {
            /// Takes the connection off its loop, once what was written has gone to the system. Gives its socket,
            /// which is nonblocking, and the input that had been taken from that but not read. A
            /// [`Server`](crate::Server) can adopt the two.
            ///
            /// # Errors
            ///
            /// Fails if the connection is broken or has been given up, if descriptors have run out, and in a simulation.
            ///
            /// # Cancel safety
            ///
            /// Dropping the future drops the channel.
            pub async fn into_std(self) -> std::io::Result<($std, Vec<u8>)> {
                let simulated = || std::io::Error::new(std::io::ErrorKind::Unsupported, "a simulated channel has no socket");
                let (socket, unread) = self.io.bare().ok_or_else(simulated)?.detach().await?;
                Ok((socket.into(), unread))
            }

            /// Splits the channel into halves that can go to different tasks. It closes when both
            /// have been dropped. Within one task, `&channel` can read and write as it is.
            pub fn into_split(self) -> ($crate::net::ReadHalf<Self>, $crate::net::WriteHalf<Self>) {
                use $crate::net::halves::{end_output, split};
                split(self, |channel| end_output(channel, |it| it.io.send_eof()))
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
                    let closed = self.io.registered().poll(cx, $crate::sys::Socket::poll_peer_closed);
                    if closed.is_pending() && !$crate::sys::EDGE_TRIGGERED {
                        $crate::event_loop::local::retry_later(cx.waker());
                    }
                    closed
                });
                let _ = closed.await;
            }
        }

        stream_channel!(@reading $name, this => this);
        stream_channel!(@reading $crate::net::ReadHalf<$name>, this => this.channel());
        stream_channel!(@writing $name, this => this);
        stream_channel!(@writing $crate::net::WriteHalf<$name>, this => this.channel());
        stream_channel!(@read $name, this => this);
        stream_channel!(@read &$name, this => this);
        stream_channel!(@read $crate::net::ReadHalf<$name>, this => this.channel());
        stream_channel!(@write $name, this => this);
        stream_channel!(@write &$name, this => this);
        stream_channel!(@write $crate::net::WriteHalf<$name>, this => this.channel());
    };

    (@reading $reader:ty, $this:ident => $channel:expr) => {
        impl $reader {
            /// Waits until there is input, EOF or an error for [`try_read`](Self::try_read).
            ///
            /// That call may still give `WouldBlock`, as when another task reads first. Wait
            /// again then. [`TcpChannel`](crate::net::TcpChannel) has an example.
            ///
            /// # Errors
            ///
            /// Fails once the channel's loop has stopped. The error of a broken connection comes
            /// either from here or from the read.
            ///
            /// # Cancel safety
            ///
            /// Nothing is consumed, so nothing is lost if this future is dropped.
            pub async fn readable(&self) -> std::io::Result<()> {
                let $this = self;
                $channel.io.readable().await
            }

            /// Reads what has arrived, without waiting. Returns 0 at EOF.
            ///
            /// # Errors
            ///
            /// Fails with `WouldBlock` if nothing has arrived, and otherwise as a read does.
            pub fn try_read(&self, buf: &mut [u8]) -> std::io::Result<usize> {
                let $this = self;
                $channel.io.try_read(buf)
            }

            /// Waits for input and copies it to `buf`, but leaves it to be read. Returns 0 at EOF.
            ///
            /// # Errors
            ///
            /// Fails as a read does.
            ///
            /// # Cancel safety
            ///
            /// Nothing is consumed, so nothing is lost if this future is dropped.
            pub async fn peek(&self, buf: &mut [u8]) -> std::io::Result<usize> {
                let $this = self;
                $channel.io.peek(buf).await
            }
        }
    };

    (@writing $writer:ty, $this:ident => $channel:expr) => {
        impl $writer {
            /// Waits until [`try_write`](Self::try_write) is worth calling.
            ///
            /// A channel counts as writable until a write finds it full, so that call may still
            /// give `WouldBlock`. Wait again then.
            ///
            /// # Errors
            ///
            /// Fails once the channel's loop has stopped, or at its stall timeout.
            ///
            /// # Cancel safety
            ///
            /// This future changes nothing, and may be dropped at any time.
            pub async fn writable(&self) -> std::io::Result<()> {
                let $this = self;
                std::future::poll_fn(|cx| $channel.io.poll_writable(cx)).await
            }

            /// Writes as much of `buf` as there is room for, without waiting, and returns how much.
            /// [io_uring](crate::Backend::IoUring) buffers it, as it does any write.
            ///
            /// # Errors
            ///
            /// Fails with `WouldBlock` if there is no room, and otherwise as a write does.
            pub fn try_write(&self, buf: &[u8]) -> std::io::Result<usize> {
                let $this = self;
                $channel.io.try_write(buf)
            }
        }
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
                $channel.io.poll_read(cx, buf)
            }

            fn poll_read_vectored(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                bufs: &mut [std::io::IoSliceMut<'_>],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll_read_vectored(cx, bufs)
            }
        }
    };

    (@write $writer:ty, $this:ident => $channel:expr) => {
        /// `flush` waits for what [io_uring](crate::Backend::IoUring) has buffered. mio buffers
        /// nothing. `close` flushes, sends EOF and leaves reading open.
        impl futures_io::AsyncWrite for $writer {
            #[inline]
            fn poll_write(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                buf: &[u8],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll_write(cx, buf)
            }

            fn poll_write_vectored(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
                bufs: &[std::io::IoSlice<'_>],
            ) -> std::task::Poll<std::io::Result<usize>> {
                let $this = &*self;
                $channel.io.poll_write_vectored(cx, bufs)
            }

            #[inline(always)] // Without the crate's forced inlining, an echo took 934 instructions in place of 812.
            fn poll_flush(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<std::io::Result<()>> {
                let $this = &*self;
                $channel.io.poll_flush(cx)
            }

            fn poll_close(
                self: std::pin::Pin<&mut Self>,
                cx: &mut std::task::Context<'_>,
            ) -> std::task::Poll<std::io::Result<()>> {
                let $this = &*self;
                $channel.io.poll_close(cx)
            }
        }
    };
}

//! What every stream transport does alike.

mod cases;

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use loopgroup::net::{Channel, ReadHalf, TcpChannel, UnixChannel, UnixListener, WriteHalf};

use crate::fixtures::{ANY_PORT, Scratch, next_turn, tcp_pair};

trait Transport: 'static {
    type End: End;
    fn pair() -> impl Future<Output = (Self::End, Self::End)> + Send;
}

trait End: AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static {
    /// The whole channel, by reference.
    fn shared(&self) -> impl AsyncRead + AsyncWrite + AsFd + Channel + Unpin;
    async fn closed(&self);
    fn try_read(&self, buf: &mut [u8]) -> io::Result<usize>;
    fn try_write(&self, buf: &[u8]) -> io::Result<usize>;
    async fn readable(&self) -> io::Result<()>;
    async fn writable(&self) -> io::Result<()>;
    async fn peek(&self, buf: &mut [u8]) -> io::Result<usize>;
}

struct TcpV4;
struct TcpV6;
/// After a few small messages, from when io_uring reads a channel ahead.
struct TcpUsed;
struct Unix;
struct TcpHalves;
struct UnixHalves;

impl Transport for TcpV4 {
    type End = TcpChannel;
    async fn pair() -> (TcpChannel, TcpChannel) {
        tcp_pair(ANY_PORT).await
    }
}

impl Transport for TcpV6 {
    type End = TcpChannel;
    async fn pair() -> (TcpChannel, TcpChannel) {
        tcp_pair("[::1]:0").await
    }
}

impl Transport for TcpUsed {
    type End = TcpChannel;
    async fn pair() -> (TcpChannel, TcpChannel) {
        let (near, far) = tcp_pair(ANY_PORT).await;
        for (mut from, mut to) in [(&near, &far), (&far, &near)].repeat(4) {
            from.write_all(b"!").await.unwrap();
            assert_eq!(to.read(&mut [0; 8]).await.unwrap(), 1);
        }
        next_turn().await;
        (near, far)
    }
}

impl Transport for Unix {
    type End = UnixChannel;
    async fn pair() -> (UnixChannel, UnixChannel) {
        let scratch = Scratch::new();
        let listener = UnixListener::bind(scratch.file("socket")).unwrap();
        let client = UnixChannel::connect(scratch.file("socket")).await.unwrap();
        (client, listener.accept().await.unwrap().0)
    }
}

struct Halves<C>((ReadHalf<C>, WriteHalf<C>));

macro_rules! ends {
    ($($channel:ty, $whole:ty, $halves:ty;)*) => {$(
        impl End for $channel {
            fn shared(&self) -> impl AsyncRead + AsyncWrite + AsFd + Channel + Unpin {
                self
            }
            async fn closed(&self) {
                <$channel>::closed(self).await
            }
            fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
                <$channel>::try_read(self, buf)
            }
            fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
                <$channel>::try_write(self, buf)
            }
            async fn readable(&self) -> io::Result<()> {
                <$channel>::readable(self).await
            }
            async fn writable(&self) -> io::Result<()> {
                <$channel>::writable(self).await
            }
            async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
                <$channel>::peek(self, buf).await
            }
        }

        impl End for Halves<$channel> {
            fn shared(&self) -> impl AsyncRead + AsyncWrite + AsFd + Channel + Unpin {
                self.0.0.channel()
            }
            async fn closed(&self) {
                self.0.1.channel().closed().await
            }
            fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
                self.0.0.try_read(buf)
            }
            fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
                self.0.1.try_write(buf)
            }
            async fn readable(&self) -> io::Result<()> {
                self.0.0.readable().await
            }
            async fn writable(&self) -> io::Result<()> {
                self.0.1.writable().await
            }
            async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
                self.0.0.peek(buf).await
            }
        }

        impl Transport for $halves {
            type End = Halves<$channel>;
            async fn pair() -> (Self::End, Self::End) {
                let (near, far) = <$whole>::pair().await;
                (Halves(near.into_split()), Halves(far.into_split()))
            }
        }
    )*};
}

ends! {
    TcpChannel, TcpV4, TcpHalves;
    UnixChannel, Unix, UnixHalves;
}

impl<C> AsyncRead for Halves<C>
where
    ReadHalf<C>: AsyncRead,
{
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.0).poll_read(cx, buf)
    }

    fn poll_read_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.0).poll_read_vectored(cx, bufs)
    }
}

impl<C> AsyncWrite for Halves<C>
where
    WriteHalf<C>: AsyncWrite,
{
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.1).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.1).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.1).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.1).poll_close(cx)
    }
}

macro_rules! suite {
    ([$($module:ident: $transport:ident $(and $simulated:ident)?),*] $cases:tt) => {$(
        suite!($module, on_the_system, $transport, $cases);
        $(
            #[cfg(feature = "sim")]
            suite!($simulated, in_simulations, $transport, $cases);
        )?
    )*};
    ($module:ident, $run:ident, $transport:ident, [$($case:ident,)*]) => {
        mod $module {$(
            #[test]
            fn $case() {
                super::$run(super::cases::$case::<super::$transport>);
            }
        )*}
    };
}

fn on_the_system<F: Future<Output = ()>>(case: fn() -> F) {
    crate::support::run(case());
}

/// Nothing is split, since some cases count on what the system does with a few bytes.
#[cfg(feature = "sim")]
fn in_simulations<F: Future<Output = ()> + 'static>(case: fn() -> F) {
    let explored = loopgroup::sim::explore(0..3, |sim| {
        sim.set_blocking_limit(crate::support::PATIENCE);
        sim.set_default_link(loopgroup::sim::Link::new().split_rate(0.0));
        sim.add_host("host", move || loopgroup::block_on(case()));
        Ok(sim.run()?)
    });
    explored.unwrap();
}

suite! {
    [
        tcp_v4: TcpV4 and simulated_v4, tcp_v6: TcpV6 and simulated_v6, tcp_used: TcpUsed, unix: Unix,
        tcp_halves: TcpHalves and simulated_halves, unix_halves: UnixHalves
    ]
    [
        bytes_cross_both_ways_at_once_intact,
        vectored_writes_and_reads_use_every_buffer,
        more_buffers_than_the_system_takes_lose_nothing,
        empty_buffers_disturb_nothing,
        data_and_eof_in_one_event_give_five_then_zero,
        close_sends_eof_and_leaves_reading_open,
        reading_resumes_after_its_budget_with_no_new_event,
        a_writer_parks_while_a_half_closed_peer_does_not_read,
        a_parked_writer_fails_when_the_peer_goes,
        tasks_that_read_one_channel_all_finish_without_spinning,
        tasks_that_write_one_channel_all_finish_without_spinning,
        input_wakes_the_reader_and_frees_its_waker,
        dropping_a_channel_frees_its_wakers_though_its_info_lives,
        closed_tells_of_the_peer_going_and_reads_nothing,
        our_own_close_is_not_the_peer_going,
        another_thread_can_use_it_and_is_counted,
        it_fails_once_its_loop_has_stopped,
        readable_waits_for_input_or_eof_and_consumes_nothing,
        try_read_and_try_write_carry_every_byte_in_order,
        writable_waits_from_a_refused_write_until_there_is_room,
        peek_waits_for_input_and_leaves_it,
        input_wakes_every_task_that_waits_for_readable,
        a_task_that_is_always_ready_still_yields,
        waits_and_attempts_fail_once_the_loop_has_stopped,
    ]
}

// Dropping a writing half sends EOF, which would come before the reset.
suite! {
    [tcp_whole: TcpV4 and simulated_whole, tcp_used_whole: TcpUsed, unix_whole: Unix]
    [a_reset_ends_the_waits_and_is_left_for_the_attempts,]
}

//! What the two runtimes have in common, so that most work is written once for both.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use futures_util::{AsyncRead, AsyncWrite, FutureExt};
use loopgroup::net::{TcpChannel, UnixChannel};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

pub const ANY_PORT: &str = "127.0.0.1:0";

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

pub trait Runtime: 'static {
    type Tcp: Duplex;
    type Unix: Duplex;

    /// Runs `work` as a task on the calling thread, where spawns and wakes take the local path.
    fn run<T: Send + 'static>(
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T>;
    fn spawn<T: Send + 'static>(
        task: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = T> + Send;
    fn spawn_blocking(
        job: impl FnOnce() -> usize + Send + 'static,
    ) -> impl Future<Output = usize> + Send;
    fn sleep(duration: Duration) -> impl Future<Output = ()> + Send + 'static;
    fn resolve(name: &'static str) -> impl Future<Output = io::Result<Vec<SocketAddr>>> + Send;
    fn tcp_pair() -> io::Result<(Self::Tcp, Self::Tcp)>;
    fn unix(stream: UnixStream) -> io::Result<Self::Unix>;
}

pub struct Loopgroup;

impl Loopgroup {
    /// As `run`, for work that is not `Send`.
    pub fn run_local<T: 'static>(
        work: impl Future<Output = io::Result<T>> + 'static,
    ) -> io::Result<T> {
        loopgroup::block_on(async { loopgroup::task::spawn_local(work).await? })
    }
}

impl Runtime for Loopgroup {
    type Tcp = TcpChannel;
    type Unix = UnixChannel;

    fn run<T: Send + 'static>(
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        Self::run_local(work)
    }

    fn spawn<T: Send + 'static>(
        task: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = T> + Send {
        loopgroup::task::spawn_local(task).map(Result::unwrap)
    }

    fn spawn_blocking(
        job: impl FnOnce() -> usize + Send + 'static,
    ) -> impl Future<Output = usize> + Send {
        loopgroup::task::spawn_blocking(job).map(Result::unwrap)
    }

    fn sleep(duration: Duration) -> impl Future<Output = ()> + Send + 'static {
        loopgroup::time::sleep(duration)
    }

    async fn resolve(name: &'static str) -> io::Result<Vec<SocketAddr>> {
        loopgroup::net::resolve(name).await
    }

    fn tcp_pair() -> io::Result<(TcpChannel, TcpChannel)> {
        let (near, far) = tcp_pair()?;
        Ok((TcpChannel::from_std(near)?, TcpChannel::from_std(far)?))
    }

    fn unix(stream: UnixStream) -> io::Result<UnixChannel> {
        UnixChannel::from_std(stream)
    }
}

pub struct Tokio;

impl Tokio {
    /// With tokio's own I/O traits.
    pub fn native_tcp_pair() -> io::Result<(tokio::net::TcpStream, tokio::net::TcpStream)> {
        let (near, far) = tcp_pair()?;
        Ok((near.try_into()?, far.try_into()?))
    }
}

impl Runtime for Tokio {
    type Tcp = Compat<tokio::net::TcpStream>;
    type Unix = Compat<tokio::net::UnixStream>;

    fn run<T: Send + 'static>(
        work: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        thread_local! {
            /// It lasts, so that its blocking threads do, as loopgroup's do.
            static RUNTIME: tokio::runtime::Runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().expect("tokio starts");
        }
        RUNTIME.with(|runtime| runtime.block_on(async { tokio::spawn(work).await? }))
    }

    fn spawn<T: Send + 'static>(
        task: impl Future<Output = T> + Send + 'static,
    ) -> impl Future<Output = T> + Send {
        tokio::spawn(task).map(Result::unwrap)
    }

    fn spawn_blocking(
        job: impl FnOnce() -> usize + Send + 'static,
    ) -> impl Future<Output = usize> + Send {
        tokio::task::spawn_blocking(job).map(Result::unwrap)
    }

    fn sleep(duration: Duration) -> impl Future<Output = ()> + Send + 'static {
        tokio::time::sleep(duration)
    }

    async fn resolve(name: &'static str) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host(name).await?.collect())
    }

    fn tcp_pair() -> io::Result<(Self::Tcp, Self::Tcp)> {
        Self::native_tcp_pair().map(|(near, far)| (near.compat(), far.compat()))
    }

    fn unix(stream: UnixStream) -> io::Result<Self::Unix> {
        stream.set_nonblocking(true)?;
        Ok(tokio::net::UnixStream::from_std(stream)?.compat())
    }
}

fn tcp_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind(ANY_PORT)?;
    let (near, (far, _)) = (
        TcpStream::connect(listener.local_addr()?)?,
        listener.accept()?,
    );
    for end in [&near, &far] {
        end.set_nodelay(true)?;
        end.set_nonblocking(true)?;
    }
    Ok((near, far))
}

/// Runs `count` tasks at once, and waits for them all.
pub async fn at_once<R: Runtime, F>(count: usize, task: impl FnMut(usize) -> F) -> io::Result<()>
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    let tasks: Vec<_> = (0..count).map(task).map(R::spawn).collect();
    for task in tasks {
        task.await?;
    }
    Ok(())
}

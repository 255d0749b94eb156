//! The parts of a server that do not depend on the runtime.

use std::convert::Infallible;
use std::hint::black_box;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use bytes::Bytes;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use http_body_util::Full;
use hyper::{Response, server::conn::http1, service::service_fn};
use socket2::{Domain, Socket, Type};

/// Where every server binds.
pub const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// The backlog of every listener that lets it be set.
pub const BACKLOG: u16 = 4096;
/// The longest line that a line server accepts.
pub const MAX_LINE: usize = 8 * 1024;
/// The body of every HTTP response.
pub const GREETING: &str = "Hello, World!";
/// The length of a large download or upload.
pub const LARGE_BODY: usize = 1 << 20;

/// Makes a blocking listener on a free port of the loopback interface.
pub fn listen() -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&ADDRESS.into())?;
    socket.listen(BACKLOG.into())?;
    Ok(socket.into())
}

/// Tells the harness that the server is ready.
pub fn announce(address: SocketAddr) {
    println!("listening on {address}");
}

/// Echoes through one reused buffer of `size` bytes, calling `work` before each write.
pub async fn echo(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    size: usize,
    work: impl Fn(&[u8]),
) -> io::Result<()> {
    let mut buffer = vec![0; size];
    loop {
        let read = stream.read(&mut buffer).await?;
        if read == 0 {
            return Ok(());
        }
        work(&buffer[..read]);
        stream.write_all(&buffer[..read]).await?;
    }
}

/// Finds each line in `bytes` and copies it to `replies`, as a server that looked at lines would
/// have to. `partial` holds an unfinished line between calls.
#[inline]
pub fn copy_lines(bytes: &[u8], partial: &mut Vec<u8>, replies: &mut Vec<u8>) -> io::Result<()> {
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', bytes) {
        replies.append(partial);
        replies.extend_from_slice(&bytes[start..=end]);
        start = end + 1;
    }
    partial.extend_from_slice(&bytes[start..]);
    if partial.len() > MAX_LINE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(())
}

/// Hashes `bytes` many times over, so that a request costs the server far more than the client.
#[inline(never)]
pub fn compute(bytes: &[u8]) {
    let mut hash = 0_u64;
    for _ in 0..256 {
        for &byte in bytes {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }
    black_box(hash);
}

/// Answers every HTTP/1 request on `connection` with [`GREETING`].
pub async fn hello(connection: impl hyper::rt::Read + hyper::rt::Write + Unpin) -> io::Result<()> {
    let service = service_fn(|_request| async {
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from_static(
            GREETING.as_bytes(),
        ))))
    });
    let served = http1::Builder::new().serve_connection(connection, service);
    served.await.map_err(io::Error::other)
}

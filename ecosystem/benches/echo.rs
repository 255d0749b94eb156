//! Echo of 64-byte messages over 256 connections on one loop, beside tokio's current-thread
//! runtime: `cargo bench --bench echo`. An iteration is one message on every connection.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, ServerBootstrap};

const CONNECTIONS: usize = 256;
const MESSAGE: [u8; 64] = [b'm'; 64];
const BUFFER: usize = 1024;

fn start_loopgroup() -> io::Result<SocketAddr> {
    use futures::{AsyncReadExt, AsyncWriteExt};

    let group = EventLoopGroup::new(1)?;
    let bootstrap =
        ServerBootstrap::new(&group, &group).child_handler(async |mut channel: TcpChannel| {
            let mut buf = vec![0; BUFFER];
            while let len @ 1.. = channel.read(&mut buf).await? {
                channel.write_all(&buf[..len]).await?;
            }
            Ok(())
        });
    Ok(loopgroup::block_on(bootstrap.bind("127.0.0.1:0"))?.local_addr())
}

fn start_tokio() -> io::Result<SocketAddr> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let listener = runtime.block_on(async {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        socket.listen(4096)
    })?;
    let addr = listener.local_addr()?;
    let serve = async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                stream.set_nodelay(true)?;
                let mut buf = vec![0; BUFFER];
                while let len @ 1.. = stream.read(&mut buf).await? {
                    stream.write_all(&buf[..len]).await?;
                }
                io::Result::Ok(())
            });
        }
    };
    std::thread::spawn(move || runtime.block_on(serve));
    Ok(addr)
}

/// Keeps a message in flight on every connection: each reply is followed by the next message.
fn exchange(clients: &mut [TcpStream]) -> io::Result<()> {
    let mut reply = [0; MESSAGE.len()];
    for client in clients {
        client.read_exact(&mut reply)?;
        assert_eq!(reply, MESSAGE);
        client.write_all(&MESSAGE)?;
    }
    Ok(())
}

fn connect(addr: SocketAddr) -> io::Result<TcpStream> {
    let mut client = TcpStream::connect(addr)?;
    client.set_nodelay(true)?;
    client.write_all(&MESSAGE)?;
    Ok(client)
}

fn echo(c: &mut Criterion) {
    let mut group = c.benchmark_group("echo");
    group.throughput(Throughput::Elements(CONNECTIONS as u64));
    for (name, started) in [("loopgroup", start_loopgroup()), ("tokio", start_tokio())] {
        let addr = started.unwrap();
        let mut clients: Vec<_> = (0..CONNECTIONS).map(|_| connect(addr).unwrap()).collect();
        group.bench_function(name, |b| b.iter(|| exchange(&mut clients).unwrap()));
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(30).warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(3));
    targets = echo
}
criterion_main!(benches);

//! One connection, which checks every byte that comes back.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::future::try_join;
use futures_util::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use loopgroup::interop::rustls023::Connector;
use loopgroup::net::TcpChannel;
use loopgroup::{Bootstrap, time};

use crate::https::Https;
use crate::protocol::{
    HTTPS, LINE, PIPELINE, POISON, SOCKET_BUFFER, WILL_RESET, WILL_VANISH, byte_at,
};
use crate::{PATIENCE, ensure};

/// Each loopback address has ports of its own, and a closed connection keeps one for a minute.
const SOURCE_ADDRESSES: u64 = 32;
pub const LONGEST_MESSAGE: u64 = 1500;
/// More than the sockets and a pipeline's write queue hold together.
pub const FLOOD: u64 = 400 * 1024;

/// How a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// It has all its replies, and closes.
    Close,
    /// It sends a request and EOF, and only then reads the reply. Over HTTPS it has its replies first.
    HalfClose,
    /// It sends a request, and resets.
    Reset,
    /// It makes the handler panic.
    Panic,
    /// It floods the server, half-closes, and reads slowly all the while.
    SlowRead,
    /// It falls silent in the middle of an HTTPS request.
    Vanish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Raw,
    Pipeline,
    Https,
}

/// What a connection will do. Plans take turns, so that even a short run has them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Plan {
    pub ending: Ending,
    pub kind: Kind,
}

impl Plan {
    pub const COUNT: usize = 16;

    pub fn of(id: u64) -> Self {
        // In pairs, or round robin would give one worker all of a kind.
        let kind = match id % 10 {
            0..4 => Kind::Raw,
            4..8 => Kind::Pipeline,
            _ => Kind::Https,
        };
        let ending = match id / 10 % 200 {
            0 => Ending::SlowRead,
            turn if turn % 10 == 1 => Ending::Panic,
            turn if turn % 10 == 6 && kind == Kind::Https => Ending::Vanish,
            turn if turn % 5 == 2 => Ending::Reset,
            turn if turn % 5 > 2 => Ending::HalfClose,
            _ => Ending::Close,
        };
        Self { ending, kind }
    }
}

pub enum Client {
    Echo(Echo),
    Https(Https),
}

impl Client {
    /// Returns once the server has echoed something.
    pub async fn open(id: u64, server: SocketAddr, tls: &Connector) -> io::Result<Self> {
        let plan = Plan::of(id);
        let source = [127, 0, 0, 2 + (id % SOURCE_ADDRESSES) as u8];
        // With no time to linger, dropping the channel resets it.
        let linger = (plan.ending == Ending::Reset).then_some(Duration::ZERO);
        let mut channel = Bootstrap::new()
            .local_addr((source, 0).into())
            .option(|socket| socket.set_recv_buffer_size(SOCKET_BUFFER))
            .option(move |socket| socket.set_linger(linger))
            .connect_timeout(PATIENCE)
            .connect(server)
            .await?;
        let flags = u8::from(plan.kind == Kind::Pipeline) * PIPELINE
            + u8::from(plan.kind == Kind::Https) * HTTPS
            + u8::from(plan.ending == Ending::Reset) * WILL_RESET
            + u8::from(plan.ending == Ending::Vanish) * WILL_VANISH;
        channel.write_all(&[flags]).await?;
        let mut client = match plan.kind {
            Kind::Https => Self::Https(Https::open(id, channel, tls).await?),
            _ => Self::Echo(Echo {
                id,
                plan,
                channel,
                sent: 0,
                checked: 0,
            }),
        };
        client.exchange().await?;
        Ok(client)
    }

    pub fn id(&self) -> u64 {
        match self {
            Self::Echo(client) => client.id,
            Self::Https(client) => client.id,
        }
    }

    pub async fn exchange(&mut self) -> io::Result<()> {
        match self {
            Self::Echo(client) => client.exchange().await,
            Self::Https(client) => client.exchange().await,
        }
    }

    /// Returns how many bytes were checked in all.
    pub async fn end(self) -> io::Result<u64> {
        match self {
            Self::Echo(client) => client.end().await,
            Self::Https(client) => client.end().await,
        }
    }
}

pub struct Echo {
    id: u64,
    plan: Plan,
    channel: TcpChannel,
    sent: u64,
    checked: u64,
}

impl Echo {
    /// Mostly stops within a line, which a pipeline must keep while it serves others.
    async fn exchange(&mut self) -> io::Result<()> {
        self.exchange_up_to(self.sent + fastrand::u64(LINE..LONGEST_MESSAGE))
            .await
    }

    async fn end(mut self) -> io::Result<u64> {
        let more = match self.plan.ending {
            Ending::SlowRead => FLOOD,
            _ => fastrand::u64(1..LONGEST_MESSAGE),
        };
        let total = (self.sent + more).next_multiple_of(LINE);
        match self.plan.ending {
            Ending::Close | Ending::Vanish => self.exchange_up_to(total).await?,
            Ending::HalfClose => {
                self.send_and_close(total).await?;
                self.check(total, None).await?;
                self.expect_eof().await?;
            }
            Ending::Reset => {
                self.send(total).await?;
                return Ok(self.checked);
            }
            Ending::Panic => {
                self.exchange_up_to(total).await?;
                self.channel.write_all(POISON).await?;
                expect_reset(&self.channel).await?;
            }
            Ending::SlowRead => {
                let pause = Some(Duration::from_millis(20));
                try_join(self.send_and_close(total), self.check(total, pause)).await?;
                self.expect_eof().await?;
            }
        }
        Ok(total)
    }

    async fn exchange_up_to(&mut self, end: u64) -> io::Result<()> {
        let echoed = if self.plan.kind == Kind::Pipeline {
            end - end % LINE
        } else {
            end
        };
        self.send(end).await?;
        self.check(echoed, None).await?;
        (self.sent, self.checked) = (end, echoed);
        Ok(())
    }

    async fn send(&self, end: u64) -> io::Result<()> {
        let text: Vec<u8> = (self.sent..end).map(|at| byte_at(self.id, at)).collect();
        in_time((&self.channel).write_all(&text)).await
    }

    async fn send_and_close(&self, end: u64) -> io::Result<()> {
        self.send(end).await?;
        (&self.channel).close().await
    }

    async fn check(&self, end: u64, pause: Option<Duration>) -> io::Result<()> {
        let mut buf = vec![0; (end - self.checked).min(16 * 1024) as usize];
        let mut at = self.checked;
        while at < end {
            if let Some(pause) = pause {
                time::sleep(pause).await;
            }
            let len = self.read(&mut buf).await?;
            ensure(len > 0, format_args!("EOF after {at} of {end} bytes"))?;
            for &byte in &buf[..len] {
                let expected = byte_at(self.id, at);
                ensure(
                    at < end,
                    format_args!("more than the {end} bytes that were due"),
                )?;
                ensure(
                    byte == expected,
                    format_args!("byte {at} is {byte}, not {expected}"),
                )?;
                at += 1;
            }
        }
        Ok(())
    }

    async fn expect_eof(&self) -> io::Result<()> {
        let len = self.read(&mut [0]).await?;
        ensure(len == 0, "a byte came in place of EOF")
    }

    async fn read(&self, buf: &mut [u8]) -> io::Result<usize> {
        in_time((&self.channel).read(buf)).await
    }
}

/// Skips what comes before the reset.
pub async fn expect_reset(mut stream: impl AsyncRead + Unpin) -> io::Result<()> {
    match in_time(stream.read_to_end(&mut Vec::new())).await {
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(()),
        other => ensure(false, format_args!("{other:?} came in place of a reset")),
    }
}

/// Fails an operation that takes until the time limit, even if it then succeeds: the limit's timer
/// has the operation polled again, which would make up for a lost wake-up.
pub async fn in_time<T>(operation: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let deadline = Instant::now() + PATIENCE;
    let output = time::timeout_at(deadline, operation).await??;
    ensure(Instant::now() < deadline, "a wake-up was lost")?;
    Ok(output)
}

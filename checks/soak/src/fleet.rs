//! The clients together: a number of places, each of which holds one connection after another.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use async_lock::Semaphore;
use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;
use loopgroup::interop::rustls023::Connector;
use loopgroup::task::spawn_local;
use loopgroup::time::{sleep, sleep_until};

use crate::PATIENCE;
use crate::client::{Client, Plan};
use crate::remote::{Reading, Remote};

/// The average time between two acts of the whole fleet, whatever its size.
const PACE: Duration = Duration::from_millis(1);
/// The time between two places as they first open, and as they last close.
const STAGGER: Duration = Duration::from_micros(500);
/// Connections that may be unanswered at once. Fewer than the backlog, so a slow server loses none.
const MOST_OPENING: usize = 100;
const EXHAUSTION_PERIOD: Duration = Duration::from_secs(10);

pub struct Fleet {
    server: SocketAddr,
    tls: Connector,
    size: u32,
    opening: Semaphore,
    pub opened: Cell<u64>,
    pub bytes_checked: Cell<u64>,
    pub exhaustions: Cell<u64>,
    pub ended: RefCell<BTreeMap<Plan, u64>>,
}

impl Fleet {
    pub fn new(server: SocketAddr, tls: Connector, size: u32) -> Rc<Self> {
        Rc::new(Self {
            server,
            tls,
            size,
            opening: Semaphore::new(MOST_OPENING),
            opened: Cell::default(),
            bytes_checked: Cell::default(),
            exhaustions: Cell::default(),
            ended: RefCell::default(),
        })
    }

    /// Fills every place, churns for `length`, and ends every connection. Returns a reading from
    /// when all were open.
    pub async fn wave(
        self: &Rc<Self>,
        remote: &mut Remote,
        length: Duration,
    ) -> io::Result<Reading> {
        let began = Instant::now();
        let first = self.in_each_place(0..self.size, async move |fleet, place| {
            sleep_until(began + STAGGER * place).await;
            Ok((place, fleet.open().await?))
        });
        let first = first.await?;
        let size = u64::from(self.size);
        let full = remote
            .until("all are open", |now| now["open"] == size)
            .await?;
        let full = remote.complete(full)?;

        let end = Instant::now() + length;
        let churn = self.in_each_place(first, async move |fleet, (place, client)| {
            fleet.churn(client, end + STAGGER * place).await
        });
        let exhaustions = async {
            loop {
                self.exhaust(remote).await?;
                if Instant::now() + EXHAUSTION_PERIOD >= end {
                    return Ok(());
                }
                sleep(EXHAUSTION_PERIOD).await;
            }
        };
        try_join(churn, exhaustions).await?;
        Ok(full)
    }

    /// Runs a task for each of `places`, and fails as soon as one of them does.
    async fn in_each_place<P: 'static, T: 'static>(
        self: &Rc<Self>,
        places: impl IntoIterator<Item = P>,
        work: impl AsyncFnOnce(Rc<Self>, P) -> io::Result<T> + Copy + 'static,
    ) -> io::Result<Vec<T>> {
        let spawn = |place| spawn_local(work(self.clone(), place));
        let mut tasks: FuturesUnordered<_> = places.into_iter().map(spawn).collect();
        let mut results = Vec::new();
        while let Some(result) = tasks.next().await {
            results.push(result??);
        }
        Ok(results)
    }

    async fn churn(&self, mut client: Client, end: Instant) -> io::Result<()> {
        loop {
            let pause = (PACE * self.size)
                .min(PATIENCE / 4)
                .mul_f64(2.0 * fastrand::f64());
            sleep_until(end.min(Instant::now() + pause)).await;
            if Instant::now() >= end {
                return self.end(client).await;
            } else if fastrand::u8(..3) == 0 {
                self.end(client).await?;
                client = self.open().await?;
            } else {
                client.exchange().await.map_err(blame(client.id()))?;
            }
        }
    }

    /// Denies the server descriptors until accepting has failed several times. Open connections go
    /// on meanwhile, and one that came in the shortage must be served after it.
    async fn exhaust(&self, remote: &mut Remote) -> io::Result<()> {
        let before = remote.ask("exhaust")?["accept errors"];
        let shortage = async {
            remote
                .until("accepting fails", |now| now["accept errors"] >= before + 8)
                .await?;
            remote.ask("relieve")
        };
        let (client, _) = try_join(self.open(), shortage).await?;
        self.exhaustions.update(|count| count + 1);
        self.end(client).await
    }

    async fn open(&self) -> io::Result<Client> {
        let _turn = self.opening.acquire().await;
        let id = self.opened.replace(self.opened.get() + 1);
        Client::open(id, self.server, &self.tls)
            .await
            .map_err(blame(id))
    }

    async fn end(&self, client: Client) -> io::Result<()> {
        let id = client.id();
        let checked = client.end().await.map_err(blame(id))?;
        self.bytes_checked.update(|bytes| bytes + checked);
        *self.ended.borrow_mut().entry(Plan::of(id)).or_default() += 1;
        Ok(())
    }
}

fn blame(id: u64) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("connection {id}, {:?}: {error}", Plan::of(id)))
}

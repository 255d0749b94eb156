//! What a server's acceptors, connections and handle share.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::Duration;
use std::{fmt, io};

use futures_channel::mpsc;
use socket2::Socket;

use crate::drain::{Drain, LoopReport, Workload};
use crate::event_loop::{Batches, CLOSE_REASONS, Cut, EventLoop, Latch, TaskInfo};
use crate::group::Loops;
use crate::io_error::is_tls_hang_up;
use crate::net::{CarriedOver, ChannelInfo, CloseReason, DatagramMetrics};
use crate::sync::{Mutex, Ordering, lock};
use crate::task::{LAST_MOMENT, Scope};

/// What a [`Server`](crate::Server) has done so far and holds now.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ServerMetrics {
    /// Connections accepted so far.
    pub accepted: u64,
    /// Accepted connections whose handler has not returned.
    pub open: u64,
    /// Accepted connections that were closed unserved, because no worker would take them, a child
    /// option failed, or the chooser, an option or the handler's `Clone` panicked. Also the QUIC clients that
    /// were refused at a limit.
    pub refused: u64,
    /// Failed attempts to accept so far.
    pub accept_errors: u64,
    /// Accepted connections that the [filter](crate::ServerBootstrap::accept_filter) turned away.
    pub filtered: u64,
    /// Accepted connections that were turned away for the
    /// [limit on their address](crate::ServerBootstrap::max_connections_per_ip).
    pub over_ip_limit: u64,
    /// What the UDP sockets of a UDP or QUIC server have moved.
    pub datagrams: DatagramMetrics,
    closes: [u64; CLOSE_REASONS],
}

impl ServerMetrics {
    /// Connections so far that have closed for `reason`. One that its handler has passed on to
    /// another task counts only in its [loop's metrics](crate::Metrics::closes).
    pub fn closes(&self, reason: CloseReason) -> u64 {
        self.closes[reason as usize]
    }
}

/// A connection that the server is to serve, though it has not accepted it.
pub(super) type AdoptedSocket = (Socket, CarriedOver);

pub(super) struct ServerState {
    pub(super) address: String,
    /// How each connection's task is named.
    pub(super) task_info: TaskInfo,
    pub(super) workers: Arc<Loops>,
    /// A child of the workers' drain.
    pub(super) drain: Arc<Drain>,
    /// The connections' tasks.
    pub(super) scope: Arc<Scope>,
    /// Set to make the acceptors end.
    pub(super) closing: Arc<Latch>,
    /// Set once all the acceptors have ended, and their sockets are closed.
    pub(super) closed: Arc<Latch>,
    /// The sockets of a UDP or QUIC server, whose counters are part of its metrics.
    pub(super) sockets: OnceLock<Vec<ChannelInfo>>,
    adopted: mpsc::UnboundedSender<AdoptedSocket>,
    max_connections: usize,
    counts: Mutex<ServerCounts>,
    closes: [AtomicU64; CLOSE_REASONS],
}

#[derive(Default)]
struct ServerCounts {
    metrics: ServerMetrics,
    /// Acceptors that have been promised room for one connection.
    accepting: u64,
    /// Clients from the backlogs of closed listeners, which wait for room.
    backlog: u64,
    /// Acceptors that wait for room.
    paused: Vec<Waker>,
    /// The open connections of each client that has any, if those are limited.
    by_ip: HashMap<IpAddr, usize>,
    /// While descriptors are short, the most connections that the server may have open.
    ceiling: Option<u64>,
    has_warned_of_ceiling: bool,
}

impl ServerState {
    pub(super) fn new(
        address: String,
        handler: TaskInfo,
        workers: &Arc<Loops>,
        max_connections: usize,
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<AdoptedSocket>) {
        let (adopted, for_acceptor) = mpsc::unbounded();
        let (drain, handlers) = workers.drain.for_server(format!("the server on {address}"));
        let task_info = handler.named(format!("connection on {address}"));
        let (batches, notices) = (drain.notices.batches.clone(), drain.notices.clone());
        let server = Arc::new(Self {
            adopted,
            scope: Scope::new(batches, handlers, notices, LAST_MOMENT, task_info.clone()),
            task_info,
            address,
            workers: workers.clone(),
            drain,
            closing: Arc::default(),
            closed: Arc::default(),
            sockets: OnceLock::new(),
            max_connections,
            counts: Mutex::default(),
            closes: Default::default(),
        });
        (server, for_acceptor)
    }

    /// A scope for connections of this server that are told to finish by `told`, and not by its drain.
    pub(super) fn scope_told_by(&self, told: Arc<Latch>, last_moment: Duration) -> Arc<Scope> {
        let (members, notices) = (self.scope.members.clone(), self.drain.notices.clone());
        let (batches, name) = (Batches::one(told), self.task_info.clone());
        Scope::new(batches, members, notices, last_moment, name)
    }

    /// Sends a non-blocking connection to an acceptor, which treats it as one of its own.
    pub(super) fn adopt(&self, socket: Socket, carried: CarriedOver) -> io::Result<()> {
        let stopped = |_| io::Error::other(format!("{} has stopped listening", self.drain.name));
        let sent = self.adopted.unbounded_send((socket, carried));
        sent.map_err(stopped)
    }

    /// Adopts a socket that the user has given.
    pub(super) fn adopt_foreign(&self, socket: Socket, unread: Vec<u8>) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let carried = CarriedOver {
            unread,
            ..CarriedOver::default()
        };
        self.adopt(socket, carried)
    }

    /// Counts a connection as accepted and open, whatever the limits. The caller must make a [`Permit`] for it.
    pub(super) fn admit_anyway(&self) {
        let metrics = &mut lock(&self.counts).metrics;
        metrics.accepted += 1;
        metrics.open += 1;
    }

    /// Calls `accept` if there is room for one more connection, and otherwise waits for room. Gives
    /// `None` at the ceiling, where room may also come from descriptors that others close.
    ///
    /// A connection that is accepted counts as open, so the caller must make a [`Permit`] for it.
    pub(super) fn poll_admit<T>(
        &self,
        waker: &Waker,
        accept: impl FnOnce() -> Poll<io::Result<T>>,
    ) -> Option<Poll<io::Result<T>>> {
        let mut counts = lock(&self.counts);
        let taken = counts.metrics.open + counts.accepting;
        let is_at_ceiling = counts.ceiling.is_some_and(|ceiling| taken >= ceiling);
        if is_at_ceiling || taken >= self.max_connections as u64 {
            if !counts.paused.iter().any(|known| known.will_wake(waker)) {
                counts.paused.push(waker.clone());
            }
            return (!is_at_ceiling).then_some(Poll::Pending);
        }
        counts.accepting += 1;
        drop(counts);

        let accepted = accept();
        let count = u64::from(matches!(accepted, Poll::Ready(Ok(_))));
        self.update(|counts| {
            counts.accepting -= 1;
            counts.metrics.accepted += count;
            counts.metrics.open += count;
            counts.metrics.accept_errors += u64::from(matches!(accepted, Poll::Ready(Err(_))));
        });
        Some(accepted)
    }

    /// [`poll_admit`](Self::poll_admit) for a connection that has been accepted already.
    pub(super) fn poll_room(&self, waker: &Waker) -> Poll<()> {
        let admitted = self.poll_admit(waker, || Poll::Ready(Ok(())));
        admitted.unwrap_or(Poll::Pending).map(drop)
    }

    /// Gives each client of a closed listener to `send` once there is room for it.
    pub(super) async fn admit_backlog<T>(&self, clients: Vec<T>, mut send: impl FnMut(T)) {
        lock(&self.counts).backlog += clients.len() as u64;
        for client in clients {
            std::future::poll_fn(|cx| self.poll_room(cx.waker())).await;
            lock(&self.counts).backlog -= 1;
            send(client);
        }
    }

    /// How long a client that arrives during a drain may keep its place with no request. It is less when the
    /// backlog must go through the same places many times over, so that the last client is served in time too.
    pub(super) fn latecomers_grace(&self) -> Duration {
        let counts = lock(&self.counts);
        let places = counts
            .ceiling
            .unwrap_or(u64::MAX)
            .min(self.max_connections as u64);
        let rounds = 1 + counts.backlog / places.max(1);
        drop(counts);
        LAST_MOMENT.min(self.drain.fifth_of_time_left() / rounds as u32)
    }

    /// Holds the server to the connections that it has now, since descriptors are short.
    pub(super) fn set_ceiling(&self, descriptor_limit: u64) {
        let mut counts = lock(&self.counts);
        let open = counts.metrics.open;
        counts.ceiling = Some(open);
        let has_warned = std::mem::replace(&mut counts.has_warned_of_ceiling, true);
        drop(counts);
        if !has_warned {
            log!(
                warn,
                "{} pauses accepting at {open} connections, to keep a fifth of the process's \
                 {descriptor_limit} descriptors free: raise `ulimit -n`, or set max_connections",
                self.drain.name
            );
        }
    }

    /// Makes room under the ceiling for one more connection.
    pub(super) fn raise_ceiling(&self) {
        self.update(|counts| counts.ceiling = counts.ceiling.map(|_| counts.metrics.open + 1));
    }

    /// Makes a change that may leave room for a paused acceptor.
    fn update(&self, change: impl FnOnce(&mut ServerCounts)) {
        let mut counts = lock(&self.counts);
        change(&mut counts);
        let mut paused = std::mem::take(&mut counts.paused);
        drop(counts);
        // The first to be woken takes the room, and all pause again in that order. Rotating gives each its turn.
        if !paused.is_empty() {
            paused.rotate_left(1);
        }
        paused.into_iter().for_each(Waker::wake);
    }

    pub(super) fn note_refused(&self) {
        lock(&self.counts).metrics.refused += 1;
    }

    pub(super) fn refuse(&self, reason: &dyn fmt::Display) {
        self.note_refused();
        log!(
            warn,
            "{} closes a connection unserved: {reason}",
            self.drain.name
        );
    }

    /// The connection's handler has ended by itself, but a drain has made it give up its output.
    pub(super) fn note_hurried_out(&self, connection: &ChannelInfo) {
        let worker = connection.event_loop();
        self.scope.members.note_cut(worker);
        if self.workers.drain.has_begun() {
            let work = connection.as_task_connection().describe();
            (worker.shared.tasks).note_cut(self.task_info.clone().doing(Some(work)));
        }
    }

    pub(super) fn note_filtered(&self) {
        lock(&self.counts).metrics.filtered += 1;
    }

    pub(super) fn metrics(&self) -> ServerMetrics {
        let counts = lock(&self.counts).metrics.clone();
        let sockets = self.sockets.get().into_iter().flatten();
        ServerMetrics {
            datagrams: sockets.filter_map(ChannelInfo::datagram_metrics).sum(),
            closes: (self.closes.each_ref()).map(|count| count.load(Ordering::Relaxed)),
            ..counts
        }
    }
}

impl Workload for ServerState {
    fn drain(&self) -> &Arc<Drain> {
        &self.drain
    }

    fn loops(&self) -> Vec<EventLoop> {
        self.workers.loops()
    }

    fn includes_caller(&self) -> bool {
        Scope::current().is_some_and(|scope| Arc::ptr_eq(&scope.members, &self.scope.members))
    }

    fn includes(&self, connection: &TaskInfo) -> bool {
        connection.is(&self.task_info)
    }

    fn loops_with_tasks(&self) -> Vec<EventLoop> {
        Vec::new()
    }

    fn cut(&self, _: Cut) {
        self.stop();
    }

    fn stop(&self) {
        self.scope.members.abort(&self.loops());
    }

    fn is_finished_on(&self, worker: &EventLoop) -> bool {
        self.scope.members.counts_on(worker).live == 0
    }

    fn leftovers(&self, worker: &EventLoop) -> LoopReport {
        let counts = self.scope.members.counts_on(worker);
        let tasks = |count| vec![self.task_info.clone(); count];
        let report = LoopReport::new(worker, tasks(counts.cut));
        match counts.live {
            0 => report,
            live => report.stuck(tasks(live), live as u64),
        }
    }
}

/// One open connection's place under its server's limits. Every connection holds one, so it is only
/// a pointer.
pub(crate) struct Permit(pub(super) Arc<PermitIssuer>);

/// The server, and perhaps the client, that a permit counts against. Permits with no client share one.
pub(super) struct PermitIssuer {
    server: Arc<ServerState>,
    ip: Option<IpAddr>,
}

impl PermitIssuer {
    pub(super) fn new(server: Arc<ServerState>, ip: Option<IpAddr>) -> Arc<Self> {
        Arc::new(Self { server, ip })
    }
}

impl Deref for PermitIssuer {
    type Target = ServerState;

    fn deref(&self) -> &ServerState {
        &self.server
    }
}

impl Permit {
    pub(crate) fn count_close(&self, reason: CloseReason) {
        self.0.closes[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// Counts the connection against `ip` too. Returns `false` if that has `limit` already.
    pub(super) fn count_against(&mut self, ip: IpAddr, limit: usize) -> bool {
        let server = self.0.server.clone();
        let mut counts = lock(&server.counts);
        let count = counts.by_ip.entry(ip).or_default();
        if *count >= limit {
            counts.metrics.over_ip_limit += 1;
            return false;
        }
        *count += 1;
        drop(counts);
        self.0 = PermitIssuer::new(server, Some(ip));
        true
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.update(|counts| {
            counts.metrics.open -= 1;
            // With half of its connections gone, the server is no longer near the limit.
            counts
                .ceiling
                .take_if(|ceiling| counts.metrics.open <= *ceiling / 2);
            if let Some(ip) = self.0.ip
                && let Some(count @ 2..) = counts.by_ip.remove(&ip)
            {
                counts.by_ip.insert(ip, count - 1);
            }
        });
    }
}

/// Logs a handler's error. Peers vanish and fall silent all the time, which is no cause for a warning.
#[cold]
pub(crate) fn log_failure(channel: &dyn fmt::Display, error: &io::Error) {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut};
    if is_tls_hang_up(error)
        || matches!(
            error.kind(),
            BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut
        )
    {
        log!(debug, "the handler of {channel} failed: {error}");
    } else {
        log!(warn, "the handler of {channel} failed: {error}");
    }
}

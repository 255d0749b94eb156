//! The handle to a running server.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::state::{ServerMetrics, ServerState};
use crate::drain::{self, Shutdown};
use crate::net::Closed;

/// A handle to a server that a [`ServerBootstrap`](crate::ServerBootstrap) has started.
///
/// The server listens, and keeps its groups alive, until it is closed or either group shuts down.
/// Dropping the handle leaves it serving. `A` is the type of its address.
#[derive(Clone)]
pub struct Server<A = SocketAddr> {
    pub(super) state: Arc<ServerState>,
    /// Never empty.
    pub(super) addrs: Vec<A>,
}

impl<A: Clone> Server<A> {
    /// The first address that is listened on, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> A {
        self.addrs[0].clone()
    }

    /// Every address that is listened on. A name may have several.
    pub fn local_addrs(&self) -> Vec<A> {
        self.addrs.clone()
    }
}

impl<A> Server<A> {
    /// Stops listening, now, and returns [`closed`](Self::closed). Open connections go on, and the
    /// clients in the backlog are served too. A UDP server's handlers are [told to finish](crate::shutting_down), and a
    /// QUIC server keeps its address until its connections have ended.
    pub fn close(&self) -> Closed {
        self.state.closing.set();
        self.closed()
    }

    /// Resolves when the server has stopped listening, and its address can be bound again.
    pub fn closed(&self) -> Closed {
        Closed::when(self.state.closed.wait())
    }

    /// Drains this server alone, starting now, while its groups go on.
    ///
    /// It takes the clients in its backlog and stops listening. [`shutting_down`](crate::shutting_down) resolves in its handlers, so
    /// that pipelines finish and close. The shutdown ends when the last handler has returned.
    /// Those that are left at the workers' [timeout](crate::GroupBuilder::shutdown_timeout) are
    /// dropped and reported. Tasks that handlers have spawned are neither waited for nor dropped.
    pub fn shutdown_gracefully(&self) -> Shutdown {
        self.shutdown_within(self.state.drain.times.total())
    }

    /// [`shutdown_gracefully`](Self::shutdown_gracefully) with another timeout.
    pub fn shutdown_within(&self, timeout: Duration) -> Shutdown {
        drain::shut_down(self.state.clone(), timeout)
    }

    /// Reads the server's counters.
    pub fn metrics(&self) -> ServerMetrics {
        self.state.metrics()
    }

    #[cfg(feature = "prometheus")]
    pub(crate) fn metrics_reader(&self) -> impl Fn() -> Option<ServerMetrics> + Send + use<A> {
        let state = Arc::downgrade(&self.state);
        move || Some(state.upgrade()?.metrics())
    }
}

impl<A: fmt::Debug> fmt::Debug for Server<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("local_addr", &self.addrs[0])
            .field("closed", &self.state.closed)
            .finish()
    }
}

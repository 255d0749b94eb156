//! Replacing the process without dropping a connection.
//!
//! 1. The old process starts the new one, and sends it its listeners ([`successor`]).
//! 2. The new one runs its set-up, in which `bind` claims them, and says that it is ready ([`predecessor`]).
//! 3. The old one tells its connections to move, a few at a time ([`moves`]).
//! 4. The old one lets the new one accept, and drains. Until here, it serves on if the new one fails.
//!
//! [`records`] has what the two say to each other, and [`Restarts`] is the part that `run` sees.

mod moves;
mod predecessor;
mod records;
mod successor;

use std::io;
use std::pin::Pin;
use std::process;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_channel::oneshot;

pub(crate) use moves::MoveNotice;
pub(super) use moves::note_server;
pub(crate) use predecessor::taking_over;

use crate::bootstrap::state::ServerState;
use crate::event_loop::LatchWait;
use crate::net::CloseReason;
use crate::signal::RestartRequests;
use crate::sys::handover::{Program, ServiceState, tell_manager};
use crate::sys::{self, bindings};
use crate::time;
use predecessor::Predecessor;
use successor::Successor;

#[derive(Clone, Copy, Debug)]
pub(super) struct RestartSettings {
    pub(super) signal: Option<i32>,
    pub(super) timeout: Duration,
}

impl Default for RestartSettings {
    fn default() -> Self {
        Self {
            signal: None,
            timeout: Duration::from_secs(30),
        }
    }
}

/// A process's restarts, as `run` sees them: the one that has started it, and the one that ends it.
#[derive(Default)]
pub(super) struct Restarts {
    predecessor: Option<Predecessor>,
    /// Until this resolves, the last process may still kill this one, so a request to restart has to wait.
    taking_over: Option<LatchWait>,
    requests: Option<(RestartRequests, Program)>,
    timeout: Duration,
    successor: Option<Arc<Successor>>,
    /// The result of the restart that is under way.
    outcome: Option<oneshot::Receiver<io::Result<()>>>,
    /// Once a restart has succeeded, this has each server, with how many of its connections had closed by then.
    draining: Option<Vec<(Arc<ServerState>, u64)>>,
}

impl Restarts {
    /// Catches the signal, and takes the last process's listeners. It must be called before the set-up binds any.
    pub(super) fn prepare(&mut self, settings: RestartSettings) -> io::Result<()> {
        if let Some(signal) = settings.signal.filter(|_| !sys::is_simulated()) {
            self.requests = Some((RestartRequests::new(signal)?, Program::of_this_process()?));
            bindings::prepare_for_restarts();
            moves::enable(true);
        }
        (self.predecessor, self.timeout) = (Predecessor::find()?, settings.timeout);
        Ok(())
    }

    /// Says that the set-up has succeeded. After a restart the last process tells systemd, which listens only to that one.
    pub(super) fn announce(&mut self) -> io::Result<()> {
        let Some(predecessor) = &mut self.predecessor else {
            tell_manager(ServiceState::Ready(process::id()));
            return Ok(());
        };
        self.taking_over = Some(taking_over());
        predecessor.announce()
    }

    /// Resolves when another process has taken over.
    pub(super) fn poll_replaced(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(taking_over) = &mut self.taking_over {
            ready!(taking_over.poll_set(cx.waker()));
        }
        loop {
            if let Some(outcome) = &mut self.outcome
                && let Poll::Ready(outcome) = Pin::new(outcome).poll(cx)
            {
                self.outcome = None;
                match outcome.unwrap_or_else(|gone| Err(io::Error::other(gone))) {
                    Ok(()) => {
                        self.note_replaced();
                        return Poll::Ready(());
                    }
                    Err(error) => self.note_failure(&error),
                }
            }
            let Some((requests, program)) = &mut self.requests else {
                return Poll::Pending;
            };
            ready!(requests.poll(cx));
            if self.outcome.is_some() {
                log!(
                    warn,
                    "a restart is under way, so the request for another is ignored"
                );
                continue;
            }
            tell_manager(ServiceState::Reloading);
            let started = match process::id() {
                1 => Err(io::Error::other(
                    "this is PID 1, whose exit would end the new process too",
                )),
                _ => Successor::start(program, self.timeout),
            };
            match started {
                Ok((successor, outcome)) => {
                    let (path, id) = (program.path().display(), successor.id());
                    log!(info, "restarting {path}, as process {id}");
                    (self.successor, self.outcome) = (Some(successor), Some(outcome));
                }
                Err(error) => self.note_failure(&error),
            }
        }
    }

    fn note_replaced(&mut self) {
        let id = self.successor.as_ref().map_or(0, |it| it.id());
        log!(info, "process {id} has taken over, and this one drains");
        tell_manager(ServiceState::Ready(id));
        let servers = moves::servers().into_iter();
        self.draining = Some(servers.map(|it| (it.clone(), closed_here(&it))).collect());
    }

    fn note_failure(&mut self, error: &io::Error) {
        log!(
            error,
            "the restart has failed, and this process serves on: {error}"
        );
        tell_manager(ServiceState::Ready(process::id()));
        self.successor = None;
    }

    pub(super) fn is_replaced(&self) -> bool {
        self.draining.is_some()
    }

    /// The process is about to leave. Unless it has been replaced, the service is stopping.
    pub(super) async fn leave(&mut self) {
        if self.is_replaced() {
            return;
        }
        if self.predecessor.is_none() || self.taking_over.as_ref().is_some_and(LatchWait::is_set) {
            tell_manager(ServiceState::Stopping);
        }
        self.successor.iter().for_each(|it| it.stop());
        if let Some(predecessor) = &self.predecessor {
            predecessor.refuse_more();
            predecessor.finished().await;
        }
    }

    /// Sends the last connections. The last process may still be sending some of its own, for up to `timeout`.
    /// After a restart, gives how many have moved and how many have drained.
    pub(super) async fn finish(self, timeout: Duration) -> Option<(u64, u64)> {
        let successor = self.successor?;
        if let Some(predecessor) = &self.predecessor
            && time::timeout(timeout, predecessor.finished())
                .await
                .is_err()
        {
            predecessor.refuse_more();
            predecessor.finished().await;
        }
        moves::set_destination(None);
        successor.has_finished.wait().await;
        let servers = self.draining?.into_iter();
        let drained = servers.map(|(server, before)| closed_here(&server) - before);
        let (moved, drained) = (successor.moved.load(Ordering::SeqCst), drained.sum());
        log!(
            info,
            "the restart has moved {moved} connections, and drained {drained}"
        );
        Some((moved, drained))
    }
}

/// How many of the server's connections have closed, and not moved.
fn closed_here(server: &ServerState) -> u64 {
    let (metrics, reasons) = (server.metrics(), CloseReason::ALL.into_iter());
    let reasons = reasons.filter(|reason| *reason != CloseReason::Moved);
    reasons.map(|reason| metrics.closes(reason)).sum()
}

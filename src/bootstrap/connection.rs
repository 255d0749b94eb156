//! A connection on its worker: from the bare socket to the end of its handler.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::state::Permit;
use super::transport::Transport;
use crate::event_loop::{Latch, panic};
use crate::group::Reservation;
use crate::net::socket::Options;
use crate::net::{Attribute, Channel, ChannelInfo};
use crate::task::{Spec, with_scope};

/// What is done to each accepted socket before its handler sees it.
#[derive(Clone)]
pub(super) struct ChildSetup {
    pub(super) nodelay: bool,
    pub(super) options: Options,
    pub(super) attributes: Vec<Attribute>,
}

/// A child handler, with its type erased so that a bootstrap's type need not name it.
pub(super) trait ChildHandler<C>: Send {
    fn duplicate(&self) -> Box<dyn ChildHandler<C>>;
    /// Calls the handler, and spawns its future on the current loop.
    fn start(self: Box<Self>, channel: C, permit: Permit);
}

impl<C, H> ChildHandler<C> for H
where
    C: Channel + 'static,
    H: AsyncFnOnce(C) -> io::Result<()> + Clone + Send + 'static,
{
    fn duplicate(&self) -> Box<dyn ChildHandler<C>> {
        Box::new(self.clone())
    }

    fn start(self: Box<Self>, channel: C, permit: Permit) {
        let info = channel.info().clone();
        let mut scope = Some(permit.server.draining.clone());
        let handler = with_scope(&mut scope, || (*self)(channel));
        let (spec, worker) = (
            Spec::runtime(permit.server.task_info.clone()),
            info.event_loop().clone(),
        );
        // A worker refuses this only when it is dropping all its tasks anyway.
        spec.spawn_local(
            &worker,
            Connection {
                handler,
                scope,
                info,
                permit,
            },
        );
    }
}

/// An accepted socket on its way to a worker.
pub(super) struct Handoff<C: Transport> {
    pub(super) accepted: C::Accepted,
    pub(super) setup: Arc<ChildSetup>,
    pub(super) handler: Box<dyn ChildHandler<C>>,
    pub(super) permit: Permit,
}

impl<C: Transport> Handoff<C> {
    pub(super) fn send(mut self, place: Reservation) {
        let (worker, server) = (place.event_loop().clone(), self.permit.server.clone());
        self.permit.assign(&worker);
        let arrival = async move { self.arrive(place) };
        if let Err(error) = Spec::runtime(server.task_info.clone())
            .spawn(&worker, arrival)
            .detach()
        {
            server.refuse(&error);
        }
    }

    fn arrive(self, place: Reservation) {
        let channel = C::adopt(self.accepted, self.setup.nodelay);
        drop(place);
        match channel.and_then(|channel| {
            self.setup
                .options
                .apply(&channel.socket())
                .map(|()| channel)
        }) {
            Ok(channel) => {
                for value in &self.setup.attributes {
                    channel.info().attributes().insert_shared(value.clone());
                }
                self.handler.start(channel, self.permit);
            }
            Err(error) => self.permit.server.refuse(&error),
        }
    }
}

pin_project! {
    /// A connection's task. The handler, and with it the socket, is dropped before the permit.
    struct Connection<F> {
        #[pin]
        handler: F,
        scope: Option<Arc<Latch>>,
        info: ChannelInfo,
        permit: Permit,
    }
}

impl<F: Future<Output = io::Result<()>>> Future for Connection<F> {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        if this.permit.is_revoked() {
            return Poll::Ready(());
        }
        match with_scope(this.scope, || panic::catch(|| this.handler.poll(cx))) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(Ok(()))) => {}
            Ok(Poll::Ready(Err(error))) => log_failure(this.info, &error),
            Err(payload) => {
                let (channel, task) = (this.info, &this.permit.server.task_info);
                panic::dismiss(&format_args!("the handler of {channel}, {task},"), payload);
            }
        }
        this.permit.finish();
        Poll::Ready(())
    }
}

/// Peers vanish and fall silent all the time, which is no cause for a warning.
#[cold]
fn log_failure(channel: &ChannelInfo, error: &io::Error) {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut};
    if matches!(
        error.kind(),
        BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut
    ) {
        tracing::debug!("the handler of {channel} failed: {error}");
    } else {
        tracing::warn!("the handler of {channel} failed: {error}");
    }
}

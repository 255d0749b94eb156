//! A connection on its worker: from the bare socket to the end of its handler.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::state::{Permit, ServerState, log_failure};
use super::transport::ServerChannel;
use super::upgrade::release_permit;
use crate::event_loop::{EventLoop, Latch, Role, TaskInfo, local};
use crate::group::Reservation;
use crate::net::{Attribute, CarriedOver, Channel, ChannelInfo, SocketOptions};
use crate::panic::{self, Contained};
use crate::sys::tcp::AcceptOptions;
use crate::task::{Membership, NewTask, Scope, makes_large};
use crate::time;

/// What is done to each accepted socket before its handler sees it.
#[derive(Clone)]
pub(super) struct ChildSetup {
    pub(super) tcp: AcceptOptions,
    /// Whether the listeners pass `tcp` on, which saves each connection the system calls.
    pub(super) inherits_tcp: bool,
    pub(super) options: SocketOptions,
    pub(super) attributes: Vec<Contained<Attribute>>,
}

impl ChildSetup {
    pub(super) fn add_attributes(&self, channel: &ChannelInfo) {
        for value in &self.attributes {
            channel.attributes().insert_shared(Arc::clone(value));
        }
    }
}

/// A child handler, with its type erased so that a bootstrap's type need not name it.
pub(super) type BoxedHandler<C> = Contained<Box<dyn ChildHandler<C>>>;

pub(super) trait ChildHandler<C>: Send {
    fn duplicate(&self) -> BoxedHandler<C>;
    /// Calls the handler, and spawns its future on the current loop.
    fn start(self: Box<Self>, channel: C, permit: Permit, membership: Membership);
    /// Calls the handler, for a server that has its own task for it.
    fn call(self: Box<Self>, channel: C) -> Pin<Box<dyn Future<Output = io::Result<()>>>>;
}

impl<C: 'static> dyn ChildHandler<C> {
    /// A clone for one connection. The user's `Clone` may panic.
    pub(super) fn try_duplicate(&self) -> io::Result<BoxedHandler<C>> {
        panic::to_error("the handler's `clone`", || Ok(self.duplicate()))
    }
}

impl<C, H> ChildHandler<C> for H
where
    C: Channel + 'static,
    H: AsyncFnOnce(C) -> io::Result<()> + Clone + Send + 'static,
{
    fn duplicate(&self) -> BoxedHandler<C> {
        Contained::new(Box::new(self.clone()))
    }

    fn start(self: Box<Self>, channel: C, permit: Permit, membership: Membership) {
        let info = channel.info().clone();
        if makes_large(|(handler, channel): (H, C)| handler(channel)) {
            spawn(info, permit, membership, || Box::pin((*self)(channel)));
        } else {
            spawn(info, permit, membership, || (*self)(channel));
        }
    }

    fn call(self: Box<Self>, channel: C) -> Pin<Box<dyn Future<Output = io::Result<()>>>> {
        Box::pin((*self)(channel))
    }
}

fn spawn<F: Future<Output = io::Result<()>> + 'static>(
    info: ChannelInfo,
    permit: Permit,
    mut membership: Membership,
    call_handler: impl FnOnce() -> F,
) {
    let new_task = NewTask::runtime(permit.0.task_info.clone());
    let worker = &local::require("a connection").handle;
    info.begin_serving();
    let served = info.as_task_connection();
    let connection = ConnectionTask {
        handler: Some(membership.enter(call_handler)),
        info,
        permit: Some(permit),
    };
    // A worker refuses this only when it is dropping all its tasks anyway.
    new_task.spawn_in_scope(worker, membership, Some(served), connection);
}

/// An accepted socket on its way to a worker.
pub(super) struct Handoff<C: ServerChannel> {
    pub(super) accepted: C::Accepted,
    pub(super) listener: Option<SocketAddr>,
    pub(super) carried: Option<Box<CarriedOver>>,
    pub(super) setup: Arc<ChildSetup>,
    pub(super) handler: BoxedHandler<C>,
    pub(super) permit: Permit,
}

impl<C: ServerChannel> Handoff<C> {
    /// Starts the connection on its worker. If that is the calling loop, it needs no task to get there.
    pub(super) fn send(self, place: Reservation) -> io::Result<()> {
        let (worker, server) = (place.event_loop().clone(), &self.permit.0);
        let new_task = NewTask::runtime(server.task_info.clone()).with_role(Role::ForHandler);
        let membership = server.scope.clone().join(&worker);
        let arrive = move || self.arrive(place, membership);
        // A watchdog would blame the listener's task for a stall in the handler's first lines. And a
        // loop that is stopping must refuse the connection, which only a spawn reports.
        let has_watchdog = worker.shared.poll_tracker.is_some();
        if worker.in_event_loop() && !worker.is_stopping() && !has_watchdog {
            // The distributor has entered the first worker's tokio runtime, which may not be this one's.
            (worker.shared.tokio.context()).enter(|| new_task.call_here(arrive));
            return Ok(());
        }
        Ok(new_task.spawn(&worker, async { arrive() }).detach()?)
    }

    /// On the worker: sets the socket up, registers it, and starts the handler.
    fn arrive(self, place: Reservation, mut membership: Membership) {
        let (setup, server, worker) = (&self.setup, &self.permit.0, place.event_loop());
        if server.drain.has_begun() {
            membership = scope_for_latecomer(server, worker).join(worker);
        }
        let has_options = setup.inherits_tcp && self.carried.is_none();
        let channel = panic::to_error("a child option", || {
            if !has_options && let Some((socket, _)) = C::as_tcp(&self.accepted) {
                let options = setup.tcp;
                socket.set_option(move |socket| options.apply(socket))?;
            }
            let channel = C::adopt(self.accepted, self.listener, setup.tcp.stall_timeout);
            drop(place);
            let channel = channel?;
            setup.options.apply(&channel)?;
            Ok(channel)
        });
        match channel {
            Ok(channel) => {
                setup.add_attributes(channel.info());
                if let Some(carried) = self.carried {
                    channel.info().unpack(*carried);
                }
                let handler = self.handler.into_inner();
                handler.start(channel, self.permit, membership);
            }
            Err(error) => self.permit.0.refuse(&error),
        }
    }
}

/// A client that was in the backlog when the drain began, or on its way to its worker, would be sent away
/// before its first request had been read. So it gets a scope of its own, which is told a moment later.
#[cold]
fn scope_for_latecomer(server: &ServerState, worker: &EventLoop) -> Arc<Scope> {
    let (told, grace) = (Arc::<Latch>::default(), server.latecomers_grace());
    let scope = server.scope_told_by(told.clone(), grace);
    let batches = server.drain.notices.batches.clone();
    let timer = TaskInfo::here().named("a late client's notice");
    NewTask::runtime(timer.in_background()).spawn(worker, async move {
        time::sleep(grace).await;
        batches.for_caller().await;
        told.set();
    });
    scope
}

pin_project! {
    /// Runs the handler, and then waits for the connection's ending. The permit is kept until then.
    struct ConnectionTask<F> {
        #[pin]
        handler: Option<F>,
        info: ChannelInfo,
        permit: Option<Permit>,
    }

    impl<F> PinnedDrop for ConnectionTask<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            this.handler.set(None);
            this.permit.take().into_iter().for_each(|permit| release_permit(this.info, permit));
        }
    }
}

impl<F: Future<Output = io::Result<()>>> Future for ConnectionTask<F> {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        let server = &this.permit.as_ref().expect("only the drop takes it").0;
        let (mut handler, info, task) = (this.handler, &*this.info, &server.task_info);
        if handler.is_some() {
            let poll = || {
                let ended = ready!(panic::poll_or_unwind(handler.as_mut(), cx));
                panic::contain("the destructor of a handler", || handler.set(None));
                Poll::Ready(ended)
            };
            let has_failed = |polled: &_| matches!(polled, Poll::Ready(Ok(Err(_)) | Err(_)));
            match ready!(info.serve(poll, has_failed)) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => log_failure(info, &error),
                Err(payload) => {
                    panic::dismiss(&format_args!("the handler of {info}, {task},"), payload);
                }
            }
        }
        ready!(info.poll_served(cx.waker()));
        if info.was_hurried_out() {
            server.note_hurried_out(info);
        }
        Poll::Ready(())
    }
}

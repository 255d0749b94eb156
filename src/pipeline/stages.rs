//! The chain of stages, as one nested type.
//!
//! Each call of the builder wraps the chain so far. A message is delivered by handing the inner
//! chain a [`Next`] that stands for everything after it, so every call is static.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use super::context::Context;
use super::deadlines::Idle;
use super::events::UserEvent;
use super::handler::{Ending, Handler, Next, Sealed};
use super::input::Input;
use super::outbound::{Position, PutBoundary};
use crate::codec::{Decoder, Encoder};
use crate::panic;

/// A user's future, on the heap in a debug build. There every enclosing future copies it twice on
/// the stack, which a large one overflows. A branch on its size would not make those any smaller.
macro_rules! boxed_in_debug {
    ($future:expr) => {
        cfg_select! {
            debug_assertions => Box::pin($future),
            _ => $future,
        }
    };
}

/// The codec and the stages of a [`Pipeline`](super::Pipeline). This trait is sealed.
///
/// It lets a function return a pipeline that is partly built, as
/// `Pipeline<T, impl Stages<Message = String, Reply = String>>`.
#[expect(
    async_fn_in_trait,
    reason = "a pipeline stays on its loop, so no caller needs `Send`"
)]
pub trait Stages: Sealed {
    /// What the last stage passes on.
    type Message;
    /// What the next stage can write.
    type Reply: 'static;
    #[doc(hidden)]
    type Frame;

    #[doc(hidden)]
    fn position(&self) -> Rc<Position<Self::Reply>>;
    /// The stages of that position.
    #[doc(hidden)]
    fn outbound(&self) -> &dyn PutBoundary;
    #[doc(hidden)]
    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<Self::Frame>>;
    #[doc(hidden)]
    fn undecoded_bytes(&self) -> usize;
    #[doc(hidden)]
    async fn deliver(
        &mut self,
        frame: Self::Frame,
        next: &mut impl Next<Self::Message>,
    ) -> io::Result<()>;
    #[doc(hidden)]
    async fn notify(&mut self, event: Event) -> io::Result<()>;
    #[doc(hidden)]
    async fn raise(
        &mut self,
        event: &mut StageEvent,
        next: &mut impl Next<Self::Message>,
    ) -> io::Result<()>;
    #[doc(hidden)]
    fn deactivate(&mut self);
}

/// Something that goes to the handlers in order.
#[derive(Debug)]
pub enum Event {
    Active,
    /// This one travels as long as it is an error.
    Error(io::Error),
}

/// An event at which the handlers may also pass messages on.
#[derive(Debug)]
pub enum StageEvent {
    Idle(Idle),
    User(Box<UserEvent>),
    End(Ending),
}

pub(super) struct Head<C: Encoder>(pub(super) Rc<Position<C::In, RefCell<C>>>);

impl<C: Encoder> Sealed for Head<C> {}

impl<C: Decoder + Encoder + 'static> Stages for Head<C> {
    type Message = C::Item;
    type Reply = C::In;
    type Frame = Self::Message;

    fn position(&self) -> Rc<Position<Self::Reply>> {
        self.0.clone()
    }

    #[inline]
    fn outbound(&self) -> &dyn PutBoundary {
        &self.0.stages
    }

    #[inline]
    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<Self::Frame>> {
        input.next_frame(&mut *self.0.stages.borrow_mut())
    }

    fn undecoded_bytes(&self) -> usize {
        self.0.stages.borrow().undecoded_bytes()
    }

    #[inline]
    fn deliver(
        &mut self,
        frame: Self::Frame,
        next: &mut impl Next<Self::Message>,
    ) -> impl Future<Output = io::Result<()>> {
        next.send(frame)
    }

    async fn notify(&mut self, event: Event) -> io::Result<()> {
        if let Event::Error(error) = event {
            Err(error)
        } else {
            Ok(())
        }
    }

    async fn raise(
        &mut self,
        _: &mut StageEvent,
        _: &mut impl Next<Self::Message>,
    ) -> io::Result<()> {
        Ok(())
    }

    fn deactivate(&mut self) {}
}

pub(super) struct WithHandler<S: Stages, H> {
    pub(super) earlier: S,
    pub(super) handler: H,
    pub(super) ctx: Context<S::Reply>,
    /// Whether it has had `on_active`, and so is owed `on_inactive`.
    pub(super) active: bool,
}

impl<S: Stages, H> Sealed for WithHandler<S, H> {}

impl<S: Stages, H: Handler<S::Message, S::Reply>> Stages for WithHandler<S, H> {
    type Message = H::Out;
    type Reply = S::Reply;
    type Frame = S::Frame;

    fn position(&self) -> Rc<Position<S::Reply>> {
        self.earlier.position()
    }

    #[inline]
    fn outbound(&self) -> &dyn PutBoundary {
        self.earlier.outbound()
    }

    #[inline]
    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<S::Frame>> {
        self.earlier.next_frame(input)
    }

    fn undecoded_bytes(&self) -> usize {
        self.earlier.undecoded_bytes()
    }

    async fn deliver(&mut self, frame: S::Frame, next: &mut impl Next<H::Out>) -> io::Result<()> {
        self.earlier
            .deliver(
                frame,
                &mut ToHandler {
                    handler: &mut self.handler,
                    ctx: &self.ctx,
                    next,
                },
            )
            .await
    }

    async fn notify(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::Active => {
                // If an earlier handler's error is taken, messages will follow.
                let earlier = self.earlier.notify(event).await;
                self.active = true;
                first_error(
                    earlier,
                    boxed_in_debug!(self.handler.on_active(&self.ctx)).await,
                    &self.ctx,
                )
            }
            Event::Error(_) => match self.earlier.notify(event).await {
                Err(error) => boxed_in_debug!(self.handler.on_error(error, &self.ctx)).await,
                taken => taken,
            },
        }
    }

    async fn raise(
        &mut self,
        event: &mut StageEvent,
        next: &mut impl Next<H::Out>,
    ) -> io::Result<()> {
        let Self {
            earlier,
            handler,
            ctx,
            ..
        } = self;
        let earlier = earlier
            .raise(event, &mut ToHandler { handler, ctx, next })
            .await;
        // What this handler holds back is not lost to an earlier one's error.
        let own = match event {
            _ if ctx.is_closed() => Ok(()),
            StageEvent::Idle(idle) => boxed_in_debug!(handler.on_idle(*idle, ctx, next)).await,
            StageEvent::User(event) if event.is_taken() => Ok(()),
            StageEvent::User(event) => boxed_in_debug!(handler.on_event(event, ctx, next)).await,
            StageEvent::End(ending) => boxed_in_debug!(handler.on_end(*ending, ctx, next)).await,
        };
        first_error(earlier, own, ctx)
    }

    fn deactivate(&mut self) {
        self.earlier.deactivate();
        if self.active {
            panic::contain("a handler's `on_inactive`", || {
                self.handler.on_inactive(&self.ctx)
            });
        }
    }
}

/// Only one error can travel. If there are two, the later is logged.
fn first_error<Reply>(
    earlier: io::Result<()>,
    later: io::Result<()>,
    ctx: &Context<Reply>,
) -> io::Result<()> {
    if let (Err(_), Err(error)) = (&earlier, &later) {
        log!(
            warn,
            "another handler of {} failed too: {error}",
            ctx.info()
        );
    }
    earlier.and(later)
}

/// Inbound, an outbound stage is not there.
pub(super) struct WithOutbound<S, Reply> {
    pub(super) earlier: S,
    pub(super) position: Rc<Position<Reply>>,
}

impl<S, Reply> Sealed for WithOutbound<S, Reply> {}

impl<S: Stages, Reply: 'static> Stages for WithOutbound<S, Reply> {
    type Message = S::Message;
    type Reply = Reply;
    type Frame = S::Frame;

    fn position(&self) -> Rc<Position<Reply>> {
        self.position.clone()
    }

    #[inline]
    fn outbound(&self) -> &dyn PutBoundary {
        &self.position.stages
    }

    #[inline]
    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<S::Frame>> {
        self.earlier.next_frame(input)
    }

    fn undecoded_bytes(&self) -> usize {
        self.earlier.undecoded_bytes()
    }

    fn deliver(
        &mut self,
        frame: S::Frame,
        next: &mut impl Next<S::Message>,
    ) -> impl Future<Output = io::Result<()>> {
        self.earlier.deliver(frame, next)
    }

    fn notify(&mut self, event: Event) -> impl Future<Output = io::Result<()>> {
        self.earlier.notify(event)
    }

    fn raise(
        &mut self,
        event: &mut StageEvent,
        next: &mut impl Next<S::Message>,
    ) -> impl Future<Output = io::Result<()>> {
        self.earlier.raise(event, next)
    }

    fn deactivate(&mut self) {
        self.earlier.deactivate();
    }
}

struct ToHandler<'a, H, Reply, N> {
    handler: &'a mut H,
    ctx: &'a Context<Reply>,
    next: &'a mut N,
}

impl<M, H, Reply, N> Sealed<M> for ToHandler<'_, H, Reply, N> {}

impl<M, H: Handler<M, Reply>, Reply, N: Next<H::Out>> Next<M> for ToHandler<'_, H, Reply, N> {
    #[inline]
    fn send(&mut self, message: M) -> impl Future<Output = io::Result<()>> {
        boxed_in_debug!(self.handler.on_message(message, self.ctx, self.next))
    }
}

/// The closure at the end of the pipeline.
pub(super) struct ToClosure<'a, F, Reply> {
    pub(super) closure: &'a mut F,
    pub(super) ctx: Context<Reply>,
}

impl<M, F, Reply> Sealed<M> for ToClosure<'_, F, Reply> {}

impl<M, F: AsyncFnMut(M, &Context<Reply>) -> io::Result<()>, Reply> Next<M>
    for ToClosure<'_, F, Reply>
{
    #[inline]
    fn send(&mut self, message: M) -> impl Future<Output = io::Result<()>> {
        boxed_in_debug!((self.closure)(message, &self.ctx))
    }
}

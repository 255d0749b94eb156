//! The chain of stages, as one nested type.
//!
//! Each call of the builder wraps the chain so far. A message is delivered by handing the inner
//! chain a [`Next`] that stands for everything after it, so every call is static.

use std::any::TypeId;
use std::cell::RefCell;
use std::io;
use std::marker::PhantomData;
use std::rc::Rc;

use super::context::Context;
use super::handler::{Ending, Handler, Next, Sealed};
use crate::codec::{Decoder, Encoder};
use crate::net::ChannelInfo;
use crate::panic;
use crate::pipeline::handles::batch::Encoding;
use crate::pipeline::state::deadlines::Idle;
use crate::pipeline::state::events::UserEvent;
use crate::pipeline::state::queue::{Boundary, Put, PutBoundary, WriteQueue};
use crate::pipeline::state::shared::PipelineState;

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

/// The codec and the stages of a [`Pipeline`](crate::pipeline::Pipeline). This trait is sealed.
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

    /// The outbound stages that the next stage writes through.
    #[doc(hidden)]
    fn outbound(&self) -> Rc<dyn Put<Self::Reply>>;
    #[doc(hidden)]
    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<Self::Frame>>;
    #[doc(hidden)]
    async fn deliver(
        &mut self,
        frame: Self::Frame,
        next: &mut impl Next<Self::Message>,
    ) -> io::Result<()>;
    #[doc(hidden)]
    async fn raise(
        &mut self,
        event: &mut StageEvent,
        next: &mut impl Next<Self::Message>,
    ) -> io::Result<()>;
}

/// Something other than a message that goes to the handlers, from the first to the last.
#[derive(Debug)]
pub enum StageEvent {
    Active,
    Idle(Idle),
    User(Box<UserEvent>),
    End(Ending),
    /// The first stage takes the error out and returns it, and so does each handler that passes it on.
    Error(Option<io::Error>),
}

impl StageEvent {
    /// What a first stage does with an event.
    pub(crate) fn take_error(&mut self) -> io::Result<()> {
        match self {
            Self::Error(error) => error.take().map_or(Ok(()), Err),
            _ => Ok(()),
        }
    }
}

/// The stage next to the transport: a codec, or what takes its place for messages and datagrams.
pub(crate) trait FirstStage: Put<<Self as FirstStage>::Reply> + 'static {
    type Frame;
    type Reply: 'static;

    fn next_frame(&self, state: &PipelineState) -> io::Result<Option<Self::Frame>>;
}

/// The decoder and the encoder share the cell. Neither calls the other, so their borrows never overlap.
impl<C: Decoder + Encoder + 'static> FirstStage for RefCell<C> {
    type Frame = C::Item;
    type Reply = C::In;

    #[inline]
    fn next_frame(&self, state: &PipelineState) -> io::Result<Option<C::Item>> {
        state.with_input(|input| input.next_frame(&mut *self.borrow_mut()))
    }
}

impl<E: Encoder + 'static> Put<E::In> for RefCell<E> {
    #[inline]
    fn put(&self, item: E::In, _: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        self.borrow_mut().encode(item, queue.borrow_buffer())
    }

    #[inline]
    fn encoding(&self) -> Option<Encoding> {
        Some((TypeId::of::<E>(), self.borrow().encoding_id()?))
    }
}

impl<E: Encoder> PutBoundary for RefCell<E> {
    #[inline]
    fn put_boundary(
        &self,
        at: Boundary,
        _: &ChannelInfo,
        queue: &mut WriteQueue,
    ) -> io::Result<()> {
        let mut encoder = self.borrow_mut();
        encoder.encode_flush(queue.buffer())?;
        match at {
            Boundary::Flush => Ok(()),
            Boundary::Close => encoder.encode_eof(queue.buffer()),
        }
    }
}

/// The start of the chain, which every later stage wraps.
pub(crate) struct Head<H>(pub(crate) Rc<H>);

impl<H> Sealed for Head<H> {}

impl<H: FirstStage> Stages for Head<H> {
    type Message = H::Frame;
    type Reply = H::Reply;
    type Frame = H::Frame;

    #[inline]
    fn outbound(&self) -> Rc<dyn Put<H::Reply>> {
        self.0.clone()
    }

    #[inline]
    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<H::Frame>> {
        self.0.next_frame(state)
    }

    #[inline]
    fn deliver(
        &mut self,
        frame: H::Frame,
        next: &mut impl Next<H::Frame>,
    ) -> impl Future<Output = io::Result<()>> {
        next.send(frame)
    }

    async fn raise(
        &mut self,
        event: &mut StageEvent,
        _: &mut impl Next<H::Frame>,
    ) -> io::Result<()> {
        event.take_error()
    }
}

/// The earlier stages are dropped first, so `on_inactive` goes from the first handler to the last.
pub(crate) struct WithHandler<S: Stages, H: Handler<S::Message, S::Reply>> {
    earlier: S,
    own: HandlerStage<H, S::Message, S::Reply>,
}

struct HandlerStage<H: Handler<In, Reply>, In, Reply> {
    handler: H,
    ctx: Context<Reply>,
    /// Whether it has had `on_active`, and so is owed `on_inactive`.
    is_active: bool,
    takes: PhantomData<fn(In)>,
}

impl<H: Handler<In, Reply>, In, Reply> Drop for HandlerStage<H, In, Reply> {
    fn drop(&mut self) {
        if self.is_active {
            panic::contain("a handler's `on_inactive`", || {
                self.handler.on_inactive(&self.ctx)
            });
        }
    }
}

impl<S: Stages, H: Handler<S::Message, S::Reply>> WithHandler<S, H> {
    pub(crate) fn new(earlier: S, handler: H, ctx: Context<S::Reply>) -> Self {
        let own = HandlerStage {
            handler,
            ctx,
            is_active: false,
            takes: PhantomData,
        };
        Self { earlier, own }
    }
}

impl<S: Stages, H: Handler<S::Message, S::Reply>> Sealed for WithHandler<S, H> {}

impl<S: Stages, H: Handler<S::Message, S::Reply>> Stages for WithHandler<S, H> {
    type Message = H::Out;
    type Reply = S::Reply;
    type Frame = S::Frame;

    #[inline]
    fn outbound(&self) -> Rc<dyn Put<S::Reply>> {
        self.earlier.outbound()
    }

    #[inline]
    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<S::Frame>> {
        self.earlier.next_frame(state)
    }

    async fn deliver(&mut self, frame: S::Frame, next: &mut impl Next<H::Out>) -> io::Result<()> {
        let HandlerStage { handler, ctx, .. } = &mut self.own;
        (self.earlier)
            .deliver(frame, &mut ToHandler { handler, ctx, next })
            .await
    }

    async fn raise(
        &mut self,
        event: &mut StageEvent,
        next: &mut impl Next<H::Out>,
    ) -> io::Result<()> {
        let HandlerStage {
            handler,
            ctx,
            is_active,
            ..
        } = &mut self.own;
        let earlier = (self.earlier)
            .raise(event, &mut ToHandler { handler, ctx, next })
            .await;
        // An earlier handler's error may be taken, so this one still gets the event.
        let own = match event {
            StageEvent::Error(_) => match earlier {
                Err(error) => return boxed_in_debug!(handler.on_error(error, ctx)).await,
                Ok(()) => Ok(()),
            },
            StageEvent::Active => {
                *is_active = true;
                boxed_in_debug!(handler.on_active(ctx)).await
            }
            _ if ctx.is_closed() => Ok(()),
            StageEvent::Idle(idle) => boxed_in_debug!(handler.on_idle(*idle, ctx, next)).await,
            StageEvent::User(event) if event.is_taken() => Ok(()),
            StageEvent::User(event) => boxed_in_debug!(handler.on_event(event, ctx, next)).await,
            StageEvent::End(ending) => boxed_in_debug!(handler.on_end(*ending, ctx, next)).await,
        };
        // Only one error can travel. If there are two, the later is logged.
        if let (Err(_), Err(error)) = (&earlier, &own) {
            let info = ctx.info();
            log!(warn, "another handler of {info} failed too: {error}");
        }
        earlier.and(own)
    }
}

/// A chain that ends in an outbound stage. Messages and events pass it by.
pub(crate) struct WithOutbound<S, Reply> {
    pub(crate) earlier: S,
    pub(crate) outbound: Rc<dyn Put<Reply>>,
}

impl<S, Reply> Sealed for WithOutbound<S, Reply> {}

impl<S: Stages, Reply: 'static> Stages for WithOutbound<S, Reply> {
    type Message = S::Message;
    type Reply = Reply;
    type Frame = S::Frame;

    #[inline]
    fn outbound(&self) -> Rc<dyn Put<Reply>> {
        self.outbound.clone()
    }

    #[inline]
    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<S::Frame>> {
        self.earlier.next_frame(state)
    }

    fn deliver(
        &mut self,
        frame: S::Frame,
        next: &mut impl Next<S::Message>,
    ) -> impl Future<Output = io::Result<()>> {
        self.earlier.deliver(frame, next)
    }

    fn raise(
        &mut self,
        event: &mut StageEvent,
        next: &mut impl Next<S::Message>,
    ) -> impl Future<Output = io::Result<()>> {
        self.earlier.raise(event, next)
    }
}

/// A handler and all that follows it, as the stages before it see them.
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
pub(crate) struct ToClosure<'a, F, Reply> {
    pub(crate) closure: &'a mut F,
    pub(crate) ctx: Context<Reply>,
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

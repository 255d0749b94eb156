//! Stages that are chosen at run time: optional ones, boxed ones and closures.

use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::{fmt, io};

use super::chain::{StageEvent, Stages};
use super::context::Context;
use super::handler::{Ending, Handler, Next, Sealed};
use super::outbound::{Emitter, Outbound};
use crate::pipeline::state::deadlines::Idle;
use crate::pipeline::state::events::UserEvent;
use crate::pipeline::state::queue::Put;
use crate::pipeline::state::shared::PipelineState;

type BoxedCall<'a> = Pin<Box<dyn Future<Output = io::Result<()>> + 'a>>;

/// A stage that may be left out, inbound, outbound or both. It passes on the type that it takes.
///
/// ```
/// use loopgroup::pipeline::{Logging, Optional, Pipeline};
/// # use loopgroup::{codec::LinesCodec, net::TcpChannel};
///
/// # async fn serve(channel: TcpChannel, verbose: bool) -> std::io::Result<()> {
/// Pipeline::new(channel)
///     .codec(LinesCodec::new(80))
///     .duplex(Optional(verbose.then(|| Logging::new("lines"))))
///     .run(async |line, ctx| ctx.write(line).await)
///     .await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Optional<S>(pub Option<S>);

impl<M, Reply, H: Handler<M, Reply, Out = M>> Handler<M, Reply> for Optional<H> {
    type Out = M;

    async fn on_message(
        &mut self,
        message: M,
        ctx: &Context<Reply>,
        next: &mut impl Next<M>,
    ) -> io::Result<()> {
        match &mut self.0 {
            Some(handler) => handler.on_message(message, ctx, next).await,
            None => next.send(message).await,
        }
    }

    async fn on_active(&mut self, ctx: &Context<Reply>) -> io::Result<()> {
        let Some(it) = &mut self.0 else { return Ok(()) };
        it.on_active(ctx).await
    }

    async fn on_idle(
        &mut self,
        idle: Idle,
        ctx: &Context<Reply>,
        next: &mut impl Next<M>,
    ) -> io::Result<()> {
        let Some(it) = &mut self.0 else { return Ok(()) };
        it.on_idle(idle, ctx, next).await
    }

    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        ctx: &Context<Reply>,
        next: &mut impl Next<M>,
    ) -> io::Result<()> {
        let Some(it) = &mut self.0 else { return Ok(()) };
        it.on_event(event, ctx, next).await
    }

    async fn on_end(
        &mut self,
        ending: Ending,
        ctx: &Context<Reply>,
        next: &mut impl Next<M>,
    ) -> io::Result<()> {
        let Some(it) = &mut self.0 else { return Ok(()) };
        it.on_end(ending, ctx, next).await
    }

    async fn on_error(&mut self, error: io::Error, ctx: &Context<Reply>) -> io::Result<()> {
        match &mut self.0 {
            Some(handler) => handler.on_error(error, ctx).await,
            None => Err(error),
        }
    }

    fn on_inactive(&mut self, ctx: &Context<Reply>) {
        self.0.iter_mut().for_each(|it| it.on_inactive(ctx));
    }
}

impl<M, O: Outbound<M, In = M>> Outbound<M> for Optional<O> {
    type In = M;

    fn on_write(&mut self, message: M, next: &mut Emitter<'_, M>) -> io::Result<()> {
        match &mut self.0 {
            Some(stage) => stage.on_write(message, next),
            None => next.write(message),
        }
    }

    fn on_flush(&mut self, next: &mut Emitter<'_, M>) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), |it| it.on_flush(next))
    }

    fn on_close(&mut self, next: &mut Emitter<'_, M>) -> io::Result<()> {
        self.0.as_mut().map_or(Ok(()), |it| it.on_close(next))
    }
}

/// `M` is the type on the stage's far side from the codec.
pub(crate) struct ClosureStage<F, M>(pub(crate) F, pub(crate) PhantomData<fn(M)>);

impl<In, Reply, Out: 'static, F> Handler<In, Reply> for ClosureStage<F, Out>
where
    F: AsyncFnMut(In, &Context<Reply>, &mut DynNext<'_, Out>) -> io::Result<()>,
{
    type Out = Out;

    async fn on_message(
        &mut self,
        message: In,
        ctx: &Context<Reply>,
        next: &mut impl Next<Out>,
    ) -> io::Result<()> {
        self.0(message, ctx, &mut DynNext(next)).await
    }
}

impl<In, Out, F> Outbound<Out> for ClosureStage<F, In>
where
    F: FnMut(In, &mut Emitter<'_, Out>) -> io::Result<()>,
{
    type In = In;

    fn on_write(&mut self, message: In, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        self.0(message, next)
    }
}

/// The rest of the pipeline, as a [closure](crate::pipeline::Pipeline::handler_fn) sees it.
pub struct DynNext<'a, M>(&'a mut dyn AnyNext<M>);

impl<M> DynNext<'_, M> {
    /// [`Next::send`], with the same errors and cancel safety.
    pub fn send(&mut self, message: M) -> impl Future<Output = io::Result<()>> {
        self.0.send_boxed(message)
    }
}

impl<M> Sealed<M> for DynNext<'_, M> {}

impl<M> Next<M> for DynNext<'_, M> {
    fn send(&mut self, message: M) -> impl Future<Output = io::Result<()>> {
        self.0.send_boxed(message)
    }
}

impl<M> fmt::Debug for DynNext<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynNext").finish_non_exhaustive()
    }
}

trait AnyNext<M> {
    fn send_boxed(&mut self, message: M) -> BoxedCall<'_>;
}

impl<M: 'static, N: Next<M>> AnyNext<M> for N {
    fn send_boxed(&mut self, message: M) -> BoxedCall<'_> {
        Box::pin(self.send(message))
    }
}

/// The stages of a pipeline that has been [boxed](crate::pipeline::Pipeline::boxed).
pub struct BoxStages<Message, Reply>(Box<dyn AnyStages<Message, Reply>>);

impl<M, Reply> BoxStages<M, Reply> {
    pub(crate) fn new(stages: impl Stages<Message = M, Reply = Reply> + 'static) -> Self {
        let frame = None;
        Self(Box::new(Erased { stages, frame }))
    }
}

impl<M, Reply> Sealed for BoxStages<M, Reply> {}

impl<M: 'static, Reply: 'static> Stages for BoxStages<M, Reply> {
    type Message = M;
    type Reply = Reply;
    /// The frame itself stays in the box.
    type Frame = ();

    fn outbound(&self) -> Rc<dyn Put<Reply>> {
        self.0.outbound()
    }

    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<()>> {
        self.0.next_frame(state)
    }

    async fn deliver(&mut self, (): (), next: &mut impl Next<M>) -> io::Result<()> {
        self.0.deliver(DynNext(next)).await
    }

    async fn raise(&mut self, event: &mut StageEvent, next: &mut impl Next<M>) -> io::Result<()> {
        self.0.raise(event, DynNext(next)).await
    }
}

impl<M, Reply> fmt::Debug for BoxStages<M, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxStages").finish_non_exhaustive()
    }
}

/// [`Stages`], in a form that can be boxed.
trait AnyStages<M, Reply> {
    fn outbound(&self) -> Rc<dyn Put<Reply>>;
    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<()>>;
    fn deliver<'a>(&'a mut self, next: DynNext<'a, M>) -> BoxedCall<'a>;
    fn raise<'a>(&'a mut self, event: &'a mut StageEvent, next: DynNext<'a, M>) -> BoxedCall<'a>;
}

struct Erased<S: Stages> {
    stages: S,
    /// Between its decoding and its delivery.
    frame: Option<S::Frame>,
}

impl<S: Stages> AnyStages<S::Message, S::Reply> for Erased<S> {
    fn outbound(&self) -> Rc<dyn Put<S::Reply>> {
        self.stages.outbound()
    }

    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<()>> {
        self.frame = self.stages.next_frame(state)?;
        Ok(self.frame.as_ref().map(drop))
    }

    fn deliver<'a>(&'a mut self, mut next: DynNext<'a, S::Message>) -> BoxedCall<'a> {
        let frame = self.frame.take().expect("it has just been decoded");
        Box::pin(async move { self.stages.deliver(frame, &mut next).await })
    }

    fn raise<'a>(
        &'a mut self,
        event: &'a mut StageEvent,
        mut next: DynNext<'a, S::Message>,
    ) -> BoxedCall<'a> {
        Box::pin(async move { self.stages.raise(event, &mut next).await })
    }
}

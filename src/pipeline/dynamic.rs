//! Stages that are chosen at run time: optional ones, boxed ones and closures.

use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::{fmt, io};

use futures_io::{AsyncRead, AsyncWrite};

use super::builder::Pipeline;
use super::context::Context;
use super::deadlines::Idle;
use super::events::UserEvent;
use super::handler::{Ending, Handler, Next, Sealed};
use super::input::Input;
use super::outbound::{Emitter, Outbound, Position, PutBoundary};
use super::stages::{Event, StageEvent, Stages};

type BoxedCall<'a> = Pin<Box<dyn Future<Output = io::Result<()>> + 'a>>;

impl<T: AsyncRead + AsyncWrite + Unpin, S: Stages> Pipeline<T, S> {
    /// Adds a closure as an inbound stage. It is called as [`Handler::on_message`] is.
    ///
    /// Each message that it passes on costs an allocation, which a [`Handler`]'s does not.
    ///
    /// ```
    /// use loopgroup::{codec::LinesCodec, pipeline::{Pipeline, TestChannel}};
    /// use std::io;
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     Pipeline::new(stream)
    ///         .codec(LinesCodec::new(80))
    ///         .handler_fn(async |line, _ctx, next| {
    ///             next.send(line.parse::<u32>().map_err(io::Error::other)?).await
    ///         })
    ///         .outbound_fn(|number: u32, next| next.write(number.to_string()))
    ///         .run(async |number, ctx| ctx.write(number / 2).await)
    ///         .await
    /// })?;
    /// channel.push("84\n");
    /// assert_eq!(channel.take(), "42\n");
    /// # io::Result::Ok(())
    /// ```
    pub fn handler_fn<Out: 'static, F>(
        self,
        closure: F,
    ) -> Pipeline<T, impl Stages<Message = Out, Reply = S::Reply> + use<T, S, Out, F>>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>, &mut DynNext<'_, Out>) -> io::Result<()>,
    {
        self.handler(ClosureStage(closure, PhantomData))
    }

    /// Adds a closure as an outbound stage. It is called as [`Outbound::on_write`] is, and
    /// [`handler_fn`](Self::handler_fn) has an example.
    pub fn outbound_fn<In: 'static, F>(
        self,
        closure: F,
    ) -> Pipeline<T, impl Stages<Message = S::Message, Reply = In> + use<T, S, In, F>>
    where
        F: FnMut(In, &mut Emitter<'_, S::Reply>) -> io::Result<()> + 'static,
    {
        self.outbound(ClosureStage(closure, PhantomData))
    }

    /// Boxes the codec and the stages so far, so that the pipeline's type tells only what they pass
    /// on and take. The branches of an `if` or the turns of a loop can then add different ones.
    ///
    /// Each call costs every message two allocations on its way in, and nothing on its way out.
    ///
    /// ```
    /// use loopgroup::codec::LinesCodec;
    /// use loopgroup::pipeline::{Logging, Pipeline, TestChannel};
    /// use std::io;
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     let mut pipeline = Pipeline::new(stream).codec(LinesCodec::new(80)).boxed();
    ///     for name in "log shout quote".split(' ') {
    ///         pipeline = match name {
    ///             "log" => pipeline.duplex(Logging::new("lines")).boxed(),
    ///             "shout" => pipeline.handler_fn(async |line, _, next| next.send(line.to_uppercase()).await).boxed(),
    ///             "quote" => pipeline.outbound_fn(|line: String, next| next.write(format!("> {line}"))).boxed(),
    ///             _ => return Err(io::Error::other(format!("there is no stage named {name}"))),
    ///         };
    ///     }
    ///     pipeline.run(async |line, ctx| ctx.write(line).await).await
    /// })?;
    /// channel.push("hello\n");
    /// assert_eq!(channel.take(), "> HELLO\n");
    /// # io::Result::Ok(())
    /// ```
    pub fn boxed(self) -> Pipeline<T, BoxStages<S::Message, S::Reply>>
    where
        S: Stages<Message: 'static> + 'static,
    {
        self.map_stages(|stages| {
            let frame = None;
            BoxStages(Box::new(Erased { stages, frame }))
        })
    }
}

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
struct ClosureStage<F, M>(F, PhantomData<fn(M)>);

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

/// The rest of the pipeline, as a [closure](Pipeline::handler_fn) sees it.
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

/// The stages of a pipeline that has been [boxed](Pipeline::boxed).
pub struct BoxStages<Message, Reply>(Box<dyn AnyStages<Message, Reply>>);

impl<M, Reply> Sealed for BoxStages<M, Reply> {}

impl<M: 'static, Reply: 'static> Stages for BoxStages<M, Reply> {
    type Message = M;
    type Reply = Reply;
    /// The frame itself stays in the box.
    type Frame = ();

    fn position(&self) -> Rc<Position<Reply>> {
        self.0.position()
    }

    fn outbound(&self) -> &dyn PutBoundary {
        self.0.outbound()
    }

    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<()>> {
        self.0.next_frame(input)
    }

    fn undecoded_bytes(&self) -> usize {
        self.0.undecoded_bytes()
    }

    async fn deliver(&mut self, (): (), next: &mut impl Next<M>) -> io::Result<()> {
        self.0.deliver(DynNext(next)).await
    }

    fn notify(&mut self, event: Event) -> impl Future<Output = io::Result<()>> {
        self.0.notify(event)
    }

    async fn raise(&mut self, event: &mut StageEvent, next: &mut impl Next<M>) -> io::Result<()> {
        self.0.raise(event, DynNext(next)).await
    }

    fn deactivate(&mut self) {
        self.0.deactivate();
    }
}

impl<M, Reply> fmt::Debug for BoxStages<M, Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BoxStages").finish_non_exhaustive()
    }
}

/// [`Stages`], in a form that can be boxed.
trait AnyStages<M, Reply> {
    fn position(&self) -> Rc<Position<Reply>>;
    fn outbound(&self) -> &dyn PutBoundary;
    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<()>>;
    fn undecoded_bytes(&self) -> usize;
    fn deliver<'a>(&'a mut self, next: DynNext<'a, M>) -> BoxedCall<'a>;
    fn notify(&mut self, event: Event) -> BoxedCall<'_>;
    fn raise<'a>(&'a mut self, event: &'a mut StageEvent, next: DynNext<'a, M>) -> BoxedCall<'a>;
    fn deactivate(&mut self);
}

struct Erased<S: Stages> {
    stages: S,
    /// Between its decoding and its delivery.
    frame: Option<S::Frame>,
}

impl<S: Stages> AnyStages<S::Message, S::Reply> for Erased<S> {
    fn position(&self) -> Rc<Position<S::Reply>> {
        self.stages.position()
    }

    fn outbound(&self) -> &dyn PutBoundary {
        self.stages.outbound()
    }

    fn next_frame(&mut self, input: &mut Input) -> io::Result<Option<()>> {
        self.frame = self.stages.next_frame(input)?;
        Ok(self.frame.as_ref().map(drop))
    }

    fn undecoded_bytes(&self) -> usize {
        self.stages.undecoded_bytes()
    }

    fn deliver<'a>(&'a mut self, mut next: DynNext<'a, S::Message>) -> BoxedCall<'a> {
        let frame = self.frame.take().expect("it has just been decoded");
        Box::pin(async move { self.stages.deliver(frame, &mut next).await })
    }

    fn notify(&mut self, event: Event) -> BoxedCall<'_> {
        Box::pin(self.stages.notify(event))
    }

    fn raise<'a>(
        &'a mut self,
        event: &'a mut StageEvent,
        mut next: DynNext<'a, S::Message>,
    ) -> BoxedCall<'a> {
        Box::pin(async move { self.stages.raise(event, &mut next).await })
    }

    fn deactivate(&mut self) {
        self.stages.deactivate();
    }
}

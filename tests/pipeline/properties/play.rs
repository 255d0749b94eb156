//! Plays a script against a real pipeline, on a loop with a paused clock.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::task::Waker;

use futures::StreamExt;
use futures::channel::mpsc;
use loopgroup::net::{ChannelInfo, WithInfo};
use loopgroup::pipeline::{
    ChannelHandle, ChannelSet, Context, Ending, Handler, Idle, Next, Pipeline, TestChannel,
    TestStream,
};
use loopgroup::{task, time};

use super::link::{Link, LinkCodec, Peer};
use super::script::{Action, Burst, Hooks, IDLE_KINDS, MAILBOX_BYTES, Script, Step, Via};
use super::trace::{Call, Cause, Event, HANDLER, Message, Trace, Tracer, Wait};
use crate::fixtures::secs;

/// Longer than any one limit, sleep or delay of a script.
const QUIET: u64 = 25;

pub(super) fn play(script: &Script) -> Trace {
    let trace = Rc::<RefCell<Trace>>::default();
    let (steps, mut next_steps) = mpsc::unbounded();
    let (its_script, tracer) = (script.clone(), trace.clone());
    let mut channel = TestChannel::new(async move |stream| {
        let world = World::start(stream, &its_script, Tracer::new(tracer));
        while let Some(step) = next_steps.next().await {
            world.take(step).await;
        }
        world.tracer.note(Event::ScriptOver);
        Ok(())
    })
    .unwrap();

    // With no stall timeout, a handler may wait for ever to write, so in the end the peer reads again.
    let (quiet, last) = (Step::Wait(QUIET), script.last_step);
    let finale = [quiet, last, quiet, Step::Resume];
    for &step in script.steps.iter().chain(&finale) {
        steps.unbounded_send(step).unwrap();
        match step {
            Step::Wait(seconds) => channel.advance(secs(seconds)),
            Step::Shutdown => channel.shutdown_gracefully(),
            _ => {}
        }
    }
    // Slow handlers may have a long backlog.
    let is_progress = |(_, event): &(_, _)| matches!(event, Event::Enter(Call::Message(_)));
    loop {
        let seen = trace.borrow().len();
        channel.advance(secs(4 * QUIET));
        if !trace.borrow()[seen..].iter().any(is_progress) {
            break;
        }
    }
    drop(steps);
    channel.result().expect("the script hangs").unwrap();
    trace.take()
}

/// The peer, and those who write to it.
struct World {
    tracer: Tracer,
    peer: Rc<RefCell<Peer>>,
    handle: ChannelHandle<Message>,
    set: ChannelSet<Message>,
    writers: Cell<usize>,
    messages: Cell<usize>,
}

impl World {
    fn start(stream: TestStream, script: &Script, tracer: Tracer) -> Rc<Self> {
        let (peer, limits) = (Rc::<RefCell<Peer>>::default(), script.limits);
        let link = Link {
            stream,
            kind: script.link,
            peer: peer.clone(),
            tracer: tracer.clone(),
        };
        let codec = LinkCodec::new(&link);
        let mut pipeline =
            Pipeline::new(WithInfo::new(link, ChannelInfo::new(None, None).unwrap()))
                .codec(codec)
                .watermarks(limits.watermarks.0, limits.watermarks.1)
                .close_timeout(secs(limits.close_timeout));
        for (kind, period) in IDLE_KINDS.into_iter().zip(limits.idle_events) {
            if let Some(period) = period {
                pipeline = pipeline.idle_event(kind, secs(period));
            }
        }
        if let Some(limit) = limits.idle_timeout {
            pipeline = pipeline.idle_timeout(secs(limit));
        }
        if let Some(limit) = limits.write_stall {
            pipeline = pipeline.write_stall_timeout(secs(limit));
        }

        let world = Rc::new(Self {
            tracer,
            peer,
            handle: pipeline.handle(),
            set: ChannelSet::with_policy(script.slow_member),
            writers: Cell::new(HANDLER),
            messages: Cell::new(0),
        });
        if limits.is_mail_weighed {
            world.set.set_byte_limit(MAILBOX_BYTES, |it| it.size);
        }
        world.set.insert(pipeline.handle());
        world.give_room(usize::MAX);
        let handler = Scripted(world.clone(), script.hooks);
        let run = pipeline.handler(handler).run(async |(), _| Ok(()));
        world.watch(run, Event::Returned);
        world.watch(world.handle.closed(), Event::OutputEnded);
        world
    }

    fn watch(
        &self,
        outcome: impl Future<Output = io::Result<()>> + 'static,
        event: fn(Result<(), Cause>) -> Event,
    ) {
        let tracer = self.tracer.clone();
        task::spawn_local(async move {
            tracer.note(event(outcome.await.map_err(|error| Cause::of(&error))));
        });
    }

    async fn take(self: &Rc<Self>, step: Step) {
        match step {
            Step::Wait(_) => {}
            Step::Yield => task::yield_now().await,
            Step::Send(padding, action) => {
                self.send(padding, Action::Nothing);
                self.send(1, action);
            }
            Step::Ask(burst) => self.send(burst.count, Action::Reply(burst.size)),
            Step::Take(count) => self.give_room(count),
            Step::Resume => self.give_room(usize::MAX),
            Step::HalfClose => self.as_peer(Event::PeerHalfClosed, |peer| {
                peer.half_closed = true;
                [peer.reader.take(), None]
            }),
            Step::Reset => self.as_peer(Event::PeerReset, |peer| {
                peer.reset = true;
                [peer.reader.take(), peer.writer.take()]
            }),
            Step::Write(via, burst) => _ = task::spawn_local(self.clone().write_burst(via, burst)),
            Step::CloseHandle => {
                self.tracer.note(Event::CloseAsked);
                drop(self.handle.close());
            }
            Step::CloseSet => {
                self.tracer.note(Event::CloseAsked);
                drop(self.set.close_all());
            }
            Step::Shutdown => self.tracer.note(Event::Shutdown),
        }
    }

    /// `change` returns only the wakers that it concerns: any other would hide a lost wake-up.
    fn as_peer(&self, event: Event, change: impl FnOnce(&mut Peer) -> [Option<Waker>; 2]) {
        self.tracer.note(event);
        let wakers = change(&mut self.peer.borrow_mut());
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    fn send(&self, count: usize, action: Action) {
        if count > 0 && !self.peer.borrow().half_closed {
            self.as_peer(Event::PeerSent(count), |peer| {
                (0..count).for_each(|_| peer.send(action));
                [peer.reader.take(), None]
            });
        }
    }

    fn give_room(&self, room: usize) {
        self.as_peer(Event::PeerHasRoom(room), |peer| {
            peer.room = room;
            [peer.writer.take_if(|_| room > 0), None]
        });
    }

    fn new_writer(&self) -> usize {
        self.writers.update(|writers| writers + 1);
        self.writers.get()
    }

    async fn write_burst(self: Rc<Self>, via: Via, burst: Burst) {
        let writer = self.new_writer();
        let wait = match via {
            Via::Write | Via::TryWrite => Wait::Write,
            Via::Broadcast => Wait::Broadcast,
        };
        let write = async |message: Message| match via {
            Via::Write => self.handle.write(message).await,
            Via::TryWrite => Ok(self.handle.try_write(message)?),
            Via::Broadcast => match self.set.broadcast(message).await.queued {
                0 => Err(io::Error::other("left out")),
                _ => Ok(()),
            },
        };
        for _ in 0..burst.count {
            let written = self.write(writer, wait, burst.size, &write).await;
            if written.is_err() && self.handle.is_closed() {
                break;
            }
        }
    }

    async fn write(
        &self,
        writer: usize,
        wait: Wait,
        size: usize,
        write: impl AsyncFnOnce(Message) -> io::Result<()>,
    ) -> io::Result<()> {
        let message = Message {
            writer,
            number: self.messages.replace(self.messages.get() + 1),
            size,
        };
        let written = self.wait(writer, wait, write(message)).await;
        self.tracer.note(match written {
            Ok(()) => Event::Accepted(message),
            Err(_) => Event::Refused(message),
        });
        written
    }

    async fn wait(
        &self,
        writer: usize,
        wait: Wait,
        future: impl Future<Output = io::Result<()>>,
    ) -> io::Result<()> {
        self.tracer.note(Event::Began(writer, wait));
        let result = future.await;
        let ok = result.is_ok();
        self.tracer.note(Event::Finished { writer, ok });
        result
    }

    async fn reply(&self, writer: usize, size: usize, ctx: &Context<Message>) -> io::Result<()> {
        let write = async |message| ctx.write(message).await;
        self.write(writer, Wait::Reply, size, write).await
    }

    /// One call of the handler's.
    async fn call(
        self: &Rc<Self>,
        call: Call,
        action: Action,
        ctx: &Context<Message>,
    ) -> io::Result<()> {
        self.tracer.note(Event::Enter(call));
        let _leave = Leave(&self.tracer);
        match action {
            Action::Nothing => {}
            Action::Reply(size) => self.reply(HANDLER, size, ctx).await?,
            Action::ReplyAndFlush(size) => {
                self.reply(HANDLER, size, ctx).await?;
                self.wait(HANDLER, Wait::Flush, ctx.flush()).await?;
            }
            Action::Sleep(seconds) => time::sleep(secs(seconds)).await,
            Action::ReplyLater(delay, burst) => {
                let (world, writer, ctx) = (self.clone(), self.new_writer(), ctx.clone());
                task::spawn_local(async move {
                    time::sleep(secs(delay)).await;
                    for _ in 0..burst.count {
                        world.reply(writer, burst.size, &ctx).await?;
                    }
                    world.wait(writer, Wait::Flush, ctx.flush()).await
                });
            }
            Action::AwaitClosing => {
                let closing = async {
                    ctx.closing().await;
                    Ok(())
                };
                self.wait(HANDLER, Wait::Closing, closing).await?;
            }
            Action::Fail => return Err(io::Error::other("on purpose")),
            Action::ReplyAndFail(size) => {
                self.reply(HANDLER, size, ctx).await?;
                return Err(io::Error::other("on purpose"));
            }
            Action::Close => {
                self.tracer.note(Event::CloseAsked);
                self.tracer.note(Event::ReplyClosed);
                ctx.close();
            }
        }
        Ok(())
    }
}

struct Leave<'a>(&'a Tracer);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        self.0.note(Event::Leave);
    }
}

struct Scripted(Rc<World>, Hooks);

impl Handler<u8, Message> for Scripted {
    type Out = ();

    async fn on_message(
        &mut self,
        request: u8,
        ctx: &Context<Message>,
        _: &mut impl Next<()>,
    ) -> io::Result<()> {
        let action = self.0.peer.borrow_mut().actions.pop_front();
        let action = action.expect("a request that was never sent");
        self.0.call(Call::Message(request), action, ctx).await
    }

    async fn on_active(&mut self, ctx: &Context<Message>) -> io::Result<()> {
        self.0.call(Call::Active, self.1.on_active, ctx).await
    }

    async fn on_idle(
        &mut self,
        idle: Idle,
        ctx: &Context<Message>,
        _: &mut impl Next<()>,
    ) -> io::Result<()> {
        self.0.call(Call::Idle(idle), self.1.on_idle, ctx).await
    }

    async fn on_end(
        &mut self,
        ending: Ending,
        ctx: &Context<Message>,
        _: &mut impl Next<()>,
    ) -> io::Result<()> {
        self.0.call(Call::End(ending), self.1.on_end, ctx).await
    }

    async fn on_error(&mut self, error: io::Error, ctx: &Context<Message>) -> io::Result<()> {
        let call = Call::Error(Cause::of(&error));
        let acted = self.0.call(call, self.1.on_error, ctx).await;
        if acted.is_ok() && self.1.takes_errors {
            return Ok(());
        }
        self.0.tracer.note(Event::ErrorNotTaken);
        Err(error)
    }

    fn on_inactive(&mut self, _: &Context<Message>) {
        self.0.tracer.note(Event::Inactive);
    }
}

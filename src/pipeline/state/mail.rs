//! Mail is what handles have written. This moves it through the outbound stages into the write queue.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;

use bytes::Bytes;

use super::life::Phase;
use super::queue::{DEFAULT_WATERMARKS, Put, WriteQueue};
use super::shared::{AnyMailbox, PipelineState, StateExtras};
use crate::net::CloseReason;
use crate::panic;
use crate::pipeline::handles::batch::Batch;
use crate::pipeline::handles::errors::copy_of;
use crate::pipeline::handles::handle::ChannelHandle;
use crate::pipeline::handles::mailbox::{
    CloseRequest, DEFAULT_LIMIT, Mail, MailBody, MailOptions, Mailbox, MailboxPhase, send_result,
};
use crate::pipeline::handles::receiver::{Backlog, Found, MailboxReceiver};

impl PipelineState {
    /// Carries out what handles have asked for, and queues their writes while there is room.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(crate) fn collect_mail(&self, driver: &Waker) {
        if self.extras.get().is_some() && !self.life().is_over() {
            self.check_mailboxes(driver);
        }
    }

    fn check_mailboxes(&self, driver: &Waker) {
        let is_alone = self.extras().mailboxes.borrow().len() == 1;
        self.for_each_mailbox(|mailbox| mailbox.carry_out_requests(self, driver, is_alone));
        if self.has_mail() {
            self.write_mail(0);
        }
    }

    #[inline]
    fn waiting_mail(&self) -> u64 {
        let waiting = |extras: &StateExtras| {
            let posted = extras.mailbox_group.get()?.posted.load(Ordering::Relaxed);
            Some(posted - extras.mail_taken.get())
        };
        self.extras_if_any().and_then(waiting).unwrap_or(0)
    }

    pub(super) fn has_mail(&self) -> bool {
        self.waiting_mail() > 0
    }

    /// Queues all the mail that waits, so that a write through a context comes behind it.
    #[inline]
    pub(crate) fn write_all_mail(&self) {
        // The queue is borrowed already if an outbound stage tries to write through a context.
        if self.has_mail() && self.queue.try_borrow_mut().is_ok() {
            std::hint::cold_path();
            self.write_mail(u64::MAX);
        }
    }

    /// Queues mail in the order in which it was posted: the first `forced` writes however full the
    /// queue is, and the others while it has room.
    pub(crate) fn write_mail(&self, forced: u64) {
        // Only the writes that are there now: senders could keep this going for ever, and a later
        // one wakes the driver anyway.
        for index in 0..self.waiting_mail() {
            let mailboxes = self.extras().mailboxes.borrow();
            let oldest = match &mailboxes[..] {
                [only] => Some(only),
                all => all.iter().min_by_key(|it| it.oldest().unwrap_or(u64::MAX)),
            };
            let oldest = oldest.cloned();
            drop(mailboxes);
            if !oldest.is_some_and(|it| it.write_next(self, index < forced)) {
                return;
            }
        }
    }

    /// Tells the mailboxes how full the queue is, and whether that is because the peer `is_blocked`.
    #[inline]
    pub(crate) fn report_backlog(&self, is_blocked: bool) {
        let has_backlog = !self.is_writable();
        if let Some(extras) = self.extras.get()
            && (extras.had_backlog.replace(has_backlog) || has_backlog)
        {
            let backlog = has_backlog.then(|| Backlog {
                weight: self.queue.borrow().weight(),
                is_blocked,
                holds_back_mail: self.has_mail(),
            });
            self.for_each_mailbox(|mailbox| mailbox.set_backlog(backlog));
        }
    }

    /// Has the mailboxes catch up with the pipeline's life.
    pub(super) fn update_mailboxes(&self) {
        let Some(group) = self.extras().mailbox_group.get() else {
            return;
        };
        let queue = self.queue.try_borrow();
        let is_narrow = queue.is_ok_and(|it| it.watermarks().1 < DEFAULT_WATERMARKS.1);
        if is_narrow || self.extras().mailboxes.borrow().len() > 1 {
            group.refuses_batching.store(true, Ordering::Relaxed);
        }
        if let Some(failure) = self.failure() {
            let _ = group.failure.set(failure);
        }
        self.for_each_mailbox(|mailbox| mailbox.update_phase(self));
        if self.life().is_over() {
            group.closed.set();
        }
    }

    fn for_each_mailbox(&self, mut visit: impl FnMut(&dyn AnyMailbox)) {
        // The list is not borrowed during a visit, in which a user's code may add to it.
        let mut index = 0;
        while let Some(mailbox) = { self.extras().mailboxes.borrow().get(index).cloned() } {
            visit(&*mailbox);
            index += 1;
        }
    }
}

/// A mailbox, with the outbound stages that its messages go through.
struct MailboxReader<M: 'static> {
    mailbox: MailboxReceiver<M>,
    stages: Rc<dyn Put<M>>,
    /// The first refusal of a write that nobody waited for, which the next flush reports.
    unreported: Cell<Option<io::Error>>,
}

/// The mailbox whose messages go through `stages`. It is made when it is first asked for.
pub(crate) fn mailbox_for<M: 'static>(
    state: &PipelineState,
    stages: &Rc<dyn Put<M>>,
) -> Arc<Mailbox<M>> {
    let extras = state.extras();
    for known in extras.mailboxes.borrow().iter() {
        if let Some(reader) = (&**known as &dyn Any).downcast_ref::<MailboxReader<M>>()
            && Rc::ptr_eq(&reader.stages, stages)
        {
            return reader.mailbox.shared.clone();
        }
    }
    let group = extras.mailbox_group.get_or_init(Arc::default).clone();
    let mailbox = Arc::new(Mailbox::new(state.info.clone(), group, stages.size_of()));
    extras.mailboxes.borrow_mut().push(Rc::new(MailboxReader {
        mailbox: MailboxReceiver::new(mailbox.clone()),
        stages: stages.clone(),
        unreported: Cell::new(None),
    }));
    state.update_mailboxes();
    state.wake_driver();
    if state.life().is_over() {
        // The stages may hold a context, and the pipeline's end no longer breaks that circle.
        let _reader = extras.mailboxes.borrow_mut().pop();
    }
    mailbox
}

impl<M> MailboxReader<M> {
    /// Moves events to the pipeline's own queue, until those there weigh `limit`.
    fn move_events(&self, state: &PipelineState, limit: usize) {
        let weight = || state.events_if_any().map_or(0, |it| it.mailed_weight);
        while weight() < limit
            && let Some(event) = self.mailbox.take_event()
        {
            state.events().send(event.value, event.peer, event.weight);
        }
    }

    /// Queues `mail`, which has been taken out, and answers its writer. Returns the weight that the message has added.
    fn write(&self, state: &PipelineState, mail: Mail<M>) -> usize {
        let before = state.queue.borrow().weight();
        state.extras().mail_taken.update(|taken| taken + 1);
        let result = self.put(state, mail.body, mail.options.as_deref());
        let weight = state.queue.borrow().weight().saturating_sub(before);
        self.mailbox.note_encoded(weight);
        let promise = (mail.options).and_then(|it| Some((it.promise?, it.until_flushed)));
        match (result, promise) {
            (Ok(()), None) => {}
            (Ok(()), Some((promise, true))) => state.flush(&*self.stages, promise),
            (result, Some((promise, _))) => send_result(promise, result),
            (Err(error), None) => log!(warn, "a message for {} was refused: {error}", state.info),
        }
        weight
    }

    fn put(
        &self,
        state: &PipelineState,
        body: MailBody<M>,
        options: Option<&MailOptions>,
    ) -> io::Result<()> {
        let put = |message| state.put(&*self.stages, message, options.and_then(|it| it.peer));
        match body {
            MailBody::Flush => self.unreported.take().map_or(Ok(()), Err),
            MailBody::Own(message) => put(message).inspect_err(|error| {
                if options.is_none_or(|it| it.promise.is_none()) {
                    let first = self.unreported.take().unwrap_or_else(|| copy_of(error));
                    self.unreported.set(Some(first));
                }
            }),
            MailBody::Broadcast(batch) => {
                batch.seal();
                let shared = (self.stages.encoding())
                    .and_then(|it| batch.encoded(it, || self.encode(state, &batch)));
                let result = match shared.filter(|_| options.is_none()) {
                    Some(bytes) => state.put_encoded(bytes),
                    None => (0..batch.len())
                        .map(|index| put_one(&batch, index, put))
                        .fold(Ok(()), Result::and),
                };
                panic::contain("the destructor of a broadcast", || drop(batch));
                result
            }
        }
    }

    /// Encodes a batch into a queue of its own, for other members to share. Gives `None` if a message is refused,
    /// and each member then encodes the batch itself.
    #[inline(never)]
    fn encode(&self, state: &PipelineState, batch: &Batch<M>) -> Option<Bytes> {
        let mut scratch = WriteQueue::default();
        let mut put =
            |index| (self.stages).put_shared(batch.copy(index), &state.info, &mut scratch);
        let encoded = panic::to_error("a broadcast", || (0..batch.len()).try_for_each(&mut put));
        encoded.ok().map(|()| scratch.take_bytes().into_bytes())
    }
}

/// Queues one message of a batch, and tells its sender of a refusal. A panic in its `clone` counts as one, since a
/// faulty message must not end the pipelines of all who were to get it.
fn put_one<M>(batch: &Batch<M>, index: usize, put: impl Fn(M) -> io::Result<()>) -> io::Result<()> {
    let result =
        panic::to_error("the `clone` of a broadcast", || Ok(batch.copy(index))).and_then(put);
    if let Err(error) = &result
        && let Some(sender) = batch.take_refusal(index)
    {
        send_result(sender, Err(copy_of(error)));
    }
    result
}

impl<M> AnyMailbox for MailboxReader<M> {
    fn carry_out_requests(&self, state: &PipelineState, driver: &Waker, is_alone: bool) {
        let takes_a_write = is_alone && state.is_writable();
        let (close, pause, has_events) = match self.mailbox.check(driver, takes_a_write) {
            Found::Nothing => return,
            Found::Write(mail) => {
                self.write(state, mail);
                return;
            }
            Found::Requests {
                close,
                pause,
                has_events,
            } => (close, pause, has_events),
        };
        match close {
            Some(CloseRequest::Close) => state.close(),
            Some(CloseRequest::Abort) => state.abort(),
            Some(CloseRequest::SlowMember) => {
                let (info, limit) = (&state.info, self.mailbox.limit());
                let problem = format!("{info} reads too slowly: it is {limit} bytes behind");
                state.abort_for(CloseReason::SlowMember, io::Error::other(problem));
            }
            None => {}
        }
        if let Some(pause) = pause {
            state.extras().pause.update(|newest| newest.max(pause));
        }
        if has_events {
            self.move_events(state, DEFAULT_LIMIT);
        }
    }

    fn oldest(&self) -> Option<u64> {
        self.mailbox.oldest()
    }

    fn write_next(&self, state: &PipelineState, forced: bool) -> bool {
        let backlog = (!forced && !state.is_writable()).then(|| state.queue.borrow().weight());
        let Some(mail) = self.mailbox.take(backlog) else {
            return false;
        };
        let weight = self.write(state, mail);
        if backlog.is_some() {
            (state.extras().overtaking_weight).update(|sum| sum + weight);
        }
        true
    }

    fn set_backlog(&self, backlog: Option<Backlog>) {
        self.mailbox.set_backlog(backlog);
    }

    fn update_phase(&self, state: &PipelineState) {
        let life = state.life();
        self.mailbox.advance_to(match life.phase {
            Phase::New => return,
            Phase::Open | Phase::Finishing => MailboxPhase::Running,
            Phase::Ending => MailboxPhase::RefusesEvents,
            _ => MailboxPhase::RefusesAll,
        });
        if life.phase == Phase::Ending {
            self.move_events(state, usize::MAX);
        } else if life.is_over() {
            self.mailbox.clear();
        }
    }
}

/// A handle keeps its channel's attributes alive, so one that is among them would never be freed.
impl<M> Drop for MailboxReader<M> {
    fn drop(&mut self) {
        let attributes = self.mailbox.shared.info.attributes();
        attributes.remove_if(|value| {
            let handle = value.downcast_ref::<ChannelHandle<M>>();
            handle.is_some_and(|handle| Arc::ptr_eq(&handle.mailbox, &self.mailbox.shared))
        });
    }
}

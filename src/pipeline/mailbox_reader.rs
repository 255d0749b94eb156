//! Moves a mailbox's messages through the outbound stages into the write queue.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use super::flushes::send_result;
use super::handle::ChannelHandle;
use super::life::LifeEvent;
use super::mail::{Mail, MailOptions};
use super::mailbox::{CAPACITY, CloseRequest, Mailbox, Requests};
use super::outbound::Position;
use super::outbox::{AnyMailbox, Carries, Outbox};

pub(super) struct MailboxReader<M: 'static> {
    mailbox: Arc<Mailbox<M>>,
    position: Rc<Position<M>>,
    /// What the mailbox was last told, which spares every poll its lock.
    peer_is_slow: Cell<bool>,
}

impl<M> MailboxReader<M> {
    /// Makes a mailbox for `position`, and has the driver read it from now on.
    pub(super) fn open(outbox: &Outbox, position: &Rc<Position<M>>) -> Arc<Mailbox<M>> {
        let mailbox = Arc::new(Mailbox::new(outbox.info.clone()));
        outbox.add_mailbox(Rc::new(Self {
            mailbox: mailbox.clone(),
            position: position.clone(),
            peer_is_slow: Cell::new(false),
        }));
        mailbox
    }

    fn carry_out(&self, requests: Requests, outbox: &Outbox) {
        match requests.close {
            Some(CloseRequest::Close) => outbox.note(LifeEvent::CloseAsked),
            Some(CloseRequest::Disconnect(error)) => outbox.end_with(LifeEvent::Aborted, error),
            Some(CloseRequest::Abort) => outbox.abort(),
            None => {}
        }
        if let Some(pause) = requests.pause {
            outbox.controls().note_pause(pause);
        }
        if requests.has_events {
            let waiting = outbox.controls().events.borrow().sent();
            self.move_events(outbox, CAPACITY.saturating_sub(waiting));
        }
    }

    fn move_events(&self, outbox: &Outbox, most: usize) {
        for event in std::iter::from_fn(|| self.mailbox.take_event()).take(most) {
            let events = &outbox.controls().events;
            events.borrow_mut().send(event.value, event.peer);
        }
    }

    fn write(&self, Mail { payload, options }: Mail<M>, outbox: &Outbox) {
        let MailOptions {
            receipt,
            until_flushed,
            peer,
        } = options.map_or_else(MailOptions::default, |options| *options);
        let stages = &self.position.stages;
        let result = payload.into_message().and_then(|message| match message {
            None => Ok(()),
            Some(message) if peer.is_some() || outbox.carries == Carries::Datagrams => {
                outbox.put_for(peer, stages, message)
            }
            Some(message) => outbox.put(stages, message),
        });
        match (result, receipt) {
            (Ok(()), Some(receipt)) if until_flushed => outbox.flush(stages, receipt),
            (result, Some(receipt)) => send_result(receipt, result),
            (Err(error), None) => log!(warn, "a message for {} was refused: {error}", outbox.info),
            (Ok(()), None) => {}
        }
    }
}

impl<M> AnyMailbox for MailboxReader<M> {
    fn collect(&self, outbox: &Outbox, driver: &Waker, resumed: bool) {
        if outbox.life().is_over() {
            return;
        }
        let (requests, waiting) = self.mailbox.check(driver);
        if let Some(requests) = requests {
            self.carry_out(requests, outbox);
        }
        // Only the messages that were there: senders could keep this going for ever, and a later
        // message wakes the driver anyway.
        for index in 0..waiting {
            let admitted = outbox.is_writable() || resumed && index == 0;
            let Some(mail) = admitted.then(|| self.mailbox.take()).flatten() else {
                break;
            };
            self.write(mail, outbox);
        }
    }

    fn set_peer_is_slow(&self, slow: bool) {
        if self.peer_is_slow.replace(slow) != slow {
            self.mailbox.set_peer_is_slow(slow);
        }
    }

    fn follow(&self, outbox: &Outbox) {
        if outbox.life().is_over() {
            self.mailbox.close(outbox.failure());
        } else if !outbox.life().takes_writes() {
            self.mailbox.seal();
        } else if outbox.started.get() {
            self.mailbox.start();
            if !outbox.takes_events() {
                self.mailbox.end_events();
                self.move_events(outbox, CAPACITY);
            }
        }
    }
}

/// A handle keeps its channel's attributes alive, so one that is among them would never be freed.
impl<M> Drop for MailboxReader<M> {
    fn drop(&mut self) {
        let attributes = self.mailbox.info.attributes();
        attributes.remove_if(|value| {
            let handle = value.downcast_ref::<ChannelHandle<M>>();
            handle.is_some_and(|handle| Arc::ptr_eq(&handle.mailbox, &self.mailbox))
        });
    }
}

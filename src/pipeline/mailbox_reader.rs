//! Moves a mailbox's messages through the outbound stages into the write queue.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use super::handle::ChannelHandle;
use super::life::LifeEvent;
use super::mailbox::{CloseRequest, Mailbox};
use super::outbound::Position;
use super::outbox::{AnyMailbox, Outbox};
use crate::panic;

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
}

impl<M> AnyMailbox for MailboxReader<M> {
    fn collect(&self, outbox: &Outbox, driver: &Waker, resumed: bool) {
        if outbox.life().is_over() {
            return;
        }
        let (request, waiting) = self.mailbox.check(driver);
        match request {
            Some(CloseRequest::Close) => outbox.note(LifeEvent::CloseAsked),
            Some(CloseRequest::Abort(error)) => outbox.end_with(LifeEvent::Aborted, error),
            None => {}
        }
        // Only the messages that were there: senders could keep this going for ever, and a later
        // message wakes the driver anyway.
        for index in 0..waiting {
            let admitted = outbox.is_writable() || resumed && index == 0;
            let Some(write) = admitted.then(|| self.mailbox.take()).flatten() else {
                break;
            };
            let (stages, info) = (&self.position.stages, &outbox.info);
            let result = outbox.put(|queue| stages.put(write.message, info, queue));
            match (result, write.receipt) {
                (result, Some(receipt)) => panic::contain("a waker", || _ = receipt.send(result)),
                (Err(error), None) => log!(warn, "a message for {info} was refused: {error}"),
                (Ok(()), None) => {}
            }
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
        } else if outbox.has_started() {
            self.mailbox.start();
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

//! The outbound stages that users write.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::{fmt, io};

use crate::net::ChannelInfo;
use crate::pipeline::state::queue::{Boundary, Put, PutBoundary, WriteQueue};

/// An outbound stage. It turns what later stages write into any number of messages of type `Out`.
///
/// It runs inside the writer's call, and cannot wait. It may hold messages back until
/// [`on_flush`](Self::on_flush).
///
/// ```
/// use loopgroup::pipeline::{Emitter, Outbound};
///
/// /// Writes a list as its length and then one line for each item.
/// struct Lists;
///
/// impl Outbound<String> for Lists {
///     type In = Vec<String>;
///
///     fn on_write(&mut self, list: Vec<String>, next: &mut Emitter<'_, String>) -> std::io::Result<()> {
///         next.write(list.len().to_string())?;
///         list.into_iter().try_for_each(|item| next.write(item))
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not fit here: it is not an `Outbound<{Out}>`",
    label = "the stages before this one take replies of type `{Out}`"
)]
pub trait Outbound<Out> {
    /// What the stages after this one write.
    type In;

    /// Handles one written message.
    ///
    /// # Errors
    ///
    /// An error goes to the writer, and all that this write had queued is taken back. That is not
    /// possible once a stage has held a part of it back, or has passed on earlier messages with it.
    /// The connection is then reset, so that the peer does not miss them unawares.
    fn on_write(&mut self, message: Self::In, next: &mut Emitter<'_, Out>) -> io::Result<()>;

    /// Passes on what the stage holds back, since the output is about to be sent.
    ///
    /// If the stage has been written to, this is called when the handlers have dealt with what was
    /// read or have to wait, and at a `flush`. What is held does not count towards the
    /// [watermarks](crate::pipeline::Pipeline::watermarks), so pass a batch on when it has grown large.
    ///
    /// ```
    /// use loopgroup::pipeline::{Emitter, Outbound};
    /// use std::io;
    ///
    /// /// Joins what is written together into one line.
    /// struct Batches(Vec<String>);
    ///
    /// impl Outbound<String> for Batches {
    ///     type In = String;
    ///
    ///     fn on_write(&mut self, word: String, next: &mut Emitter<'_, String>) -> io::Result<()> {
    ///         self.0.push(word);
    ///         if self.0.len() < 100 { Ok(()) } else { self.on_flush(next) }
    ///     }
    ///
    ///     fn on_flush(&mut self, next: &mut Emitter<'_, String>) -> io::Result<()> {
    ///         let batch = std::mem::take(&mut self.0);
    ///         if batch.is_empty() { Ok(()) } else { next.write(batch.join(" ")) }
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// An error resets the connection, and what is queued is lost.
    fn on_flush(&mut self, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        next.has_default_flush = true;
        Ok(())
    }

    /// Writes the stage's last messages, such as a trailer. It is called once, after the last
    /// `on_flush`, whenever the output is ended in good order: at a close, at a switch of protocol,
    /// and after an error or an idle timeout that comes between replies. It is not called if output
    /// has been lost or a reply is unfinished, and the connection is then reset.
    ///
    /// # Errors
    ///
    /// An error resets the connection, and the last messages of every stage are lost.
    fn on_close(&mut self, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        let _ = next;
        Ok(())
    }
}

impl<Out, O: Outbound<Out> + ?Sized> Outbound<Out> for Box<O> {
    type In = O::In;

    fn on_write(&mut self, message: O::In, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        (**self).on_write(message, next)
    }

    fn on_flush(&mut self, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        (**self).on_flush(next)
    }

    fn on_close(&mut self, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        (**self).on_close(next)
    }
}

/// The stages between an [`Outbound`] one and the transport.
pub struct Emitter<'a, M> {
    next: &'a dyn Put<M>,
    info: &'a ChannelInfo,
    queue: &'a mut WriteQueue,
    has_written: bool,
    /// Set by a stage with no `on_flush` of its own, which can therefore hold nothing back.
    has_default_flush: bool,
}

impl<M> Emitter<'_, M> {
    /// Passes a message on towards the codec.
    ///
    /// # Errors
    ///
    /// Returns the error of an earlier stage, or of the encoder.
    pub fn write(&mut self, message: impl Into<M>) -> io::Result<()> {
        self.has_written = true;
        self.next.put(message.into(), self.info, self.queue)
    }

    /// The channel that is written to.
    pub fn info(&self) -> &ChannelInfo {
        self.info
    }
}

impl<M> fmt::Debug for Emitter<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Emitter").field(self.info).finish()
    }
}

/// A user's [`Outbound`], and the stages between it and the queue.
pub(crate) struct OutboundStage<O, Out> {
    stage: RefCell<O>,
    next: Rc<dyn Put<Out>>,
    is_flushed: Cell<bool>,
    /// Whether it has passed nothing on for one of the writes since its last flush.
    has_kept_one: Cell<bool>,
    /// False once a flush has shown that the stage has no `on_flush`, so that what it keeps is only filtered out.
    may_hold: Cell<bool>,
}

impl<O, Out> OutboundStage<O, Out> {
    pub(crate) fn new(stage: O, next: Rc<dyn Put<Out>>) -> Self {
        Self {
            stage: RefCell::new(stage),
            next,
            is_flushed: Cell::new(true),
            has_kept_one: Cell::new(false),
            may_hold: Cell::new(true),
        }
    }

    fn emitter<'a>(&'a self, info: &'a ChannelInfo, queue: &'a mut WriteQueue) -> Emitter<'a, Out> {
        Emitter {
            next: &*self.next,
            info,
            queue,
            has_written: false,
            has_default_flush: false,
        }
    }
}

impl<O: Outbound<Out>, Out> Put<O::In> for OutboundStage<O, Out> {
    fn put(&self, message: O::In, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        self.is_flushed.set(false);
        let mut next = self.emitter(info, queue);
        let result = self.stage.borrow_mut().on_write(message, &mut next);
        let has_kept = result.is_ok() && !next.has_written;
        if self.may_hold.get() && (has_kept || next.has_written && self.has_kept_one.get()) {
            self.has_kept_one.set(true);
            queue.extras().has_touched_held = true;
        }
        result
    }
}

impl<O: Outbound<Out>, Out> PutBoundary for OutboundStage<O, Out> {
    fn takes_files(&self) -> bool {
        self.next.takes_files()
    }

    fn put_boundary(
        &self,
        at: Boundary,
        info: &ChannelInfo,
        queue: &mut WriteQueue,
    ) -> io::Result<()> {
        let (mut next, mut stage) = (self.emitter(info, queue), self.stage.borrow_mut());
        if !self.is_flushed.replace(true) {
            stage.on_flush(&mut next)?;
            self.has_kept_one.set(false);
            self.may_hold.set(!next.has_default_flush);
        }
        if at == Boundary::Close {
            stage.on_close(&mut next)?;
        }
        self.next.put_boundary(at, info, queue)
    }
}

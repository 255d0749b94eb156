//! The way of a written message to the write queue.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use super::mailbox::Mailbox;
use crate::codec::{Encoder, WriteBuf};
use crate::net::ChannelInfo;

/// An outbound stage. It turns what later stages write into any number of messages of type `Out`.
///
/// It runs inside the writer's call, and cannot wait.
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
    /// An error goes to the writer, and nothing of this write is sent.
    fn on_write(&mut self, message: Self::In, next: &mut Emitter<'_, Out>) -> io::Result<()>;
}

impl<Out, O: Outbound<Out> + ?Sized> Outbound<Out> for Box<O> {
    type In = O::In;

    fn on_write(&mut self, message: O::In, next: &mut Emitter<'_, Out>) -> io::Result<()> {
        (**self).on_write(message, next)
    }
}

/// The stages between an [`Outbound`] one and the transport.
pub struct Emitter<'a, M> {
    next: &'a dyn Put<M>,
    info: &'a ChannelInfo,
    queue: &'a mut WriteBuf,
}

impl<M> Emitter<'_, M> {
    /// Passes a message on towards the codec.
    ///
    /// # Errors
    ///
    /// Returns the error of an earlier stage, or of the encoder.
    pub fn write(&mut self, message: impl Into<M>) -> io::Result<()> {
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

/// All the outbound stages from one place to the head, with their types erased.
pub trait Put<M> {
    fn put(&self, message: M, info: &ChannelInfo, queue: &mut WriteBuf) -> io::Result<()>;
}

/// A place in the pipeline from which messages of type `M` are written.
#[expect(
    missing_debug_implementations,
    reason = "it cannot be named outside the crate"
)]
pub struct Position<M, P: ?Sized = dyn Put<M>> {
    /// Made for the first handle that is asked for, and shared by all later ones.
    pub(super) mailbox: OnceCell<Arc<Mailbox<M>>>,
    pub(super) stages: P,
}

impl<M, P: Put<M>> Position<M, P> {
    pub(super) fn new(stages: P) -> Rc<Self> {
        Rc::new(Self {
            mailbox: OnceCell::new(),
            stages,
        })
    }
}

/// The head. The cell is shared with decoding, and neither call can lead to the other.
impl<E: Encoder> Put<E::In> for RefCell<E> {
    #[inline]
    fn put(&self, item: E::In, _: &ChannelInfo, queue: &mut WriteBuf) -> io::Result<()> {
        self.borrow_mut().encode(item, queue)
    }
}

pub(super) struct OutboundStage<O, Out> {
    pub(super) stage: RefCell<O>,
    pub(super) next: Rc<Position<Out>>,
}

impl<O: Outbound<Out>, Out> Put<O::In> for OutboundStage<O, Out> {
    fn put(&self, message: O::In, info: &ChannelInfo, queue: &mut WriteBuf) -> io::Result<()> {
        self.stage.borrow_mut().on_write(
            message,
            &mut Emitter {
                next: &self.next.stages,
                info,
                queue,
            },
        )
    }
}

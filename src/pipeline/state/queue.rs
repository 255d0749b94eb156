//! The write queue, and the way of a message into it.

use std::any::Any;
use std::cell::Cell;
use std::collections::VecDeque;
use std::{io, mem};

use crate::codec::WriteBuf;
use crate::net::{ChannelInfo, FileSender, buffers};
use crate::panic;
use crate::pipeline::handles::batch::{Encoding, SizeOf};
use crate::sys::udp::Route;

/// The low and the high watermark.
pub(crate) const DEFAULT_WATERMARKS: (usize, usize) = (32 * 1024, 64 * 1024);

thread_local! {
    /// An empty buffer, most often with room in it, for whichever pipeline writes next.
    static SPARE: Cell<Option<Box<WriteBuf>>> = const { Cell::new(None) };
}

/// All the outbound stages from one place in the pipeline to the queue, with their types erased.
pub trait Put<M>: PutBoundary {
    fn put(&self, message: M, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()>;

    /// How to weigh a message, if it is none of the usual containers of bytes and the stages know.
    fn size_of(&self) -> Option<SizeOf<M>> {
        None
    }

    /// `None` unless what the stages make of a message can be shared with other channels.
    fn encoding(&self) -> Option<Encoding> {
        None
    }

    /// As `put`, for bytes that other channels get too. It fails for a message that each must put itself.
    fn put_shared(&self, message: M, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        self.put(message, info, queue)
    }
}

/// The same stages, for a caller that does not know the type of their messages.
pub trait PutBoundary {
    /// Whether bytes may go out past the stages.
    fn takes_files(&self) -> bool {
        true
    }

    /// Has the stages pass on what they hold back. By default they hold nothing.
    fn put_boundary(&self, _: Boundary, _: &ChannelInfo, _: &mut WriteQueue) -> io::Result<()> {
        Ok(())
    }
}

/// A point in the output at which the stages hold nothing back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Boundary {
    Flush,
    Close,
}

/// What has been written and not yet sent: typed items, and behind them bytes.
///
/// An item is a file, a message or a datagram, and one queue holds only one of those types. Each has
/// a weight, which counts as that many bytes do towards the watermarks and the flushes.
#[derive(Default)]
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub struct WriteQueue {
    /// Borrowed from the loop at the first write, so that an idle pipeline holds only a word.
    bytes: Option<Box<WriteBuf>>,
    extras: Option<Box<QueueExtras>>,
}

/// The parts that are allocated on first use, since most queues of bytes never need them.
#[derive(Default)]
pub(crate) struct QueueExtras {
    pub(crate) watermarks: Option<(usize, usize)>,
    /// Where the datagram that is being written goes.
    pub(crate) target: Option<Route>,
    /// Whether the write in progress has added to or drawn on what a stage holds back, so that it
    /// cannot be taken back alone.
    pub(crate) has_touched_held: bool,
    items: Option<Box<dyn AnyItems>>,
    items_weight: usize,
}

type Items<I> = VecDeque<(I, usize)>;

trait AnyItems: Any {
    /// Drops the newest item, and returns its weight.
    fn drop_newest(&mut self) -> usize;
}

impl<I: 'static> AnyItems for Items<I> {
    fn drop_newest(&mut self) -> usize {
        let (item, weight) = self.pop_back().expect("only items have weight");
        panic::contain("the destructor of a message", || drop(item));
        weight
    }
}

/// A file, and the bytes that were written before it. Its weight is their length, and one for the file.
pub(crate) struct QueuedFile {
    pub(crate) before: WriteBuf,
    pub(crate) file: FileSender,
}

impl WriteQueue {
    #[inline]
    pub(crate) fn weight(&self) -> usize {
        self.bytes_len() + self.extras.as_ref().map_or(0, |it| it.items_weight)
    }

    #[inline]
    pub(crate) fn bytes_len(&self) -> usize {
        self.bytes.as_ref().map_or(0, |bytes| bytes.len())
    }

    /// The bytes behind the last item. Unlike `borrow_buffer`, this borrows no storage from the loop.
    #[inline]
    pub(crate) fn buffer(&mut self) -> &mut WriteBuf {
        // A `block_on` in the destructor of another thread-local may find this one gone.
        let spare = || SPARE.try_with(Cell::take).ok().flatten();
        (self.bytes).get_or_insert_with(|| spare().unwrap_or_default())
    }

    #[inline]
    pub(super) fn watermarks(&self) -> (usize, usize) {
        let chosen = self.extras.as_ref().and_then(|it| it.watermarks);
        chosen.unwrap_or(DEFAULT_WATERMARKS)
    }

    pub(crate) fn extras(&mut self) -> &mut QueueExtras {
        self.extras.get_or_insert_default()
    }

    #[inline]
    pub(super) fn take_has_touched_held(&mut self) -> bool {
        (self.extras.as_mut()).is_some_and(|it| mem::take(&mut it.has_touched_held))
    }

    /// The bytes, for an encoder to add to, in a buffer that is borrowed from the loop.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(crate) fn borrow_buffer(&mut self) -> &mut WriteBuf {
        let bytes = self.buffer();
        if bytes.tail().capacity() == 0 {
            std::hint::cold_path();
            bytes.lend(buffers::take());
        }
        bytes
    }

    /// Gives the loop its buffer back. Bytes that are unsent are kept at their own size.
    #[inline]
    pub(crate) fn return_buffer(&mut self) {
        if let Some(mut empty) = self.bytes.take_if(|bytes| bytes.is_empty()) {
            let tail = empty.tail();
            // Partial writes eat capacity from the front, which hides how large the buffer is.
            let _ = tail.try_reclaim(tail.capacity() + 1);
            if tail.capacity() <= buffers::LARGEST_KEPT
                && let Ok(Some(mut other)) = SPARE.try_with(|spare| spare.replace(Some(empty)))
            {
                return_storage(&mut other);
            }
        } else if let Some(waiting) = &mut self.bytes {
            return_storage(waiting);
        }
    }

    /// Takes out the bytes behind the last item, in buffers of their own size.
    pub(super) fn take_bytes(&mut self) -> WriteBuf {
        self.return_buffer();
        *self.bytes.take().unwrap_or_default()
    }

    /// Adds an item. Its place in the queue counts too, so that empty ones are bounded.
    pub(crate) fn push<I: 'static>(&mut self, item: I, size: usize) {
        self.push_weighing(item, size.min(u32::MAX as usize) + size_of::<(I, usize)>());
    }

    pub(super) fn push_file(&mut self, file: FileSender) {
        let before = self.take_bytes();
        let weight = before.len() + 1;
        self.push_weighing(QueuedFile { before, file }, weight);
    }

    fn push_weighing<I: 'static>(&mut self, item: I, weight: usize) {
        let extras = self.extras();
        extras.items_weight += weight;
        (extras.items).get_or_insert_with(|| Box::new(Items::<I>::new()));
        let items = self.items().expect("a queue holds one type of item");
        items.push_back((item, weight));
    }

    #[inline]
    fn items<I: 'static>(&mut self) -> Option<&mut Items<I>> {
        let items: &mut dyn Any = self.extras.as_mut()?.items.as_deref_mut()?;
        items.downcast_mut()
    }

    /// The oldest item, if there is one and it is an `I`.
    #[inline]
    pub(crate) fn front<I: 'static>(&mut self) -> Option<&mut I> {
        Some(&mut self.items()?.front_mut()?.0)
    }

    /// The items, oldest first, if they are `I`s.
    pub(crate) fn iter<I: 'static>(&mut self) -> impl Iterator<Item = &I> {
        let items = self.items().into_iter();
        items.flat_map(|items| items.iter().map(|(item, _)| item))
    }

    /// Takes `weight` off the oldest item, of which that much has been sent.
    pub(crate) fn lighten_front<I: 'static>(&mut self, weight: usize) {
        self.items::<I>().expect("there is an item")[0].1 -= weight;
        self.extras().items_weight -= weight;
    }

    /// Takes the oldest item, of which there must be one, with its weight.
    pub(crate) fn pop<I: 'static>(&mut self) -> (I, usize) {
        let items = self.items().expect("there is an item");
        let (item, weight) = items.pop_front().expect("there is an item");
        if items.is_empty() {
            // An idle connection keeps no room for its largest burst.
            items.shrink_to(4);
        }
        self.extras().items_weight -= weight;
        (item, weight)
    }

    /// Takes back the newest output, until `weight` is left.
    pub(super) fn truncate(&mut self, weight: usize) {
        let of_items = self.weight() - self.bytes_len();
        if let Some(bytes) = &mut self.bytes {
            bytes.truncate(weight.saturating_sub(of_items));
        }
        while let Some(extras) = self.extras.as_mut().filter(|it| it.items_weight > weight)
            && let Some(items) = &mut extras.items
        {
            extras.items_weight -= items.drop_newest();
        }
    }
}

#[cold]
fn return_storage(bytes: &mut WriteBuf) {
    let storage = bytes.take_storage();
    if storage.capacity() > 0 {
        buffers::give_back(storage);
    }
}

//! Many channels, written to and closed as one.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;
use std::{fmt, io, mem};

use bytes::Bytes;
use futures_channel::oneshot;

use super::handle::{ChannelHandle, checked_limit};
use super::mailbox::{
    CloseRequest, MailBody, NoRoom, SenderKind, SharedMessage, SizeOf, known_size_of,
};
use crate::event_loop::{LatchWait, budget};
use crate::net::{ChannelId, ChannelInfo, Closed};
use crate::sync::lock;

/// A set of channels on any loops, for broadcasts. Members leave by themselves when they close.
///
/// Clones share the set. Each member gets the broadcasts of one sender in order.
///
/// ```
/// use loopgroup::pipeline::{ChannelSet, Pipeline};
/// use loopgroup::{codec::LinesCodec, net::TcpChannel};
///
/// async fn chat(channel: TcpChannel, room: ChannelSet<String>) -> std::io::Result<()> {
///     let pipeline = Pipeline::new(channel).codec(LinesCodec::new(1024));
///     room.insert(pipeline.handle());
///     pipeline
///         .run(async |line, _| {
///             room.broadcast(line).await;
///             Ok(())
///         })
///         .await
/// }
/// ```
pub struct ChannelSet<M> {
    members: Arc<Mutex<Members<M>>>,
    slow_member: SlowMember,
}

/// What a broadcast does about a member whose peer reads too slowly: the system's buffer is full,
/// the write queue is over its watermark, and its mailbox is full to its
/// [byte limit](ChannelSet::set_byte_limit), which is 4 MiB by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlowMember {
    /// Resets it at once, and drops its queued output. Those who stay never see a gap.
    #[default]
    Disconnect,
    /// Leaves it out of this broadcast.
    Skip,
    /// Waits for it, which lets one peer hold up the sender.
    Wait,
}

/// What became of one broadcast.
#[derive(Debug)]
pub struct Broadcast {
    /// Members that took the message.
    pub queued: usize,
    /// Members that were skipped or disconnected for being [slow](SlowMember).
    pub slow: usize,
    /// Its sender goes with the last member's share of the message.
    refusal: oneshot::Receiver<io::Result<()>>,
}

impl Broadcast {
    /// Waits until every member that took the message has encoded it, or has closed. A slow member
    /// makes that take long.
    ///
    /// # Errors
    ///
    /// Gives the first refusal by a member's outbound stage or encoder, as for a line with a line
    /// break in it. Such a member stays in the set without the message, and a warning is logged.
    ///
    /// # Cancel safety
    ///
    /// This future only waits.
    pub async fn encoded(self) -> io::Result<()> {
        self.refusal.await.unwrap_or(Ok(()))
    }
}

struct Members<M> {
    /// Each with the link that removes it when it closes.
    by_id: BTreeMap<ChannelId, (ChannelHandle<M>, LatchWait)>,
    /// What broadcasts go through without the lock. Made anew after the members have changed.
    snapshot: Option<Arc<[ChannelHandle<M>]>>,
    byte_limit: Option<(usize, SizeOf<M>)>,
}

impl<M: Send + 'static> ChannelSet<M> {
    /// An empty set that disconnects slow members.
    pub fn new() -> Self {
        Self::with_policy(SlowMember::default())
    }

    /// An empty set with another policy.
    pub fn with_policy(slow_member: SlowMember) -> Self {
        Self {
            members: Arc::new(Mutex::new(Members {
                by_id: BTreeMap::new(),
                snapshot: None,
                byte_limit: None,
            })),
            slow_member,
        }
    }

    /// Gives each member, present or future, this [byte limit](ChannelHandle::set_byte_limit) for
    /// what waits in its mailbox. It replaces the member's own, and stays when the member leaves.
    ///
    /// ```
    /// let room = loopgroup::pipeline::ChannelSet::new();
    /// room.set_byte_limit(1 << 20, String::len);
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is zero.
    #[track_caller]
    pub fn set_byte_limit(&self, bytes: usize, size_of: fn(&M) -> usize) {
        let bytes = checked_limit(bytes);
        lock(&self.members).byte_limit = Some((bytes, size_of));
        for member in self.snapshot().iter() {
            member.set_byte_limit(bytes, size_of);
        }
    }

    /// Adds a channel. Returns `false` if it is a member already, or has closed.
    pub fn insert(&self, handle: ChannelHandle<M>) -> bool {
        let id = handle.info().id();
        if let Some((bytes, size_of)) = { lock(&self.members).byte_limit } {
            handle.set_byte_limit(bytes, size_of);
        }
        let leave = Arc::new(Leave {
            members: Arc::downgrade(&self.members),
            id,
        });
        let mut link = handle.mailbox.group.closed.wait();
        let mut members = lock(&self.members);
        if members.by_id.contains_key(&id) || link.poll_set(&leave.into()).is_ready() {
            return false;
        }
        members.by_id.insert(id, (handle, link));
        members.snapshot = None;
        true
    }

    /// Takes a channel out of the set, and leaves it open.
    pub fn remove(&self, id: ChannelId) -> Option<ChannelHandle<M>> {
        lock(&self.members).remove(id)
    }

    /// The member with this id.
    pub fn get(&self, id: ChannelId) -> Option<ChannelHandle<M>> {
        lock(&self.members)
            .by_id
            .get(&id)
            .map(|(handle, _)| handle.clone())
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        lock(&self.members).by_id.len()
    }

    /// Whether there are no members.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Queues `message` for every member.
    ///
    /// They share one copy while it [waits](ChannelHandle::set_byte_limit), and each clones that when it has room to encode it. A
    /// payload that is a `Bytes` stays shared to the end, if the encoder uses
    /// [`put_shared`](crate::codec::WriteBuf::put_shared) as this crate's do.
    ///
    /// This waits only while a member's loop has let its mailbox fill. A member whose peer is
    /// behind is treated as the set's [`SlowMember`] policy says. To hear whether the members'
    /// encoders have accepted the message, await [`Broadcast::encoded`].
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, some members may have the message and others not.
    pub async fn broadcast(&self, message: impl Into<M>) -> Broadcast
    where
        M: Clone,
    {
        self.broadcast_to(|_| true, message).await
    }

    /// A [`broadcast`](Self::broadcast) to the members that `chosen` accepts.
    ///
    /// # Cancel safety
    ///
    /// As for `broadcast`.
    pub async fn broadcast_to(
        &self,
        mut chosen: impl FnMut(&ChannelInfo) -> bool,
        message: impl Into<M>,
    ) -> Broadcast
    where
        M: Clone,
    {
        // A sender that never has to wait must still let the members on its own loop run.
        poll_fn(|cx| budget::poll_spend(cx)).await;
        let (members, message, (sender, refusal)) =
            (self.snapshot(), message.into(), oneshot::channel());
        let is_cheap_to_copy =
            !mem::needs_drop::<M>() || TypeId::of::<M>() == TypeId::of::<Bytes>();
        let copy = is_cheap_to_copy.then(|| message.clone());
        let shared = Arc::new(SharedMessage {
            known_size: known_size_of().map_or(0, |size_of| size_of(&message)),
            message: Mutex::new(message),
            clone: M::clone,
            refusal: Mutex::new(Some(sender)),
        });
        let (mut queued, mut slow, policy) = (0, 0, self.slow_member);
        let sender = match policy {
            SlowMember::Wait => SenderKind::Writer,
            SlowMember::Disconnect | SlowMember::Skip => SenderKind::Broadcast,
        };
        // Returns `false` if the message is to be offered again when the member has room.
        let mut offer = |member: &ChannelHandle<M>, copy: Option<M>| {
            match member.mailbox.room_for(sender) {
                Ok(room) => {
                    room.post(
                        MailBody::Broadcast(shared.clone(), copy),
                        member.unawaited(),
                    );
                    queued += 1;
                }
                Err(NoRoom::Closed) => {}
                Err(NoRoom::Full { peer_is_slow: true }) if policy != SlowMember::Wait => {
                    slow += 1;
                    if policy == SlowMember::Disconnect {
                        member.mailbox.request_close(CloseRequest::SlowMember, None);
                    }
                }
                Err(NoRoom::Full { .. }) => return false,
            }
            true
        };
        // Those that have room get the message before any is waited for.
        let is_behind = |it: &&ChannelHandle<M>| chosen(it.info()) && !offer(it, copy.clone());
        let behind: Vec<_> = members.iter().filter(is_behind).collect();
        for member in behind {
            while !offer(member, copy.clone()) {
                member.mailbox.wait_for_room(sender).await;
            }
        }
        Broadcast {
            queued,
            slow,
            refusal,
        }
    }

    /// [Closes](ChannelHandle::close) every member, starting now. The future resolves when they all
    /// have closed.
    pub fn close_all(&self) -> Closed {
        let closing: Vec<_> = self.snapshot().iter().map(ChannelHandle::close).collect();
        Closed::when(async {
            for closed in closing {
                // A member's failure is its own pipeline's to report.
                let _ = closed.await;
            }
        })
    }

    fn snapshot(&self) -> Arc<[ChannelHandle<M>]> {
        let Members {
            by_id, snapshot, ..
        } = &mut *lock(&self.members);
        snapshot
            .get_or_insert_with(|| by_id.values().map(|(handle, _)| handle.clone()).collect())
            .clone()
    }
}

impl<M> Members<M> {
    fn remove(&mut self, id: ChannelId) -> Option<ChannelHandle<M>> {
        self.snapshot = None;
        self.by_id.remove(&id).map(|(handle, _)| handle)
    }
}

struct Leave<M> {
    members: Weak<Mutex<Members<M>>>,
    id: ChannelId,
}

impl<M: Send> Wake for Leave<M> {
    fn wake(self: Arc<Self>) {
        if let Some(members) = self.members.upgrade() {
            lock(&members).remove(self.id);
        }
    }
}

impl<M: Send + 'static> Default for ChannelSet<M> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M> Clone for ChannelSet<M> {
    fn clone(&self) -> Self {
        Self {
            members: self.members.clone(),
            slow_member: self.slow_member,
        }
    }
}

impl<M> fmt::Debug for ChannelSet<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChannelSet")
            .field("len", &lock(&self.members).by_id.len())
            .field("slow_member", &self.slow_member)
            .finish()
    }
}

//! Many channels, written to and closed as one.

use std::any::Any;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::{fmt, io, mem};

use futures_channel::oneshot;

use super::batch::{Batch, SizeOf};
use super::handle::{ChannelHandle, checked_limit};
use super::mailbox::{CloseRequest, Mail, NoRoom, SenderKind};
use crate::event_loop::{LatchWait, LoopId, budget, local};
use crate::net::{ChannelId, ChannelInfo, Closed};
use crate::panic;
use crate::sync::lock;

/// A set of channels on any loops, for broadcasts. Members leave by themselves when they close.
///
/// Clones share the set. Each member gets the broadcasts of one sender in order, and in order with that
/// sender's other writes to it.
///
/// A broadcast wakes each loop once. Those that are made before any member has run travel together, and leave
/// in one send. Members with no outbound stage share the encoded bytes, if their codec is a WebSocket's, one
/// for lines, or has an [`encoding_id`](crate::codec::Encoder::encoding_id).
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
/// [byte limit](ChannelSet::set_byte_limit), which is 4 MiB by default. A member whose mailbox is full
/// and whose pipeline is not being run yet is slow too.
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
    /// Its sender is in the batch, and so is dropped when the last member is done with the message.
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
    /// Each with its wait for the channel's close, whose waker removes it.
    by_id: BTreeMap<ChannelId, (ChannelHandle<M>, LatchWait)>,
    /// The members in the order of their loops, for a broadcast to go through without the lock. It is made anew
    /// after they have changed.
    snapshot: Option<Arc<[ChannelHandle<M>]>>,
    /// The last batch that every member of that snapshot has taken, which later broadcasts may join.
    batch: Weak<Batch<M>>,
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
                batch: Weak::new(),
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
        let leave = Arc::new(RemoveOnClose {
            members: Arc::downgrade(&self.members),
            id,
        });
        let mut link = handle.mailbox.group.closed.wait();
        let mut members = lock(&self.members);
        if members.by_id.contains_key(&id) || link.poll_set(&leave.into()).is_ready() {
            return false;
        }
        members.by_id.insert(id, (handle, link));
        (members.snapshot, members.batch) = (None, Weak::new());
        true
    }

    /// Takes a channel out of the set, and leaves it open.
    pub fn remove(&self, id: ChannelId) -> Option<ChannelHandle<M>> {
        lock(&self.members).remove(id)
    }

    /// The member with this id.
    pub fn get(&self, id: ChannelId) -> Option<ChannelHandle<M>> {
        Some(lock(&self.members).by_id.get(&id)?.0.clone())
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        lock(&self.members).by_id.len()
    }

    /// Whether there are no members.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The members at this moment, in no set order.
    pub fn members(&self) -> impl ExactSizeIterator<Item = ChannelHandle<M>> + use<M> {
        let members = self.snapshot();
        (0..members.len()).map(move |index| members[index].clone())
    }

    /// [Sends](ChannelHandle::try_send_event) each member's handlers a clone of `event`, and never waits.
    /// Returns how many took it: one that is closing does not, nor one that has 1,024 events waiting.
    pub fn send_event(&self, event: impl Any + Send + Clone) -> usize {
        let takes = |member: &&ChannelHandle<M>| member.try_send_event(event.clone()).is_ok();
        self.snapshot().iter().filter(takes).count()
    }

    /// Queues `message` for every member. They share one copy while it [waits](ChannelHandle::set_byte_limit).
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
        self.broadcast_waiting(None, message.into()).await
    }

    /// A [`broadcast`](Self::broadcast) that never waits, for code that cannot, such as `on_inactive` or a plain
    /// thread. Every member whose mailbox is full counts as slow, even if only its loop is behind. Under
    /// [`SlowMember::Wait`] such a member is left out.
    pub fn broadcast_now(&self, message: impl Into<M>) -> Broadcast
    where
        M: Clone,
    {
        let begun = self.begin(None, message.into());
        begun.unwrap_or_else(|mut pending| {
            for member in mem::take(&mut pending.behind) {
                pending.give_up(&member);
            }
            pending.outcome
        })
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
        let all = self.snapshot();
        let chosen = all.iter().filter(|it| chosen(it.info())).cloned().collect();
        drop(all);
        self.broadcast_waiting(Some(chosen), message.into()).await
    }

    async fn broadcast_waiting(
        &self,
        chosen: Option<Arc<[ChannelHandle<M>]>>,
        message: M,
    ) -> Broadcast
    where
        M: Clone,
    {
        // A sender that never has to wait must still let the members on its own loop run.
        poll_fn(|cx| budget::poll_spend(cx)).await;
        let mut pending = match self.begin(chosen, message) {
            Ok(outcome) => return outcome,
            Err(pending) => pending,
        };
        for member in mem::take(&mut pending.behind) {
            while !pending.offer(&member, panic::wake) {
                member.mailbox.wait_for_room(pending.sender()).await;
            }
        }
        pending.outcome
    }

    /// Gives the message to the `chosen` members, or else to all: by adding it to the last batch, or in a new one.
    /// Fails with the rest of the work if some have no room yet.
    fn begin(
        &self,
        chosen: Option<Arc<[ChannelHandle<M>]>>,
        message: M,
    ) -> Result<Broadcast, Box<PendingBroadcast<M>>>
    where
        M: Clone,
    {
        let (promise, refusal) = oneshot::channel();
        let set = lock(&self.members);
        let last = set.batch.upgrade().filter(|_| chosen.is_none());
        let queued = set.by_id.len();
        drop(set);
        let mut outcome = Broadcast {
            queued,
            slow: 0,
            refusal,
        };
        let (message, promise) = match &last {
            None => (message, promise),
            Some(batch) => match batch.add(message, promise, size_of::<Mail<M>>()) {
                Ok(()) => return Ok(outcome),
                Err(returned) => returned,
            },
        };
        outcome.queued = 0;
        let mut pending = PendingBroadcast {
            batch: Arc::new(Batch::new(message, promise)),
            policy: self.slow_member,
            size: None,
            room: usize::MAX,
            behind: Vec::new(),
            outcome,
        };
        let members = chosen.unwrap_or_else(|| self.snapshot());
        let mut wakes = LoopWakes::default();
        for member in members.iter() {
            let wake = |waker| wakes.add(member.info().event_loop().id(), waker);
            if !pending.offer(member, wake) {
                pending.behind.push(member.clone());
            }
        }
        // Later broadcasts may join the batch only if it has reached exactly the present members.
        if pending.outcome.queued == members.len()
            && let Some((_, size_of)) = pending.size
            && let mut set = lock(&self.members)
            && (set.snapshot.as_ref()).is_some_and(|all| Arc::ptr_eq(all, &members))
        {
            pending.batch.open(pending.room, size_of);
            set.batch = Arc::downgrade(&pending.batch);
        }
        match pending.behind.is_empty() {
            true => Ok(pending.outcome),
            false => Err(pending.into()),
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
        let set = &mut *lock(&self.members);
        let snapshot = set.snapshot.get_or_insert_with(|| {
            let mut all = Vec::from_iter(set.by_id.values().map(|(handle, _)| handle.clone()));
            all.sort_by_key(|handle| handle.info().event_loop().id());
            all.into()
        });
        snapshot.clone()
    }
}

/// A new batch on its way to the members.
struct PendingBroadcast<M> {
    batch: Arc<Batch<M>>,
    policy: SlowMember,
    /// The message's size, and the function of the first member's that measured it.
    size: Option<(usize, SizeOf<M>)>,
    /// How much more weight every member that has taken the batch has room for.
    room: usize,
    /// Members whose mailboxes were full, though they are not to be given up.
    behind: Vec<ChannelHandle<M>>,
    outcome: Broadcast,
}

impl<M> PendingBroadcast<M> {
    fn sender(&self) -> SenderKind {
        match self.policy {
            SlowMember::Wait => SenderKind::Writer,
            SlowMember::Disconnect | SlowMember::Skip => SenderKind::Broadcast,
        }
    }

    /// Returns `false` if the message is to be offered again when the member has room.
    #[inline]
    fn offer(&mut self, member: &ChannelHandle<M>, wake: impl FnMut(Waker)) -> bool {
        match member.mailbox.try_reserve(self.sender()) {
            Ok(permit) => {
                let (driver, room) =
                    permit.post_batch(&self.batch, &mut self.size, member.unawaited());
                driver.into_iter().for_each(wake);
                (self.room, self.outcome.queued) = (self.room.min(room), self.outcome.queued + 1);
            }
            Err(NoRoom::Closed) => {}
            Err(NoRoom::Full { peer_is_slow: true }) if self.policy != SlowMember::Wait => {
                self.give_up(member)
            }
            Err(NoRoom::Full { .. }) => return false,
        }
        true
    }

    fn give_up(&mut self, member: &ChannelHandle<M>) {
        self.outcome.slow += 1;
        if self.policy == SlowMember::Disconnect {
            member.mailbox.request_close(CloseRequest::SlowMember, None);
        }
    }
}

/// Wakes the members of another loop from that loop, all in one call. Dropping it wakes those that are left.
#[derive(Default)]
struct LoopWakes(Option<(LoopId, Wakers)>);

/// Wakes its wakers when it is dropped, so that they are woken even if their loop has stopped and runs nothing.
struct Wakers(Vec<Waker>);

impl LoopWakes {
    #[inline]
    fn add(&mut self, event_loop: LoopId, waker: Waker) {
        match &mut self.0 {
            _ if event_loop.is_current() => panic::wake(waker),
            Some((known, wakers)) if *known == event_loop => wakers.0.push(waker),
            _ => *self = Self(Some((event_loop, Wakers(vec![waker])))),
        }
    }
}

impl Drop for LoopWakes {
    fn drop(&mut self) {
        if let Some((event_loop, wakers)) = self.0.take() {
            local::run_on(event_loop, |_| drop(wakers));
        }
    }
}

impl Drop for Wakers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(panic::wake);
    }
}

impl<M> Members<M> {
    fn remove(&mut self, id: ChannelId) -> Option<ChannelHandle<M>> {
        (self.snapshot, self.batch) = (None, Weak::new());
        self.by_id.remove(&id).map(|(handle, _)| handle)
    }
}

/// A waker that takes a member out of its set.
struct RemoveOnClose<M> {
    members: Weak<Mutex<Members<M>>>,
    id: ChannelId,
}

impl<M: Send> Wake for RemoveOnClose<M> {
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

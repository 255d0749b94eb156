//! Many channels, written to and closed as one.

use std::any::Any;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::{fmt, io};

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
    /// It is in the order of their loops.
    snapshot: Option<Arc<[ChannelHandle<M>]>>,
    /// The last batch that all of that snapshot have taken.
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
        (members.snapshot, members.batch) = (None, Weak::new());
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
        self.broadcast_patiently(None, message.into()).await
    }

    /// A [`broadcast`](Self::broadcast) that never waits, for code that cannot, such as `on_inactive` or a plain
    /// thread. Every member whose mailbox is full counts as slow, even if only its loop is behind. Under
    /// [`SlowMember::Wait`] such a member is left out.
    pub fn broadcast_now(&self, message: impl Into<M>) -> Broadcast
    where
        M: Clone,
    {
        match self.begin(None, message.into()) {
            Ok(outcome) => outcome,
            Err(mut sending) => {
                for member in std::mem::take(&mut sending.behind) {
                    sending.give_up(&member);
                }
                sending.outcome
            }
        }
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
        let chosen = self
            .snapshot()
            .iter()
            .filter(|it| chosen(it.info()))
            .cloned()
            .collect();
        self.broadcast_patiently(Some(chosen), message.into()).await
    }

    async fn broadcast_patiently(
        &self,
        chosen: Option<Arc<[ChannelHandle<M>]>>,
        message: M,
    ) -> Broadcast
    where
        M: Clone,
    {
        // A sender that never has to wait must still let the members on its own loop run.
        poll_fn(|cx| budget::poll_spend(cx)).await;
        let mut sending = match self.begin(chosen, message) {
            Ok(outcome) => return outcome,
            Err(sending) => sending,
        };
        for member in std::mem::take(&mut sending.behind) {
            while !sending.offer(&member, &mut |waker| panic::wake(waker)) {
                member.mailbox.wait_for_room(sending.sender()).await;
            }
        }
        sending.outcome
    }

    /// Gives the message to the `chosen` members, or else to all, if they have room. Fails if some are behind.
    fn begin(
        &self,
        chosen: Option<Arc<[ChannelHandle<M>]>>,
        message: M,
    ) -> Result<Broadcast, Box<Sending<M>>>
    where
        M: Clone,
    {
        let (receipt, refusal) = oneshot::channel();
        let (last, count) = {
            let members = lock(&self.members);
            (
                members.batch.upgrade().filter(|_| chosen.is_none()),
                members.by_id.len(),
            )
        };
        let mut outcome = Broadcast {
            queued: count,
            slow: 0,
            refusal,
        };
        let (message, receipt) = match &last {
            None => (message, receipt),
            Some(batch) => match batch.add(message, receipt, size_of::<Mail<M>>()) {
                Ok(()) => return Ok(outcome),
                Err(returned) => returned,
            },
        };
        outcome.queued = 0;
        let mut sending = Sending {
            batch: Arc::new(Batch::new(message, receipt)),
            policy: self.slow_member,
            size: None,
            room: usize::MAX,
            behind: Vec::new(),
            outcome,
        };
        let (members, mut wakes) = (
            chosen.unwrap_or_else(|| self.snapshot()),
            LoopWakes::default(),
        );
        for member in members.iter() {
            if !sending.offer(member, &mut |waker| {
                wakes.add(member.info().event_loop().id(), waker)
            }) {
                sending.behind.push(member.clone());
            }
        }
        if sending.outcome.queued == members.len()
            && let Some((_, size_of)) = sending.size
        {
            let mut set = lock(&self.members);
            if set
                .snapshot
                .as_ref()
                .is_some_and(|all| Arc::ptr_eq(all, &members))
            {
                sending.batch.open(sending.room, size_of);
                set.batch = Arc::downgrade(&sending.batch);
            }
        }
        match sending.behind.is_empty() {
            true => Ok(sending.outcome),
            false => Err(sending.into()),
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
            .get_or_insert_with(|| {
                let mut all = Vec::from_iter(by_id.values().map(|(handle, _)| handle.clone()));
                all.sort_by_key(|handle| handle.info().event_loop().id());
                all.into()
            })
            .clone()
    }
}

/// A new batch on its way to the members.
struct Sending<M> {
    batch: Arc<Batch<M>>,
    policy: SlowMember,
    /// The message's size, by the first member's measure.
    size: Option<(usize, SizeOf<M>)>,
    /// How much more all who have taken it have room for.
    room: usize,
    /// Members whose mailboxes were full, though they are not to be given up.
    behind: Vec<ChannelHandle<M>>,
    outcome: Broadcast,
}

impl<M> Sending<M> {
    fn sender(&self) -> SenderKind {
        match self.policy {
            SlowMember::Wait => SenderKind::Writer,
            SlowMember::Disconnect | SlowMember::Skip => SenderKind::Broadcast,
        }
    }

    /// Returns `false` if the message is to be offered again when the member has room.
    #[inline]
    fn offer(&mut self, member: &ChannelHandle<M>, wake: &mut impl FnMut(Waker)) -> bool {
        match member.mailbox.room_for(self.sender()) {
            Ok(room) => {
                let (driver, room) =
                    room.post_batch(&self.batch, &mut self.size, member.unawaited());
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

/// They are woken where this is dropped, even if their loop has stopped.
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

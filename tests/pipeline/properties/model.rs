//! What an onlooker knows of a connection after each event. It judges nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use loopgroup::pipeline::Idle;

use super::script::{IDLE_KINDS, LARGEST_MESSAGE, Limits, Script};
use super::trace::{Call, Cause, Event, HANDLER, Message, Timeout, Wait};
use crate::fixtures::secs;

/// A mailbox adds "a few dozen" bytes to each message.
const MOST_FOR_A_PLACE: usize = 100;

pub(super) struct Due {
    pub(super) earliest: Duration,
    pub(super) latest: Duration,
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) now: Duration,

    // Input. A request is one byte.
    pub(super) peer_sent: usize,
    pub(super) read: usize,
    pub(super) handled: usize,
    pub(super) half_closed: bool,
    pub(super) reset: bool,
    last_read: Duration,

    // Output, in bytes.
    pub(super) room: usize,
    pub(super) encoded: usize,
    pub(super) sent: usize,
    pub(super) flushed: usize,
    last_write: Duration,
    /// When all output had last been flushed, or some last moved.
    stuck_since: Duration,

    // Writers.
    pub(super) last_encoded: BTreeMap<usize, Message>,
    /// Accepted, and not encoded yet.
    pub(super) in_mailbox: BTreeSet<Message>,
    pub(super) bytes_in_mailbox: usize,
    /// The most that the mailbox may have counted, with the messages of writers who wait.
    pub(super) fullest_mailbox: usize,
    pub(super) refused: BTreeSet<Message>,
    /// What each writer waits for, and how much had been encoded when it began to.
    pub(super) waiting: BTreeMap<usize, (Wait, usize)>,
    /// Those who have added to the queue since it passed the high watermark.
    pub(super) over_the_mark: BTreeSet<usize>,
    /// The writers who broadcast, and how many bytes of theirs have joined the queue since then.
    pub(super) broadcasters: BTreeSet<usize>,
    pub(super) broadcast_over_the_mark: usize,
    /// Whether mail has joined the queue since then only to be weighed. Writers do not wait for such mail.
    pub(super) has_mail_to_weigh: bool,

    // How long each direction has been ready and not served, counted in the other's work.
    pub(super) writes_past_input: usize,
    pub(super) messages_past_output: usize,

    // The handler.
    pub(super) calls: usize,
    pub(super) call: Option<Call>,
    /// Whether it has written during the message or event in hand.
    is_replying: bool,
    /// Whether it had done so when the error in hand came.
    is_error_in_mid_reply: bool,
    pub(super) has_unfinished_reply: bool,
    pub(super) had_end: bool,
    pub(super) had_error: bool,
    pub(super) inactive: bool,
    pub(super) awaited_closing: bool,
    /// For each of `IDLE_KINDS`, how many events there have been in this silence, and the last's time.
    idle_events: [(u32, Duration); 3],

    // The end.
    /// When it first had a reason to take no more input.
    pub(super) ending_since: Option<Duration>,
    /// When, after that, the handler was done with the message in hand.
    pub(super) closing_since: Option<Duration>,
    pub(super) timed_out: bool,
    pub(super) output_ended: Option<Result<(), Cause>>,
    pub(super) returned: Option<Result<(), Cause>>,
    pub(super) eof_sent: bool,
    pub(super) transport_dropped: bool,
}

impl Model {
    pub(super) fn queued(&self) -> usize {
        self.encoded.saturating_sub(self.sent)
    }

    pub(super) fn is_open(&self) -> bool {
        self.ending_since.is_none()
    }

    pub(super) fn can_read(&self) -> bool {
        self.is_open() && self.call.is_none() && self.handled < self.peer_sent
    }

    pub(super) fn has_output(&self) -> bool {
        self.flushed < self.encoded
    }

    pub(super) fn can_write(&self) -> bool {
        self.output_ended.is_none() && self.has_output() && self.room > 0
    }

    pub(super) fn timeout_due(&self, timeout: Timeout, script: &Script) -> Option<Duration> {
        let limits = &script.limits;
        let (since, limit) = match (timeout, self.closing_since) {
            (Timeout::Idle, _) => (self.silent_since(Idle::All), limits.idle_timeout?),
            (Timeout::Close, Some(since)) => (since.max(self.last_write), limits.close_timeout),
            _ if !self.has_output() || self.output_ended.is_some() => return None,
            (Timeout::WriteStall, _) => (self.stuck_since, limits.write_stall?),
            // The output of the message in hand is stuck.
            (Timeout::Close, None) => (
                self.stuck_since.max(self.ending_since?),
                limits.close_timeout,
            ),
        };
        Some(since + secs(limit))
    }

    /// An event that a busy handler has held back need not put off the one after it.
    pub(super) fn event_due(&self, kind: Idle, script: &Script) -> Option<Due> {
        let period = secs(script.limits.idle_events[index(kind)]?);
        let (since, (count, last)) = (self.silent_since(kind), self.idle_events[index(kind)]);
        let latest = since.max(last) + period;
        let earliest = since + period * (count + 1);
        Some(Due { earliest, latest })
    }

    fn silent_since(&self, kind: Idle) -> Duration {
        match kind {
            Idle::Reader => self.last_read,
            Idle::Writer => self.last_write,
            _ => self.last_read.max(self.last_write),
        }
    }

    pub(super) fn apply(&mut self, event: Event, limits: &Limits) {
        match event {
            Event::PeerSent(count) => self.peer_sent += count,
            Event::PeerHasRoom(room) => self.room = room,
            Event::PeerHalfClosed => self.half_closed = true,
            Event::PeerReset => self.reset = true,
            Event::Shutdown | Event::CloseAsked => self.begin_ending(),
            Event::ErrorNotTaken => {
                self.has_unfinished_reply |= self.is_error_in_mid_reply;
                self.begin_ending();
            }
            Event::ReplyClosed => (self.is_replying, self.is_error_in_mid_reply) = (false, false),
            Event::EofSent => self.eof_sent = true,
            Event::Trailer => {}
            Event::TimePasses(until) => self.now = until,
            Event::Read(count) => {
                self.read += count;
                self.note_input();
            }
            Event::Sent { count, .. } => self.note_sent(count, limits),
            Event::Flushed if self.flushed == self.sent => {}
            Event::Flushed => {
                self.flushed = self.sent;
                self.note_sent(0, limits);
            }
            Event::TransportDropped => self.transport_dropped = true,
            Event::Fed => self.note_input(),
            Event::Encoded(message) => self.note_encoded(message, limits),
            Event::Enter(call) => self.enter(call),
            Event::Leave => {
                self.call = None;
                self.waiting.remove(&HANDLER);
            }
            Event::Inactive => self.inactive = true,
            Event::Began(writer, wait) => {
                self.awaited_closing |= wait == Wait::Closing;
                if wait == Wait::Broadcast {
                    self.broadcasters.insert(writer);
                }
                let places = self.in_mailbox.len() * MOST_FOR_A_PLACE;
                let awaited = self.waiting.len() * (LARGEST_MESSAGE + MOST_FOR_A_PLACE);
                let mail = self.bytes_in_mailbox + places + awaited;
                self.fullest_mailbox = self.fullest_mailbox.max(mail);
                self.waiting.insert(writer, (wait, self.encoded));
            }
            Event::Finished { writer, .. } => _ = self.waiting.remove(&writer),
            Event::Accepted(message) if self.is_encoded(message) => {}
            Event::Accepted(message) => {
                self.in_mailbox.insert(message);
                self.bytes_in_mailbox += message.size;
            }
            Event::Refused(message) => _ = self.refused.insert(message),
            Event::OutputEnded(result) => {
                self.output_ended = Some(result);
                self.begin_ending();
            }
            Event::Returned(result) => self.returned = Some(result),
            Event::ScriptOver => {}
        }
        self.timed_out |= timeout_in(event).is_some();
    }

    /// Every task waits. Only now is it known that the handler has nothing more in hand.
    pub(super) fn settle(&mut self) {
        if !self.is_open() && self.call.is_none() {
            self.begin_closing();
        }
    }

    pub(super) fn is_encoded(&self, message: Message) -> bool {
        self.last_encoded.get(&message.writer) >= Some(&message)
    }

    fn note_encoded(&mut self, message: Message, limits: &Limits) {
        if !self.has_output() {
            self.stuck_since = self.now;
        }
        if self.queued() > limits.watermarks.1 {
            self.over_the_mark.insert(message.writer);
            if self.broadcasters.contains(&message.writer) {
                self.broadcast_over_the_mark += message.size;
            }
            self.has_mail_to_weigh |= !limits.is_mail_weighed && !self.in_mailbox.is_empty();
        }
        self.encoded += message.size;
        self.last_encoded.insert(message.writer, message);
        if self.in_mailbox.remove(&message) {
            self.bytes_in_mailbox -= message.size;
        }
        self.is_replying |= message.writer == HANDLER;
    }

    fn note_input(&mut self) {
        self.last_read = self.now;
        self.break_silence(Idle::Reader);
    }

    fn note_sent(&mut self, count: usize, limits: &Limits) {
        self.sent += count;
        self.room -= count;
        (self.last_write, self.stuck_since) = (self.now, self.now);
        self.break_silence(Idle::Writer);
        if self.queued() <= limits.watermarks.0 {
            self.over_the_mark.clear();
            self.broadcast_over_the_mark = 0;
            self.has_mail_to_weigh = false;
        }
        self.messages_past_output = 0;
        self.writes_past_input += usize::from(self.can_read());
    }

    fn enter(&mut self, call: Call) {
        self.calls += 1;
        self.call = Some(call);
        self.had_end |= matches!(call, Call::End(_));
        self.had_error |= matches!(call, Call::Error(_));
        self.is_error_in_mid_reply =
            std::mem::take(&mut self.is_replying) && call == Call::Error(Cause::Handler);
        match call {
            Call::Message(_) => {
                self.handled += 1;
                self.writes_past_input = 0;
                self.messages_past_output += usize::from(self.can_write());
            }
            Call::Idle(kind) => {
                let (count, last) = &mut self.idle_events[index(kind)];
                (*count, *last) = (*count + 1, self.now);
            }
            Call::Active | Call::Error(Cause::Handler) => {}
            Call::End(_) | Call::Error(_) => self.begin_closing(),
        }
    }

    fn break_silence(&mut self, kind: Idle) {
        self.idle_events[index(kind)].0 = 0;
        self.idle_events[index(Idle::All)].0 = 0;
    }

    fn begin_ending(&mut self) {
        self.ending_since.get_or_insert(self.now);
    }

    fn begin_closing(&mut self) {
        self.begin_ending();
        self.closing_since.get_or_insert(self.now);
    }
}

/// The timeout that `event` tells of, whoever hears of it.
pub(super) fn timeout_in(event: Event) -> Option<Timeout> {
    match event {
        Event::Enter(Call::Error(Cause::Timeout(timeout)))
        | Event::OutputEnded(Err(Cause::Timeout(timeout)))
        | Event::Returned(Err(Cause::Timeout(timeout))) => Some(timeout),
        _ => None,
    }
}

fn index(kind: Idle) -> usize {
    IDLE_KINDS.iter().position(|it| *it == kind).unwrap()
}

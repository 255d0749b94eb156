//! What a test run is made of, and how one is drawn at random. Times are in seconds.

use loopgroup::pipeline::{Idle, SlowMember};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::select;

pub(super) const LARGEST_MESSAGE: usize = 40_000;
/// A burst of a thousand small messages passes it.
pub(super) const MAILBOX_BYTES: usize = 60_000;
pub(super) const IDLE_KINDS: [Idle; 3] = [Idle::Reader, Idle::Writer, Idle::All];

#[derive(Clone, Debug)]
pub(super) struct Script {
    pub(super) limits: Limits,
    pub(super) link: LinkKind,
    pub(super) hooks: Hooks,
    pub(super) slow_member: SlowMember,
    pub(super) steps: Vec<Step>,
    /// Comes after a long quiet, and must end the connection.
    pub(super) last_step: Step,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The periods of [`IDLE_KINDS`].
    pub(super) idle_events: [Option<u64>; 3],
    pub(super) idle_timeout: Option<u64>,
    pub(super) write_stall: Option<u64>,
    pub(super) close_timeout: u64,
    pub(super) watermarks: (usize, usize),
    /// Whether the mailbox is given [`MAILBOX_BYTES`] and a way to weigh, or is left to the encoder.
    pub(super) is_mail_weighed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct LinkKind {
    pub(super) largest_read: usize,
    pub(super) largest_write: usize,
    /// A stream from another crate does not pay into the task's budget.
    pub(super) foreign: bool,
    /// A flush waits for the peer too, as that of a stream with a buffer of its own does.
    pub(super) buffered: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hooks {
    pub(super) on_active: Action,
    pub(super) on_idle: Action,
    pub(super) on_end: Action,
    pub(super) on_error: Action,
    pub(super) takes_errors: bool,
}

/// What the handler does in one call. A reply of no bytes is one that the encoder leaves out.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Nothing,
    Reply(usize),
    ReplyAndFlush(usize),
    Sleep(u64),
    /// Leaves a task with a clone of the context, which sleeps, writes and flushes.
    ReplyLater(u64, Burst),
    AwaitClosing,
    Fail,
    ReplyAndFail(usize),
    Close,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Burst {
    pub(super) count: usize,
    pub(super) size: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Via {
    Write,
    TryWrite,
    Broadcast,
}

/// What the world around the pipeline does next. It gets a turn only at `Wait`, `Yield` and
/// `Shutdown`, so the steps between those hit it together.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Wait(u64),
    Yield,
    /// The peer sends so many requests that need no reply, and then one for this action.
    Send(usize, Action),
    /// The peer sends so many requests, each for a reply of this size.
    Ask(Burst),
    /// The peer reads this many more bytes, and then stalls.
    Take(usize),
    /// The peer reads all that comes.
    Resume,
    HalfClose,
    Reset,
    /// A new task writes through a handle or a set.
    Write(Via, Burst),
    CloseHandle,
    CloseSet,
    Shutdown,
}

pub(super) fn script() -> impl Strategy<Value = Script> {
    let policy = select(&[SlowMember::Disconnect, SlowMember::Skip, SlowMember::Wait][..]);
    let steps = (vec(step(), 0..24), ending());
    (limits(), link(), hooks(), policy, steps).prop_map(
        |(limits, link, hooks, slow_member, (steps, last_step))| Script {
            limits,
            link,
            hooks,
            slow_member,
            steps,
            last_step,
        },
    )
}

fn limits() -> impl Strategy<Value = Limits> {
    let events = [(); 3].map(|()| weighted(0.4, 1..8_u64));
    let timeouts = (weighted(0.3, 3..20_u64), weighted(0.5, 1..12_u64), 1..9_u64);
    let watermarks = select(&[(32 << 10, 64 << 10), (100, 1000), (0, 0)][..]);
    (events, timeouts, watermarks, any::<bool>()).prop_map(
        |(idle_events, (idle_timeout, write_stall, close_timeout), watermarks, is_mail_weighed)| {
            Limits {
                idle_events,
                idle_timeout,
                write_stall,
                close_timeout,
                watermarks,
                is_mail_weighed,
            }
        },
    )
}

fn link() -> impl Strategy<Value = LinkKind> {
    let reads = select(&[usize::MAX, usize::MAX, 100, 1][..]);
    let writes = select(&[usize::MAX, usize::MAX, 1000, 32][..]);
    let flags = [(); 2].map(|()| prop::bool::weighted(0.25));
    (reads, writes, flags).prop_map(
        |(largest_read, largest_write, [foreign, buffered])| LinkKind {
            largest_read,
            largest_write,
            foreign,
            buffered,
        },
    )
}

fn hooks() -> impl Strategy<Value = Hooks> {
    let hook = || prop_oneof![Just(Action::Nothing), action()];
    // Heartbeats that each leave a reply under way would rightly keep a channel open for ever.
    let on_idle = hook().prop_map(|action| match action {
        Action::ReplyLater(..) => Action::Reply(1),
        action => action,
    });
    (hook(), on_idle, hook(), hook(), any::<bool>()).prop_map(
        |(on_active, on_idle, on_end, on_error, takes_errors)| Hooks {
            on_active,
            on_idle,
            on_end,
            on_error,
            takes_errors,
        },
    )
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => Just(Action::Nothing),
        10 => size().prop_map(Action::Reply),
        5 => size().prop_map(Action::ReplyAndFlush),
        7 => (1..12_u64).prop_map(Action::Sleep),
        5 => (0..12_u64, burst()).prop_map(|(delay, burst)| Action::ReplyLater(delay, burst)),
        1 => Just(Action::AwaitClosing),
        1 => Just(Action::Fail),
        1 => size().prop_map(Action::ReplyAndFail),
        1 => Just(Action::Close),
    ]
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![1 => Just(0), 3 => 1..100_usize, 2 => 1..=LARGEST_MESSAGE]
}

fn burst() -> impl Strategy<Value = Burst> {
    prop_oneof![
        6 => (1..4_usize, size()),
        2 => (1..100_usize, 0..1000_usize),
        // More than a mailbox holds.
        1 => (1000..1300_usize, 0..20_usize),
    ]
    .prop_map(|(count, size)| Burst { count, size })
}

fn step() -> impl Strategy<Value = Step> {
    // About 500 messages use up a task's budget, so what follows them finds it nearly or just spent.
    let padding = prop_oneof![4 => Just(0), 1 => 0..700_usize, 3 => 490..510_usize];
    let via = select(&[Via::Write, Via::TryWrite, Via::Broadcast][..]);
    prop_oneof![
        10 => (0..8_u64).prop_map(Step::Wait),
        2 => Just(Step::Yield),
        8 => (padding, action()).prop_map(|(padding, action)| Step::Send(padding, action)),
        2 => burst().prop_map(Step::Ask),
        3 => Just(Step::Take(0)),
        3 => size().prop_map(Step::Take),
        2 => Just(Step::Resume),
        4 => (via, burst()).prop_map(|(via, burst)| Step::Write(via, burst)),
        2 => ending(),
    ]
}

fn ending() -> impl Strategy<Value = Step> {
    use Step::{CloseHandle, CloseSet, HalfClose, Reset, Shutdown};
    select(
        &[
            HalfClose,
            HalfClose,
            Shutdown,
            Shutdown,
            Reset,
            CloseHandle,
            CloseSet,
        ][..],
    )
}

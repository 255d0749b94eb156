//! What a pipeline promises. Each rule is shown an event, and the model from just before it.

use std::time::Duration;

use loopgroup::pipeline::{Ending, Idle, SlowMember};

use super::model::{Model, timeout_in};
use super::script::{IDLE_KINDS, LARGEST_MESSAGE, MAILBOX_BYTES, Script};
use super::trace::{Call, Cause, Event, Timeout, Trace, Wait};
use crate::fixtures::secs;

/// How much work one direction may do while the other is ready: a few polls' worth.
const MOST_WRITES_PAST_INPUT: usize = 500;
const MOST_MESSAGES_PAST_OUTPUT: usize = 1100;
/// How many messages fit in a mailbox that cannot weigh them.
const MOST_UNWEIGHED: usize = 1024;
/// How long a peer that has every reply is given to stop sending.
const LINGER: Duration = Duration::from_millis(2250);

/// The error is the promise that was broken.
type Verdict = Result<(), &'static str>;
type Rule = fn(&Model, Event, &Script) -> Verdict;

const RULES: [Rule; 9] = [
    nothing_cut_looks_whole,
    writes_are_delivered_or_reported,
    timeouts_fire_on_time,
    idle_events_come_on_time,
    neither_direction_starves,
    nobody_waits_in_vain,
    calls_come_in_order,
    memory_is_bounded,
    the_connection_ends,
];

/// For each rule that is broken, the first broken promise and the index of its event.
pub(super) fn check(script: &Script, trace: &Trace) -> Vec<(&'static str, usize)> {
    let (mut model, mut broken) = (Model::default(), [None; RULES.len()]);
    for (index, &(_, event)) in trace.iter().enumerate() {
        if let Event::TimePasses(_) = event {
            model.settle();
        }
        for (rule, broken) in RULES.iter().zip(&mut broken) {
            if let Err(promise) = rule(&model, event, script) {
                broken.get_or_insert((promise, index));
            }
        }
        model.apply(event, &script.limits);
    }
    broken.into_iter().flatten().collect()
}

fn require(holds: bool, promise: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(promise) }
}

fn nothing_cut_looks_whole(model: &Model, event: Event, _: &Script) -> Verdict {
    match event {
        Event::Trailer | Event::EofSent => {
            require(
                !model.has_output() && model.in_mailbox.is_empty(),
                "a trailer and an EOF come behind every accepted write",
            )?;
            require(
                !model.has_unfinished_reply,
                "no trailer and no EOF follow an unfinished reply",
            )
        }
        Event::ScriptOver => match model.output_ended {
            Some(Err(_)) => require(!model.eof_sent, "no EOF follows lost output"),
            _ => require(
                model.eof_sent || model.had_error,
                "with no error, the output ends in an EOF",
            ),
        },
        _ => Ok(()),
    }
}

fn writes_are_delivered_or_reported(model: &Model, event: Event, script: &Script) -> Verdict {
    match event {
        Event::Sent { intact, .. } => require(intact, "the peer gets the bytes that were encoded"),
        Event::Encoded(message) => {
            require(
                !model.is_encoded(message),
                "a writer's messages keep their order",
            )?;
            let earlier = model.in_mailbox.range(..message).next_back();
            let skips = earlier.is_some_and(|earlier| earlier.writer == message.writer);
            require(!skips, "no accepted message is skipped")?;
            let is_reply = matches!(model.waiting.get(&message.writer), Some((Wait::Reply, _)));
            require(
                !is_reply || model.in_mailbox.is_empty(),
                "a context does not overtake a handle",
            )?;
            require(
                !model.refused.contains(&message),
                "a refused message is not sent",
            )
        }
        Event::Refused(message) => {
            require(!model.is_encoded(message), "a refused message is not sent")
        }
        Event::Finished { writer, ok } => match model.waiting[&writer] {
            (Wait::Flush, mark) => require(
                ok == (model.flushed >= mark),
                "a flush succeeds exactly if what came before it has gone",
            ),
            _ => Ok(()),
        },
        Event::OutputEnded(Err(Cause::Reset)) => require(model.reset, "a failure has a cause"),
        Event::OutputEnded(Err(Cause::SlowMember)) => require(
            script.slow_member == SlowMember::Disconnect && model.fullest_mailbox >= MAILBOX_BYTES,
            "only a member that is far behind is disconnected",
        ),
        Event::ScriptOver => match model.output_ended {
            Some(Ok(())) => require(
                model.in_mailbox.is_empty() && model.flushed == model.encoded,
                "a clean close has delivered every accepted write",
            ),
            Some(Err(_)) => require(
                model.had_error && (script.hooks.takes_errors || model.returned != Some(Ok(()))),
                "lost output is reported",
            ),
            None => Ok(()),
        },
        _ => Ok(()),
    }
}

/// After the first timeout the connection only has to end, which another rule sees to.
fn timeouts_fire_on_time(model: &Model, event: Event, script: &Script) -> Verdict {
    if model.timed_out {
        return Ok(());
    }
    let due = |timeout| model.timeout_due(timeout, script);
    if let Some(timeout) = timeout_in(event) {
        let is_due = due(timeout).is_some_and(|due| due <= model.now);
        return require(is_due, "no timeout fires before it is due");
    }
    let Event::TimePasses(until) = event else {
        return Ok(());
    };
    let missed = |timeout| due(timeout).is_some_and(|due| due < until);
    let sending = model.output_ended.is_none();
    let in_hand = model.closing_since.is_none();
    require(
        !(missed(Timeout::Idle) && (sending || in_hand)),
        "the idle timeout fires when due",
    )?;
    require(
        !(missed(Timeout::WriteStall) && sending),
        "the write stall fires when due",
    )?;
    require(
        !(missed(Timeout::Close) && sending),
        "the close timeout fires when due",
    )
}

fn idle_events_come_on_time(model: &Model, event: Event, script: &Script) -> Verdict {
    let due = |kind| model.event_due(kind, script);
    match event {
        Event::Enter(Call::Idle(kind)) => {
            let is_due = due(kind).is_some_and(|due| due.earliest <= model.now);
            require(is_due, "no idle event comes before it is due")?;
            require(
                kind == Idle::Writer || model.handled == model.peer_sent,
                "a peer whose input is backlogged is not called idle",
            )
        }
        Event::TimePasses(until) if model.call.is_none() => {
            let is_owed = |kind| match kind {
                // A heartbeat behind output that is stuck would tell the peer nothing.
                Idle::Writer => model.output_ended.is_none() && !model.has_output(),
                _ => model.is_open(),
            };
            let missed = |kind| is_owed(kind) && due(kind).is_some_and(|due| due.latest < until);
            require(
                !IDLE_KINDS.into_iter().any(missed),
                "an idle event comes when due",
            )
        }
        _ => Ok(()),
    }
}

fn neither_direction_starves(model: &Model, event: Event, _: &Script) -> Verdict {
    match event {
        Event::Sent { .. } => require(
            model.writes_past_input < MOST_WRITES_PAST_INPUT,
            "heavy output does not starve input",
        ),
        Event::Enter(Call::Message(_)) => require(
            model.messages_past_output < MOST_MESSAGES_PAST_OUTPUT,
            "heavy input does not starve output",
        ),
        Event::TimePasses(_) => {
            require(!model.can_read(), "input does not wait for a free handler")?;
            require(
                !model.can_write(),
                "output does not wait for a peer that has room",
            )?;
            let is_idle = model.queued() == 0 && model.output_ended.is_none();
            require(
                !is_idle || model.in_mailbox.is_empty(),
                "mail does not wait for an empty queue",
            )
        }
        _ => Ok(()),
    }
}

fn nobody_waits_in_vain(model: &Model, event: Event, script: &Script) -> Verdict {
    if !matches!(event, Event::TimePasses(_) | Event::ScriptOver) {
        return Ok(());
    }
    let sending = model.output_ended.is_none();
    let is_full = sending && model.queued() > script.limits.watermarks.0;
    model
        .waiting
        .values()
        .try_for_each(|&(wait, mark)| match wait {
            Wait::Reply | Wait::Write => require(is_full, "a write waits only for a full queue"),
            Wait::Broadcast => require(
                is_full && script.slow_member == SlowMember::Wait,
                "a slow member does not hold up a set",
            ),
            Wait::Flush => require(
                sending && model.flushed < mark,
                "a flush waits only for what came before it",
            ),
            Wait::Closing => require(
                model.is_open() && !model.half_closed && !model.reset,
                "`closing` resolves at the end",
            ),
        })
}

fn calls_come_in_order(model: &Model, event: Event, _: &Script) -> Verdict {
    match event {
        Event::Enter(call) => {
            require(!model.inactive, "`on_inactive` comes last")?;
            require(model.call.is_none(), "calls come one at a time")?;
            require(
                (call == Call::Active) == (model.calls == 0),
                "`on_active` comes once and first",
            )?;
            match call {
                Call::Message(request) => {
                    require(request == model.handled as u8, "messages come in order")?;
                    let is_late = model.ending_since.is_some_and(|since| since < model.now);
                    require(
                        !is_late && !model.had_end,
                        "no message is begun after the end",
                    )
                }
                Call::End(ending) => {
                    require(!model.had_end, "`on_end` comes at most once")?;
                    let has_all = model.half_closed && model.handled == model.peer_sent;
                    require(
                        ending != Ending::Eof || has_all,
                        "EOF comes after every message",
                    )
                }
                _ => Ok(()),
            }
        }
        Event::Inactive => require(
            !model.inactive && model.call.is_none(),
            "`on_inactive` comes once and last",
        ),
        Event::Sent { .. } | Event::Encoded(_) => {
            require(!model.inactive, "`on_inactive` comes last")
        }
        Event::Returned(_) => require(model.inactive, "`on_inactive` comes before `run` returns"),
        _ => Ok(()),
    }
}

fn memory_is_bounded(model: &Model, event: Event, script: &Script) -> Verdict {
    let is_weighed = script.limits.is_mail_weighed;
    match event {
        Event::Encoded(message) => {
            // Mail goes in early to be weighed, or to stay ahead of a write through a context.
            let goes_early = model.in_mailbox.contains(&message)
                && (!is_weighed || model.waiting.values().any(|(it, _)| *it == Wait::Reply));
            // Under the default watermark, broadcasts that travel together count as one message.
            let is_in_a_batch = script.limits.watermarks.1 == 64 << 10
                && model.broadcasters.contains(&message.writer)
                && model.broadcast_over_the_mark < (64 << 10) * model.broadcasters.len();
            require(
                goes_early
                    || is_in_a_batch
                    || model.has_mail_to_weigh
                    || !model.over_the_mark.contains(&message.writer),
                "the queue passes the high watermark by at most one message for each writer",
            )
        }
        Event::Accepted(_) => require(
            match is_weighed {
                true => model.bytes_in_mailbox <= MAILBOX_BYTES + LARGEST_MESSAGE,
                false => model.in_mailbox.len() <= MOST_UNWEIGHED,
            },
            "the mailbox is bounded",
        ),
        Event::Read(_) if model.is_open() && !model.awaited_closing => require(
            model.call.is_none() && model.handled == model.read,
            "nothing is read until what was read has been handled",
        ),
        _ => Ok(()),
    }
}

fn the_connection_ends(model: &Model, event: Event, script: &Script) -> Verdict {
    match event {
        Event::TimePasses(until) if model.returned.is_none() => {
            // The last `on_error` has a close timeout of its own.
            let grace = LINGER + secs(script.limits.close_timeout);
            let due = model.timeout_due(Timeout::Close, script);
            require(
                due.is_none_or(|due| until <= due + grace),
                "closing takes a bounded time",
            )
        }
        Event::ScriptOver => require(
            model.returned.is_some() && model.output_ended.is_some() && model.transport_dropped,
            "every connection ends",
        ),
        _ => Ok(()),
    }
}

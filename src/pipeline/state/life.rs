//! The phase that a pipeline is in, as a state machine that is handed events and does no I/O.

/// Phases only advance, in this order. The last four are final.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// The pipeline is not being run yet.
    New,
    Open,
    /// No more input is handled. The message in hand is finished.
    Finishing,
    /// Events are refused too. The handlers' `on_end` and late replies may still write.
    Ending,
    /// Writes are refused. What is queued goes out.
    Flushing,
    /// Everything has gone to the transport, which is to be dropped.
    Closed,
    /// Everything has gone to the transport, which another protocol gets.
    Switched,
    /// Output was lost. The handlers may finish the message in hand.
    Failed,
    /// Output was lost, and what the handlers are doing is dropped.
    Aborted,
}

/// What follows the last of the output. A later one in this order overrides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Exit {
    /// An EOF, unless a switch is asked for in time.
    Undecided,
    Switch,
    Eof,
    /// A reply is unfinished, so the peer gets no trailer and no EOF.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LifeEvent {
    /// The pipeline moves on to this phase, unless it is past it.
    Reach(Phase),
    /// The peer's EOF has been seen, perhaps behind input that is still to be handled.
    PeerEnded,
    /// Input has been thrown away, which the next protocol would miss.
    InputDiscarded,
    SwitchAsked,
    CloseAsked,
    ResetAsked,
    Queued,
    /// All that was queued has been handed to the transport, and the transport has been flushed.
    Flushed,
    /// The last step of `Flushing` is done.
    OutputEnded,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Life {
    pub(crate) phase: Phase,
    pub(crate) exit: Exit,
    pub(crate) is_flushed: bool,
    pub(crate) has_peer_ended: bool,
}

impl Life {
    pub(super) const NEW: Self = Self {
        phase: Phase::New,
        exit: Exit::Undecided,
        is_flushed: true,
        has_peer_ended: false,
    };

    #[inline]
    pub(super) fn after(mut self, event: LifeEvent) -> Self {
        let mut advance = |phase, exit| {
            if !self.is_over() {
                (self.phase, self.exit) = (self.phase.max(phase), self.exit.max(exit));
            }
        };
        match event {
            LifeEvent::Reach(phase) => advance(phase, Exit::Undecided),
            LifeEvent::InputDiscarded => advance(Phase::Finishing, Exit::Eof),
            LifeEvent::SwitchAsked => advance(Phase::Finishing, Exit::Switch),
            LifeEvent::CloseAsked => advance(Phase::Flushing, Exit::Eof),
            LifeEvent::ResetAsked => advance(Phase::Flushing, Exit::Reset),
            LifeEvent::PeerEnded => self.has_peer_ended = true,
            LifeEvent::Queued => self.is_flushed = false,
            LifeEvent::Flushed => self.is_flushed = true,
            LifeEvent::OutputEnded if self.phase != Phase::Flushing || !self.is_flushed => {}
            LifeEvent::OutputEnded if self.exit == Exit::Switch => self.phase = Phase::Switched,
            LifeEvent::OutputEnded => self.phase = Phase::Closed,
        }
        self
    }

    #[inline]
    pub(crate) fn is_open(self) -> bool {
        self.phase <= Phase::Open
    }

    pub(crate) fn takes_events(self) -> bool {
        self.phase < Phase::Ending
    }

    #[inline]
    pub(crate) fn takes_writes(self) -> bool {
        self.phase < Phase::Flushing
    }

    /// Whether nothing more will go out.
    #[inline]
    pub(crate) fn is_over(self) -> bool {
        self.phase > Phase::Flushing
    }
}

#[cfg(test)]
mod tests {
    use super::LifeEvent::*;
    use super::*;

    /// Checks `life`, which `past` has led to, and every life that `depth` more events lead to.
    fn check_all(life: Life, past: &mut Vec<LifeEvent>, depth: usize) {
        let ending = [Reach(Phase::Flushing), Flushed, OutputEnded];
        let ended = ending.into_iter().fold(life, Life::after);
        assert!(ended.is_over(), "{past:?} never ends");

        let phases = [
            Phase::Finishing,
            Phase::Flushing,
            Phase::Failed,
            Phase::Aborted,
        ]
        .map(Reach);
        let rule_out_a_switch = [InputDiscarded, CloseAsked, ResetAsked];
        let others = [PeerEnded, SwitchAsked, Queued, Flushed, OutputEnded];
        let events = phases.into_iter().chain(rule_out_a_switch).chain(others);
        for event in events.filter(|_| depth > 0) {
            let next = life.after(event);
            past.push(event);
            if next.phase != life.phase {
                assert!(next.phase > life.phase && !life.is_over(), "{past:?}");
                let is_orderly = matches!(next.phase, Phase::Closed | Phase::Switched);
                assert!(life.is_flushed || !is_orderly, "{past:?} loses output");
                let may_switch = past.contains(&SwitchAsked)
                    && !rule_out_a_switch.iter().any(|it| past.contains(it));
                assert!(may_switch || next.phase != Phase::Switched, "{past:?}");
            }
            check_all(next, past, depth - 1);
            past.pop();
        }
    }

    #[test]
    fn every_sequence_of_five_events_keeps_the_rules() {
        check_all(Life::NEW, &mut Vec::new(), 5);
    }
}

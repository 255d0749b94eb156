//! Where a connection is in its life. It is handed events, and does no I/O.
//!
//! ```text
//! Open --> Finishing --> Flushing --> Lingering
//!                                \--> Switched        and from any of the first three:
//!                                                     Failed, or Aborted
//! ```

/// Phases only advance, in this order.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Open,
    /// No more input is handled. Replies that are under way may still be written.
    Finishing,
    /// Writes are refused. What is queued goes out.
    Flushing,
    /// Everything has gone out, and EOF behind it.
    Lingering,
    /// Everything has gone out, and another protocol gets the transport.
    Switched,
    /// Output was lost. The handlers may finish the message in hand.
    Failed,
    /// Output was lost, and what the handlers are doing is dropped.
    Aborted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LifeEvent {
    /// At EOF, at input that cannot be decoded, at a timeout or at a shutdown.
    InputEnded,
    /// The peer's EOF has been seen, perhaps behind input that is still to be handled.
    PeerEnded,
    InputDiscarded,
    CloseAsked,
    SwitchAsked,
    ContextCloned,
    CloneDropped,
    /// The handlers have no call in progress.
    HandlersFree,
    Queued,
    /// All that was queued has been handed to the transport, and that flushed.
    Flushed,
    /// The last step of `Flushing` is done.
    OutputEnded,
    Failed,
    Aborted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Switch {
    Possible,
    Asked,
    /// The next protocol would miss some of its input.
    TooLate,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Life {
    phase: Phase,
    switch: Switch,
    flushed: bool,
    peer_ended: bool,
    /// Clones of a context, each of which may still reply.
    clones: u32,
}

impl Life {
    pub(super) const NEW: Self = Self {
        phase: Phase::Open,
        switch: Switch::Possible,
        flushed: true,
        peer_ended: false,
        clones: 0,
    };

    #[inline(always)]
    pub(super) fn after(mut self, event: LifeEvent) -> Self {
        match event {
            LifeEvent::ContextCloned => self.clones += 1,
            LifeEvent::CloneDropped => self.clones -= 1,
            LifeEvent::PeerEnded => self.peer_ended = true,
            LifeEvent::Queued => self.flushed = false,
            LifeEvent::Flushed => self.flushed = true,
            _ if self.is_over() => {}
            LifeEvent::InputEnded => self.advance_to(Phase::Finishing),
            LifeEvent::InputDiscarded => self.switch = Switch::TooLate,
            LifeEvent::CloseAsked => {
                self.switch = Switch::TooLate;
                self.advance_to(Phase::Flushing);
            }
            LifeEvent::SwitchAsked => {
                if self.switch == Switch::Possible && self.takes_writes() {
                    self.switch = Switch::Asked;
                }
                self.advance_to(Phase::Finishing);
            }
            LifeEvent::HandlersFree if self.phase == Phase::Finishing && self.clones == 0 => {
                self.phase = Phase::Flushing;
            }
            LifeEvent::OutputEnded if self.phase == Phase::Flushing && self.flushed => {
                self.phase = match self.switch {
                    Switch::Asked => Phase::Switched,
                    Switch::Possible | Switch::TooLate => Phase::Lingering,
                };
            }
            LifeEvent::HandlersFree | LifeEvent::OutputEnded => {}
            LifeEvent::Failed => (self.phase, self.switch) = (Phase::Failed, Switch::TooLate),
            LifeEvent::Aborted => (self.phase, self.switch) = (Phase::Aborted, Switch::TooLate),
        }
        self
    }

    fn advance_to(&mut self, phase: Phase) {
        if self.phase < phase {
            self.phase = phase;
        }
    }

    #[inline]
    pub(super) fn phase(self) -> Phase {
        self.phase
    }

    #[inline]
    pub(super) fn is_open(self) -> bool {
        self.phase == Phase::Open
    }

    #[inline]
    pub(super) fn takes_writes(self) -> bool {
        self.phase < Phase::Flushing
    }

    /// Whether nothing more will go out.
    #[inline]
    pub(super) fn is_over(self) -> bool {
        self.phase > Phase::Flushing
    }

    #[inline]
    pub(super) fn is_flushed(self) -> bool {
        self.flushed
    }

    pub(super) fn is_switching(self) -> bool {
        self.switch == Switch::Asked
    }

    pub(super) fn has_peer_ended(self) -> bool {
        self.peer_ended
    }

    pub(super) fn awaits_replies(self) -> bool {
        self.clones > 0
    }
}

#[cfg(test)]
mod tests {
    use super::LifeEvent::*;
    use super::*;

    const EVENTS: [LifeEvent; 13] = [
        InputEnded,
        PeerEnded,
        InputDiscarded,
        CloseAsked,
        SwitchAsked,
        ContextCloned,
        CloneDropped,
        HandlersFree,
        Queued,
        Flushed,
        OutputEnded,
        Failed,
        Aborted,
    ];

    /// Checks `life`, which `past` has led to, and every life that `depth` more events lead to.
    fn check_all(life: Life, past: &mut Vec<LifeEvent>, depth: usize) {
        let ending = [InputEnded, HandlersFree, Flushed, OutputEnded];
        let ended = ending.into_iter().fold(life, Life::after);
        assert!(
            ended.is_over() || life.awaits_replies(),
            "{past:?} never ends"
        );

        for event in EVENTS {
            if depth == 0 || (event == CloneDropped && !life.awaits_replies()) {
                continue;
            }
            let next = life.after(event);
            past.push(event);
            assert!(next.phase >= life.phase, "{past:?}");
            if next.phase != life.phase {
                assert!(!life.is_over(), "{past:?} ends twice");
                match next.phase {
                    Phase::Flushing => assert!(event == CloseAsked || !life.awaits_replies()),
                    Phase::Lingering => assert!(life.is_flushed(), "{past:?} loses output"),
                    Phase::Switched => {
                        assert!(life.is_flushed() && past.contains(&SwitchAsked), "{past:?}");
                        assert!(!past.contains(&InputDiscarded) && !past.contains(&CloseAsked));
                    }
                    _ => {}
                }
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

//! Awaiting the end of a shutdown.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::ShutdownReport;
use super::supervisor::Subject;
use crate::event_loop::LatchWait;

pub(super) fn refuse_to_wait_for_self(subject: &dyn Subject) {
    assert!(
        !subject.includes_caller(),
        "a task of {} awaits the end of its shutdown, which cannot come before that task's own: \
         start the shutdown without `.await`, or await it elsewhere",
        subject.name()
    );
}

/// A shutdown that is under way. It resolves to the report, and goes on if it is dropped.
///
/// # Panics
///
/// Panics if it would wait for itself: when a group's shutdown is awaited on one of that group's
/// loops, or a server's by one of its handlers.
pub struct Shutdown {
    subject: Arc<dyn Subject>,
    reported: LatchWait,
}

impl Shutdown {
    pub(super) fn of(subject: Arc<dyn Subject>) -> Self {
        Self {
            reported: subject.progress().reported.wait(),
            subject,
        }
    }
}

impl Future for Shutdown {
    type Output = ShutdownReport;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<ShutdownReport> {
        refuse_to_wait_for_self(&*self.subject);
        ready!(self.reported.poll_set(cx.waker()));
        Poll::Ready(
            self.subject
                .progress()
                .report
                .get()
                .expect("it is set before the latch")
                .clone(),
        )
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown")
            .field("of", &self.subject.name())
            .field("over", &self.reported.is_set())
            .finish()
    }
}

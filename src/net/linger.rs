//! The wait between sending EOF and dropping the socket.
//!
//! A socket that is dropped while its peer still sends is reset, and the reset destroys whatever
//! replies have not been delivered. So input is read and discarded until that danger is past.

use std::future::poll_fn;
use std::io;
use std::task::{Poll, ready};
use std::time::Duration;

use futures_io::AsyncRead;

use super::delivery::{AsChannel, Delivery};
use super::scratch;
use crate::event_loop::budget;
use crate::io_error::timed_out;
use crate::time;

/// A peer that has sent nothing for this long has stopped sending.
const QUIET: Duration = Duration::from_millis(250);
/// How long a peer that has every reply may keep sending.
const PATIENCE: Duration = Duration::from_secs(2);

/// How long a closing channel waits for a peer that takes none of its output.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a peer may take nothing of what it is owed.
#[derive(Clone, Copy)]
pub(crate) struct LingerLimits {
    pub(crate) stall: Duration,
    /// For a peer that sends nothing either.
    pub(crate) idle: Duration,
}

impl LingerLimits {
    pub(crate) const DEFAULT: Self = Self {
        stall: CLOSE_TIMEOUT,
        idle: Duration::MAX,
    };
}

/// Returns when the peer has sent EOF, or has acknowledged everything and is not sending.
pub(crate) async fn linger<T: AsyncRead + Unpin>(
    transport: &mut T,
    gauge: AsChannel<T>,
    limits: LingerLimits,
) -> io::Result<()> {
    let began = time::now();
    let mut delivery = Delivery::new(began);
    // If the transport cannot tell what has been delivered, silence is the only evidence.
    let mut last_heard = gauge.unacknowledged(transport).is_none().then_some(began);
    // No event tells of an acknowledgement, so it is looked for, ever less often.
    let mut pause = Duration::ZERO;
    loop {
        let read = poll_fn(|cx| {
            ready!(budget::poll_spend(cx));
            match scratch::poll_discard(transport, cx) {
                Poll::Pending if pause.is_zero() && !budget::has_refused() => Poll::Ready(None),
                read => read.map(Some),
            }
        });
        match time::timeout(pause.max(Duration::from_millis(1)), read).await {
            // After the peer's EOF nothing can provoke a reset, and after a reset nothing helps.
            Ok(Some(Ok(0) | Err(_))) => return Ok(()),
            Ok(Some(Ok(_))) => last_heard = Some(time::now()),
            Ok(None) | Err(_) => pause = (pause * 2).clamp(Duration::from_millis(1), QUIET / 4),
        }

        let now = time::now();
        let owed = gauge.unacknowledged(transport).unwrap_or(0);
        delivery.look(now, Some(owed));
        let still_for = now - delivery.moved_at();
        let is_sending = last_heard.is_some_and(|heard| now - heard < QUIET);
        // The EOF itself counts as one byte.
        if owed <= 1 && (!is_sending || still_for >= PATIENCE) {
            return Ok(());
        }
        let is_silent = now - last_heard.unwrap_or(began) >= limits.idle;
        let timeout = match is_silent {
            true => limits.stall.min(limits.idle),
            false => limits.stall,
        };
        if owed > 1 && still_for >= timeout {
            let problem = format!("the peer has not taken the last {owed} bytes in {timeout:?}");
            return Err(timed_out(problem));
        }
    }
}

//! A wake-up finer than the selector's timeout, which on Linux counts in milliseconds.

pub(super) use system::Alarm;

#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod system {
    use std::io;
    use std::os::fd::{AsRawFd, OwnedFd};
    use std::time::{Duration, Instant};

    use mio::unix::SourceFd;
    use mio::{Interest, Registry, Token};
    use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

    /// Zero would disarm the timer, and the kernel's range is finite.
    const SHORTEST: Duration = Duration::from_nanos(1);
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

    /// A timerfd, opened on first use. It is never read: setting it resets its count, so each
    /// expiry is a new edge.
    #[derive(Default)]
    pub(in crate::sys) struct Alarm {
        timer: Option<OwnedFd>,
        rings_at: Option<Instant>,
    }

    impl Alarm {
        /// Makes sure of an event no later than `deadline`. Returns `false` if it cannot, as
        /// when descriptors have run out.
        pub(in crate::sys) fn set(
            &mut self,
            deadline: Instant,
            registry: &Registry,
            token: Token,
        ) -> bool {
            // Ringing early costs one empty turn. Following every later deadline would cost a
            // system call for each.
            self.rings_at.is_some_and(|at| at <= deadline)
                || self.arm(deadline, registry, token).is_ok()
        }

        pub(in crate::sys) fn rang(&mut self) {
            self.rings_at = None;
        }

        fn arm(&mut self, deadline: Instant, registry: &Registry, token: Token) -> io::Result<()> {
            let timer = match &self.timer {
                Some(timer) => timer,
                None => {
                    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
                    let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
                    registry.register(
                        &mut SourceFd(&timer.as_raw_fd()),
                        token,
                        Interest::READABLE,
                    )?;
                    self.timer.insert(timer)
                }
            };
            let delay = deadline
                .saturating_duration_since(crate::sys::now())
                .clamp(SHORTEST, LONGEST);
            let once = Itimerspec {
                it_value: delay.try_into().map_err(io::Error::other)?,
                it_interval: Default::default(),
            };
            time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once)?;
            self.rings_at = Some(deadline);
            Ok(())
        }
    }
}

#[cfg(not(all(target_os = "linux", not(mio_unsupported_force_poll_poll))))]
mod system {
    use std::time::Instant;

    use mio::{Registry, Token};

    /// Here the selector's own timeout serves.
    #[derive(Default)]
    pub(in crate::sys) struct Alarm {}

    impl Alarm {
        pub(in crate::sys) fn set(&mut self, _: Instant, _: &Registry, _: Token) -> bool {
            false
        }

        pub(in crate::sys) fn rang(&mut self) {}
    }
}

//! The settings that a [`Runner`] has only on Unix, which are those of a restart.

use std::time::Duration;

use super::run::Runner;
use crate::signal::Signal;

impl Runner {
    /// Replaces the process at `signal`, without refusing a client.
    ///
    /// 1. The process starts the program that is now at its path, with the same arguments.
    /// 2. In the new process's set-up, `bind` finds the socket that was bound by the same address here: TCP, Unix,
    ///    UDP or QUIC, except a `UdpChannel`'s own on port 0. Those that it has not asked for by the end of its set-up are closed.
    /// 3. Once that set-up has succeeded, [movable pipelines](crate::pipeline::Pipeline::run_movable)
    ///    and idle HTTP/1 connections move to it, a few at a time.
    /// 4. The new process begins to accept. This one drains what is left, with no leaving delay and with its readiness still true, and `run` returns.
    ///    The [report](crate::ShutdownReport::moved_connections) counts both kinds.
    ///
    /// If the new process fails, or outlasts the [timeout](Self::restart_timeout), this one logs why and serves on, with
    /// every connection that the other had not taken. The signal is ignored during a restart, and SIGTERM then stops
    /// both processes. As PID 1, whose exit ends all of its container, a process refuses to restart.
    ///
    /// The new process gets its link to this one as its standard input, until its `run` puts the real one back. So
    /// it must neither read that input nor start a child before `run`. A simulation ignores this setting.
    ///
    /// ```no_run
    /// use loopgroup::{Runner, net::TcpChannel, signal::Signal};
    ///
    /// # async fn serve(_: TcpChannel) -> std::io::Result<()> { Ok(()) }
    /// Runner::new()
    ///     .restart_on(Signal::USER_2)
    ///     .run(async |groups| groups.server().child_handler(serve).bind("127.0.0.1:7000").await)?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn restart_on(mut self, signal: Signal) -> Self {
        self.restart.signal = Some(signal.as_raw());
        self
    }

    /// How long the new process of a [restart](Self::restart_on) has for its set-up, before it is killed. The default
    /// is 30 s. To answer for a batch of connections it has 5 s, or this long if that is less.
    pub fn restart_timeout(mut self, timeout: Duration) -> Self {
        self.restart.timeout = timeout;
        self
    }
}

//! The system's side of a restart: the next process, the socket pair that leads to it, and systemd.
//!
//! The new process finds its end of the pair in place of its standard input, and is then sent the real one.
//! So no variable names it, and no other child can inherit it.
//!
//! This file has the link between the two processes, [`mod@format`] its bytes, and `unix.rs` its system calls.

mod format;
#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod platform;

use std::io::{self, Read};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use socket2::Socket;

use crate::io_error::invalid_data;
pub(crate) use platform::{
    Program, activated_sockets, restore_input, standard_input, tell_manager, terminate,
};

/// Linux takes up to 253 descriptors in one message.
pub(crate) const MOST_SOCKETS: usize = 128;

/// What a service manager is told.
#[derive(Clone, Copy)]
#[cfg_attr(windows, expect(dead_code))]
pub(crate) enum ServiceState {
    /// The process with this id is the main one, and serves.
    Ready(u32),
    Reloading,
    Stopping,
}

/// One end of the socket pair. Its calls block.
pub(crate) struct ProcessLink {
    socket: Socket,
    was_closed: AtomicBool,
}

/// What the other process has sent in one go.
pub(crate) struct Record {
    body: Vec<u8>,
    /// Some are missing if this process has run out of descriptors.
    pub(crate) sockets: Vec<Socket>,
}

impl Record {
    pub(crate) fn fields(&self) -> io::Result<Vec<&[u8]>> {
        format::decode(&self.body).ok_or_else(|| invalid_data("it has sent a malformed record"))
    }
}

impl ProcessLink {
    fn new(socket: Socket) -> Self {
        let was_closed = AtomicBool::new(false);
        Self { socket, was_closed }
    }

    /// The link to the process that has started this one in a restart, if one has.
    pub(crate) fn to_predecessor() -> Option<Self> {
        let mut socket = platform::input_if_it_starts_with(format::MAGIC)?;
        socket.read_exact(&mut [0; format::MAGIC.len()]).ok()?;
        Some(Self::new(socket))
    }

    /// Starts `program`, and links this process to it.
    pub(crate) fn start(program: &Program) -> io::Result<(Self, std::process::Child)> {
        let (ours, theirs) = platform::pair()?;
        platform::send(&ours, format::MAGIC, &[])?;
        Ok((Self::new(ours), program.start(theirs)?))
    }

    /// Has later calls fail with `WouldBlock` once they have waited for this long.
    pub(crate) fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        // The system takes zero for no limit.
        let timeout = Some(timeout.max(Duration::from_millis(1)));
        self.socket.set_read_timeout(timeout)?;
        self.socket.set_write_timeout(timeout)
    }

    pub(crate) fn send(&self, fields: &[&[u8]], sockets: &[&Socket]) -> io::Result<()> {
        platform::send(&self.socket, &format::encode(fields), sockets)
    }

    /// Fails with `UnexpectedEof` if the other process has closed its end.
    pub(crate) fn receive(&self) -> io::Result<Record> {
        let mut len = [0; format::LENGTH_SIZE];
        let (count, sockets) = platform::receive(&self.socket, &mut len)?;
        (&self.socket).read_exact(&mut len[count..])?;
        let (len, mut body) = (u64::from_le_bytes(len), Vec::new());
        match (&self.socket).take(len).read_to_end(&mut body)? as u64 == len {
            true => Ok(Record { body, sockets }),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Has the other side's sends fail. What it has sent can still be received, and then no call waits.
    pub(crate) fn close(&self) {
        self.was_closed.store(true, SeqCst);
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Whether this side has closed it.
    pub(crate) fn was_closed(&self) -> bool {
        self.was_closed.load(SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

    use super::format::*;

    #[test]
    fn a_record_decodes_to_its_fields_and_a_cut_one_never_to_other_fields() {
        let seeded = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let mut runner = TestRunner::new_with_rng(Config::default(), seeded);
        let checked = runner.run(&vec(vec(any::<u8>(), 0..20), 0..6), |fields| {
            let fields = Vec::from_iter(fields.iter().map(Vec::as_slice));
            let body = &encode(&fields)[LENGTH_SIZE..];
            prop_assert_eq!(decode(body), Some(fields.clone()));
            for cut in (0..body.len()).filter_map(|len| decode(&body[..len])) {
                prop_assert!(cut.len() < fields.len() && fields.starts_with(&cut));
            }
            Ok(())
        });
        checked.unwrap();
    }
}

//! Output that was accepted, and whose stream has been dropped while the socket was full.

use std::io;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use nix::libc::MSG_NOSIGNAL;
use socket2::{SockRef, Socket};

use crate::sys::now;

/// A socket says "writable" only when it has much room, and an orphan needs little. So it waits for
/// no event, and tries again after a pause that grows with the stall.
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long an orphan waits for a peer that takes nothing.
const LONGEST_STALL: Duration = Duration::from_secs(30);

pub(super) struct Orphan {
    /// A duplicate, which keeps the connection open.
    socket: Socket,
    unsent: Vec<u8>,
    moved_at: Instant,
    retry_at: Instant,
    _ended: oneshot::Sender<()>,
}

impl Orphan {
    /// Sends `unsent`. If the socket takes only a part, returns an orphan and a future for its end.
    pub(super) fn send_or_adopt(
        socket: SockRef<'_>,
        mut unsent: Vec<u8>,
    ) -> Option<(Self, oneshot::Receiver<()>)> {
        if send(&socket, &mut unsent) {
            return None;
        }
        let duplicate = socket
            .try_clone()
            .inspect_err(|error| give_up(&socket, unsent.len(), error));
        let ((_ended, end), now) = (oneshot::channel(), now());
        let orphan = Self {
            socket: duplicate.ok()?,
            unsent,
            moved_at: now,
            retry_at: now + SHORTEST_PAUSE,
            _ended,
        };
        Some((orphan, end))
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent.len()
    }

    pub(super) fn retry_at(&self) -> Instant {
        self.retry_at
    }

    pub(super) fn hurry(&mut self) {
        self.retry_at = self.moved_at;
    }

    /// Tries to send if it is time to, and returns whether the orphan is still worth keeping.
    pub(super) fn retry(&mut self, now: Instant) -> bool {
        if now < self.retry_at {
            return true;
        }
        let before = self.unsent.len();
        let is_done = send(&self.socket, &mut self.unsent);
        if self.unsent.len() < before {
            self.moved_at = now;
        }
        let stall = now - self.moved_at;
        self.retry_at = now + (stall / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        !is_done && stall < LONGEST_STALL && !self.has_input()
    }

    /// A closed socket answers input with a reset. Without that, a peer that reads only once it has
    /// written would wait for the orphan, and the orphan for the peer.
    fn has_input(&self) -> bool {
        matches!(self.socket.peek(&mut [MaybeUninit::uninit()]), Ok(1..))
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        if !self.unsent.is_empty() {
            give_up(&self.socket, self.unsent.len(), &"its peer does not read");
        }
    }
}

/// Returns whether nothing is left to do, as after an error, which nobody waits to hear of.
fn send(socket: &Socket, unsent: &mut Vec<u8>) -> bool {
    if !unsent.is_empty() {
        match socket.send_with_flags(unsent, MSG_NOSIGNAL) {
            Ok(count) => drop(unsent.drain(..count)),
            Err(error) if would_block(&error) => {}
            Err(_) => unsent.clear(),
        }
    }
    unsent.is_empty()
}

fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
        || error.raw_os_error() == Some(nix::libc::EINPROGRESS)
}

/// Has the close reset the connection, so that the peer does not take what it got for the whole.
fn give_up(socket: &Socket, unsent: usize, cause: &dyn std::fmt::Display) {
    let peer = socket.peer_addr().ok().and_then(|peer| peer.as_socket());
    let peer = peer.map_or_else(
        || "a peer that has gone".to_owned(),
        |peer| peer.to_string(),
    );
    log!(
        warn,
        "resetting the connection with {peer}, whose channel was dropped with {unsent} bytes unflushed: {cause}"
    );
    let _ = socket.set_linger(Some(Duration::ZERO));
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn an_orphan_is_kept_until_its_peer_has_taken_nothing_for_the_longest_stall() {
        let (near, mut far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let (mut orphan, _) = Orphan::send_or_adopt((&near).into(), vec![0; 16 << 20]).unwrap();
        let almost = LONGEST_STALL - LONGEST_PAUSE;
        let first_read = orphan.moved_at + LONGEST_STALL;
        assert!(orphan.retry(first_read - LONGEST_PAUSE));
        assert_eq!(orphan.retry_at, first_read);

        let sent = (16 << 20) - orphan.unsent();
        far.read_exact(&mut vec![0; sent]).unwrap();
        assert!(orphan.retry(first_read));
        assert!(orphan.retry(first_read + almost));
        assert!(!orphan.retry(first_read + LONGEST_STALL));
    }
}

//! The socket options that a user has asked a bootstrap for.

use std::io;
use std::sync::Arc;

use socket2::Socket;

use crate::io_error::Doing;
use crate::panic::Contained;
use crate::sys::AsSockRef;

type SetOption = Arc<dyn Fn(&Socket) -> io::Result<()> + Send + Sync>;

/// A list of options, which are set in the order in which they were added.
#[derive(Clone, Default)]
pub(crate) struct SocketOptions(Vec<Contained<SetOption>>);

impl SocketOptions {
    pub(crate) fn push(&mut self, set: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static) {
        self.0.push(Contained::new(Arc::new(set)));
    }

    /// With no options, this does not ask for the descriptor, which a simulated socket would have to open.
    pub(crate) fn apply(&self, socket: &dyn AsSockRef) -> io::Result<()> {
        let applied = self.0.iter().try_for_each(|set| set(&socket.sock_ref()));
        applied.doing(|| "cannot set a socket option".to_owned())
    }
}

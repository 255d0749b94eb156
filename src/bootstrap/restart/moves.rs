//! What a restart shares with the process's connections: when each is to move, and where to.
//!
//! A connection is not served from when it stops here until it has resumed there. If all stopped at once, each
//! would wait for all. So they are spread over many batches, and one batch ends before the next begins.

use std::sync::{Arc, Mutex, Weak, mpsc};
use std::task::Waker;

use socket2::Socket;

use super::records::MovingConnection;
use crate::bootstrap::state::ServerState;
use crate::event_loop::{Latch, LatchWait};
use crate::net::{CarriedOver, ChannelInfo};
use crate::sync::lock;
use crate::task::Scope;

const BATCHES: usize = 128;

/// `None` unless the process may restart, or has been started by a restart.
static MOVES: Mutex<Option<Moves>> = Mutex::new(None);
/// Set if the process may restart. Otherwise a new connection need not take the lock of [`MOVES`].
static MAY_RESTART: std::sync::OnceLock<()> = std::sync::OnceLock::new();

#[derive(Default)]
struct Moves {
    servers: Vec<Weak<ServerState>>,
    batches: Vec<Arc<Latch>>,
    /// It is `Some` while the next process takes connections.
    destination: Option<MoveDestination>,
}

/// The addresses of the next process's servers, and the queue of the thread that sends it connections.
type MoveDestination = (Vec<String>, mpsc::Sender<MovingConnection>);

fn with_moves<T>(code: impl FnOnce(&mut Moves) -> Option<T>) -> Option<T> {
    code(lock(&MOVES).as_mut()?)
}

/// Starts keeping a list of servers. If the process `may_restart`, each of their connections is given a batch.
pub(super) fn enable(may_restart: bool) {
    let moves = &mut *lock(&MOVES);
    let batches = &mut moves.get_or_insert_default().batches;
    if may_restart {
        batches.resize_with(BATCHES, Arc::default);
        let _ = MAY_RESTART.set(());
    }
}

pub(in crate::bootstrap) fn note_server(server: &Arc<ServerState>) {
    if !crate::sys::is_simulated() {
        with_moves(|moves| {
            moves.servers.retain(|known| known.strong_count() > 0);
            moves.servers.push(Arc::downgrade(server));
            Some(())
        });
    }
}

pub(super) fn servers() -> Vec<Arc<ServerState>> {
    with_moves(|moves| Some(moves.servers.iter().filter_map(Weak::upgrade).collect()))
        .unwrap_or_default()
}

pub(super) fn set_destination(destination: Option<MoveDestination>) {
    with_moves(|moves| std::mem::replace(&mut moves.destination, destination));
}

/// The batches of the connections that are open now. Later ones move at the drain, so they cannot crowd these out.
/// Every latch must be set in the end. A connection holds its latch until it has moved, or has ended.
pub(super) fn take_batches() -> Vec<Arc<Latch>> {
    with_moves(|moves| Some(moves.batches.iter_mut().map(std::mem::take).collect()))
        .unwrap_or_default()
}

/// Sends `connection` to the next process. With none to take it, it is served here.
pub(super) fn pass_on(connection: MovingConnection) {
    let mut connection = Some(connection);
    with_moves(|moves| {
        let (servers, sender) = moves.destination.as_ref()?;
        let refused = sender.send(connection.take_if(|it| servers.contains(&it.server))?);
        connection = refused.err().map(|error| error.0);
        Some(())
    });
    serve_here(connection);
}

/// Has this process's own servers adopt the connections.
pub(super) fn serve_here(connections: impl IntoIterator<Item = MovingConnection>) {
    let mut known = None;
    for moving in connections {
        let address = moving.server;
        let mut newest_first = known.get_or_insert_with(servers).iter().rev();
        let adopted = match newest_first.find(|server| server.address == address) {
            Some(server) => server.adopt(moving.socket, moving.carried),
            None => Err(std::io::Error::other("its server has gone")),
        };
        if let Err(error) = adopted {
            log!(
                warn,
                "a connection on {address} is closed in mid-move: {error}"
            );
        }
    }
}

/// Tells one connection when to move, and takes it when it has stopped.
pub(crate) struct MoveNotice {
    server: Arc<ServerState>,
    batch: LatchWait,
}

impl MoveNotice {
    /// A connection has a notice if the process may restart, and the running task serves `connection` for a server.
    pub(crate) fn of(connection: &ChannelInfo) -> Option<Box<Self>> {
        MAY_RESTART.get().filter(|_| connection.was_accepted())?;
        let scope = Scope::current()?;
        let is_ours =
            |server: &Arc<ServerState>| Arc::ptr_eq(&server.scope.members, &scope.members);
        Some(Box::new(Self {
            server: servers().into_iter().find(is_ours)?,
            batch: next_batch(connection)?,
        }))
    }

    /// Whether the connection is to move now. Otherwise `waker` is woken when its batch begins. One that has missed its
    /// batch can still move when it `is_draining`.
    #[inline]
    pub(crate) fn is_due(
        &mut self,
        connection: &ChannelInfo,
        waker: &Waker,
        is_draining: bool,
    ) -> bool {
        (is_draining || self.batch.poll_set(waker).is_ready()) && self.is_wanted(connection, waker)
    }

    /// Whether the next process takes this server's connections. If not, the connection waits for a new batch.
    #[cold]
    fn is_wanted(&mut self, connection: &ChannelInfo, waker: &Waker) -> bool {
        loop {
            let wants = |moves: &mut Moves| {
                Some(moves.destination.as_ref()?.0.contains(&self.server.address))
            };
            if with_moves(wants) == Some(true) {
                return true;
            } else if self.batch.poll_set(waker).is_pending() {
                return false;
            }
            // That restart has failed, or has no use for this server.
            self.batch = next_batch(connection).expect("the batches stay for good");
        }
    }

    pub(crate) fn send(self, socket: Socket, carried: CarriedOver) {
        pass_on(MovingConnection {
            server: self.server.address.clone(),
            socket,
            carried,
        });
    }
}

fn next_batch(connection: &ChannelInfo) -> Option<LatchWait> {
    with_moves(|moves| {
        Some(
            moves
                .batches
                .get(connection.id().place_among(BATCHES))?
                .wait(),
        )
    })
}

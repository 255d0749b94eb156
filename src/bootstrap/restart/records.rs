//! What the two processes say to each other. A record's first field is its kind.
//!
//! | From | Record | With |
//! | --- | --- | --- |
//! | Old | `input` | Its standard input |
//! | Old | `listener`, the name that it was bound by, `file` if its file is to be removed at the end | The socket |
//! | Old | `end` | |
//! | New | `keeps`, a listener's own name | |
//! | New | `serves`, a server's addresses | |
//! | New | `ready`, each version of `connections` that it reads | |
//! | Old | `connections`, the version, [`FIELDS`] for each connection | The sockets |
//! | New | `taken` or `refused` | |
//! | Old | `go`, to have it accept. More `connections` may follow. | |
//!
//! Any two releases must understand each other. So an unknown record or a further field is passed over, and
//! only `connections` may change, under a new version. With no version in common, connections drain.

use std::net::SocketAddr;

use bytes::Bytes;
use socket2::Socket;

use crate::net::{CarriedOver, Resumption};

pub(super) const VERSION: &[u8] = b"1";
/// The server, the unread input, the protocol, the handler's state, and the addresses from a PROXY header.
const FIELDS: usize = 5;

/// A connection between two processes.
pub(super) struct MovingConnection {
    pub(super) server: String,
    pub(super) socket: Socket,
    pub(super) carried: CarriedOver,
}

pub(super) fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field).into_owned()
}

/// The fields of `connections` that follow its version.
pub(super) fn pack(connections: &[MovingConnection]) -> Vec<Vec<u8>> {
    let pack_one = |moving: &MovingConnection| -> [Vec<u8>; FIELDS] {
        let (server, carried) = (&moving.server, &moving.carried);
        let (protocol, state) = match &carried.resumption {
            None | Some(Resumption::Http) => ("http".to_owned(), &[][..]),
            Some(Resumption::Pipeline(state)) => ("pipeline".to_owned(), &state[..]),
            Some(Resumption::WebSocket(state, bits)) => (format!("websocket {bits}"), &state[..]),
        };
        let proxied = (carried.proxied).map(|(peer, local)| format!("{peer} {local}"));
        [
            server.clone().into(),
            carried.unread.clone(),
            protocol.into(),
            state.into(),
            proxied.unwrap_or_default().into(),
        ]
    };
    connections.iter().flat_map(pack_one).collect()
}

/// Gives `None` unless every socket has come, and all fields are understood.
pub(super) fn unpack(fields: &[&[u8]], sockets: Vec<Socket>) -> Option<Vec<MovingConnection>> {
    let unpack_one = |(fields, socket): (&[&[u8]; FIELDS], Socket)| {
        let [server, unread, protocol, state, proxied] = *fields;
        let state = Bytes::copy_from_slice(state);
        let resumption = match text(protocol).as_str() {
            "http" => Resumption::Http,
            "pipeline" => Resumption::Pipeline(state),
            other => Resumption::WebSocket(state, other.strip_prefix("websocket ")?.parse().ok()?),
        };
        let address = |text: &str| text.parse::<SocketAddr>().ok();
        let proxied = match text(proxied).split_once(' ') {
            Some((peer, local)) => Some((address(peer)?, address(local)?)),
            None => None,
        };
        let carried = CarriedOver {
            unread: unread.to_vec(),
            resumption: Some(resumption),
            proxied,
        };
        Some(MovingConnection {
            server: text(server),
            socket,
            carried,
        })
    };
    let is_whole = fields.len() == sockets.len() * FIELDS;
    let each = fields.as_chunks().0.iter().zip(sockets);
    is_whole.then(|| each.map(unpack_one).collect())?
}

//! One TLS session, on rustls's unbuffered API. It is handed the bytes, and does no I/O.
//!
//! Records are decrypted and encrypted in buffers that the caller has borrowed from its loop. A session
//! keeps only what is left over, at its own size, so an idle one holds nothing but rustls's state.

use std::io;
use std::mem::take;

use bytes::BytesMut;
use rustls::CommonState;
use rustls::client::UnbufferedClientConnection;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};

use crate::io_error::invalid_data;
use crate::net::buffers;

pub(super) enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

pub(super) struct Session {
    side: Side,
    /// The start of a record, or of a handshake message that spans several.
    pub(super) unfinished: Vec<u8>,
    /// Plaintext that the reader had no room for.
    pub(super) unread: BytesMut,
    /// Records that the stream has not taken.
    pub(super) unsent: BytesMut,
    pub(super) server_name: Option<Box<str>>,
    pub(super) has_peer_closed: bool,
    has_closed: bool,
    failure: Option<Box<rustls::Error>>,
}

/// What to encrypt once rustls has worked through the input, and the room for its records.
enum ToEncrypt<'a> {
    Nothing,
    Data(&'a [u8], &'a mut [u8]),
    CloseNotify(&'a mut [u8]),
}

enum Step {
    Again,
    PeerClosed,
    /// rustls needs more input. This is the result of encrypting, if that was asked and is allowed.
    Done(Option<Result<usize, EncryptError>>),
}

impl Session {
    /// A client's hello is in `unsent` afterwards.
    pub(super) fn new(side: Side) -> Box<Self> {
        let mut session = Box::new(Self {
            side,
            unfinished: Vec::new(),
            unread: BytesMut::new(),
            unsent: BytesMut::new(),
            server_name: None,
            has_peer_closed: false,
            has_closed: false,
            failure: None,
        });
        session.take_own_records();
        session
    }

    pub(super) fn state(&self) -> &CommonState {
        match &self.side {
            Side::Client(client) => client,
            Side::Server(server) => server,
        }
    }

    pub(super) fn is_server(&self) -> bool {
        matches!(self.side, Side::Server(_))
    }

    /// Fails once the session has, and for good.
    pub(super) fn check(&self) -> io::Result<()> {
        match &self.failure {
            Some(failure) => Err(invalid_data(rustls::Error::clone(failure))),
            None => Ok(()),
        }
    }

    /// Decrypts `records`, which must begin with `unfinished`, and returns how much of `room` that has
    /// filled. A failure is kept for [`check`](Self::check), so that the plaintext before it is read first.
    pub(super) fn decrypt(&mut self, records: &mut [u8], room: &mut [u8]) -> usize {
        let (mut filled, mut unread) = (0, take(&mut self.unread));
        let deliver = |plain: &[u8]| {
            let (fits, rest) = plain.split_at(plain.len().min(room.len() - filled));
            room[filled..][..fits.len()].copy_from_slice(fits);
            filled += fits.len();
            unread.extend_from_slice(rest);
        };
        // rustls holds its answer to a key update back until there is data to encrypt. Data with no
        // room for it releases the answer alone. While the peer does not read, one answer is enough.
        let outgoing = match self.unsent.is_empty() && !self.has_closed {
            true => ToEncrypt::Data(&[0], &mut []),
            false => ToEncrypt::Nothing,
        };
        let (consumed, _) = self.run(records, deliver, outgoing);
        (self.unread, self.unfinished) = (unread, records[consumed..].to_vec());
        if self.unfinished.len() >= buffers::SIZE {
            let problem = "a handshake message is larger than 64 KiB".into();
            self.failure
                .get_or_insert_with(|| rustls::Error::General(problem).into());
        }
        self.take_own_records();
        filled
    }

    /// Encrypts the start of `plain` into `room`. Returns how much it has taken, and has filled.
    pub(super) fn encrypt(
        &mut self,
        mut plain: &[u8],
        room: &mut [u8],
    ) -> io::Result<(usize, usize)> {
        if self.has_closed {
            let problem = "the TLS stream has been closed for writing";
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, problem));
        }
        loop {
            match self.send(ToEncrypt::Data(plain, room))? {
                Ok(filled) => return Ok((plain.len(), filled)),
                // A configuration with tiny records spends more on their headers.
                Err(EncryptError::InsufficientSize(_)) if plain.len() > 1 => {
                    plain = &plain[..plain.len() / 2];
                }
                Err(error) => return Err(io::Error::other(error)),
            }
        }
    }

    /// Adds the close_notify alert to `unsent`, once.
    pub(super) fn close(&mut self) -> io::Result<()> {
        if !self.has_closed {
            let mut room = [0; 256];
            let filled = self.send(ToEncrypt::CloseNotify(&mut room))?;
            self.unsent
                .extend_from_slice(&room[..filled.map_err(io::Error::other)?]);
            self.has_closed = true;
        }
        Ok(())
    }

    fn send(&mut self, outgoing: ToEncrypt<'_>) -> io::Result<Result<usize, EncryptError>> {
        self.check()?;
        // `unfinished` holds no whole record, but rustls must be given it, since its offsets point there.
        let mut unfinished = take(&mut self.unfinished);
        let (_, encrypted) = self.run(&mut unfinished, |_| {}, outgoing);
        self.unfinished = unfinished;
        encrypted.ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Moves the records that rustls has made by itself, such as an alert, to `unsent`.
    fn take_own_records(&mut self) {
        while self.state().wants_write() {
            let _ = self.step(&mut [], &mut |_| {}, &mut ToEncrypt::Nothing);
        }
    }

    /// Returns how much of `records` has been consumed, and the result of encrypting.
    fn run(
        &mut self,
        records: &mut [u8],
        mut deliver: impl FnMut(&[u8]),
        mut outgoing: ToEncrypt<'_>,
    ) -> (usize, Option<Result<usize, EncryptError>>) {
        let mut consumed = 0;
        loop {
            match self.step(&mut records[consumed..], &mut deliver, &mut outgoing) {
                Ok((len, step)) => {
                    consumed += len;
                    match step {
                        Step::Again => {}
                        Step::PeerClosed => self.has_peer_closed = true,
                        Step::Done(encrypted) => return (consumed, encrypted),
                    }
                }
                Err(error) => {
                    self.failure = Some(error.into());
                    return (records.len(), None);
                }
            }
        }
    }

    fn step(
        &mut self,
        records: &mut [u8],
        deliver: &mut impl FnMut(&[u8]),
        outgoing: &mut ToEncrypt<'_>,
    ) -> Result<(usize, Step), rustls::Error> {
        let unsent = &mut self.unsent;
        match &mut self.side {
            Side::Client(it) => act_on(it.process_tls_records(records), deliver, unsent, outgoing),
            Side::Server(it) => act_on(it.process_tls_records(records), deliver, unsent, outgoing),
        }
    }
}

/// Does what rustls asks for. Returns how much of the input it is done with.
fn act_on<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    deliver: &mut impl FnMut(&[u8]),
    unsent: &mut BytesMut,
    outgoing: &mut ToEncrypt<'_>,
) -> Result<(usize, Step), rustls::Error> {
    let mut consumed = status.discard;
    let step = match status.state? {
        ConnectionState::ReadTraffic(mut traffic) => {
            while let Some(record) = traffic.next_record().transpose()? {
                consumed += record.discard;
                deliver(record.payload);
            }
            Step::Again
        }
        ConnectionState::EncodeTlsData(mut record) => {
            if let Err(EncodeError::InsufficientSize(size)) = record.encode(&mut []) {
                let start = unsent.len();
                unsent.resize(start + size.required_size, 0);
                record
                    .encode(&mut unsent[start..])
                    .expect("it has the room that it asked for");
            }
            Step::Again
        }
        ConnectionState::TransmitTlsData(records) => {
            records.done();
            Step::Again
        }
        ConnectionState::WriteTraffic(mut traffic) => Step::Done(match outgoing {
            ToEncrypt::Nothing => None,
            ToEncrypt::Data(plain, room) => Some(traffic.encrypt(plain, room)),
            ToEncrypt::CloseNotify(room) => Some(traffic.queue_close_notify(room)),
        }),
        ConnectionState::PeerClosed => Step::PeerClosed,
        // The handshake waits for input, or both sides have closed. Early data is never accepted.
        _ => Step::Done(None),
    };
    Ok((consumed, step))
}

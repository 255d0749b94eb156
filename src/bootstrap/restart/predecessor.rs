//! The new process's side of a restart.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, LazyLock};

use super::moves;
use super::records::{self, VERSION, text};
use crate::event_loop::{Latch, LatchWait};
use crate::io_error::Doing;
use crate::sys::handover::{self, ProcessLink};
use crate::sys::{self, bindings};

static TAKEN_OVER: LazyLock<Arc<Latch>> = LazyLock::new(Arc::default);

/// Resolves when this process may accept on the listeners that it has inherited. If its set-up fails, it
/// has thus taken no client.
pub(crate) fn taking_over() -> LatchWait {
    TAKEN_OVER.wait()
}

/// The process that has started this one.
pub(super) struct Predecessor {
    link: Arc<ProcessLink>,
    /// Set when that process will send no more connections.
    has_finished: Arc<Latch>,
    /// Whether the thread that receives from it has been started.
    is_receiving: bool,
}

impl Predecessor {
    /// If a restart has started this process, takes the last one's listeners, for `bind` to find.
    pub(super) fn find() -> io::Result<Option<Self>> {
        let Some(link) = (!sys::is_simulated())
            .then(ProcessLink::to_predecessor)
            .flatten()
        else {
            return Ok(None);
        };
        moves::enable(false);
        receive_listeners(&link).doing(|| "cannot take over from the last process".to_owned())?;
        Ok(Some(Self {
            link: Arc::new(link),
            has_finished: Arc::default(),
            is_receiving: false,
        }))
    }

    /// Says that the set-up has succeeded, and takes connections from then on.
    pub(super) fn announce(&mut self) -> io::Result<()> {
        bindings::close_unclaimed();
        let (link, has_finished) = (self.link.clone(), self.has_finished.clone());
        sys::thread::spawn("loopgroup-last", move || {
            let Err(error) = say_ready(&link).and_then(|()| receive_connections(&link));
            // Whatever has become of the last process, this one serves, unless it is leaving itself.
            if !link.was_closed() {
                take_over();
                if error.kind() != io::ErrorKind::UnexpectedEof {
                    log!(
                        warn,
                        "the last process has broken off its handover: {error}"
                    );
                }
            }
            link.close();
            has_finished.set();
        })?;
        self.is_receiving = true;
        Ok(())
    }

    /// Has the last process keep the connections that it has not sent yet.
    pub(super) fn refuse_more(&self) {
        self.link.close();
    }

    /// Resolves when the last process has sent all its connections, and they have been passed on.
    pub(super) async fn finished(&self) {
        if self.is_receiving {
            self.has_finished.wait().await;
        }
    }
}

fn receive_listeners(link: &ProcessLink) -> io::Result<()> {
    loop {
        let mut record = link.receive()?;
        let socket = record.sockets.pop();
        let socket = socket.ok_or_else(|| io::Error::other("descriptors have run out"));
        match record.fields()?[..] {
            [b"input", ..] => handover::restore_input(&socket?)?,
            [b"listener", asked, file, ..] => {
                bindings::inherit(text(asked), socket?, file == b"file")
            }
            [b"end", ..] => return Ok(()),
            _ => {}
        }
    }
}

fn say_ready(link: &ProcessLink) -> io::Result<()> {
    for bound in bindings::open() {
        link.send(&[b"keeps", bound.name().as_bytes()], &[])?;
    }
    for server in moves::servers() {
        link.send(&[b"serves", server.address.as_bytes()], &[])?;
    }
    link.send(&[b"ready", VERSION], &[])
}

/// Lets this process's servers accept on the listeners that it has inherited.
fn take_over() {
    if !TAKEN_OVER.is_set() {
        (bindings::open().iter()).for_each(|bound| bound.set_borrowed(false));
        TAKEN_OVER.set();
    }
}

/// Each batch is answered before it is served. So if this process dies, the last one knows which connections it has not touched.
fn receive_connections(link: &ProcessLink) -> io::Result<Infallible> {
    loop {
        let mut record = link.receive()?;
        let sockets = std::mem::take(&mut record.sockets);
        let connections = match record.fields()?[..] {
            [b"connections", VERSION, ref fields @ ..] => records::unpack(fields, sockets),
            [b"connections", ..] => None,
            [b"go", ..] => {
                take_over();
                continue;
            }
            _ => continue,
        };
        let answer: &[u8] = if connections.is_some() {
            b"taken"
        } else {
            b"refused"
        };
        let answered = link.send(&[answer], &[]);
        // If this process has closed the link, the last one sees no answer, and keeps them.
        if answered.is_ok() || !link.was_closed() {
            connections.into_iter().flatten().for_each(moves::pass_on);
        }
        answered?;
    }
}

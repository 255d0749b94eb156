//! A pipeline that moves to the next process at a restart.
//!
//! To the driver a move is a switch of protocol, with no trailers. The transport that the driver then returns is
//! taken apart, and its socket and its unread input are sent to the next process.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::transport::TransportIo;
use crate::bootstrap::MoveNotice;
use crate::event_loop::LatchWait;
use crate::net::{CloseReason, Peekable};
use crate::pipeline::state::life::LifeEvent;
use crate::pipeline::state::shared::PipelineState;

/// Watches for the restart, and for the shutdown in the driver's place, since a move goes before a close.
pub(crate) struct MoveWatch {
    pub(crate) state: Rc<PipelineState>,
    /// `None` if the connection cannot move.
    pub(crate) notice: Option<Box<MoveNotice>>,
    pub(crate) shutdown: Option<LatchWait>,
    /// Whether the transport can give back what the decoder holds. If not, the move waits for that frame to end.
    pub(crate) packs_half_frames: bool,
}

impl MoveWatch {
    /// Polls `driver`, and first has it stop if the time for the move or the shutdown has come.
    pub(crate) fn poll<D: Future>(
        &mut self,
        cx: &mut Context<'_>,
        driver: Pin<&mut D>,
    ) -> Poll<D::Output> {
        let (state, waker) = (&self.state, cx.waker());
        let is_in_frame = || state.with_input(|input| input.decoder_holds_some());
        let is_draining = (self.shutdown.as_mut()).is_some_and(|it| it.poll_set(waker).is_ready());
        let is_due = state.life().is_open()
            && (self.notice.as_mut()).is_some_and(|it| it.is_due(&state.info, waker, is_draining));
        let is_put_off = is_due && !self.packs_half_frames && is_in_frame();
        if is_due && !is_put_off {
            state.info.note_closing(CloseReason::Moved);
            state.note(LifeEvent::SwitchAsked);
        }
        if is_draining {
            state.end_input(CloseReason::Shutdown);
        }
        let polled = driver.poll(cx);
        if is_put_off && state.life().is_open() && !is_in_frame() {
            cx.waker().wake_by_ref();
        }
        polled
    }

    /// Sends the connection that the driver has returned to the next process, with the state from `save`.
    pub(crate) async fn send<T: TransportIo>(
        self,
        transport: Peekable<T>,
        save: impl FnOnce() -> Vec<u8>,
    ) -> io::Result<()> {
        let notice = self.notice.filter(|_| self.state.is_moving());
        let (notice, saved) = (notice.ok_or_else(unexpected_switch)?, save());
        let (transport, undecoded) = transport.into_parts();
        let bare = transport.bare_socket().expect("it has a notice");
        let (socket, unseen) = bare.detach().await?;
        let (resumption, half_decoded) = transport.resumption(saved.into());
        drop(transport);
        let unread = [&half_decoded[..], &undecoded, &unseen].concat();
        notice.send(socket, self.state.info.pack(unread, resumption));
        Ok(())
    }
}

pub(crate) fn unexpected_switch() -> io::Error {
    io::Error::other("`switch_protocol` needs the pipeline to be run by `run_until_switch`")
}

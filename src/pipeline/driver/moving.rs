//! A pipeline that moves to the next process at a restart.
//!
//! To the driver a move is a switch of protocol, with no trailers. What comes out of it is sent on its way.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::transport::TransportIo;
use crate::bootstrap::MoveNotice;
use crate::event_loop::LatchWait;
use crate::net::{CloseReason, Peekable};
use crate::pipeline::state::life::LifeEvent;
use crate::pipeline::state::shared::PipelineState;

pin_project! {
    /// Runs the driver, and watches for the shutdown in its place, since a move goes before a close.
    pub(crate) struct UntilMoved<D> {
        #[pin]
        pub(crate) driver: D,
        pub(crate) state: Rc<PipelineState>,
        // `None` if the connection cannot move.
        pub(crate) notice: Option<Box<MoveNotice>>,
        pub(crate) shutdown: Option<LatchWait>,
        pub(crate) packs_half_frames: bool,
    }
}

/// A pipeline that has stopped for a move.
pub(crate) struct Departure<T> {
    transport: Peekable<T>,
    state: Rc<PipelineState>,
    notice: Box<MoveNotice>,
}

impl<T, D: Future<Output = io::Result<Option<Peekable<T>>>>> Future for UntilMoved<D> {
    type Output = io::Result<Option<Departure<T>>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (this, waker) = (self.project(), cx.waker());
        let state = &*this.state;
        let is_draining = (this.shutdown.as_mut()).is_some_and(|it| it.poll_set(waker).is_ready());
        let mut is_put_off = false;
        if let Some(notice) = this.notice
            && state.life().is_open()
            && notice.is_due(&state.info, waker, is_draining)
        {
            is_put_off =
                !*this.packs_half_frames && state.with_input(|input| input.decoder_holds_some());
            if !is_put_off {
                state.info.note_closing(CloseReason::Moved);
                state.note(LifeEvent::SwitchAsked);
            }
        }
        if is_draining {
            state.end_input(CloseReason::Shutdown);
        }
        let polled = this.driver.poll(cx);
        if is_put_off
            && state.life().is_open()
            && !state.with_input(|input| input.decoder_holds_some())
        {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(match (ready!(polled)?, this.notice.take()) {
            (None, _) => Ok(None),
            (Some(transport), Some(notice)) if state.is_moving() => Ok(Some(Departure {
                transport,
                state: state.clone(),
                notice,
            })),
            (Some(_), _) => Err(unexpected_switch()),
        })
    }
}

impl<T: TransportIo> Departure<T> {
    pub(crate) async fn send(self, saved: Vec<u8>) -> io::Result<()> {
        let (transport, undecoded) = self.transport.into_parts();
        let bare = transport
            .bare_socket()
            .expect("only such a connection gets a notice");
        let (socket, unseen) = bare.detach().await?;
        let (resumption, half_decoded) = transport.resumption(saved.into());
        drop(transport);
        let unread = [&half_decoded[..], &undecoded, &unseen].concat();
        self.notice
            .send(socket, self.state.info.pack(unread, resumption));
        Ok(())
    }
}

pub(crate) fn unexpected_switch() -> io::Error {
    io::Error::other("`switch_protocol` needs the pipeline to be run by `run_until_switch`")
}

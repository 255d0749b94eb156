//! What is wrapped around the user's service, its futures and its bodies, to follow each request to its end.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::http::Extensions;
use hyper::service::Service;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};

use super::note::RequestNote;
use super::service::sealed::Servable;
use super::state::{Http1Phase, HttpState};
use crate::panic::{self, Payload};

/// An empty map with room for seven. A new one has room for three, which axum fills by itself.
static PRESIZED: LazyLock<Extensions> = LazyLock::new(|| {
    let mut map = Extensions::new();
    map.insert(0u8);
    map.insert(0u16);
    map.insert(0u32);
    map.insert(0u64);
    map.clear();
    map
});

/// Tells each request of its channel, and the connection of each request and response.
pub(super) struct ConnectionService<S> {
    pub(super) service: S,
    pub(super) shared: Arc<HttpState>,
}

impl<S: Servable> Service<Request<Incoming>> for ConnectionService<S> {
    type Response = Response<ResponseBody<S::Body>>;
    type Error = S::Error;
    type Future = Responding<S::Future>;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let (shared, version) = (&*self.shared, request.version());
        shared.has_new_request.set(true);
        shared.has_served.set(true);
        let extensions = request.extensions_mut();
        if version < Version::HTTP_2 {
            shared.enter(Http1Phase::Responding);
            let offers_upgrade = extensions.get::<OnUpgrade>().is_some();
            shared.may_upgrade.set(offers_upgrade);
        }
        if shared.settings.channel_info {
            if extensions.is_empty() {
                *extensions = PRESIZED.clone();
            }
            extensions.insert(shared.info.clone());
            #[cfg(feature = "axum")]
            if let Some(peer) = shared.info.peer_addr() {
                extensions.insert(axum::extract::ConnectInfo(peer));
            }
        }
        let exchange = Exchange {
            shared: self.shared.clone(),
            note: RequestNote::of(&request),
            version,
            is_connect: request.method() == Method::CONNECT,
        };
        // hyper calls this in the task of the whole connection. A panic is put off to the stream's own.
        let mut future = None;
        let respond = || future = Some(self.service.respond(request));
        Responding {
            panic: panic::catch(|| exchange.note.during(respond)).err(),
            exchange: Some(exchange),
            future,
        }
    }
}

/// One request, from its head until hyper has all of its response.
struct Exchange {
    shared: Arc<HttpState>,
    note: RequestNote,
    version: Version,
    is_connect: bool,
}

impl Exchange {
    /// Notes an HTTP/2 stream that may fall silent, and has an HTTP/1 response say if it is the last.
    #[inline]
    fn amend(&self, response: &mut Response<impl Body>) {
        let (status, headers) = (response.status(), response.headers());
        let is_tunnel =
            status == StatusCode::SWITCHING_PROTOCOLS || self.is_connect && status.is_success();
        if self.version == Version::HTTP_2 {
            let is_grpc = |kind: &HeaderValue| kind.as_bytes().starts_with(b"application/grpc");
            if is_tunnel || headers.get(CONTENT_TYPE).is_some_and(is_grpc) {
                self.shared.has_quiet_streams.set(true);
            }
            return;
        }
        // To an HTTP/1.0 client that asks for it, hyper would promise to keep these connections alive.
        let is_old = self.version == Version::HTTP_10;
        let ends_old = is_old && {
            let options = headers.get_all(CONNECTION).iter();
            let mut options = options.flat_map(|list| list.as_bytes().split(|byte| *byte == b','));
            let has_length = headers.contains_key(CONTENT_LENGTH)
                || response.body().size_hint().exact().is_some();
            !has_length || options.any(|option| option.trim_ascii().eq_ignore_ascii_case(b"close"))
        };
        if (ends_old || self.shared.is_last.get()) && !is_tunnel {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
            if is_old {
                *response.version_mut() = Version::HTTP_10;
            }
        }
    }
}

impl Drop for Exchange {
    #[inline]
    fn drop(&mut self) {
        if self.version < Version::HTTP_2 && self.shared.is_polling() {
            self.shared.enter(Http1Phase::Responded);
        }
    }
}

pin_project_lite::pin_project! {
    pub(super) struct Responding<F> {
        #[pin]
        future: Option<F>,
        panic: Option<Payload>,
        // It moves on to the response's body.
        exchange: Option<Exchange>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B: Body, E> Future for Responding<F> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        const ONCE: &str = "hyper polls no future after its end";
        let this = self.project();
        let Some(future) = this.future.as_pin_mut() else {
            resume_unwind(this.panic.take().expect(ONCE));
        };
        let note = &mut this.exchange.as_mut().expect(ONCE).note;
        let mut response = ready!(note.poll(|| future.poll(cx)))?;
        let exchange = this.exchange.take().expect(ONCE);
        exchange.amend(&mut response);
        Poll::Ready(Ok(response.map(|body| ResponseBody { body, exchange })))
    }
}

pin_project_lite::pin_project! {
    pub(super) struct ResponseBody<B> {
        #[pin]
        body: B,
        exchange: Exchange,
    }
}

impl<B: Body> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let note = &mut this.exchange.note;
        let polled = note.poll(|| this.body.as_mut().poll_frame(cx));
        // Before its next part, a body may wait for the client.
        if matches!(polled, Poll::Ready(Some(_))) && !this.body.is_end_stream() {
            note.show();
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

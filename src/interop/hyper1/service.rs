//! The services that can be served, and what is wrapped around them.

use std::cell::RefCell;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker, ready};

use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::http::Extensions;
use hyper::service::Service;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};

use super::note::RequestNote;
use super::transport::{Http1Phase, HttpState};
use crate::io_error::BoxError;
use crate::panic::{self, Payload};

/// A hyper service, or a tower service that is `Clone`, from `Request<Incoming>` to a `Response`.
///
/// Neither it, its futures nor its bodies need be `Send`. `Kind` tells the two families apart and
/// is inferred. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be served over HTTP",
    note = "it must be a hyper service, or a tower service that is `Clone`, from `Request<Incoming>` to a `Response`",
    note = "its error, and its body's, must convert to `Box<dyn Error + Send + Sync>`",
    note = "pass an axum `Router` itself, with no `into_make_service`; the `axum` feature gives it `ConnectInfo`"
)]
pub trait HttpService<Kind>: sealed::IntoHyper<Kind> {}

impl<S: sealed::IntoHyper<Kind>, Kind> HttpService<Kind> for S {}

pub(super) mod sealed {
    use super::*;

    #[derive(Debug)]
    pub enum Hyper {}

    #[derive(Debug)]
    pub enum Tower {}

    pub trait IntoHyper<Kind> {
        type Service: Servable;

        fn into_hyper(self) -> Self::Service;
    }

    /// A hyper service with all the bounds that serving needs, under one name.
    pub trait Servable {
        type Body: Body<Error: Into<BoxError>> + 'static;
        type Error: Into<BoxError> + 'static;
        type Future: Future<Output = Result<Response<Self::Body>, Self::Error>> + 'static;

        fn respond(&self, request: Request<Incoming>) -> Self::Future;
    }

    impl<S, B> Servable for S
    where
        S: Service<Request<Incoming>, Response = Response<B>, Future: 'static>,
        S::Error: Into<BoxError> + 'static,
        B: Body<Error: Into<BoxError>> + 'static,
    {
        type Body = B;
        type Error = S::Error;
        type Future = S::Future;

        #[inline]
        fn respond(&self, request: Request<Incoming>) -> S::Future {
            self.call(request)
        }
    }

    impl<S: Servable> IntoHyper<Hyper> for S {
        type Service = S;

        fn into_hyper(self) -> S {
            self
        }
    }

    impl<S> IntoHyper<Tower> for S
    where
        S: tower_service::Service<Request<Incoming>>,
        TowerService<S>: Servable,
    {
        type Service = TowerService<S>;

        fn into_hyper(self) -> Self::Service {
            TowerService(RefCell::new(self))
        }
    }

    /// A tower service as a hyper one. It is cloned only for a request that finds it not ready.
    #[derive(Debug)]
    pub struct TowerService<S>(RefCell<S>);

    impl<R, S: tower_service::Service<R> + Clone> Service<R> for TowerService<S> {
        type Response = S::Response;
        type Error = S::Error;
        type Future = TowerFuture<S, R>;

        #[inline]
        fn call(&self, request: R) -> Self::Future {
            let mut service = self.0.borrow_mut();
            match service.poll_ready(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(())) => TowerFuture::Called {
                    future: service.call(request),
                },
                // This one may have a place in a queue, which must not stay with the connection.
                polled => {
                    let clone = service.clone();
                    let error = match polled {
                        Poll::Ready(result) => result.err(),
                        Poll::Pending => None,
                    };
                    let waiting = Some(Box::new((
                        std::mem::replace(&mut *service, clone),
                        request,
                        error,
                    )));
                    TowerFuture::Waiting { waiting }
                }
            }
        }
    }

    pin_project_lite::pin_project! {
        #[project = TowerFutureFields]
        pub enum TowerFuture<S: tower_service::Service<R>, R> {
            Called { #[pin] future: S::Future },
            Waiting { waiting: Option<Box<(S, R, Option<S::Error>)>> },
        }
    }

    impl<S: tower_service::Service<R>, R> Future for TowerFuture<S, R> {
        type Output = Result<S::Response, S::Error>;

        #[inline]
        fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
            loop {
                let waiting = match self.as_mut().project() {
                    TowerFutureFields::Called { future } => return future.poll(cx),
                    TowerFutureFields::Waiting { waiting } => waiting,
                };
                let (service, _, error) = &mut **waiting.as_mut().expect("it has not been called");
                ready!(
                    error
                        .take()
                        .map_or_else(|| service.poll_ready(cx), |error| Poll::Ready(Err(error)))
                )?;
                let (mut service, request, _) = *waiting.take().expect("it has not been called");
                self.set(Self::Called {
                    future: service.call(request),
                });
            }
        }
    }
}

use sealed::Servable;

/// An empty map with room for seven. A new one has room for three, which axum fills by itself.
static ROOMY: LazyLock<Extensions> = LazyLock::new(|| {
    let mut map = Extensions::new();
    let _ = (
        map.insert(0u8),
        map.insert(0u16),
        map.insert(0u32),
        map.insert(0u64),
    );
    map.clear();
    map
});

/// Tells each request of its channel, and the connection of each request and response.
pub(super) struct ConnectionService<S> {
    service: S,
    shared: Arc<HttpState>,
}

impl<S> ConnectionService<S> {
    pub(super) fn new(service: S, shared: Arc<HttpState>) -> Self {
        Self { service, shared }
    }
}

impl<S: Servable> Service<Request<Incoming>> for ConnectionService<S> {
    type Response = Response<ResponseBody<S::Body>>;
    type Error = S::Error;
    type Future = Responding<S::Future>;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let (shared, version) = (&*self.shared, request.version());
        shared.has_moved.set(true);
        shared.has_served.set(true);
        if version < Version::HTTP_2 {
            shared.enter(Http1Phase::Responding);
            shared
                .may_upgrade
                .set(request.extensions().get::<OnUpgrade>().is_some());
        }
        if shared.settings.channel_info {
            if request.extensions().is_empty() {
                *request.extensions_mut() = ROOMY.clone();
            }
            request.extensions_mut().insert(shared.info.clone());
            #[cfg(feature = "axum")]
            if let Some(peer) = shared.info.peer_addr() {
                request
                    .extensions_mut()
                    .insert(axum::extract::ConnectInfo(peer));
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
        let mut response = ready!(
            this.exchange
                .as_mut()
                .expect(ONCE)
                .note
                .poll(|| future.poll(cx))
        )?;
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
        let polled = this
            .exchange
            .note
            .poll(|| this.body.as_mut().poll_frame(cx));
        // Before its next part, a body may wait for the client.
        if matches!(polled, Poll::Ready(Some(_))) && !this.body.is_end_stream() {
            this.exchange.note.show();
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

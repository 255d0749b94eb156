//! The services that can be served, and what is wrapped around them.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::Service;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::service::TowerToHyperService;

use super::activity::Activity;
use super::note::RequestNote;
use crate::io_error::BoxError;
use crate::net::ChannelInfo;

/// A hyper service, or a tower service that is `Clone`, from `Request<Incoming>` to a `Response`.
///
/// Neither it, its futures nor its bodies need be `Send`. `Kind` tells the two families apart and
/// is inferred. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be served over HTTP",
    note = "it must be a hyper service, or a tower service that is `Clone`, from `Request<Incoming>` to a `Response`",
    note = "its error, and its body's, must convert to `Box<dyn Error + Send + Sync>`",
    note = "pass an axum `Router` itself, with no `into_make_service`; for `ConnectInfo`, wrap it: `Extension(ConnectInfo(peer)).layer(router)`"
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
        TowerToHyperService<S>: Servable,
    {
        type Service = TowerToHyperService<S>;

        fn into_hyper(self) -> Self::Service {
            TowerToHyperService::new(self)
        }
    }
}

use sealed::Servable;

/// Tells each request of its channel, and an HTTP/1 connection of each request.
pub(super) struct ConnectionService<S> {
    pub(super) service: S,
    pub(super) info: Option<ChannelInfo>,
    /// None for HTTP/2, whose requests show in its frames.
    pub(super) activity: Option<Arc<Activity>>,
}

impl<S: Servable> Service<Request<Incoming>> for ConnectionService<S> {
    type Response = Response<ResponseBody<S::Body>>;
    type Error = S::Error;
    type Future = Responding<S::Future>;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let mut is_last = false;
        if let Some(activity) = &self.activity {
            is_last = activity.is_aged() && request.method() != Method::CONNECT;
            activity.note_request();
            activity.set_in_exchange(true);
            if let Some(mut stalls) = activity.stalls() {
                stalls.begin_http1_body(request.body().size_hint().exact());
            }
            if request.extensions().get::<OnUpgrade>().is_some() {
                activity.note_upgrade_offer();
            }
        }
        if let Some(info) = &self.info {
            request.extensions_mut().insert(info.clone());
        }
        let note = RequestNote::of(&request);
        Responding {
            future: note.during(|| self.service.respond(request)),
            note: Some(note),
            is_last,
        }
    }
}

pin_project_lite::pin_project! {
    pub(super) struct Responding<F> {
        #[pin]
        future: F,
        // It moves on to the response's body.
        note: Option<RequestNote>,
        // Whether an HTTP/1 connection is to close behind this response.
        is_last: bool,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for Responding<F> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        const ONCE: &str = "hyper polls no future after its end";
        let this = self.project();
        let mut response = ready!((this.note.as_mut().expect(ONCE)).poll(|| this.future.poll(cx)))?;
        if *this.is_last && response.status() != StatusCode::SWITCHING_PROTOCOLS {
            (response.headers_mut()).insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let note = this.note.take().expect(ONCE);
        Poll::Ready(Ok(response.map(|body| ResponseBody { body, note })))
    }
}

pin_project_lite::pin_project! {
    pub(super) struct ResponseBody<B> {
        #[pin]
        body: B,
        note: RequestNote,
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
        let polled = this.note.poll(|| this.body.as_mut().poll_frame(cx));
        // Before its next part, a body may wait for the client.
        if matches!(polled, Poll::Ready(Some(_))) && !this.body.is_end_stream() {
            this.note.show();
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

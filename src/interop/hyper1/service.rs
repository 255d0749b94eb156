//! The services that can be served, and what is wrapped around them for each version of HTTP.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper::{Method, Request, Response};
use hyper_util::service::TowerToHyperService;
use pin_project_lite::pin_project;

use super::BoxError;
use super::activity::{Activity, Held, Hold};
use crate::net::ChannelInfo;

/// A hyper service, or a tower service that is `Clone`, from `Request<Incoming>` to a `Response`.
///
/// Neither it, its futures nor its bodies need be `Send`. `Kind` tells the two families apart and
/// is inferred. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be served over HTTP",
    note = "it must be a hyper service, or a tower service that is `Clone`, from `Request<Incoming>` to a `Response`",
    note = "its error, and its body's, must convert to `Box<dyn Error + Send + Sync>`"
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

/// Tells each request of its channel, and the connection of each request.
pub(super) struct Informed<S> {
    pub(super) service: S,
    pub(super) info: Option<ChannelInfo>,
    pub(super) activity: Arc<Activity>,
}

impl<S: Servable> Service<Request<Incoming>> for Informed<S> {
    type Response = Response<S::Body>;
    type Error = S::Error;
    type Future = S::Future;

    #[inline]
    fn call(&self, mut request: Request<Incoming>) -> S::Future {
        self.activity.note_request();
        if let Some(info) = &self.info {
            request.extensions_mut().insert(info.clone());
        }
        self.service.respond(request)
    }
}

/// Also keeps the connection busy from each request to the last byte of its response.
pub(super) struct Tracked<S>(pub(super) Informed<S>);

impl<S: Servable> Service<Request<Incoming>> for Tracked<S> {
    type Response = Response<Held<S::Body>>;
    type Error = S::Error;
    type Future = Responding<S::Future>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        Responding {
            hold: self.0.activity.hold(),
            is_connect: request.method() == Method::CONNECT,
            response: self.0.call(request),
        }
    }
}

pin_project! {
    pub(super) struct Responding<F> {
        #[pin]
        response: F,
        hold: Hold,
        is_connect: bool,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for Responding<F> {
    type Output = Result<Response<Held<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let response = ready!(this.response.poll(cx))?;
        // The stream becomes a tunnel, whose end hyper does not show.
        if *this.is_connect && response.status().is_success() {
            this.hold.keep_forever();
        }
        Poll::Ready(Ok(response.map(|body| this.hold.over(body))))
    }
}

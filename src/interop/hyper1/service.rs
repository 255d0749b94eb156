//! The services that can be served: hyper's, and tower's through an adapter.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper::{Request, Response};

use crate::io_error::BoxError;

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
                // The request takes the service that was asked, with any place that it has got in a queue.
                polled => {
                    let clone = service.clone();
                    let asked = std::mem::replace(&mut *service, clone);
                    let waiting = Some(Box::new((asked, request, polled)));
                    TowerFuture::Waiting { waiting }
                }
            }
        }
    }

    pin_project_lite::pin_project! {
        #[project = TowerFutureFields]
        pub enum TowerFuture<S: tower_service::Service<R>, R> {
            Called { #[pin] future: S::Future },
            Waiting { waiting: Option<Box<(S, R, Poll<Result<(), S::Error>>)>> },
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
                let (service, _, polled) = &mut **waiting.as_mut().expect("it has not been called");
                if std::mem::replace(polled, Poll::Pending)?.is_pending() {
                    ready!(service.poll_ready(cx))?;
                }
                let (mut service, request, _) = *waiting.take().expect("it has not been called");
                self.set(Self::Called {
                    future: service.call(request),
                });
            }
        }
    }
}

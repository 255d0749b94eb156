//! A tower layer that runs a service on another group.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_service::Service;

use crate::group::{EventLoopGroup, OffloadTarget};
use crate::task::AbortOnDropHandle;

/// Runs the routes that it wraps on another group, so that one which computes or blocks does not hold
/// up the other connections of its loop.
///
/// Each request goes to the group's loop that has the fewest, and is dropped there if its client leaves.
/// The request's body can be read there. The response's body is polled on the connection's loop, and
/// the workers' [`LoopLocal`](crate::LoopLocal)s are out of reach. A route that uses tokio's crates needs a
/// group that was built `with_tokio`.
///
/// ```
/// use axum::{Router, routing::get};
/// use loopgroup::{EventLoopGroup, interop::hyper1::OffloadLayer};
///
/// # async fn resize_image() {}
/// let heavy = EventLoopGroup::builder().name("heavy").size(2).build()?;
/// let app: Router = Router::new()
///     .route("/", get(async || "Hello, World!"))
///     .route("/thumbnail", get(resize_image).layer(OffloadLayer::new(&heavy)));
/// # std::io::Result::Ok(())
/// ```
///
/// The layer keeps the group alive. A drain waits for the requests, so the group needs none of its own.
///
/// # Panics
///
/// A response's future panics if the service does, or if the group has stopped: an axum route has no
/// error to return. That ends one HTTP/1 connection or one HTTP/2 stream.
#[derive(Clone, Debug)]
pub struct OffloadLayer(OffloadTarget);

impl OffloadLayer {
    /// A layer that sends its requests to `group`.
    #[track_caller]
    pub fn new(group: &EventLoopGroup) -> Self {
        Self(OffloadTarget::new(group))
    }
}

impl<S> Layer<S> for OffloadLayer {
    type Service = Offload<S>;

    fn layer(&self, service: S) -> Offload<S> {
        let target = self.0.clone();
        Offload { service, target }
    }
}

/// The service of an [`OffloadLayer`].
#[derive(Clone, Debug)]
pub struct Offload<S> {
    service: S,
    target: OffloadTarget,
}

impl<S, R> Service<R> for Offload<S>
where
    S: Service<R, Response: Send, Error: Send> + Clone + Send + 'static,
    R: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Offloaded<Result<S::Response, S::Error>>;

    /// Each request waits for its own clone of the service, on the other loop.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        let mut service = self.service.clone();
        Offloaded(self.target.start(async move || {
            poll_fn(|cx| service.poll_ready(cx)).await?;
            service.call(request).await
        }))
    }
}

/// The future of an [`Offload`].
#[derive(Debug)]
#[must_use = "dropping it drops the request"]
pub struct Offloaded<T>(AbortOnDropHandle<T>);

impl<T> Future for Offloaded<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(cx).map(|joined| {
            joined.unwrap_or_else(|error| match error.try_into_panic() {
                Ok(payload) => resume_unwind(payload),
                Err(error) => panic!("an offloaded request got no response: {error}"),
            })
        })
    }
}

//! The request in hand, as dumps and stalls name it.

use std::fmt;
use std::task::Poll;

use hyper::http::uri::PathAndQuery;
use hyper::{Method, Request};

use crate::event_loop::local;
use crate::event_loop::task::TaskNote;

const LONGEST_PATH: usize = 200;

/// Most requests are answered within one poll, where only a watchdog could come upon them. So without
/// one, the task gets its note only when it has to wait.
pub(super) struct RequestNote {
    line: RequestLine,
    shown: Option<TaskNote>,
    is_watched: bool,
}

#[derive(Clone)]
struct RequestLine(Method, Option<PathAndQuery>);

impl RequestNote {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        let target = request.uri().path_and_query().cloned();
        Self {
            line: RequestLine(request.method().clone(), target),
            shown: None,
            is_watched: local::with(|it| it.shared().poll_tracker.is_some()) == Some(true),
        }
    }

    /// For a call in a task other than the one that goes on with the request.
    #[inline]
    pub(super) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let _shown = self.is_watched.then(|| TaskNote::add(self.line.clone()));
        call()
    }

    #[inline]
    pub(super) fn poll<T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        if self.is_watched {
            self.show();
        }
        let polled = poll();
        if polled.is_pending() {
            self.show();
        }
        polled
    }

    pub(super) fn show(&mut self) {
        if self.shown.is_none() {
            self.shown = TaskNote::add(self.line.clone());
        }
    }
}

/// A query may hold secrets, and a path is a peer's text.
impl fmt::Display for RequestLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.1.as_ref().map_or("", PathAndQuery::path);
        let line = [self.0.as_str(), " ", path]
            .into_iter()
            .flat_map(str::chars);
        let mut shown = line.take(LONGEST_PATH).flat_map(char::escape_default);
        shown.try_for_each(|part| write!(f, "{part}"))
    }
}

//! Keeps a panic in user code from reaching the loop. A log subscriber is user code too.

use std::any::Any;
use std::cell::Cell;
use std::fmt::Display;
use std::future::poll_fn;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};

/// `tracing::$level!`, which survives a subscriber that panics. The crate logs in no other way.
macro_rules! log {
    ($level:ident, $($event:tt)+) => {
        if !$crate::panic::IS_MUTED.get()
            && let Err(payload) = $crate::panic::catch(|| tracing::$level!($($event)+))
        {
            $crate::panic::discard(payload);
        }
    };
}

pub(crate) type Payload = Box<dyn Any + Send>;

/// Takes the culprit and the message of a panic.
type PanicObserver = fn(&dyn Display, &str);

thread_local! {
    /// Hears of every panic that is caught on this thread. A back end may set it.
    pub(crate) static OBSERVER: Cell<Option<PanicObserver>> = const { Cell::new(None) };
    /// Silences the log and the observer on a thread that a back end unwinds on purpose.
    pub(crate) static IS_MUTED: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Payload> {
    // Whatever the code was working on is dropped or left alone afterwards, as with a thread.
    catch_unwind(AssertUnwindSafe(code))
}

/// Polls the future in `slot`. If the poll panics, the future is dropped while the thread still
/// unwinds, so that its guards see `thread::panicking()`, and `slot` is left empty.
///
/// A future that is ready stays in `slot`.
#[inline]
pub(crate) fn poll_or_unwind<F: Future>(
    slot: Pin<&mut Option<F>>,
    cx: &mut Context<'_>,
) -> Poll<Result<F::Output, Payload>> {
    let poll = |slot: &mut Pin<&mut Option<F>>| {
        let future = slot.as_mut().as_pin_mut();
        future
            .expect("a future is not polled after its panic")
            .poll(cx)
    };
    match catch(|| drop_on_unwind(slot, poll, |slot| slot.set(None))) {
        Ok(polled) => polled.map(Ok),
        Err(payload) => Poll::Ready(Err(payload)),
    }
}

/// Awaits `future`, and passes its panic on. A plain `.await` would abort the process if the
/// future's destructor then panicked too.
pub(crate) async fn unwind_safely<F: Future>(future: F) -> F::Output {
    let mut slot = pin!(Some(future));
    let outcome = poll_fn(|cx| poll_or_unwind(slot.as_mut(), cx)).await;
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

/// Runs `code`. If that panics, `drop_state` runs during the unwinding. A panic of `drop_state` is
/// only logged, where Rust would abort the process for it, and the first panic goes on.
#[inline]
pub(crate) fn drop_on_unwind<S, T>(
    state: S,
    code: impl FnOnce(&mut S) -> T,
    drop_state: impl FnMut(&mut S),
) -> T {
    struct Guard<S, D: FnMut(&mut S)>(S, D);

    impl<S, D: FnMut(&mut S)> Drop for Guard<S, D> {
        fn drop(&mut self) {
            contain("a destructor, during an earlier panic,", || {
                (self.1)(&mut self.0)
            });
        }
    }

    const { assert!(!std::mem::needs_drop::<S>(), "the state is only borrowed") };
    let mut guard = Guard(state, drop_state);
    let output = code(&mut guard.0);
    std::mem::forget(guard);
    output
}

/// Runs code whose panic nobody waits to hear of.
#[inline]
pub(crate) fn contain(culprit: impl Display, code: impl FnOnce()) {
    if let Err(payload) = catch(code) {
        dismiss(&culprit, payload);
    }
}

/// Runs code that may fail, and turns its panic into one more way to fail.
pub(crate) fn to_error<T>(culprit: &str, code: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch(code).unwrap_or_else(|payload| {
        count(&culprit, &payload);
        let error = io::Error::other(format!("{culprit} panicked: {}", message(&payload)));
        discard(payload);
        Err(error)
    })
}

/// Wakes a waker that may panic, as any executor's may be handed to a channel or a timer.
#[inline]
pub(crate) fn wake(waker: Waker) {
    contain("a waker", || waker.wake());
}

/// Reports a panic that has been caught, and drops it.
#[cold]
pub(crate) fn dismiss(culprit: &dyn Display, payload: Payload) {
    report(culprit, &payload);
    discard(payload);
}

/// Logs and counts a panic.
#[cold]
pub(crate) fn report(culprit: &dyn Display, payload: &Payload) {
    count(culprit, payload);
    log!(error, "{culprit} panicked: {}", message(payload));
}

/// Drops a payload. Its destructor may panic, and so may the destructor of that panic's payload.
#[cold]
pub(crate) fn discard(payload: Payload) {
    if let Err(second) = catch(|| drop(payload))
        && !(second.is::<&str>() || second.is::<String>())
    {
        std::mem::forget(second);
    }
}

pub(crate) fn message(payload: &Payload) -> &str {
    let text = payload.downcast_ref::<&str>().copied();
    text.or_else(|| payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("(no message)")
}

/// Has this thread's panics counted in `counter` from now on. Returns the counter in use before.
pub(crate) fn count_in(counter: Option<Arc<AtomicU64>>) -> Option<Arc<AtomicU64>> {
    thread_local! {
        /// Has no destructor, so that it still works in the destructors of other thread-locals.
        static COUNTER: Cell<ManuallyDrop<Option<Arc<AtomicU64>>>> = const { Cell::new(ManuallyDrop::new(None)) };
    }
    ManuallyDrop::into_inner(COUNTER.replace(ManuallyDrop::new(counter)))
}

fn count(culprit: &dyn Display, payload: &Payload) {
    tell_observer(culprit, payload);
    if let Some(counter) = count_in(None) {
        counter.fetch_add(1, Ordering::Relaxed);
        count_in(Some(counter));
    }
}

pub(crate) fn tell_observer(culprit: &dyn Display, payload: &Payload) {
    if let Some(observer) = OBSERVER.get().filter(|_| !IS_MUTED.get()) {
        observer(culprit, message(payload));
    }
}

/// A value whose destructor may panic without harm.
///
/// async-task aborts the process if a destructor panics, and so does Rust if a second field's does.
#[derive(Clone)]
pub(crate) struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    #[inline]
    pub(crate) fn into_inner(mut self) -> T {
        let value = self.0.take().expect("only this call and the drop empty it");
        std::mem::forget(self); // Empty, so this only saves the call of its destructor.
        value
    }
}

impl<T> Deref for Contained<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0
            .as_ref()
            .expect("only `into_inner` and the drop empty it")
    }
}

impl<T> Drop for Contained<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            contain("the destructor of an unread output or other value", || {
                drop(value)
            });
        }
    }
}

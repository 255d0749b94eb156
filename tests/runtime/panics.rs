//! A panic ends its own task, and nothing else. A mistake here aborts, so most tests are isolated.

use std::future::poll_fn;
use std::panic::panic_any;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use loopgroup::{task, time};

use crate::fixtures::*;
use crate::support::{isolated, run};

fn bomb() -> impl Send {
    on_drop(|| panic!("in a destructor"))
}

#[test]
fn a_panic_is_returned_logged_and_counted() {
    isolated(&[], || {
        let (log, group) = (capture_log(), group(1));
        let named = task::Builder::new().name("parser");
        let error = run(named.spawn(&group.next(), async { panic!("bad {}", 7) })).unwrap_err();
        assert!(error.is_panic() && !error.is_cancelled());
        assert_eq!(error.to_string(), "the task panicked: bad 7");
        assert_says(
            &log.entries()[0],
            &format!("\"parser\" spawned at {}", file!()),
        );
        assert_says(&log.entries()[0], "panicked: bad 7");

        group.execute(|| panic!("executed")).unwrap();
        run(group.submit(|| current().dispatch(|| panic!("dispatched")).unwrap())).unwrap();
        assert_eq!((log.entries().len(), group.metrics().panics), (3, 3));
    });
}

#[test]
fn the_payload_of_a_panic_comes_back() {
    let error = run(group(1).spawn_with(async || panic_any(7u8))).unwrap_err();
    assert_eq!(error.try_into_panic().unwrap().downcast_ref(), Some(&7u8));
}

#[test]
fn a_future_may_panic_when_dropped_however_it_ends() {
    isolated(&[], || {
        let group = group(1);
        let kept = bomb();
        let finished = group.spawn(poll_fn(move |_| {
            let _kept = &kept;
            Poll::Ready(7)
        }));
        assert_eq!(run(finished).unwrap(), 7);

        let aborted = group.spawn(hold(bomb()));
        let cut = group.spawn_with(async || hold(bomb()).await);
        settle(&group.next());
        aborted.abort();
        assert!(run(aborted).unwrap_err().is_cancelled());
        terminate(&group);
        assert!(run(cut).unwrap_err().is_cancelled());
        assert_eq!(group.metrics().panics, 3);

        let refused = run(group.spawn(hold(bomb()))).unwrap_err();
        assert!(refused.rejection().is_some());
    });
}

#[test]
fn an_unread_output_or_payload_may_panic_when_dropped() {
    isolated(&[], || {
        let (log, group) = (capture_log(), group(1));
        let release = block(&group.next());
        drop(group.submit(bomb));
        drop(group.submit(|| panic_any(bomb())));
        let dropped_after_the_end = group.submit(bomb);
        drop(release);
        settle(&group.next());
        drop(dropped_after_the_end);
        assert!(run(group.shutdown_gracefully()).is_clean());
        let entries = log.entries().into_iter();
        assert_eq!(entries.filter(|entry| entry.contains("unread")).count(), 3);
    });
}

#[test]
fn a_foreign_waker_may_panic() {
    struct Faulty;

    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }

    paused(async {
        let (mut sleep, waker) = (time::sleep(ms(1)), Waker::from(Arc::new(Faulty)));
        let polled = Pin::new(&mut sleep).poll(&mut Context::from_waker(&waker));
        assert!(polled.is_pending());
        time::sleep(ms(2)).await;
        assert_eq!(current().metrics().panics, 1);
    });
}

//! A loop that shares its thread with tokio.
//!
//! The loop's turns are the future that a current-thread runtime blocks on. Wherever that future
//! awaits, tokio runs its own tasks and waits in its reactor, which also watches the loop's selector.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::task::coop::{has_budget_remaining, poll_proceed};
use tokio::task::yield_now;

use super::budget::{ForeignTasks, PER_POLL, SavedBudget};
use super::cancel::Runnable;
use super::driver::{Driver, RunQueue};
use super::local::Local;
use crate::sys::{self, TokioWatch, Wait};

/// Older versions of tokio may not ask their reactor while their tasks and the loop keep waking each
/// other. A yield makes them ask, so one follows this many sleeps that no event has ended.
const SLEEPS_PER_YIELD: u32 = 32;

pub(super) async fn run_until(
    driver: &mut Driver,
    done: impl Fn() -> bool,
    mut poll: impl FnMut(Runnable),
) -> io::Result<()> {
    let local = driver.local.clone();
    let watch = TokioWatch::new(&driver.selector)?;
    let mut cut_short = 0;
    while !done() {
        let wait = driver.fall_asleep(driver.max_wait());
        let timeout = driver.selector.prepare_wait(wait);
        if timeout == Some(Duration::ZERO) {
            local.shared().inbox.mark_awake();
            lend_thread(&local, yield_now()).await;
        } else {
            let by_events = lend_thread(&local, sleep(&local, &watch, timeout)).await;
            driver.wake_up();
            cut_short = if by_events? { 0 } else { cut_short + 1 };
            if cut_short % SLEEPS_PER_YIELD == SLEEPS_PER_YIELD - 1 {
                lend_thread(&local, yield_now()).await;
            }
        }
        driver.wait(Wait::No)?;
        turn(driver, &local, &mut poll).await;
    }
    Ok(())
}

/// tokio gives this whole future one budget, and refuses its operations once that is spent. So a
/// queue is served only while some is left, and each queue starts with some.
async fn turn(driver: &mut Driver, local: &Rc<Local>, poll: &mut impl FnMut(Runnable)) {
    let started = driver.begin_turn();
    let mut polls = [0; 3];
    for queue in [RunQueue::Events, RunQueue::Inbox, RunQueue::Tasks] {
        if !has_budget_remaining() {
            lend_thread(local, yield_now()).await;
            driver.now = sys::now();
        }
        polls[queue as usize] = driver.serve(queue, poll, has_budget_remaining);
    }
    if !driver.end_turn(started, polls) {
        driver.skip_idle_time();
    }
}

/// Returns whether the selector has events. The sleep also ends at the timeout, and when one of
/// tokio's tasks rouses the loop.
async fn sleep(local: &Local, watch: &TokioWatch, timeout: Option<Duration>) -> io::Result<bool> {
    let mut timeout = pin!(async {
        match timeout {
            Some(timeout) => tokio::time::sleep(timeout).await,
            None => pending().await,
        }
    });
    let sleeper = &local.sleeper;
    sleeper.begin(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    let woken = poll_fn(|cx| match watch.poll_events(cx) {
        Poll::Ready(events) => Poll::Ready(events.map(|()| true)),
        Poll::Pending if !sleeper.is_asleep() => Poll::Ready(Ok(false)),
        Poll::Pending => timeout.as_mut().poll(cx).map(|()| Ok(false)),
    });
    let woken = woken.await;
    sleeper.end();
    woken
}

/// Leaves the thread to tokio's tasks until `future` resolves.
async fn lend_thread<T>(local: &Local, future: impl Future<Output = T>) -> T {
    let shared = local.shared();
    let tracked = (shared.poll_tracker.as_ref()).zip(shared.config.tokio_task.as_ref());
    let _budget = SavedBudget::refilled_by(ForeignTasks {
        refill: charge_tokio_task,
        is_of_a_group: !local.is_standalone.get(),
    });
    shared.busy.set(sys::now());
    tracked.inspect(|(tracker, tokio_task)| tracker.begin(tokio_task, 0));
    let output = future.await;
    tracked.inspect(|(tracker, _)| tracker.end());
    output
}

/// Pays for a budget of ours out of the running task's budget with tokio. A task of tokio's then
/// yields even if it uses nothing but our channels.
fn charge_tokio_task(waker: &Waker) -> Poll<()> {
    for _ in 0..PER_POLL {
        ready!(poll_proceed(&mut Context::from_waker(waker))).made_progress();
    }
    Poll::Ready(())
}

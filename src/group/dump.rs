//! A list of every live task.

use std::fmt;
use std::time::Duration;

use super::loops::Loops;
use crate::drain::{LoopReport, Workload};
use crate::event_loop::{EventLoop, State, TaskInfo, clock};
use crate::task::{NewTask, yield_now};
use crate::time;

/// How long a loop has to answer, in a group with no stall threshold.
const PATIENCE: Duration = Duration::from_secs(1);

/// Every live task of a group, loop by loop. Made by [`EventLoopGroup::dump`](crate::EventLoopGroup::dump).
#[derive(Clone, Debug)]
pub struct TaskDump {
    group: String,
    loops: Vec<LoopReport>,
}

impl TaskDump {
    /// One entry for each of the group's loops, in order.
    pub fn loops(&self) -> &[LoopReport] {
        &self.loops
    }
}

impl fmt::Display for TaskDump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tasks of {}:", self.group)?;
        self.loops
            .iter()
            .try_for_each(|report| write!(f, "\n{report}"))
    }
}

pub(super) async fn dump(group: &Loops) -> TaskDump {
    let deadline = clock::after(
        time::now(),
        group.config.stall_threshold.unwrap_or(PATIENCE),
    );
    // A task is listed once it has been polled. When a task that went to the back of a loop's
    // queue has ended, that is true of all that were spawned before.
    let info = TaskInfo::here().named("task dump").in_background();
    let loops = group.loops();
    let polls_before: Vec<_> = loops.iter().map(latest_poll).collect();
    let roll_calls: Vec<_> = loops
        .iter()
        .map(|event_loop| {
            event_loop
                .has_started()
                .then(|| NewTask::runtime(info.clone()).spawn(event_loop, yield_now()))
        })
        .collect();

    let mut reports = Vec::new();
    for ((event_loop, roll_call), before) in loops.iter().zip(roll_calls).zip(polls_before) {
        let answered = match roll_call {
            Some(roll_call) => time::timeout_at(deadline, roll_call)
                .await
                .is_ok_and(|ended| ended.is_ok()),
            None => true,
        };
        let mut listed = event_loop.shared.tasks.listed();
        listed.retain(|task| task.location() != info.location());
        reports.push(if answered || event_loop.state() == State::Terminated {
            LoopReport::new(event_loop, listed).with_tokio_tasks()
        } else {
            // The count of background tasks includes every roll call that the loop has missed.
            let background = listed.iter().filter(|task| task.is_background()).count();
            let live = event_loop.shared.counters.foreground.live() + background as u64;
            let mut report = LoopReport::new(event_loop, Vec::new()).stuck(listed, live);
            // A loop that is only far behind is in some innocent task at any moment.
            report
                .stuck_in
                .take_if(|_| latest_poll(event_loop) != before);
            report.with_tokio_tasks()
        });
    }
    TaskDump {
        group: group.drain.name.clone(),
        loops: reports,
    }
}

fn latest_poll(event_loop: &EventLoop) -> Option<u64> {
    event_loop
        .shared
        .poll_tracker
        .as_ref()
        .map(|poll_tracker| poll_tracker.sample().0)
}

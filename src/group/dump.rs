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
    // A task is listed only once it has been polled. So each loop is sent a probe, a task that yields
    // once: when that has ended, every task that was spawned before it has been polled.
    let info = TaskInfo::here().named("task dump").in_background();
    let loops = group.loops();
    let polls_before: Vec<_> = loops.iter().map(latest_poll).collect();
    let started = |event_loop: &&EventLoop| event_loop.has_started();
    let probe = |event_loop| NewTask::runtime(info.clone()).spawn(event_loop, yield_now());
    let probes = Vec::from_iter(loops.iter().map(|it| Some(it).filter(started).map(probe)));

    let mut reports = Vec::new();
    for ((event_loop, probe), before) in loops.iter().zip(probes).zip(polls_before) {
        let answered = match probe {
            Some(probe) => matches!(time::timeout_at(deadline, probe).await, Ok(Ok(()))),
            None => true,
        };
        let mut listed = event_loop.shared.tasks.listed();
        listed.retain(|task| task.location() != info.location());
        reports.push(if answered || event_loop.state() == State::Terminated {
            LoopReport::new(event_loop, listed).with_tokio_tasks()
        } else {
            // The count of background tasks includes every probe that the loop has missed.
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
    Some(event_loop.shared.poll_tracker.as_ref()?.sample().0)
}

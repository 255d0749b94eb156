//! What other threads can learn of a loop's tasks, even while the loop is stuck.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::task_info::{InfoId, TaskInfo};
use crate::panic;
use crate::sync::{Mutex, lock};
use crate::table::Table;

/// The connection that a task serves.
pub(crate) trait TaskConnection: Send + Sync {
    fn describe(self: Arc<Self>) -> String;
    /// A drain is about to run out of time, so the peer may from now on stall for at most `limit`.
    fn hurry(self: Arc<Self>, limit: Duration);
}

type Note = Arc<dyn Display + Send + Sync>;

/// A loop's live tasks, of which async-task keeps no list.
///
/// A task that has not been polled sits in a queue, where teardown finds it. Only a task that
/// returns `Pending` can be out of the loop's sight, so only then is it listed. One that serves a connection
/// is listed from the start.
#[derive(Default)]
pub(crate) struct TaskList {
    listed: Mutex<Listed>,
    /// By the address of the task that has left each.
    notes: Mutex<HashMap<usize, Note>>,
    /// The foreground tasks that a shutdown dropped unfinished.
    cut: Mutex<Vec<TaskInfo>>,
    /// What went wrong in a shutdown's clean-ups.
    failures: Mutex<Vec<String>>,
}

#[derive(Default)]
struct Listed {
    plain: Table<(Waker, TaskInfo)>,
    /// The tasks that serve a connection. A server's connections all have one name, so keeping that apart
    /// spares each of them two words.
    serving: BTreeMap<InfoId, SameName>,
}

/// The tasks that are named by clones of `info`. There is at least one.
struct SameName {
    info: TaskInfo,
    tasks: Table<(Waker, Arc<dyn TaskConnection>)>,
}

/// A task's place in the list.
#[derive(Clone, Copy)]
pub(crate) struct ListKey {
    /// Only a task that serves a connection has this.
    pub(super) name: Option<InfoId>,
    pub(super) slot: usize,
}

struct ListedTask<'a> {
    waker: &'a Waker,
    info: &'a TaskInfo,
    connection: Option<&'a Arc<dyn TaskConnection>>,
}

impl TaskList {
    pub(super) fn insert(
        &self,
        waker: Waker,
        info: &TaskInfo,
        connection: Option<Arc<dyn TaskConnection>>,
    ) -> ListKey {
        let (mut listed, name) = (lock(&self.listed), connection.is_some().then(|| info.id()));
        let slot = match connection {
            None => listed.plain.insert((waker, info.clone())),
            Some(connection) => {
                let first = || SameName {
                    info: info.clone(),
                    tasks: Table::default(),
                };
                let same_name = listed.serving.entry(info.id()).or_insert_with(first);
                same_name.tasks.insert((waker, connection))
            }
        };
        ListKey { name, slot }
    }

    /// For a task that was listed before it had one.
    pub(crate) fn set_waker(&self, key: ListKey, waker: Waker) {
        let mut listed = lock(&self.listed);
        match key.name {
            None => listed.plain[key.slot].0 = waker,
            Some(name) => listed.same_name(name)[key.slot].0 = waker,
        }
    }

    pub(super) fn remove(&self, key: ListKey) {
        let Some(name) = key.name else {
            let _dropped_after_the_lock = lock(&self.listed).plain.remove(key.slot);
            return;
        };
        let mut listed = lock(&self.listed);
        let same_name = listed.same_name(name);
        let _dropped_after_the_lock = same_name.remove(key.slot);
        if same_name.is_empty() {
            listed.serving.remove(&name);
        }
        drop(listed);
    }

    pub(super) fn is_empty(&self) -> bool {
        let listed = lock(&self.listed);
        listed.plain.is_empty() && listed.serving.is_empty()
    }

    /// Collects under the lock, so that the caller can act without it.
    fn gather<T>(&self, mut pick: impl FnMut(&ListedTask<'_>) -> Option<T>) -> Vec<T> {
        let listed = lock(&self.listed);
        let plain = listed.plain.values().map(ListedTask::plain);
        let serving = (listed.serving.values())
            .flat_map(|it| (it.tasks.values()).map(|task| ListedTask::serving(&it.info, task)));
        let picked = plain.chain(serving).filter_map(|task| pick(&task));
        picked.collect()
    }

    pub(crate) fn wake_all(&self) {
        let wakers = self.gather(|task| Some(task.waker.clone()));
        wakers.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn connections(
        &self,
        of: impl Fn(&TaskInfo) -> bool,
    ) -> Vec<Arc<dyn TaskConnection>> {
        self.gather(|task| task.connection.filter(|_| of(task.info)).cloned())
    }

    /// The live tasks that have waited for something at least once, with what they serve.
    pub(crate) fn listed(&self) -> Vec<TaskInfo> {
        let listed = self.gather(|task| Some(task.parts()));
        listed.into_iter().map(|it| self.describe(it)).collect()
    }

    pub(super) fn described(&self, key: ListKey) -> Option<TaskInfo> {
        let parts = lock(&self.listed).get(key)?.parts();
        Some(self.describe(parts))
    }

    pub(crate) fn describe_running(&self, RunningTask(info, address): RunningTask) -> TaskInfo {
        let is_it = |task: &ListedTask<'_>| task.waker.data().addr() == address;
        let mut connections = self.gather(|task| is_it(task).then(|| task.connection.cloned())?);
        self.describe((info, address, connections.pop()))
    }

    fn describe(&self, (info, address, connection): TaskParts) -> TaskInfo {
        let note = lock(&self.notes).get(&address).cloned();
        info.doing(match (connection.map(TaskConnection::describe), note) {
            (Some(connection), Some(note)) => Some(format!("{connection}: {note}")),
            (connection, note) => connection.or_else(|| Some(note?.to_string())),
        })
    }

    #[cfg(feature = "hyper")]
    pub(super) fn set_note(&self, task: usize, note: Option<Note>) {
        let mut notes = lock(&self.notes);
        match note {
            Some(note) => notes.insert(task, note),
            None => notes.remove(&task),
        };
        if notes.is_empty() {
            notes.shrink_to(1024);
        }
    }

    pub(crate) fn note_cut(&self, task: TaskInfo) {
        lock(&self.cut).push(task);
    }

    pub(crate) fn take_cut(&self) -> Vec<TaskInfo> {
        std::mem::take(&mut lock(&self.cut))
    }

    pub(crate) fn note_failure(&self, failure: String) {
        lock(&self.failures).push(failure);
    }

    pub(crate) fn take_failures(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.failures))
    }
}

impl Listed {
    fn same_name(&mut self, name: InfoId) -> &mut Table<(Waker, Arc<dyn TaskConnection>)> {
        let same_name = self.serving.get_mut(&name);
        &mut same_name.expect("the key is in use").tasks
    }

    fn get(&self, key: ListKey) -> Option<ListedTask<'_>> {
        let Some(name) = key.name else {
            return self.plain.get(key.slot).map(ListedTask::plain);
        };
        let SameName { info, tasks } = self.serving.get(&name)?;
        Some(ListedTask::serving(info, tasks.get(key.slot)?))
    }
}

/// A task's name, address and connection. Another thread must not hold its waker, or it might be the
/// one to drop the task.
type TaskParts = (TaskInfo, usize, Option<Arc<dyn TaskConnection>>);

impl<'a> ListedTask<'a> {
    fn plain((waker, info): &'a (Waker, TaskInfo)) -> Self {
        Self {
            waker,
            info,
            connection: None,
        }
    }

    fn serving(
        info: &'a TaskInfo,
        (waker, connection): &'a (Waker, Arc<dyn TaskConnection>),
    ) -> Self {
        Self {
            waker,
            info,
            connection: Some(connection),
        }
    }

    fn parts(&self) -> TaskParts {
        let address = self.waker.data().addr();
        (self.info.clone(), address, self.connection.cloned())
    }
}

/// A task in mid-poll, and its address.
#[derive(Clone)]
pub(crate) struct RunningTask(TaskInfo, usize);

/// Which task a loop is polling. It costs each poll two locks, so a loop has one only on request.
#[derive(Default)]
pub(crate) struct PollTracker(Mutex<LatestPoll>);

#[derive(Default)]
struct LatestPoll {
    number: u64,
    running: Option<RunningTask>,
    awaits_next: Option<Waker>,
}

impl PollTracker {
    pub(super) fn begin(&self, task: &TaskInfo, address: usize) {
        let mut latest = lock(&self.0);
        latest.number += 1;
        latest.running = Some(RunningTask(task.clone(), address));
        latest.awaits_next.take().into_iter().for_each(panic::wake);
    }

    pub(super) fn end(&self) {
        lock(&self.0).running = None;
    }

    /// The number of the latest poll, and its task if that poll has not returned.
    pub(crate) fn sample(&self) -> (u64, Option<RunningTask>) {
        let latest = lock(&self.0);
        (latest.number, latest.running.clone())
    }

    /// Wakes `waker` as soon as the latest poll is no longer the one with this `number`.
    pub(crate) fn wake_after(&self, number: u64, waker: &Waker) {
        let mut latest = lock(&self.0);
        if latest.number == number {
            latest.awaits_next = Some(waker.clone());
        } else {
            waker.wake_by_ref();
        }
    }
}

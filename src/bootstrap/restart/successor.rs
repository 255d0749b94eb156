//! The old process's side of a restart. It has a thread of its own, on which the link's calls may block.

use std::io::{self, ErrorKind};
use std::process::Child;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::moves;
use super::records::{self, MovingConnection, VERSION, text};
use crate::event_loop::Latch;
use crate::event_loop::clock::after;
use crate::io_error::timed_out;
use crate::sync::lock;
use crate::sys::handover::{self, MOST_SOCKETS, ProcessLink, Program};
use crate::sys::{self, bindings};

/// How long a batch waits for a connection that is busy. That one moves when it is done.
const BATCH_TIMEOUT: Duration = Duration::from_millis(20);
/// How long the new process has to answer for a batch of connections, which wait meanwhile.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the thread checks whether a batch is over, since no event tells it.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The process that is to replace this one.
pub(super) struct Successor {
    child: Mutex<Child>,
    link: ProcessLink,
    timeout: Duration,
    /// Whether the new process may have connections. This changes under the child's lock.
    is_serving: AtomicBool,
    /// Whether [`stop`](Self::stop) has been called.
    is_stopped: AtomicBool,
    /// Once this is set, the new process is the only server, and must not be killed.
    has_taken_over: AtomicBool,
    pub(super) moved: AtomicU64,
    /// Set when the thread has nothing more to do.
    pub(super) has_finished: Arc<Latch>,
}

/// What the new process has said of its set-up.
#[derive(Default)]
struct Claims {
    listeners: Vec<String>,
    servers: Vec<String>,
}

impl Successor {
    /// The receiver tells whether this process is to drain, or else why it serves on.
    pub(super) fn start(
        program: &Program,
        timeout: Duration,
    ) -> io::Result<(Arc<Self>, oneshot::Receiver<io::Result<()>>)> {
        let (link, child) = ProcessLink::start(program)?;
        let successor = Arc::new(Self {
            child: Mutex::new(child),
            link,
            timeout,
            is_serving: false.into(),
            is_stopped: false.into(),
            has_taken_over: false.into(),
            moved: 0.into(),
            has_finished: Arc::default(),
        });
        let ((report, outcome), this) = (oneshot::channel(), successor.clone());
        let started = sys::thread::spawn("loopgroup-next", move || {
            this.hand_over(report);
            this.has_finished.set();
        });
        started.inspect_err(|_| successor.kill())?;
        Ok((successor, outcome))
    }

    pub(super) fn id(&self) -> u32 {
        lock(&self.child).id()
    }

    /// Stops the new process, since this one has been told to stop. It drains if it has connections.
    pub(super) fn stop(&self) {
        let mut child = lock(&self.child);
        self.is_stopped.store(true, SeqCst);
        moves::set_destination(None);
        if !self.is_serving.load(SeqCst) {
            let _ = child.kill();
            self.link.close();
        } else if let Ok(None) = child.try_wait() {
            handover::terminate(&child);
        }
    }

    /// The thread's whole job: the listeners, then the connections in turns, and then those that move in the drain.
    fn hand_over(&self, report: oneshot::Sender<io::Result<()>>) {
        let ((sender, connections), mut batches) = (mpsc::channel(), Vec::new());
        let handed = self.wait_until_ready().and_then(|ready| {
            self.begin_moves(ready.servers, sender)?;
            batches = moves::take_batches();
            self.move_in_batches(&batches, &connections)?;
            // The new process accepts only now, since new clients could take the descriptors that the moves need.
            self.link.send(&[b"go"], &[])?;
            Ok(ready.listeners)
        });
        let last = match handed {
            Ok(listeners) if !self.is_stopped.load(SeqCst) => {
                let open = bindings::open().into_iter();
                (open.filter(|it| listeners.contains(&it.name())))
                    .for_each(|it| it.set_borrowed(true));
                self.has_taken_over.store(true, SeqCst);
                let _ = report.send(Ok(()));
                // The queue ends once `run` has taken the destination away.
                connections
                    .iter()
                    .try_for_each(|first| self.send_with(first, &connections))
            }
            failed => {
                moves::set_destination(None);
                // Connections whose batch has not begun join a new one.
                batches.iter().for_each(|batch| _ = batch.set());
                moves::serve_here(connections.try_iter());
                let _ = report.send(Err(self.end(failed.err())));
                Ok(())
            }
        };
        if let Err(error) = last {
            log!(
                warn,
                "process {} takes no more connections: {error}",
                self.id()
            );
            moves::set_destination(None);
            moves::serve_here(connections);
        }
        self.link.close();
    }

    fn wait_until_ready(&self) -> io::Result<Claims> {
        let (deadline, mut ready) = (after(Instant::now(), self.timeout), Claims::default());
        self.link.set_timeout(self.timeout)?;
        self.link
            .send(&[b"input"], &[&handover::standard_input()?])?;
        for bound in bindings::open() {
            let file: &[u8] = if bound.has_file() { b"file" } else { b"" };
            if let Some(socket) = &bound.socket {
                (self.link).send(&[b"listener", bound.asked.as_bytes(), file], &[socket])?;
            }
        }
        self.link.send(&[b"end"], &[])?;
        loop {
            (self.link).set_timeout(deadline.saturating_duration_since(Instant::now()))?;
            match self.link.receive()?.fields()?[..] {
                [b"keeps", name, ..] => ready.listeners.push(text(name)),
                [b"serves", address, ..] => ready.servers.push(text(address)),
                [b"ready", ref versions @ ..] => {
                    if !versions.contains(&VERSION) {
                        log!(
                            warn,
                            "the new process cannot read this release's connections, so they drain"
                        );
                        ready.servers.clear();
                    }
                    return Ok(ready);
                }
                _ => {}
            }
        }
    }

    fn begin_moves(
        &self,
        servers: Vec<String>,
        sender: mpsc::Sender<MovingConnection>,
    ) -> io::Result<()> {
        self.link.set_timeout(self.timeout.min(ANSWER_TIMEOUT))?;
        let _not_stopped_meanwhile = lock(&self.child);
        if self.is_stopped.load(SeqCst) {
            return Err(ErrorKind::Interrupted.into());
        }
        self.is_serving.store(true, SeqCst);
        moves::set_destination(Some((servers, sender)));
        Ok(())
    }

    fn move_in_batches(
        &self,
        batches: &[Arc<Latch>],
        connections: &Receiver<MovingConnection>,
    ) -> io::Result<()> {
        for batch in batches {
            batch.set();
            let mut heard_at = Instant::now();
            loop {
                let is_over = Arc::strong_count(batch) == 1 || heard_at.elapsed() > BATCH_TIMEOUT;
                match connections.recv_timeout(POLL_INTERVAL * u32::from(!is_over)) {
                    Ok(first) => self.send_with(first, connections)?,
                    Err(mpsc::RecvTimeoutError::Timeout) if !is_over => continue,
                    Err(_) => break,
                }
                heard_at = Instant::now();
            }
        }
        // The answer to an empty batch shows that the new process has survived the moves.
        self.send(Vec::new())
    }

    /// Sends `first` in one batch with the `others` that are waiting.
    fn send_with(
        &self,
        first: MovingConnection,
        others: &Receiver<MovingConnection>,
    ) -> io::Result<()> {
        let batch = [first].into_iter().chain(others.try_iter());
        self.send(batch.take(MOST_SOCKETS).collect())
    }

    /// A batch that the new process does not take is served here again.
    fn send(&self, batch: Vec<MovingConnection>) -> io::Result<()> {
        let packed = records::pack(&batch);
        let fields = [&b"connections"[..], VERSION].into_iter();
        let fields = Vec::from_iter(fields.chain(packed.iter().map(Vec::as_slice)));
        let sockets = Vec::from_iter(batch.iter().map(|connection| &connection.socket));
        let sent = self.link.send(&fields, &sockets);
        let was_sent = sent.is_ok();
        let answer = sent.and_then(|()| self.answer());
        let is_taken = match &answer {
            Ok(is_taken) => *is_taken,
            Err(error) if error.kind() != ErrorKind::WouldBlock => false,
            // The new process hangs, but must not be killed. It finds the batch when it goes on.
            Err(_) if self.has_taken_over.load(SeqCst) => was_sent,
            Err(_) => {
                self.kill();
                self.answer().unwrap_or(false)
            }
        };
        if is_taken {
            self.moved.fetch_add(batch.len() as u64, SeqCst);
        } else if !batch.is_empty() {
            log!(
                warn,
                "process {} has not taken {} connections, and gets no more",
                self.id(),
                batch.len()
            );
            moves::set_destination(None);
            moves::serve_here(batch);
        }
        answer.map(drop)
    }

    fn answer(&self) -> io::Result<bool> {
        loop {
            match self.link.receive()?.fields()?[..] {
                [b"taken", ..] => return Ok(true),
                [b"refused", ..] => return Ok(false),
                _ => {}
            }
        }
    }

    fn kill(&self) {
        let mut child = lock(&self.child);
        let _ = child.kill();
        let _ = child.wait();
        self.link.close();
    }

    /// Waits for the process to end or kills it, and says what went wrong. One that has closed its link
    /// is given time, since it may be draining.
    fn end(&self, cause: Option<io::Error>) -> io::Error {
        let (id, deadline) = (self.id(), after(Instant::now(), self.timeout));
        let is_hung = cause
            .as_ref()
            .is_some_and(|it| it.kind() == ErrorKind::WouldBlock);
        while !is_hung && Instant::now() < deadline {
            if let Ok(Some(status)) = lock(&self.child).try_wait() {
                return io::Error::other(format!("process {id} has ended, with {status}"));
            }
            std::thread::sleep(10 * POLL_INTERVAL);
        }
        self.kill();
        match cause {
            Some(cause) if !is_hung => {
                io::Error::other(format!("process {id} has been killed: {cause}"))
            }
            _ if self.is_serving.load(SeqCst) => timed_out(format!(
                "process {id} has stopped answering, and has been killed"
            )),
            _ => timed_out(format!(
                "process {id} was not ready within {:?}, and has been killed",
                self.timeout
            )),
        }
    }
}

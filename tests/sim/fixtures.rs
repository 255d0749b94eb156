//! Hosts and scripts that several topics use.

use std::error::Error;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::sim::{self, Failure, Simulation};
use loopgroup::{block_on, time};

use crate::support::{PATIENCE, on_drop};
pub(crate) use crate::support::{ms, pattern, secs};

pub(crate) type Outcome = Result<(), Box<dyn Error>>;

pub(crate) fn now() -> Duration {
    sim::elapsed().unwrap()
}

/// A loaded machine must not pass for a blocked thread.
pub(crate) fn explore(
    seeds: impl IntoIterator<Item = u64>,
    mut script: impl FnMut(&mut Simulation) -> Outcome,
) -> Result<(), Failure> {
    sim::explore(seeds, |sim| {
        sim.set_blocking_limit(PATIENCE);
        script(sim)
    })
}

#[track_caller]
pub(crate) fn check(script: impl FnMut(&mut Simulation) -> Outcome) {
    explore(0..10, script).unwrap();
}

pub(crate) fn echo_server() -> io::Result<()> {
    loopgroup::run(async |groups| {
        let echo =
            async |channel: TcpChannel| futures::io::copy(&channel, &mut &channel).await.map(drop);
        groups.server().child_handler(echo).bind("0.0.0.0:7").await
    })
}

/// Adds a host that runs `main` once servers have had 10 ms to start.
pub(crate) fn add_client(
    sim: &mut Simulation,
    name: &str,
    main: impl AsyncFn() -> io::Result<()> + Send + Sync + 'static,
) {
    sim.add_host(name, move || {
        block_on(async {
            time::sleep(ms(10)).await;
            main().await
        })
    });
}

/// Connects to the port of [`echo_server`], on the host named `server`.
pub(crate) async fn connect() -> io::Result<TcpChannel> {
    TcpChannel::connect("server:7").await
}

pub(crate) async fn ping(mut channel: &TcpChannel) -> io::Result<()> {
    let mut reply = [0; 4];
    channel.write_all(b"ping").await?;
    channel.read_exact(&mut reply).await?;
    assert_eq!(&reply, b"ping");
    Ok(())
}

/// What hosts tell their script.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    pub(crate) fn push(&self, entry: impl ToString) {
        self.0.lock().unwrap().push(entry.to_string());
    }

    /// A value that pushes `entry` when it is dropped.
    pub(crate) fn on_drop(&self, entry: &'static str) -> impl Send + use<> {
        let journal = self.clone();
        on_drop(move || journal.push(entry))
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

#[track_caller]
pub(crate) fn assert_says(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(
        words.iter().all(|word| text.contains(word)),
        "{words:?} in:\n{text}"
    );
}

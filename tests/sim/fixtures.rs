//! Hosts and scripts that several topics use.

use std::error::Error;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::sim::{self, Failure, Simulation};
use loopgroup::{block_on, time};

use crate::support::PATIENCE;

pub(crate) type Outcome = Result<(), Box<dyn Error>>;

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(crate) fn now() -> Duration {
    sim::elapsed().unwrap()
}

/// A loaded machine must not pass for a blocked thread.
pub(crate) fn explore(
    seeds: impl IntoIterator<Item = u64>,
    mut script: impl FnMut(&mut Simulation) -> Outcome,
) -> Result<(), Failure> {
    sim::explore(seeds, |sim| {
        sim.set_patience(PATIENCE);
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

pub(crate) async fn ping(mut channel: &TcpChannel) -> io::Result<()> {
    let mut reply = [0; 4];
    channel.write_all(b"ping").await?;
    channel.read_exact(&mut reply).await?;
    assert_eq!(&reply, b"ping");
    Ok(())
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// What hosts tell their script.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    pub(crate) fn push(&self, entry: impl ToString) {
        self.0.lock().unwrap().push(entry.to_string());
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// Says when it is dropped.
pub(crate) struct Farewell(pub(crate) Journal, pub(crate) &'static str);

impl Drop for Farewell {
    fn drop(&mut self) {
        self.0.push(self.1);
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

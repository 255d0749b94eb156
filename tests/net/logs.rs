//! What the process has logged through `tracing`.

use std::fmt::Debug;
use std::sync::{Mutex, Once};

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::fixtures::until;

static LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

/// All tests share the log, so each looks for words that only it can cause.
pub(crate) struct Log(());

impl Log {
    pub(crate) fn start() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| tracing::subscriber::set_global_default(Log(())).unwrap());
        Self(())
    }

    /// Waits for a line that has `words` in it.
    pub(crate) async fn find(&self, words: &str) -> (Level, String) {
        until(|| !self.lines(words).is_empty()).await;
        self.lines(words).remove(0)
    }

    pub(crate) fn lines(&self, words: &str) -> Vec<(Level, String)> {
        LINES
            .lock()
            .unwrap()
            .iter()
            .filter(|(_, line)| line.contains(words))
            .cloned()
            .collect()
    }
}

impl Subscriber for Log {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| line += &format!("{value:?}"));
        LINES
            .lock()
            .unwrap()
            .push((*event.metadata().level(), line));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

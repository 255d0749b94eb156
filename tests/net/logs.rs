//! What the process has logged through `tracing`.

use std::sync::{Mutex, Once};

use tracing::{Event, Level};

use crate::support::{on_log, text_of, until};

static LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

/// All tests share the log, so each looks for words that only it can cause.
pub(crate) struct Log(());

impl Log {
    pub(crate) fn start() -> Self {
        static INSTALL: Once = Once::new();
        let keep = |event: &Event<'_>| {
            let line = (*event.metadata().level(), text_of(event));
            LINES.lock().unwrap().push(line);
        };
        INSTALL.call_once(|| on_log(keep));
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

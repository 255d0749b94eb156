//! Makes weakened copies of the library's files, each with one change, and a module for each.

use std::{env, fs, io};

struct Weakening {
    name: &'static str,
    /// A module's path under `src`.
    subject: &'static str,
    /// Must occur exactly once, so that a change to the library cannot leave a copy unweakened.
    from: &'static str,
    to: &'static str,
}

const WEAKENINGS: &[Weakening] = &[
    Weakening {
        name: "weak_fence_in_push",
        subject: "event_loop/inbox",
        from: "fence(Ordering::SeqCst); // Pairs with the fence in `fall_asleep`.",
        to: "fence(Ordering::AcqRel);",
    },
    Weakening {
        name: "weak_fence_in_fall_asleep",
        subject: "event_loop/inbox",
        from: "fence(Ordering::SeqCst); // Pairs with the fence in `push`.",
        to: "fence(Ordering::AcqRel);",
    },
    Weakening {
        name: "split_swap_in_push",
        subject: "event_loop/inbox",
        from: "self.asleep.swap(false, Ordering::Relaxed)",
        to: "{ self.asleep.store(false, Ordering::Relaxed); true }",
    },
    Weakening {
        name: "drain_before_close",
        subject: "event_loop/inbox",
        from: "self.queue.close();
        self.queue.try_iter()",
        to: "let drained: Vec<T> = self.queue.try_iter().collect();
        self.queue.close();
        drained.into_iter()",
    },
    Weakening {
        name: "clear_ignores_tick",
        subject: "sys/readiness",
        from: "(word / TICK == seen.0 / TICK)",
        to: "true",
    },
    Weakening {
        name: "split_update_in_clear",
        subject: "sys/readiness",
        from: "(word / TICK == seen.0 / TICK).then_some(word & !stale.0)",
        to: "if word / TICK == seen.0 / TICK {
            self.word.fetch_and(!stale.0, Ordering::AcqRel);
        }
        None",
    },
    Weakening {
        name: "relaxed_snapshot",
        subject: "sys/readiness",
        from: "Snapshot(self.word.load(Ordering::Acquire))",
        to: "Snapshot(self.word.load(Ordering::Relaxed))",
    },
    Weakening {
        name: "look_before_lock",
        subject: "sys/readiness",
        from: "let mut waiters = lock(&self.waiters);
        // This and `set` update one word. So either this sees its flag, or it sees `AWAITED` and
        // takes the lock after us.
        let seen = Snapshot(self.word.fetch_or(AWAITED, Ordering::Acquire));",
        to: "let seen = Snapshot(self.word.fetch_or(AWAITED, Ordering::Acquire));
        let mut waiters = lock(&self.waiters);",
    },
    Weakening {
        name: "look_before_announcing",
        subject: "sys/readiness",
        from: "let seen = Snapshot(self.word.fetch_or(AWAITED, Ordering::Acquire));",
        to: "let seen = self.snapshot();
        self.word.fetch_or(AWAITED, Ordering::Acquire);",
    },
];

fn main() -> io::Result<()> {
    let here = env::var("CARGO_MANIFEST_DIR").map_err(io::Error::other)?;
    let out = env::var("OUT_DIR").map_err(io::Error::other)?;
    let mut modules = String::new();
    for weakening in WEAKENINGS {
        let Weakening {
            name,
            subject,
            from,
            to,
        } = weakening;
        let original = format!("{here}/../../src/{subject}.rs");
        let (_, subject) = subject.split_once('/').expect("it is in a folder");
        println!("cargo::rerun-if-changed={original}");
        let source = fs::read_to_string(&original)?;
        let found = source.matches(from).count();
        assert!(
            found == 1,
            "{name} needs `{from}` once in {subject}.rs, and found it {found} times"
        );

        let copy = format!("{out}/{name}.rs");
        fs::write(&copy, source.replace(from, to))?;
        let models = format!("{here}/src/{subject}_models.rs");
        modules += &format!(
            "pub mod {name} {{
                #[allow(unused)] #[path = {copy:?}] mod {subject};
                #[path = {models:?}] mod models;
                pub use models::*;
            }}\n"
        );
    }
    fs::write(format!("{out}/weakened.rs"), modules)
}

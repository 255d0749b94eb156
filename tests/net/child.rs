//! A part of a test that runs in a process which the rest of the test watches and signals.

use std::io::{BufRead, BufReader};
use std::process::{self, ChildStdout, Command, ExitStatus, Stdio};
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::eventually;

const VARIABLE: &str = "LOOPGROUP_TEST_PROGRAM";

pub(crate) struct Child(process::Child, BufReader<ChildStdout>);

impl Child {
    /// Runs the calling test again in a new process, where this call runs `program` and exits.
    pub(crate) fn start(program: impl FnOnce()) -> Self {
        if env::var_os(VARIABLE).is_some() {
            program();
            process::exit(0);
        }
        let mut child = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(VARIABLE, "1")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self(child, stdout)
    }

    /// Waits until it prints `words`, and returns the rest of that line.
    pub(crate) fn expect(&mut self, words: &str) -> String {
        let after = |line: String| Some(line.split_once(words)?.1.to_owned());
        let found = (&mut self.1).lines().map(Result::unwrap).find_map(after);
        found.unwrap_or_else(|| panic!("it never printed {words:?}: {:?}", self.0.wait()))
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub(crate) fn wait(mut self) -> ExitStatus {
        eventually("the child exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

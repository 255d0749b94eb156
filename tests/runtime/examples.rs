//! The examples that show the runtime itself.

use crate::fixtures::assert_says;
use crate::support::Example;

#[test]
fn scheduled_gets_its_answer_and_cancels_the_rest() {
    let output = Example::output("scheduled", &[]);
    assert_says(&output, "ms  fixed rate\n");
    assert_says(&output, "ms  fixed delay\n");
    assert_says(&output, "the answer is 42\n");
    assert_says(&output, "fixed rate: the task was cancelled\n");
    assert_says(&output, "fixed delay: the task was cancelled\n");
}

#[test]
fn stall_finds_the_planted_call() {
    let output = Example::output("stall", &[]);
    let culprit = "in task \"export\" spawned at examples/stall.rs";
    let finds_it = |line: &str| line.contains("worker-0 has been stuck") && line.contains(culprit);
    assert!(output.lines().any(finds_it), "{output}");
    assert_says(&output, "background task \"heartbeat\"");
    assert_says(&output, "nothing was cut");
}

//! Clean-ups and hooks that panic.

use std::io;
use std::rc::Rc;

use loopgroup::{LoopLocal, Runner, ShutdownReport};

use crate::fixtures::*;
use crate::support::{isolated, run};

#[test]
fn a_panic_in_a_hook_or_a_clean_up_fails_run_and_the_others_still_run() {
    isolated(&[], || {
        let journal = Journal::new();
        let ran = Runner::new().workers(group(1)).run(async |groups| {
            let last = journal.noting("last");
            groups.after_drain(async || {
                last();
                Ok(())
            });
            groups.after_drain(async || panic!("no collector"));
            groups.before_drain(async || panic!("no registry"));
            let clean_up = async |_: Rc<()>| panic!("no disk");
            LoopLocal::with_clean_up(groups.workers(), async || io::Result::Ok(()), clean_up)
                .await?;
            groups.stop();
            io::Result::Ok(())
        });
        let error = ran.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::Other);
        let report = error.downcast::<ShutdownReport>().unwrap();
        assert_eq!(
            (report.failures().count(), report.cut_tasks().count()),
            (3, 0)
        );
        for cause in ["no collector", "no registry", "no disk"] {
            assert_says(&report, &format!("panicked: {cause}"));
        }
        assert_eq!(journal.entries(), ["last"]);
    });
}

#[test]
fn a_clean_up_that_cannot_be_cloned_is_a_failure() {
    struct Unique;

    impl Clone for Unique {
        fn clone(&self) -> Self {
            panic!("there is only one");
        }
    }

    let (group, unique) = (group(2), Unique);
    let clean_up = async move |_: Rc<()>| {
        let _captured = &unique;
    };
    let made = LoopLocal::with_clean_up(&group, async || io::Result::Ok(()), clean_up);
    run(made).unwrap();
    let report = run(group.shutdown_gracefully());
    assert_says(report.failures().next().unwrap(), "there is only one");
}

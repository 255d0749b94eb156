//! A group's size, and settings that are refused.

use std::error::Error;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use loopgroup::{EventLoopGroup, GroupBuilder};
use rustix::io::Errno;

use crate::fixtures::*;
use crate::support::{descriptors, isolated, run, set_descriptor_limit};

#[track_caller]
fn assert_refused(builder: GroupBuilder, message: &str) {
    let error = builder.build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_says(error, message);
}

fn assert_variable_is_refused(value: &str) {
    isolated(&[("LOOPGROUP_THREADS", value)], || {
        assert_refused(builder(0), &format!("LOOPGROUP_THREADS is {value:?}"));
        assert_eq!(group(3).loops().len(), 3, "a given size does not need it");
    });
}

#[test]
fn the_default_size_is_twice_the_cores() {
    isolated(&[("LOOPGROUP_THREADS", "0")], || {
        let cores = thread::available_parallelism().unwrap().get();
        assert_eq!(EventLoopGroup::new(0).unwrap().loops().len(), 2 * cores);
    });
}

#[test]
fn an_empty_variable_is_as_good_as_none() {
    isolated(&[("LOOPGROUP_THREADS", "")], || {
        let cores = thread::available_parallelism().unwrap().get();
        assert_eq!(EventLoopGroup::new(0).unwrap().loops().len(), 2 * cores);
    });
}

#[test]
fn the_variable_sets_the_default_size_only() {
    isolated(&[("LOOPGROUP_THREADS", "7")], || {
        assert_eq!(EventLoopGroup::new(0).unwrap().loops().len(), 7);
        assert_eq!(EventLoopGroup::new(2).unwrap().loops().len(), 2);
    });
}

#[test]
fn a_variable_that_is_a_word_is_named_with_its_value() {
    assert_variable_is_refused("many");
}

#[test]
fn a_variable_that_is_negative_is_named_with_its_value() {
    assert_variable_is_refused("-1");
}

#[test]
fn a_variable_that_overflows_is_named_with_its_value() {
    assert_variable_is_refused("99999999999999999999999");
}

#[test]
fn a_bad_setting_is_named_with_its_value() {
    assert_refused(builder(1).io_ratio(0), "io_ratio is 0");
    assert_refused(builder(1).io_ratio(100), "is 100: it must be from 1 to 99");
    assert_refused(builder(1).max_pending_tasks(0), "max_pending_tasks is 0");
    assert_refused(builder(1).name("a\0b"), r#""a\0b" contains a NUL"#);
    assert_refused(builder(1).pin_to_cpus([99_999]), "CPU 99999");
    assert_refused(builder(1).stall_threshold(Duration::ZERO), "is 0ns");
    assert_refused(builder(1).on_stall(|_| {}), "needs a stall_threshold");
    let error = builder(1).build_thread_per_channel(0).unwrap_err();
    assert_says(error, "max_channels is 0");
}

#[test]
fn extreme_settings_work() {
    for (ratio, duration) in [(1, ms(1)), (99, 876_000 * HOUR), (50, Duration::MAX)] {
        let settings = builder(1).io_ratio(ratio).max_pending_tasks(usize::MAX);
        let settings = settings.stall_threshold(duration).busy_poll(duration);
        let group = settings.quiet_period(duration).shutdown_timeout(duration);
        let group = group.build().unwrap();
        run(group.spawn(loopgroup::time::sleep(ms(1)))).unwrap();
        group.shutdown_gracefully();
        terminate(&group);
    }
}

#[test]
fn running_out_of_descriptors_at_the_third_loop_releases_the_first_two() {
    isolated(&[], || {
        let (without, _one) = (descriptors(), group(1));
        let before = descriptors();
        let per_loop = before - without;
        // A limit is on the numbers, and inherited descriptors leave gaps in those.
        let free = Vec::from_iter((0..3 * per_loop).map(|_| File::open("/dev/null").unwrap()));
        let limits = Vec::from_iter(free.into_iter().map(|file| file.as_raw_fd() as u64));
        for spare in 0..per_loop {
            set_descriptor_limit(limits[2 * per_loop + spare]);
            for size in [4, usize::MAX] {
                let error = builder(size).build().unwrap_err();
                assert_says(&error, &format!("event loop test-2, in a group of {size}"));
                let causes = std::iter::successors(error.source(), |&cause| cause.source());
                let cause: &io::Error = causes.last().unwrap().downcast_ref().unwrap();
                assert_eq!(Errno::from_io_error(cause), Some(Errno::MFILE));
                assert_eq!(descriptors(), before);
            }
        }
    });
}

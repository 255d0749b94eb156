//! Either process fails, or is told something else, at each step.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpStream;

use rustix::process::Signal;

use crate::service::{Client, Service, wait_for_end};

fn clients(service: &Service) -> Vec<Client<TcpStream>> {
    let mut clients = Vec::from_iter((0..300).map(|_| service.client(0)));
    clients
        .iter_mut()
        .for_each(|it| assert_eq!(it.ask(), (service.pid, 1)));
    clients
}

#[test]
fn the_old_process_serves_on_if_the_new_one_is_missing_fails_or_hangs() {
    let mut service = Service::start("timeout=2000");
    let (old, mut client) = (service.pid, service.client(0));
    let (program, away) = (service.folder.join("program"), service.folder.join("away"));
    fs::rename(&program, &away).unwrap();
    assert!(!service.restart(""));
    assert_eq!(client.ask(), (old, 1));
    fs::rename(&away, &program).unwrap();

    assert!(!service.restart("fail"));
    wait_for_end(service.next_bound().0);
    assert_eq!(client.ask(), (old, 2));

    service.begin_restart("wait");
    let hung = service.next_bound().0;
    // It has the listener, and takes nobody before its set-up has succeeded.
    (0..50).for_each(|_| assert_eq!(service.client(0).ask().0, old));
    assert!(!service.end_restart());
    wait_for_end(hung);
    assert_eq!(client.ask(), (old, 3));
}

#[test]
fn a_new_process_that_dies_or_hangs_in_mid_move_costs_only_what_it_had_taken() {
    for plan in ["die_in_move", "hang_in_move"] {
        let mut service = Service::start("timeout=3000");
        let (old, mut clients) = (service.pid, clients(&service));
        assert!(!service.restart(plan));
        wait_for_end(service.next_bound().0);
        clients.retain_mut(|it| it.try_ask().inspect(|it| assert_eq!(*it, (old, 2))).is_ok());
        assert!((1..300).contains(&clients.len()), "{}", clients.len());

        assert!(service.restart(""));
        clients
            .iter_mut()
            .for_each(|it| assert_eq!(it.ask(), (service.pid, 3)));
    }
}

#[test]
fn the_new_process_takes_over_if_the_old_one_is_killed() {
    for (plan, least_kept) in [("kill_parent", 0), ("kill_parent_in_move", 1)] {
        let mut service = Service::start("");
        let (old, mut clients) = (service.pid, clients(&service));
        service.begin_restart(plan);
        let new = service.next_bound().0;
        wait_for_end(old);
        assert_eq!(service.client(0).ask(), (new, 1));
        assert_eq!(service.unix_client().ask(), (new, 1));
        clients.retain_mut(|it| it.try_ask().inspect(|it| assert_eq!(*it, (new, 2))).is_ok());
        assert!(clients.len() >= least_kept);
    }
}

#[test]
fn a_second_request_during_a_restart_starts_no_third_process() {
    let mut service = Service::start("");
    let (old, mut client) = (service.pid, service.client(0));
    service.begin_restart("wait");
    let new = service.next_bound().0;
    service.signal(Signal::USR2);
    assert_eq!(client.ask(), (old, 1));
    service.plan("");
    assert!(service.end_restart());
    assert_eq!(service.report_of(old), "Some(1) Some(0) true");
    assert_eq!((service.pid, client.ask()), (new, (new, 2)));
    service.signal(Signal::TERM);
    assert_eq!(service.next_notice(), "STOPPING=1\n");
}

#[test]
fn sigterm_during_a_restart_stops_both_processes() {
    for plan in ["wait", "stop_parent_in_move"] {
        let mut service = Service::start("");
        let (old, clients) = (service.pid, clients(&service));
        service.begin_restart(plan);
        let new = service.next_bound().0;
        if plan == "wait" {
            service.signal(Signal::TERM);
        }
        assert_eq!(service.report_of(old), "None None true");
        wait_for_end(new);
        for mut client in clients {
            assert_eq!(
                client.try_answer().unwrap_err().kind(),
                ErrorKind::UnexpectedEof
            );
        }
        assert!(!service.folder.join("socket").exists());
    }
}

#[test]
fn connections_drain_if_the_new_process_reads_another_version() {
    let mut service = Service::start("");
    let (old, mut client) = (service.pid, service.unix_client());
    client.ask();
    assert!(service.restart("from_the_future"));
    assert_eq!(service.report_of(old), "Some(0) Some(1) true");
    assert_eq!(
        client.try_answer().unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );
}

#[test]
fn a_process_that_has_taken_over_is_not_killed_for_a_stall() {
    // The system hangs up on a stopped process whose group loses its leader.
    let script = r#"trap '' HUP && exec ./program "$@""#;
    let mut service = Service::launch("timeout=3000", script, std::process::Stdio::null());
    service.next_notice();
    let (old, mut client) = (service.pid, service.unix_client());
    // The answer is more than a Unix socket holds, so this connection moves only when it has been read.
    client.send(format!("{}\n", "x".repeat(900_000)));
    std::io::BufRead::fill_buf(&mut client.0).unwrap();
    assert!(service.restart(""));
    service.signal(Signal::STOP);
    client.try_answer().unwrap();
    assert_eq!(service.report_of(old), "Some(1) Some(0) true");
    service.signal(Signal::CONT);
    assert_eq!(client.ask(), (service.pid, 2));
}

#[test]
fn clients_in_the_backlog_do_not_take_the_descriptors_of_those_that_move() {
    let script = r#"ulimit -n 400 && exec ./program "$@""#;
    let mut service = Service::launch("", script, std::process::Stdio::null());
    service.next_notice();
    let mut served = Vec::from_iter((0..200).map(|_| service.client(0)));
    served.iter_mut().for_each(|it| assert_eq!(it.ask().1, 1));
    let _waiting = Vec::from_iter((0..300).map(|_| service.client(0)));
    assert!(service.restart(""));
    served
        .iter_mut()
        .for_each(|it| assert_eq!(it.ask(), (service.pid, 2)));
}

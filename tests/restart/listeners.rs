//! What becomes of the bound sockets.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use rustix::process::Signal;

use crate::service::{PATIENCE, Service};

#[test]
fn no_client_is_refused_or_reset_at_any_moment() {
    for plans in [
        ["", "", ""],
        [
            "reuse_port loops=3",
            "reuse_port loops=1",
            "reuse_port loops=4",
        ],
    ] {
        let mut service = Service::start(plans[0]);
        let (address, is_over) = (service.addresses[0], AtomicBool::new(false));
        thread::scope(|scope| {
            let clients = scope.spawn(|| {
                for _ in (0..5000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let stream = TcpStream::connect(address).unwrap();
                    stream.set_read_timeout(Some(PATIENCE)).unwrap();
                    assert_eq!(
                        crate::service::Client(std::io::BufReader::new(stream))
                            .ask()
                            .1,
                        1
                    );
                }
            });
            for plan in &plans[1..] {
                let old = service.pid;
                assert!(service.restart(plan));
                assert_eq!(
                    service.next_bound(),
                    (service.pid, service.addresses.clone())
                );
                assert!(service.report_of(old).ends_with("true"));
            }
            is_over.store(true, Ordering::Relaxed);
            clients.join().unwrap();
        });
        (0..20).for_each(|_| assert_eq!(service.client(0).ask().0, service.pid));
    }
}

#[test]
fn a_socket_file_stays_until_the_last_process_stops() {
    let mut service = Service::start("");
    assert!(!service.restart("fail"));
    let old = service.pid;
    assert_eq!(service.unix_client().ask().0, old);
    assert!(service.restart(""));
    service.report_of(old);
    assert_eq!(service.unix_client().ask().0, service.pid);

    service.signal(Signal::TERM);
    assert_eq!(service.next_notice(), "STOPPING=1\n");
    assert_eq!(service.report_of(service.pid), "None None true");
    assert!(!service.folder.join("socket").exists());
}

#[test]
fn what_the_new_process_does_not_ask_for_is_closed_and_its_clients_drain() {
    let mut service = Service::start("");
    let (old, mut client) = (service.pid, service.unix_client());
    client.ask();
    assert!(service.restart("only_tcp"));
    assert_eq!(service.report_of(old), "Some(0) Some(1) true");
    assert_eq!(
        client.try_answer().unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );
    assert!(!service.folder.join("socket").exists());
    let refused = TcpStream::connect(service.addresses[1]).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_udp_socket_is_passed_on() {
    Service::folder();
    // The port stays taken at the first address, so no other socket is given it.
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = format!("127.0.0.2:{}", client.local_addr().unwrap().port());
    let plan = format!("udp={address}");
    let mut service = Service::start(&plan);
    let old = service.pid;
    assert!(service.restart(&plan));
    service.report_of(old);

    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.send_to(b"who\n", address).unwrap();
    let mut answer = [0; 16];
    let len = client.recv(&mut answer).unwrap();
    assert_eq!(&answer[..len], format!("{}\n", service.pid).as_bytes());
}

#[test]
fn a_udp_server_answers_every_datagram_through_restarts_that_fail_or_change_its_loops() {
    let mut service = Service::start("udp_server loops=3");
    let clients = [(); 16].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let (address, is_over) = (service.addresses[0], AtomicBool::new(false));
    let ask_all = || {
        (clients.iter()).for_each(|client| _ = client.send_to(b"who\n", address).unwrap());
        clients.each_ref().map(|client| {
            let mut answer = [0; 32];
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            let len = client.recv(&mut answer).unwrap();
            String::from_utf8_lossy(&answer[..len]).into_owned()
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            (0..5000)
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .for_each(|_| drop(ask_all()))
        });
        assert!(!service.restart("udp_server loops=4 fail"));
        for plan in ["udp_server loops=1", "udp_server loops=4"] {
            let old = service.pid;
            assert!(service.restart(plan));
            assert!(service.report_of(old).ends_with("true"));
        }
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(
        ask_all(),
        [(); 16].map(|()| format!("{} who\n", service.pid))
    );
}

#[test]
fn datagrams_that_the_kernel_has_merged_keep_their_bounds_through_a_restart() {
    use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};

    let mut service = Service::start("udp_server loops=1");
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.connect(service.addresses[0]).unwrap();
    setsockopt(&client, UdpGsoSegment, &4).unwrap();
    // The handler is busy with the first until it is told to finish, so the others wait in the socket.
    client.send(b"nap\n").unwrap();
    client.recv(&mut [0; 32]).unwrap();
    client.send(b"one.two.").unwrap();
    assert!(service.restart("udp_server loops=1"));
    for expected in ["one.", "two."] {
        let mut answer = [0; 32];
        let len = client.recv(&mut answer).unwrap();
        assert_eq!(
            answer[..len],
            *format!("{} {expected}\n", service.pid).as_bytes()
        );
    }
}

#[test]
fn bind_finds_an_activated_socket_and_passes_it_on() {
    Service::folder();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let plan = format!("address={}", listener.local_addr().unwrap());
    let script = r#"LISTEN_PID=$$ LISTEN_FDS=1 exec ./program "$@" 3<&0 </dev/null"#;
    let mut service = Service::launch(
        &plan,
        script,
        OwnedFd::from(listener.try_clone().unwrap()).into(),
    );
    assert!(service.next_notice().ends_with("READY=1\n"));
    assert_eq!(service.client(0).ask().0, service.pid);
    let old = service.pid;
    assert!(service.restart(&plan));
    service.report_of(old);
    assert_eq!(service.client(0).ask().0, service.pid);
}

#[test]
fn a_child_of_the_program_inherits_nothing_of_the_handover() {
    let mut service = Service::start("child");
    let read = |service: &Service, name| fs::read_to_string(service.folder.join(name)).unwrap();
    let before = read(&service, "variables");
    assert!(service.restart("child"));
    assert_eq!(read(&service, "variables"), before);
    let descriptors = read(&service, "descriptors");
    assert!(descriptors.starts_with("/dev/null\n"), "{descriptors}");
    let of_test = fs::read_link("/proc/self/fd/2").unwrap();
    let mut others = descriptors.lines().filter(|it| *it != of_test.as_os_str());
    assert!(others.all(|it| !it.starts_with("socket")), "{descriptors}");
}

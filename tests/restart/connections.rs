//! Connections that move.

use std::cell::Cell;
use std::io::{BufReader, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use futures::future::join_all;
use futures::{AsyncBufReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::service::{Client, PATIENCE, Service};
use crate::support::{self, eventually};

#[test]
fn a_pipeline_goes_on_from_its_state_and_half_a_line_while_another_drains() {
    let mut service = Service::start("");
    let (mut tcp, mut unix, mut stays) =
        (service.client(0), service.unix_client(), service.client(1));
    let old = service.pid;
    // The answer shows that the half has been read too.
    tcp.send("whole\nfirst half");
    assert_eq!(tcp.try_answer().unwrap(), (old, 1, "whole".into()));
    assert_eq!((unix.ask(), stays.ask()), ((old, 1), (old, 0)));

    assert!(service.restart(""));
    assert_eq!(service.report_of(old), "Some(2) Some(1) true");
    assert_eq!(
        stays.try_answer().unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );
    assert!(service.restart(""));
    tcp.send(", second half\n");
    assert_eq!(
        tcp.try_answer().unwrap(),
        (service.pid, 2, "first half, second half".into())
    );
    assert_eq!(unix.ask(), (service.pid, 2));
}

#[test]
fn mail_is_sent_before_the_move_and_input_behind_it_is_answered_after() {
    let mut service = Service::start("");
    let (old, mut client) = (service.pid, service.client(0));
    client.send("mail\nbehind\n");
    assert_eq!(client.try_answer().unwrap(), (old, 1, "mail".into()));
    assert!(service.restart(""));
    (0..1000)
        .for_each(|number| assert_eq!(client.try_answer().unwrap(), (old, 0, number.to_string())));
    assert_eq!(
        client.try_answer().unwrap(),
        (service.pid, 2, "behind".into())
    );
}

#[test]
fn a_client_that_reads_late_moves_late_and_follows_a_second_restart() {
    let mut service = Service::start("");
    let (first, mut client) = (service.pid, service.unix_client());
    // The answer is more than a Unix socket holds, so the first process cannot finish it yet.
    let long = "x".repeat(900_000);
    client.send(format!("{long}\n"));
    std::io::BufRead::fill_buf(&mut client.0).unwrap();
    assert!(service.restart("") && service.restart(""));
    assert_eq!(client.try_answer().unwrap(), (first, 1, long));
    assert_eq!(client.ask(), (service.pid, 2));
    assert_eq!(service.report_of(first), "Some(1) Some(0) true");
}

#[cfg(feature = "websocket")]
#[test]
fn a_websocket_moves_at_any_byte_of_a_fragmented_message() {
    let mut service = Service::start("");
    let frame = |first: u8, text: &[u8]| {
        let masked = text
            .iter()
            .zip([1, 2, 3, 4].iter().cycle())
            .map(|(byte, mask)| byte ^ mask);
        Vec::from_iter(
            [first, 0x80 | text.len() as u8, 1, 2, 3, 4]
                .into_iter()
                .chain(masked),
        )
    };
    let text = "déjà vu".as_bytes();
    let message = [
        frame(0x01, &text[..2]),
        frame(0x00, b""),
        frame(0x80, &text[2..]),
    ]
    .concat();
    let answer = |client: &mut Client<_>| {
        let mut header = [0; 2];
        client.0.read_exact(&mut header).unwrap();
        assert_eq!(header[0], 0x81);
        let mut text = vec![0; header[1].into()];
        client.0.read_exact(&mut text).unwrap();
        String::from_utf8(text).unwrap()
    };
    let clients = Vec::from_iter((0..message.len()).map(|cut| {
        let mut client = service.client(2);
        client.send(
            "GET / HTTP/1.1\r\nHost: here\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
            Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
        );
        std::io::BufRead::lines(&mut client.0).find(|line| line.as_ref().unwrap().is_empty());
        client.send([&frame(0x81, b"before"), &message[..cut]].concat());
        assert_eq!(answer(&mut client), format!("{} before", service.pid));
        client
    }));
    assert!(service.restart("") && service.restart(""));
    for (cut, mut client) in clients.into_iter().enumerate() {
        client.send(&message[cut..]);
        assert_eq!(
            answer(&mut client),
            format!("{} déjà vu", service.pid),
            "{cut}"
        );
    }
}

/// `scripts/slow-checks restarts` runs this with far more of both, and holds it to the longest wait.
#[test]
fn clients_that_send_all_the_while_lose_no_line() {
    let mut service = Service::start("");
    let setting = |name, default| env::var(name).map_or(default, |it| it.parse().unwrap());
    let (clients, restarts) = (setting("RESTART_CLIENTS", 200), setting("RESTARTS", 4));
    support::set_descriptor_limit(clients + 1000);
    let (address, pause) = (service.addresses[0], Duration::from_micros(25 * clients));
    let (is_connected, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();

    let converse = async |index: u64, channel: &TcpChannel, longest: &Cell<Duration>| {
        let (mut answers, mut writer) =
            (futures::io::BufReader::with_capacity(128, channel), channel);
        loopgroup::time::sleep(pause * index as u32 / clients as u32).await;
        for number in (1..)
            .step_by(2)
            .take_while(|_| !is_over.load(Ordering::Relaxed))
        {
            let began = Instant::now();
            writer
                .write_all(format!("{number}\n{}\n", number + 1).as_bytes())
                .await
                .unwrap();
            for number in [number, number + 1] {
                let mut answer = String::new();
                answers.read_line(&mut answer).await.unwrap();
                assert!(
                    answer.ends_with(&format!(" {number} {number}\n")),
                    "{answer:?} for {number}"
                );
            }
            longest.set(longest.get().max(began.elapsed()));
            loopgroup::time::sleep(pause).await;
        }
    };
    let talk = async || {
        let (mut channels, longest) = (Vec::new(), Cell::default());
        for _ in 0..clients {
            channels.push(TcpChannel::connect(address).await.unwrap());
        }
        is_connected.store(true, Ordering::Relaxed);
        join_all(
            (0..)
                .zip(&channels)
                .map(|(index, channel)| converse(index, channel, &longest)),
        )
        .await;
        longest.get()
    };
    thread::scope(|scope| {
        let talking = scope.spawn(|| loopgroup::block_on(talk()));
        let restarting = scope.spawn(|| {
            eventually("the clients connect", || {
                is_connected.load(Ordering::Relaxed)
            });
            let mut most = None;
            for _ in 0..restarts {
                // On io_uring, a stream gets a receive of its own after a few reads.
                thread::sleep(5 * pause);
                let old = service.pid;
                assert!(service.restart(""));
                assert_eq!(
                    service.report_of(old),
                    format!("Some({clients}) Some(0) true")
                );
                let most = *most.get_or_insert_with(|| descriptors(service.pid));
                eventually("descriptors do not grow", || {
                    descriptors(service.pid) <= most + 2
                });
            }
        });
        let restarted = restarting.join();
        is_over.store(true, Ordering::Relaxed);
        println!(
            "the longest wait: {} ms",
            talking.join().unwrap().as_millis()
        );
        restarted.unwrap();
    });
}

/// What the first release with restarts sends, byte for byte. Every later one must take over from it.
#[test]
fn a_recorded_handover_is_taken_over() {
    const MAGIC: &[u8] = b"loopgroup handover\n";
    const INPUT: &[u8] = b"\x0d\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0input";
    const LISTENER: &[u8] = b"\x32\0\0\0\0\0\0\0\x08\0\0\0\0\0\0\0listener\
        \x12\0\0\0\0\0\0\0stream 127.0.0.1:0\0\0\0\0\0\0\0\0";
    const END: &[u8] = b"\x0b\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0end";
    const SERVES: &[u8] = b"\x1c\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0serves\x06\0\0\0\0\0\0\0socket";
    const READY: &[u8] = b"\x05\0\0\0\0\0\0\0ready\x01\0\0\0\0\0\0\x001";
    const GO: &[u8] = b"\x0a\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0go";
    const CONNECTIONS: &[u8] =
        b"\x5e\0\0\0\0\0\0\0\x0b\0\0\0\0\0\0\0connections\x01\0\0\0\0\0\0\x001\
        \x06\0\0\0\0\0\0\0socket\x04\0\0\0\0\0\0\0half\x08\0\0\0\0\0\0\0pipeline\
        \x08\0\0\0\0\0\0\0\x29\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
    const TAKEN: &[u8] = b"\x0d\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0taken";
    const REFUSED: &[u8] = b"\x0f\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0refused";

    Service::folder();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (link, theirs) = UnixStream::pair().unwrap();
    link.set_read_timeout(Some(PATIENCE)).unwrap();
    let send = |bytes: &[u8], socket: &dyn AsFd| {
        let (sockets, mut space) = ([socket.as_fd()], [MaybeUninit::uninit(); 64]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&sockets)));
        sendmsg(
            &link,
            &[IoSlice::new(bytes)],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
    };
    let wait_for = |expected: &[u8]| {
        let mut heard = Vec::new();
        while !heard.ends_with(expected) {
            heard.push(0);
            (&link)
                .read_exact(heard.last_chunk_mut::<1>().unwrap())
                .unwrap();
        }
    };
    (&link).write_all(MAGIC).unwrap();
    send(INPUT, &fs::File::open("/dev/null").unwrap());
    send(LISTENER, &listener);
    (&link).write_all(END).unwrap();
    let service = Service::launch("", r#"exec ./program "$@""#, OwnedFd::from(theirs).into());
    wait_for(SERVES);
    wait_for(READY);
    (&link).write_all(GO).unwrap();

    let (client, moved) = UnixStream::pair().unwrap();
    moved.set_nonblocking(true).unwrap();
    let mut of_another_version = CONNECTIONS.to_vec();
    of_another_version[35] = b'9';
    send(&of_another_version, &moved);
    wait_for(REFUSED);
    send(CONNECTIONS, &moved);
    wait_for(TAKEN);
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut client = Client(BufReader::new(client));
    client.send(" a line\n");
    assert_eq!(
        client.try_answer().unwrap(),
        (service.pid, 42, "half a line".into())
    );
    assert_eq!(service.addresses[0], listener.local_addr().unwrap());
    assert_eq!(service.client(0).ask(), (service.pid, 1));
}

#[test]
fn the_example_goes_on_counting() {
    let mut example = support::Example::serve("restart", &[]);
    let mut client = BufReader::new(std::net::TcpStream::connect(example.addr).unwrap());
    client.get_ref().set_read_timeout(Some(PATIENCE)).unwrap();
    let mut ask = || {
        client.get_mut().write_all(b"line\n").unwrap();
        std::io::BufRead::lines(&mut client)
            .next()
            .unwrap()
            .unwrap()
    };
    assert_eq!(ask(), format!("{} 1", example.pid()));
    let new = example.restart();
    assert_eq!(ask(), format!("{} 2", new.0));
}

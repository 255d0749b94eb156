//! The cases. Each runs on a loop of its own, once for each transport.

use std::cell::Cell;
use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt, join};
use loopgroup::net::Channel;
use loopgroup::net::socket2::SockRef;
use loopgroup::task::spawn_local;
use tokio_test::{assert_pending, assert_ready_ok, task};

use super::{End, Transport};
use crate::fixtures::{
    assert_fails, assert_reads, group, next_turn, pattern, rest, this_loop, until, until_quiet,
};

/// Far more than a [`cramped`] pair holds.
const PLENTY: usize = 2 << 20;

async fn cramped<T: Transport>() -> (T::End, T::End) {
    let (near, far) = T::pair().await;
    for end in [near.shared(), far.shared()] {
        SockRef::from(&end).set_send_buffer_size(128 << 10).unwrap();
        SockRef::from(&end).set_recv_buffer_size(128 << 10).unwrap();
    }
    (near, far)
}

pub(super) async fn bytes_cross_both_ways_at_once_intact<T: Transport>() {
    let sent = pattern(PLENTY);
    let exchange = async |end: T::End| {
        let (reader, mut writer) = end.split();
        let send = async {
            writer.write_all(&sent).await.unwrap();
            writer.close().await.unwrap();
        };
        assert!(join!(rest(reader), send).0 == sent);
    };
    let (near, far) = cramped::<T>().await;
    join!(exchange(near), exchange(far));
}

pub(super) async fn vectored_writes_and_reads_use_every_buffer<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let parts = [&b"ab"[..], b"", b"cde"].map(IoSlice::new);
    assert_eq!(near.write_vectored(&parts).await.unwrap(), 5);
    let (mut head, mut tail) = ([0; 1], [0; 8]);
    let mut parts = [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)];
    assert_eq!(far.read_vectored(&mut parts).await.unwrap(), 5);
    assert_eq!((&head, &tail[..4]), (b"a", &b"bcde"[..]));
}

pub(super) async fn more_buffers_than_the_system_takes_lose_nothing<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let sent = pattern(3000);
    let mut parts: Vec<_> = sent.chunks(1).map(IoSlice::new).collect();
    let mut unwritten = &mut parts[..];
    while !unwritten.is_empty() {
        let len = near.write_vectored(unwritten).await.unwrap();
        IoSlice::advance_slices(&mut unwritten, len);
    }
    next_turn().await;
    let (mut received, mut len) = (vec![0; sent.len()], 0);
    while len < sent.len() {
        let mut parts: Vec<_> = received[len..].chunks_mut(1).map(IoSliceMut::new).collect();
        len += far.read_vectored(&mut parts).await.unwrap();
    }
    assert_eq!(received, sent);
}

pub(super) async fn empty_buffers_disturb_nothing<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    assert_eq!(near.write(&[]).await.unwrap(), 0);
    near.write_all(b"after").await.unwrap();
    next_turn().await;
    assert_eq!(far.read(&mut []).await.unwrap(), 0);
    assert_reads(&mut far, b"after").await;
}

pub(super) async fn data_and_eof_in_one_event_give_five_then_zero<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let mut buf = [0; 64];
    assert_pending!(task::spawn(near.read(&mut buf)).poll());
    far.write_all(b"hello").await.unwrap();
    drop(far);
    near.closed().await;
    for expected in [5, 0, 0] {
        assert_eq!(near.read(&mut buf).await.unwrap(), expected);
    }
}

pub(super) async fn close_sends_eof_and_leaves_reading_open<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    near.write_all(b"request").await.unwrap();
    near.close().await.unwrap();
    assert_eq!(rest(&mut far).await, b"request");
    near.close().await.unwrap();
    far.write_all(b"reply").await.unwrap();
    drop(far);
    assert_eq!(rest(&mut near).await, b"reply");
    near.close().await.unwrap();
    assert_fails(near.write(b"more").await, ErrorKind::BrokenPipe, &[]);
}

pub(super) async fn reading_resumes_after_its_budget_with_no_new_event<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let sent = pattern(2000);
    far.write_all(&sent).await.unwrap();
    next_turn().await;
    let other = spawn_local(async {});
    for byte in sent.chunks(1) {
        assert_reads(&mut near, byte).await;
    }
    assert!(other.is_finished(), "the reader never yielded");
}

pub(super) async fn a_writer_parks_while_a_half_closed_peer_does_not_read<T: Transport>() {
    let (mut near, mut far) = cramped::<T>().await;
    far.close().await.unwrap();
    let writer = spawn_local(async move { near.write_all(&pattern(PLENTY)).await });
    until_quiet(&this_loop()).await;
    assert!(!writer.is_finished());
    assert!(rest(far).await == pattern(PLENTY));
    writer.await.unwrap().unwrap();
}

pub(super) async fn a_parked_writer_fails_when_the_peer_goes<T: Transport>() {
    let (mut near, far) = cramped::<T>().await;
    // A peer that has replied discards input for a while, and so this may have to write again.
    let writer =
        spawn_local(async move { futures::io::copy(futures::io::repeat(0), &mut near).await });
    until_quiet(&this_loop()).await;
    drop(far);
    let kind = writer.await.unwrap().unwrap_err().kind();
    assert!(
        matches!(kind, ErrorKind::BrokenPipe | ErrorKind::ConnectionReset),
        "{kind}"
    );
}

pub(super) async fn tasks_that_read_one_channel_all_finish_without_spinning<T: Transport>() {
    let (near, mut far) = T::pair().await;
    let (near, done) = (Rc::new(near), Rc::new(Cell::new(0)));
    for _ in 0..3 {
        let (near, done) = (near.clone(), done.clone());
        spawn_local(async move {
            assert_reads(&mut near.shared(), b"x").await;
            done.set(done.get() + 1);
        });
    }
    for served in 1..=3 {
        until_quiet(&this_loop()).await;
        far.write_all(b"x").await.unwrap();
        until(|| done.get() == served).await;
    }
}

pub(super) async fn tasks_that_write_one_channel_all_finish_without_spinning<T: Transport>() {
    let (near, far) = cramped::<T>().await;
    let near = Rc::new(near);
    let writers = [1, 2].map(|byte| {
        let near = near.clone();
        spawn_local(async move { near.shared().write_all(&vec![byte; PLENTY]).await.unwrap() })
    });
    drop(near);
    until_quiet(&this_loop()).await;
    assert_eq!(rest(far).await.len(), 2 * PLENTY);
    assert!(join_all(writers).await.iter().all(Result::is_ok));
}

pub(super) async fn input_wakes_the_reader_and_frees_its_waker<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let mut buf = [0; 8];
    let mut read = task::spawn(near.read(&mut buf));
    assert_pending!(read.poll());
    let references = read.waker_ref_count();
    for _ in 0..20 {
        assert_pending!(read.poll());
    }
    assert_eq!(read.waker_ref_count(), references);
    next_turn().await;
    assert!(!read.is_woken(), "being writable woke a reader");

    far.write_all(b"x").await.unwrap();
    until(|| read.is_woken()).await;
    assert_eq!(read.waker_ref_count(), references - 1);
    assert_eq!(assert_ready_ok!(read.poll()), 1);
}

pub(super) async fn dropping_a_channel_frees_its_wakers_though_its_info_lives<T: Transport>() {
    let (mut near, _far) = T::pair().await;
    let _info = near.shared().info().clone();
    let mut tasks = [task::spawn(()), task::spawn(())];
    let unused = tasks[0].waker_ref_count();
    for task in &mut tasks {
        assert_pending!(
            task.enter(|cx, _| futures::FutureExt::poll_unpin(&mut near.read(&mut [0]), cx))
        );
        assert_eq!(task.waker_ref_count(), unused + 1);
    }
    drop(near);
    assert_eq!(tasks.map(|task| task.waker_ref_count()), [unused; 2]);
}

pub(super) async fn closed_tells_of_the_peer_going_and_reads_nothing<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let mut closed = task::spawn(near.closed());
    assert_pending!(closed.poll());
    far.write_all(b"unread").await.unwrap();
    until_quiet(&this_loop()).await;
    assert_pending!(closed.poll());

    drop(far);
    until(|| closed.is_woken() && closed.poll().is_ready()).await;
    drop(closed);
    assert_eq!(rest(&mut near).await, b"unread");
}

pub(super) async fn our_own_close_is_not_the_peer_going<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    near.close().await.unwrap();
    far.closed().await;
    next_turn().await;
    assert_pending!(task::spawn(near.closed()).poll());
    far.close().await.unwrap();
    near.closed().await;
}

pub(super) async fn another_thread_can_use_it_and_is_counted<T: Transport>() {
    let home = group("home", 1);
    let (mut near, mut far) = home.spawn(T::pair()).await.unwrap();
    assert_eq!(home.metrics().off_loop_polls, 0);
    for _ in 0..200 {
        join!(assert_reads(&mut near, b"x"), async {
            far.write_all(b"x").await.unwrap()
        });
    }
    assert!(home.metrics().off_loop_polls >= 400);
    assert_eq!(near.shared().info().event_loop(), &home.loops()[0]);
    assert_eq!(
        (home.metrics().channels, this_loop().metrics().channels),
        (2, 0)
    );
    drop((near, far));
    until(|| home.metrics().channels == 0).await;
    assert!(home.shutdown_gracefully().await.is_clean());
}

pub(super) async fn it_fails_once_its_loop_has_stopped<T: Transport>() {
    let home = group("home", 1);
    let (mut near, mut far) = home.spawn(T::pair()).await.unwrap();
    let mut buf = [0; 8];
    let (waiting, ..) = join!(near.read(&mut buf), far.closed(), async {
        home.shutdown_now().await
    });
    assert_fails(waiting, ErrorKind::Other, &["home-0", "stopped"]);
    assert_fails(
        far.write(b"x").await,
        ErrorKind::Other,
        &["home-0", "stopped"],
    );
}

pub(super) async fn readable_waits_for_input_or_eof_and_consumes_nothing<T: Transport>() {
    let (near, mut far) = T::pair().await;
    let mut buf = [0; 8];
    for (message, room) in [(&b"short"[..], 8), (b"full", 4), (b"", 8)] {
        let mut readable = task::spawn(near.readable());
        assert_pending!(readable.poll());
        assert_fails(near.try_read(&mut buf), ErrorKind::WouldBlock, &[]);
        match message {
            b"" => far.close().await.unwrap(),
            _ => far.write_all(message).await.unwrap(),
        }
        until(|| readable.is_woken()).await;
        assert_ready_ok!(readable.poll());
        near.readable().await.unwrap();
        let len = near.try_read(&mut buf[..room]).unwrap();
        assert_eq!(&buf[..len], message);
    }
}

pub(super) async fn try_read_and_try_write_carry_every_byte_in_order<T: Transport>() {
    let (near, far) = cramped::<T>().await;
    let (sent, mut received) = (pattern(PLENTY), Vec::new());
    let send = async {
        let (near, mut unsent) = (near, &sent[..]);
        while !unsent.is_empty() {
            near.writable().await.unwrap();
            match near.try_write(unsent) {
                Ok(len) => unsent = &unsent[len..],
                refused => assert_fails(refused, ErrorKind::WouldBlock, &[]),
            }
        }
    };
    let receive = async {
        let mut buf = [0; 5000];
        loop {
            far.readable().await.unwrap();
            match far.try_read(&mut buf).unwrap() {
                0 => break,
                len => received.extend_from_slice(&buf[..len]),
            }
        }
    };
    join!(send, receive);
    assert!(received == sent);
}

pub(super) async fn writable_waits_from_a_refused_write_until_there_is_room<T: Transport>() {
    let (near, mut far) = cramped::<T>().await;
    let (chunk, mut written) = (pattern(64 << 10), 0);
    // Acknowledgements make room for a while, though the peer reads nothing.
    while task::spawn(near.writable()).poll().is_ready() {
        while let Ok(len) = near.try_write(&chunk) {
            written += len;
        }
        assert_pending!(task::spawn(near.writable()).poll());
        until_quiet(&this_loop()).await;
    }
    let mut writable = task::spawn(near.writable());
    assert_pending!(writable.poll());
    far.read_exact(&mut vec![0; written]).await.unwrap();
    until(|| writable.is_woken()).await;
    assert_ready_ok!(writable.poll());
    assert_eq!(near.try_write(b"x").unwrap(), 1);
}

pub(super) async fn peek_waits_for_input_and_leaves_it<T: Transport>() {
    let (mut near, mut far) = T::pair().await;
    let mut buf = [0; 8];
    assert_pending!(task::spawn(near.peek(&mut buf)).poll());
    far.write_all(b"hello").await.unwrap();
    assert_eq!(near.peek(&mut buf[..2]).await.unwrap(), 2);
    assert_eq!(near.peek(&mut buf).await.unwrap(), 5);
    assert_eq!(&buf[..5], b"hello");
    assert_reads(&mut near, b"hello").await;
    drop(far);
    assert_eq!(near.peek(&mut buf).await.unwrap(), 0);
}

pub(super) async fn a_reset_ends_the_waits_and_is_left_for_the_attempts<T: Transport>() {
    let (near, far) = T::pair().await;
    near.try_write(b"unread").unwrap();
    far.readable().await.unwrap();
    SockRef::from(&far.shared())
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(far);
    near.closed().await;
    near.readable().await.unwrap();
    near.writable().await.unwrap();
    assert_fails(near.try_read(&mut [0]), ErrorKind::ConnectionReset, &[]);
    assert_fails(near.try_write(b"x"), ErrorKind::BrokenPipe, &[]);
}

pub(super) async fn input_wakes_every_task_that_waits_for_readable<T: Transport>() {
    let (near, far) = T::pair().await;
    let near = Rc::new(near);
    let waiters = [(); 10].map(|()| {
        let near = near.clone();
        spawn_local(async move { near.readable().await.unwrap() })
    });
    until_quiet(&this_loop()).await;
    assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
    far.try_write(b"x").unwrap();
    assert!(join_all(waiters).await.iter().all(Result::is_ok));
}

pub(super) async fn a_task_that_is_always_ready_still_yields<T: Transport>() {
    let (near, far) = T::pair().await;
    far.try_write(b"x").unwrap();
    near.readable().await.unwrap();
    for reads in [true, false] {
        let other = spawn_local(async {});
        for _ in 0..1000 {
            match reads {
                true => near.readable().await.unwrap(),
                false => near.writable().await.unwrap(),
            }
        }
        assert!(other.is_finished());
    }
}

pub(super) async fn waits_and_attempts_fail_once_the_loop_has_stopped<T: Transport>() {
    let home = group("home", 1);
    let (near, _far) = home.spawn(T::pair()).await.unwrap();
    let (waiting, _) = join!(near.readable(), async { home.shutdown_now().await });
    for result in [
        waiting,
        near.writable().await,
        near.peek(&mut [0]).await.map(drop),
        near.try_read(&mut [0]).map(drop),
        near.try_write(b"x").map(drop),
    ] {
        assert_fails(result, ErrorKind::Other, &["home-0", "stopped"]);
    }
}

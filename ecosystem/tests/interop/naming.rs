//! The HTTP request in hand, as dumps, stalls and reports name it.

use std::sync::mpsc;

use axum::Router;
use futures::channel::oneshot;
use loopgroup::EventLoopGroup;
use loopgroup::interop::hyper1;
use loopgroup::task::{TaskInfo, spawn_local};

use crate::fixtures::*;
use crate::support::{ms, run};

/// Each request waits until the value that it sends is dropped.
fn waiting_app() -> (Router, async_channel::Receiver<oneshot::Sender<()>>) {
    let (begin, begun) = async_channel::unbounded();
    let waits = async move || {
        let (release, released) = oneshot::channel();
        begin.try_send(release).unwrap();
        let _ = released.await;
        "done"
    };
    (Router::new().fallback(waits), begun)
}

fn requests<'a>(tasks: impl IntoIterator<Item = &'a TaskInfo>) -> Vec<String> {
    let request = |task: &TaskInfo| Some(task.work()?.split_once(": ")?.1.to_owned());
    let mut requests = Vec::from_iter(tasks.into_iter().filter_map(request));
    requests.sort();
    requests
}

async fn dumped_requests(workers: &EventLoopGroup) -> Vec<String> {
    requests(workers.dump().await.loops()[0].tasks())
}

#[test]
fn a_dump_has_the_method_and_the_escaped_path_without_the_query_until_the_response() {
    let long = format!("/{}", "a".repeat(1000));
    let cases = [
        ("/pay?token=secret", "DELETE /pay".to_owned()),
        ("http://user:secret@test/pay?", "DELETE /pay".to_owned()),
        (
            "/\"\u{202e}\u{9b}",
            r#"DELETE /\"\u{202e}\u{9b}"#.to_owned(),
        ),
        (&long, format!("DELETE {}", &long[..193])),
    ];
    run(async {
        let (workers, (app, begun)) = (patient_group(1), waiting_app());
        let server = serve_app(&workers, app).await;
        for (target, shown) in cases {
            let head = format!("DELETE {target} HTTP/1.1\r\nhost: test\r\n\r\n");
            let mut client = dial(server.local_addr(), head.as_bytes()).await;
            let held = begun.recv().await.unwrap();
            assert_eq!(dumped_requests(&workers).await, [shown]);
            drop(held);
            read_through(&mut client, "done").await;
            assert_eq!(dumped_requests(&workers).await, [""; 0]);
        }
        server.close().await;
    });
}

#[test]
fn each_http2_stream_is_named_and_so_is_a_request_that_a_drain_cuts() {
    run(async {
        let (workers, (app, begun)) = (patient_group(1), waiting_app());
        let server = serve_app(&workers, app).await;
        let mut client = http2_client(dial(server.local_addr(), b"").await).await;
        let mut held = Vec::new();
        for path in ["/a?secret", "/b"] {
            spawn_local(client.send_request(request(path)));
            held.push(begun.recv().await.unwrap());
        }
        assert_eq!(dumped_requests(&workers).await, ["GET /a", "GET /b"]);

        let _http1 = dial(server.local_addr(), GET).await;
        held.push(begun.recv().await.unwrap());
        let report = workers.shutdown_within(ms(10)).await;
        let cut = requests(report.cut_tasks());
        assert!(cut.contains(&"GET /".to_owned()), "{report}");
    });
}

#[test]
fn a_stall_names_the_peer_and_the_request() {
    run(async {
        let (report, stalls) = async_channel::unbounded();
        let workers = EventLoopGroup::builder().size(1).stall_threshold(ms(5));
        let workers = workers.on_stall(move |stall| _ = report.try_send(stall.to_string()));
        let (begin, begun) = async_channel::unbounded();
        let blocks = async move || {
            let (release, released) = mpsc::channel::<()>();
            begin.try_send(release).unwrap();
            let _ = released.recv();
        };
        let server = serve_app(&workers.build().unwrap(), Router::new().fallback(blocks)).await;
        for is_http2 in [false, true] {
            let head = b"GET /slow?secret HTTP/1.1\r\nhost: test\r\n\r\n";
            let client = dial(server.local_addr(), if is_http2 { b"" } else { head }).await;
            let peer = format!("with {}, open for", client.local_addr().unwrap());
            let _open = match is_http2 {
                true => Ok(spawn_local(
                    http2_client(client)
                        .await
                        .send_request(request("/slow?secret")),
                )),
                false => Err(client),
            };
            let _held = begun.recv().await.unwrap();
            let names_it = |stall: String| stall.contains(&peer) && stall.ends_with(": GET /slow");
            while !names_it(stalls.recv().await.unwrap()) {}
        }
        server.close().await;
    });
}

#[test]
#[cfg(all(unix, not(mio_unsupported_force_poll_poll)))]
fn a_stall_in_a_task_of_tokios_is_not_blamed_on_a_request_that_waits_in_another() {
    run(async {
        let (report, stalls) = async_channel::unbounded();
        let workers = EventLoopGroup::builder().size(1).stall_threshold(ms(5));
        let workers = workers.on_stall(move |stall| _ = report.try_send(stall.task().clone()));
        let (workers, (app, begun)) = (workers.with_tokio().build().unwrap(), waiting_app());
        let handler = async |channel: loopgroup::net::TcpChannel| {
            tokio::spawn(hyper1::serve(channel, app)).await?
        };
        let server = listen(&workers, handler).await;
        let _client = dial(server.local_addr(), GET).await;
        let _waiting = begun.recv().await.unwrap();

        let ((_release, released), (enter, entered)) = (mpsc::channel::<()>(), oneshot::channel());
        workers.submit(|| {
            drop(tokio::spawn(
                async move { (enter.send(()), released.recv()) },
            ))
        });
        entered.await.unwrap();
        while stalls.try_recv().is_ok() {}
        let task = loop {
            let task = stalls.recv().await.unwrap();
            if task.name() == Some("tokio") {
                break task;
            }
        };
        assert_eq!(task.work(), None);
        workers.shutdown_now();
    });
}

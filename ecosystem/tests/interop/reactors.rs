//! No adapter starts a reactor of its own.

use futures::join;
use loopgroup::interop::hyper1::{Connector, client_builder, serve};
use loopgroup::net::TcpListener;
use loopgroup::task::spawn_local;

use crate::fixtures::*;
use crate::support::{isolated, run, thread_names};

/// The threads that tokio and async-io start for their reactors.
fn other_reactors(pid: u32) -> Vec<String> {
    let mut names = thread_names(pid);
    names.retain(|name| {
        ["tokio-", "async-io"]
            .iter()
            .any(|known| name.starts_with(known))
    });
    names
}

#[track_caller]
pub(crate) fn assert_no_other_reactor(pid: u32) {
    assert_eq!(other_reactors(pid), [""; 0]);
}

#[test]
fn http_tls_quic_and_postgres_start_no_thread() {
    isolated(&[], || {
        let postgres = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let postgres_addr = postgres.local_addr().unwrap();
        std::thread::spawn(move || crate::mock_postgres::serve(postgres.accept()?.0));
        let threads = || thread_names(std::process::id()).len();
        let before = threads();
        run(async {
            let identity = Identity::new();
            let (listener, tls) = (
                TcpListener::bind("127.0.0.1:0").await.unwrap(),
                identity.acceptor().alpn(["h2"]),
            );
            let url = format!("https://{}/", listener.local_addr().unwrap())
                .parse()
                .unwrap();
            spawn_local(async move {
                serve(tls.accept(listener.accept().await?.0).await?, hello()).await
            });
            let connector = Connector::new().rustls023(identity.connector().alpn(["h2"]));
            let https = client_builder().build::<_, String>(connector);

            let (client, server) = (identity.quic_endpoint(), identity.quic_endpoint());
            let quic = client
                .connect(server.local_addr().unwrap(), "localhost")
                .unwrap();
            spawn_local(quic_echo(server));

            let config: tokio_postgres::Config = "user=test".parse().unwrap();
            let connecting =
                config.connect_raw(dial(postgres_addr, b"").await, tokio_postgres::NoTls);
            let (database, connection) = connecting.await.unwrap();
            spawn_local(connection);

            let (response, quic, row) = join!(
                https.get(url),
                quic,
                database.query_one("SELECT upper($1)", &[&"a"])
            );
            assert_eq!(text(response.unwrap()).await, "hello");
            assert_eq!(quic_exchange(&quic.unwrap(), b"ping").await, b"ping");
            assert_eq!(row.unwrap().get::<_, &str>(0), "A");
            assert_eq!(threads(), before);
            assert!(tokio::runtime::Handle::try_current().is_err());
        });
    });
}

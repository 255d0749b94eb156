//! hyper-util's pooled client.

use std::io;

use hyper::Version;
use loopgroup::Bootstrap;
use loopgroup::interop::hyper1::{Connector, client, client_builder, serve};
use loopgroup::net::{ChannelInfo, TcpListener};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn the_pool_reuses_a_connection_that_the_bootstrap_made() {
    run(async {
        let group = patient_group(1);
        let server = serve_app(&group, hello()).await;
        let connector = Connector::new().bootstrap(Bootstrap::new().attribute("marked"));
        let client = client_builder()
            .http2_only(true)
            .build::<_, String>(connector);
        for _ in 0..3 {
            let url = format!("http://localhost:{}/", server.local_addr().port());
            let response = client.get(url.parse().unwrap()).await.unwrap();
            let info = response.extensions().get::<ChannelInfo>().unwrap();
            assert_eq!(info.peer_addr(), Some(server.local_addr()));
            assert_eq!(info.attributes().get::<&str>().as_deref(), Some(&"marked"));
            assert_eq!(text(response).await, "hello");
        }
        assert_eq!(server.metrics().accepted, 1);
        group.shutdown_gracefully().await;
    });
}

#[test]
fn the_pool_works_through_a_shutdown_and_does_not_hold_it_up() {
    for http2 in [false, true] {
        run(async {
            let (servers, clients) = (patient_group(1), patient_group(1));
            let server = serve_app(&servers, hello()).await;
            let url: hyper::Uri = format!("http://{}/", server.local_addr()).parse().unwrap();
            let client = client_builder()
                .http2_only(http2)
                .build::<_, String>(Connector::new());

            let (shared, first) = (client.clone(), url.clone());
            clients
                .spawn(async move { text(shared.get(first).await.unwrap()).await })
                .await
                .unwrap();
            let shared = client.clone();
            let late = clients.spawn(async move {
                loopgroup::shutting_down().await;
                text(shared.get(url).await.unwrap()).await
            });
            assert!(clients.shutdown_gracefully().await.is_clean());
            assert_eq!(late.await.unwrap(), "hello");
            drop(client);
            servers.shutdown_gracefully().await;
        });
    }
}

#[test]
fn the_pool_closes_a_connection_that_stays_idle() {
    run(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let client = client_builder()
            .pool_idle_timeout(SOON)
            .build::<_, String>(Connector::new());
        let fetch = async { text(client.get(url.parse().unwrap()).await.unwrap()).await };
        let served = async {
            let http = loopgroup::interop::hyper1::Http::new().header_timeout(NEVER);
            http.serve(listener.accept().await.unwrap().0, hello())
                .await
                .unwrap();
        };
        assert_eq!(futures::join!(fetch, served).0, "hello");
    });
}

#[test]
fn alpn_decides_the_version_over_tls() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let tls = identity.acceptor().alpn(["h2", "http/1.1"]);
        let server = listen(&group, async move |channel| {
            serve(tls.accept(channel).await?, hello()).await
        })
        .await;
        for (offer, version) in [("h2", Version::HTTP_2), ("http/1.1", Version::HTTP_11)] {
            let connector = Connector::new().rustls023(identity.connector().alpn([offer]));
            let url = format!("https://{}/", server.local_addr()).parse().unwrap();
            let response = client_builder()
                .build::<_, String>(connector)
                .get(url)
                .await
                .unwrap();
            assert_eq!(response.version(), version);
            assert_eq!(text(response).await, "hello");
        }
        assert!(group.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_url_that_cannot_be_honoured_is_refused_without_its_secrets() {
    run(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        for (scheme, reason) in [("https", "has no TLS"), ("ftp", "neither http nor https")] {
            let url = format!("{scheme}://user:secret@{}/", listener.local_addr().unwrap());
            let error = causes(
                &client::<String>()
                    .get(url.parse().unwrap())
                    .await
                    .unwrap_err(),
            );
            assert!(
                error.contains(reason) && !error.contains("secret"),
                "{error}"
            );
        }
        assert!(futures::poll!(std::pin::pin!(listener.accept())).is_pending());
    });
}

/// Why a request fails when a socket option stops every attempt before it dials.
async fn failure_without_dialling(url: &str) -> String {
    let bootstrap = Bootstrap::new().option(|_| Err(io::Error::other("would dial")));
    let connector = Connector::new()
        .bootstrap(bootstrap)
        .rustls023(Identity::new().connector());
    let client = client_builder().build::<_, String>(connector);
    causes(&client.get(url.parse().unwrap()).await.unwrap_err())
}

#[test]
fn a_url_with_a_bad_port_is_refused() {
    for url in [
        "http://127.0.0.1:80800/",
        "http://127.0.0.1:808O/",
        "http://127.0.0.1:-1/",
        "http://127.0.0.1:secret/",
        "http://[::1]8080/",
        "https://user:secret@[::1]:80800/",
    ] {
        let error = run(failure_without_dialling(url));
        assert!(
            error.contains("0 to 65535") && !error.contains("secret"),
            "{url}: {error}"
        );
    }
}

#[test]
fn a_url_with_an_octal_hexadecimal_or_short_address_is_refused() {
    for host in ["127.0.0.010", "0x7f.0.0.1", "127.1", "2130706433"] {
        let error = run(failure_without_dialling(&format!("http://{host}/")));
        assert!(error.contains("four decimal numbers"), "{host}: {error}");
    }
}

#[test]
fn a_url_without_a_port_has_the_default_of_its_scheme() {
    for (url, addr) in [
        ("http://127.0.0.1/", "127.0.0.1:80"),
        ("http://127.0.0.1:/", "127.0.0.1:80"),
        ("http://user:1@[::1]/", "[::1]:80"),
        ("https://[::1]:/", "[::1]:443"),
    ] {
        let error = run(failure_without_dialling(url));
        assert!(error.contains(&format!("{addr}: cannot set")), "{error}");
    }
}

#[test]
fn a_url_gives_a_zone_by_name_or_number() {
    // Linux gives `lo` the index 1.
    for (zone, index) in [
        ("%25lo", 1),
        ("%251", 1),
        ("%lo", 1),
        ("%1", 1),
        ("%25", 25),
    ] {
        let error = run(failure_without_dialling(&format!(
            "http://[fe80::1{zone}]/"
        )));
        let dialled = format!("[fe80::1%{index}]:80: cannot set");
        assert!(error.contains(&dialled), "{zone}: {error}");
    }
}

#[test]
fn a_zone_is_no_part_of_the_name_that_tls_checks() {
    run(async {
        let (listener, identity) = (TcpListener::bind("[::1]:0").await.unwrap(), Identity::new());
        let port = listener.local_addr().unwrap().port();
        let url = format!("https://[::1%251]:{port}/").parse().unwrap();
        let connector = Connector::new().rustls023(identity.connector());
        let request = client_builder().build::<_, String>(connector).get(url);
        let handshake = async {
            let channel = listener.accept().await.unwrap().0;
            identity.acceptor().accept(channel).await
        };
        // The certificate is for other names, so the error shows which name was checked.
        let error = causes(&futures::join!(request, handshake).0.unwrap_err());
        assert!(error.contains("not valid for name \"::1\""), "{error}");
    });
}

#[test]
fn pooled_connections_end_with_the_group_that_opened_them() {
    run(async {
        let (backend, opener) = (patient_group(1), patient_group(1));
        let server = serve_app(&backend, hello()).await;
        let url: hyper::Uri = format!("http://{}/", server.local_addr()).parse().unwrap();
        let pool = client::<String>();
        let first = pool.get(url.clone());
        let first = opener.spawn(async { text(first.await.unwrap()).await });
        assert_eq!(first.await.unwrap(), "hello");
        assert!(opener.shutdown_gracefully().await.is_clean());
        assert_eq!(text(pool.get(url).await.unwrap()).await, "hello");
        assert_eq!(server.metrics().accepted, 2);
    });
}

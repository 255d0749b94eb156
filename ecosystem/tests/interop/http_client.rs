//! hyper-util's pooled client.

use hyper::Version;
use loopgroup::Bootstrap;
use loopgroup::interop::hyper1::{Connector, client, client_builder, serve};
use loopgroup::net::{ChannelInfo, TcpListener};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn the_pool_reuses_a_connection_that_the_bootstrap_made() {
    run(async {
        let group = patient_group();
        let server = listen(&group, async |channel| serve(channel, hello()).await).await;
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
            let (servers, clients) = (patient_group(), patient_group());
            let server = listen(&servers, async |channel| serve(channel, hello()).await).await;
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
        let (group, identity) = (patient_group(), Identity::new());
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

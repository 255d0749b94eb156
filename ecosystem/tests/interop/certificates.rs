//! Certificates by name and while running, a PROXY header beneath TLS and HTTP, and pooled TLS.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use axum::{Extension, Router, routing::get};
use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::interop::hyper1::{self, Connector, client_builder};
use loopgroup::interop::rustls023::TlsStream;
use loopgroup::interop::rustls023::{Acceptor, Certificates};
use loopgroup::net::{ChannelInfo, Peekable, ProxyHeader, TcpChannel};
use loopgroup::{Bootstrap, Pool};

use crate::fixtures::*;
use crate::support::run;

type Ends = (TlsStream<TcpChannel>, TlsStream<TcpChannel>);

/// A handshake with a client that trusts only `trusted`.
async fn shake(tls: &Acceptor, trusted: &Identity, name: &str) -> io::Result<Ends> {
    let (client, server) = tls_pair(&trusted.connector(), name, tls).await;
    Ok((client?, server?))
}

fn load(certificates: &Certificates, name: &str, identity: &Identity) {
    certificates
        .load(name, &identity.cert, &identity.key)
        .unwrap();
}

#[test]
fn a_name_gets_its_own_certificate_then_a_wildcards_then_the_default() {
    run(async {
        let [own, wild, default] = ["www.a.test", "*.a.test", "deep.x.a.test"].map(Identity::named);
        let certificates = Certificates::new(provider());
        let tls = Acceptor::from_certificates(&certificates).unwrap();
        load(&certificates, "WWW.a.test.", &own);
        load(&certificates, "*.a.test", &wild);
        shake(&tls, &own, "www.A.test").await.unwrap();
        shake(&tls, &wild, "other.a.test").await.unwrap();
        assert!(shake(&tls, &wild, "127.0.0.1").await.is_err());

        load(&certificates, "*", &default);
        shake(&tls, &default, "deep.x.a.test").await.unwrap();
        shake(&tls, &default, "127.0.0.1").await.unwrap();
        assert!(!certificates.remove("*."));
        assert!(certificates.remove("www.a.test") && !certificates.remove("www.a.test"));
        shake(&tls, &wild, "www.a.test").await.unwrap();
        for name in ["", "a.*.test", "https://a.test", "a.test:443"] {
            let error = certificates.load(name, &own.cert, &own.key).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{name}");
        }
    });
}

#[test]
fn a_new_pair_drops_no_connection_and_a_bad_one_changes_nothing() {
    run(async {
        let (old, new, certificates) = (
            Identity::new(),
            Identity::new(),
            Certificates::new(provider()),
        );
        load(&certificates, "*", &old);
        let tls = Acceptor::from_certificates(&certificates).unwrap();
        let (mut client, mut server) = shake(&tls, &old, "localhost").await.unwrap();

        let error = certificates.load("*", &new.cert, &old.key).unwrap_err();
        assert!(
            error.to_string().contains("not that of the first"),
            "{error}"
        );
        let (whole, cut) = (
            std::fs::read(&new.cert).unwrap(),
            format!("{}.cut", new.cert),
        );
        for text in [&whole[..300], &[&whole, &whole[..300]].concat()] {
            std::fs::write(&cut, text).unwrap();
            assert!(certificates.load("*", &cut, &new.key).is_err());
        }
        shake(&tls, &old, "localhost").await.unwrap();

        load(&certificates, "*", &new);
        shake(&tls, &new, "localhost").await.unwrap();
        assert!(shake(&tls, &old, "localhost").await.is_err());
        client.write_all(b"still here").await.unwrap();
        client.flush().await.unwrap();
        read_through(&mut server, "still here").await;
    });
}

#[test]
fn the_client_that_a_proxy_names_shows_through_tls_and_http() {
    run(async {
        let (identity, group) = (Identity::new(), patient_group(1));
        let tls = identity.acceptor();
        let server = listen(&group, async move |channel| {
            let who = async |Extension(it): Extension<ChannelInfo>| {
                format!("{}!", it.peer_addr().unwrap())
            };
            let mut channel = Peekable::new(channel);
            channel.read_proxy_header(NEVER).await?;
            hyper1::serve(
                tls.accept(channel).await?,
                Router::new().route("/", get(who)),
            )
            .await
        });
        let far: SocketAddr = "192.0.2.1:7".parse().unwrap();
        let channel = dial(
            server.await.local_addr(),
            &ProxyHeader::new(far, far).to_v2(),
        )
        .await;
        let mut client = identity
            .connector()
            .connect("localhost", channel)
            .await
            .unwrap();
        client.write_all(GET).await.unwrap();
        client.flush().await.unwrap();
        assert!(
            read_through(&mut client, "!")
                .await
                .ends_with("192.0.2.1:7!")
        );
    });
}

#[test]
fn a_pool_reuses_tls_through_session_tickets_but_not_after_its_close() {
    run(async {
        let (identity, group) = (Identity::new(), patient_group(1));
        let (tls, connector) = (identity.acceptor(), identity.connector());
        let server = listen(&group, async move |channel| {
            let mut stream = tls.accept(channel).await?;
            stream.read_exact(&mut [0]).await?;
            stream.close().await
        });
        let addr = server.await.local_addr();
        let pool = Pool::builder(async move |addr: SocketAddr| {
            connector
                .connect("localhost", TcpChannel::connect(addr).await?)
                .await
        })
        .build();
        pool.acquire(addr).await.unwrap().release();
        loopgroup::time::sleep(SOON).await;
        let mut lease = pool.acquire(addr).await.unwrap();
        assert!(lease.is_reused());
        lease.write_all(b"x").await.unwrap();
        lease.flush().await.unwrap();
        lease.release();
        while pool.metrics().idle > 0 {
            loopgroup::time::sleep(SOON).await;
        }
    });
}

#[test]
fn the_http_client_asks_its_bootstraps_resolver() {
    run(async {
        let group = patient_group(1);
        let server = listen(&group, async |channel| {
            hyper1::serve(channel, hello()).await
        });
        let addr = server.await.local_addr();
        let bootstrap = Bootstrap::new().resolver(move |host, port| async move {
            assert_eq!((&*host, port), ("backend.test", 80));
            Ok(vec![addr])
        });
        let client = client_builder().build::<_, String>(Connector::new().bootstrap(bootstrap));
        let response = client.get("http://backend.test/".parse().unwrap()).await;
        assert_eq!(text(response.unwrap()).await, "hello");
    });
}

//! An HTTP reverse proxy, with plain HTTP and TLS on one port. Each client and its upstream
//! connections share a loop.
//!
//! ```text
//! cargo run --release --features hyper,rustls --example gateway 127.0.0.1:8080 localhost:8000
//!     --tls CERT KEY      Serves TLS too. SIGHUP reads the two files again.
//!     --proxy-protocol    Every connection must begin with a PROXY header.
//!     --rate BYTES        The most that a connection moves in a second, each way.
//!     --total-rate BYTES  The same for all of them together.
//! ```
//!
//! hyper sets two limits. Interim responses such as 103 are not passed on, and a trailer goes out
//! over HTTP/1.1 only if the message's `Trailer` field has named it.

mod message;
mod upgrade;
mod upstream;

use std::rc::Rc;
use std::time::Duration;
use std::{env, io};

use hyper::body::Incoming;
use hyper::header::UPGRADE;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use loopgroup::chooser::LeastBusyChooser;
use loopgroup::interop::hyper1::Http;
use loopgroup::interop::rustls023::{Acceptor, Certificates, rustls};
use loopgroup::net::{BoxChannel, Peekable, RateLimit, TcpChannel, Throttled};
use loopgroup::{EventLoopGroup, LoopLocal, Runner};

use message::Body;
use upgrade::Offer;
use upstream::Upstream;

const PATIENCE: Duration = Duration::from_secs(30);
const TLS_HANDSHAKE: u8 = 22;

fn main() -> io::Result<()> {
    let mut arguments = env::args().skip(1);
    let usage = || {
        io::Error::other(
            "usage: gateway ADDR UPSTREAM [--tls CERT KEY] [--proxy-protocol] [--rate BYTES] [--total-rate BYTES]",
        )
    };
    let mut next = || arguments.next().ok_or_else(usage);
    let (addr, upstream) = (next()?, next()?);
    let (mut door, mut tls_files) = (Door::default(), None);
    let rate = |text: String| text.parse().ok().filter(|rate| *rate > 0).ok_or_else(usage);
    while let Ok(flag) = next() {
        match &*flag {
            "--tls" => tls_files = Some((next()?, next()?)),
            "--proxy-protocol" => door.expects_proxy_header = true,
            "--rate" => door.rate = Some(rate(next()?)?),
            "--total-rate" => door.shared = Some([rate(next()?)?; 2].map(RateLimit::new)),
            _ => return Err(usage()),
        }
    }
    let http = Http::new()
        .body_timeout(PATIENCE)
        .write_stall_timeout(PATIENCE)
        .max_age(Duration::from_secs(600));

    let workers = EventLoopGroup::builder().chooser(LeastBusyChooser::new);
    Runner::new().workers(workers.build()?).run(async |groups| {
        if let Some((chain, key)) = tls_files {
            door.tls = Some(serve_certificate(chain, key)?);
        }
        let new_upstream = async move || io::Result::Ok(Upstream::new(upstream.clone()));
        let upstreams = LoopLocal::new(groups.workers(), new_upstream).await?;
        let serve = async move |channel: TcpChannel| {
            let service = service_fn(|request| answer(request, upstreams.get()));
            http.serve(door.open(channel).await?, service).await
        };
        let bootstrap = groups.server().max_connections(10_000);
        let server = bootstrap.child_handler(serve).bind(addr).await?;
        for addr in server.local_addrs() {
            println!("listening on {addr}");
        }
        Ok(())
    })
}

async fn answer(
    request: Request<Incoming>,
    upstream: Rc<Upstream>,
) -> hyper::http::Result<Response<Body>> {
    let own = |status| Response::builder().status(status).body(Body::default());
    forward(request, &upstream).await.or_else(own)
}

/// Gives the upstream's response, or the status of one that the gateway has to make itself.
async fn forward(
    mut request: Request<Incoming>,
    upstream: &Upstream,
) -> Result<Response<Body>, StatusCode> {
    let offer = Offer::take(&mut request)?;
    let mut request = message::for_upstream(request, &upstream.addr)?;
    if let Some(offer) = &offer {
        upgrade::announce(request.headers_mut(), &offer.protocols);
    }
    let (response, channel) = upstream.send(request).await?;
    match (response.status().as_u16(), offer) {
        (101, Some(offer)) => offer.switch(response, channel),
        (101, None) => Err(StatusCode::BAD_GATEWAY),
        (200..300, Some(offer)) if offer.is_connect() => Err(StatusCode::BAD_GATEWAY),
        (426, _) => {
            let required = message::list(response.headers(), UPGRADE);
            let mut response = message::for_client(response)?;
            upgrade::announce(response.headers_mut(), &required);
            Ok(response)
        }
        _ => message::for_client(response),
    }
}

/// All that lies between the socket and HTTP.
#[derive(Clone, Default)]
struct Door {
    rate: Option<u64>,
    /// For reading, and for writing.
    shared: Option<[RateLimit; 2]>,
    expects_proxy_header: bool,
    tls: Option<Acceptor>,
}

impl Door {
    async fn open(self, channel: TcpChannel) -> io::Result<BoxChannel> {
        let own = self.rate.map(|rate| [rate; 2].map(RateLimit::new));
        let mut channel = Throttled::new(channel);
        for [reading, writing] in own.into_iter().chain(self.shared) {
            channel = channel.read_limit(reading).write_limit(writing);
        }
        let mut channel = Peekable::new(channel);
        if self.expects_proxy_header {
            channel.read_proxy_header(PATIENCE).await?;
        }
        let first = channel
            .peek_until(PATIENCE, |bytes| bytes.first().copied())
            .await?;
        Ok(match self.tls {
            Some(tls) if first == TLS_HANDSHAKE => BoxChannel::new(tls.accept(channel).await?),
            _ => BoxChannel::new(channel),
        })
    }
}

/// Reads the files now, and again at each SIGHUP.
fn serve_certificate(chain: String, key: String) -> io::Result<Acceptor> {
    #[allow(
        deprecated,
        reason = "ring builds quickly, but has no post-quantum key exchange"
    )]
    let certificates = Certificates::new(rustls::crypto::ring::default_provider());
    let acceptor = Acceptor::from_certificates(&certificates)?.alpn(["h2", "http/1.1"]);
    let load = move || certificates.load("*", &chain, &key);
    load()?;
    #[cfg(unix)]
    {
        use loopgroup::signal::{Signal, Signals};
        use loopgroup::task::{Builder, spawn_blocking};

        let mut hang_ups = Signals::new([Signal::HANGUP])?;
        Builder::new().background(true).spawn_local(async move {
            while hang_ups.recv().await.is_some() {
                match spawn_blocking(load.clone()).await? {
                    Ok(()) => println!("the certificate is reloaded"),
                    Err(error) => println!("the old certificate stays: {error}"),
                }
            }
            io::Result::Ok(())
        });
    }
    Ok(acceptor)
}

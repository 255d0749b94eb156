//! Passing an upgrade on. A WebSocket over HTTP/2 (RFC 8441) becomes one over HTTP/1.1.

use std::io;
use std::time::Duration;

use async_tungstenite::tungstenite::handshake::{client::generate_key, derive_accept_key};
use hyper::body::Incoming;
use hyper::ext::Protocol;
use hyper::header::{CONNECTION, HeaderMap, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, UPGRADE};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Version};
use loopgroup::interop::hyper1::Io;
use loopgroup::net::{ChannelInfo, WithInfo, relay};
use loopgroup::task::spawn_local;

use crate::message::{Body, for_client, has, list, value};

/// With one of these, a client's further requests would reach the upstream unchecked.
const CARRIERS_OF_HTTP: [&str; 4] = ["h2", "h2c", "http", "tls"];

/// A client's offer to switch protocols.
pub(crate) struct Offer {
    pub(crate) protocols: Vec<String>,
    client: OnUpgrade,
    /// None over HTTP/2, where the channel is not this request's alone.
    channel: Option<ChannelInfo>,
    /// The `Sec-WebSocket-Accept` that is due, if the gateway has made the key.
    accept: Option<String>,
}

impl Offer {
    /// Refuses every CONNECT but a WebSocket's: a gateway opens no tunnels to other hosts.
    pub(crate) fn take(request: &mut Request<Incoming>) -> Result<Option<Self>, StatusCode> {
        let (mut protocols, mut channel, mut accept) = (Vec::new(), None, None);
        if request.method() == Method::CONNECT {
            let protocol = request.extensions().get().map(Protocol::as_str);
            if !protocol.is_some_and(|it| it.eq_ignore_ascii_case("websocket")) {
                return Err(StatusCode::NOT_IMPLEMENTED);
            }
            let key = generate_key();
            protocols.push("websocket".into());
            accept = Some(derive_accept_key(key.as_bytes()));
            request.headers_mut().insert(SEC_WEBSOCKET_KEY, value(key));
            *request.method_mut() = Method::GET;
        } else if request.version() == Version::HTTP_11
            && has(request.headers(), CONNECTION, "upgrade")
        {
            protocols = list(request.headers(), UPGRADE);
            protocols.retain(|protocol| {
                let name = protocol.split_once('/').map_or(&**protocol, |it| it.0);
                !CARRIERS_OF_HTTP.contains(&&*name.to_ascii_lowercase())
            });
            channel = request.extensions().get().cloned();
        }
        Ok((!protocols.is_empty()).then(|| Self {
            protocols,
            client: upgrade::on(request),
            channel,
            accept,
        }))
    }

    /// Whether the client would take a 2xx for consent.
    pub(crate) fn is_connect(&self) -> bool {
        self.accept.is_some()
    }

    /// Passes a 101 on, if it is to what was offered, and joins the two streams behind it.
    pub(crate) fn switch(
        self,
        mut response: Response<Incoming>,
        server_channel: ChannelInfo,
    ) -> Result<Response<Body>, StatusCode> {
        let chosen = list(response.headers(), UPGRADE);
        let was_offered = |it: &String| self.protocols.iter().any(|p| p.eq_ignore_ascii_case(it));
        if chosen.is_empty() || !chosen.iter().all(was_offered) {
            return Err(StatusCode::BAD_GATEWAY);
        }
        let server = upgrade::on(&mut response);
        let mut response = for_client(response)?;
        if let Some(due) = self.accept {
            let accept = response.headers_mut().remove(SEC_WEBSOCKET_ACCEPT);
            accept
                .filter(|it| *it == due)
                .ok_or(StatusCode::BAD_GATEWAY)?;
            *response.status_mut() = StatusCode::OK;
        } else {
            announce(response.headers_mut(), &chosen);
        }
        spawn_local(async move {
            let client = Io::new(self.client.await.map_err(io::Error::other)?);
            let server = Io::new(server.await.map_err(io::Error::other)?);
            let channel = (self.channel).map_or_else(|| ChannelInfo::new(None, None), Ok)?;
            let client = WithInfo::new(client, channel);
            relay(client, WithInfo::new(server, server_channel))
                .idle_timeout(Duration::from_secs(600))
                .shutdown_grace(Duration::from_secs(3))
                .await
        });
        Ok(response)
    }
}

/// `Upgrade` holds for one hop, so each hop says it anew.
pub(crate) fn announce(headers: &mut HeaderMap, protocols: &[String]) {
    headers.insert(UPGRADE, value(protocols.join(", ")));
    headers.append(CONNECTION, value("upgrade"));
}

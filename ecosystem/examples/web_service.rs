//! A web service made of crates written for tokio: axum, tower-http, sqlx and reqwest.
//!
//! ```text
//! cargo run --release --features hyper,tokio-runtime --example web_service -- \
//!     127.0.0.1:3000 postgres://user:secret@127.0.0.1/demo http://127.0.0.1:8080/ public
//! curl -X POST 127.0.0.1:3000/visits
//! curl 127.0.0.1:3000/upstream
//! curl 127.0.0.1:3000/events
//! python3 -m websockets ws://127.0.0.1:3000/ws
//! ```
//!
//! After the address come the database, in which it makes a table `visits`; the URL that `/upstream`
//! fetches, such as the `http` example's; and the folder from which every other path is served.

use std::convert::Infallible;
use std::error::Error;
use std::rc::Rc;
use std::time::Duration;
use std::{env, io, thread};

use axum::Router;
use axum::extract::State;
use axum::extract::ws::{CloseFrame, Message, WebSocketUpgrade, close_code};
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures::{StreamExt, stream};
use loopgroup::interop::hyper1;
use loopgroup::net::TcpChannel;
use loopgroup::{LoopLocal, Runner};
use sqlx::postgres::{PgPool, PgPoolOptions};
use tower_http::{services::ServeDir, timeout::TimeoutLayer, trace::TraceLayer};

/// Each loop has its own, so a request and the connections that it uses share a thread.
#[derive(Clone)]
struct Clients {
    database: PgPool,
    http: reqwest::Client,
    upstream: String,
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    let logs = tracing_subscriber::fmt().with_writer(io::stderr);
    logs.with_max_level(tracing::Level::DEBUG).init();

    Runner::new().with_tokio().run(async |groups| {
        let connect = async move || {
            // The database sees this many connections for each loop.
            let pool = PgPoolOptions::new().max_connections(4);
            Ok::<_, axum::BoxError>(Clients {
                database: pool.connect(&argument(2, "postgres://127.0.0.1")).await?,
                http: reqwest::Client::builder().build()?,
                upstream: argument(3, "http://127.0.0.1:8080/"),
            })
        };
        let close = async |clients: Rc<Clients>| clients.database.close().await;
        let clients = LoopLocal::with_clean_up(groups.workers(), connect, close).await?;

        // The set-up has no `Clients` of its own, so a worker makes the table.
        let migrate = async move || {
            let sql = "CREATE TABLE IF NOT EXISTS visits (id serial, thread text)";
            sqlx::query(sql).execute(&clients.get().database).await
        };
        groups.workers().spawn_with(migrate).await??;

        let limit = Duration::from_secs(10);
        let timeout = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, limit);
        let app = Router::new()
            .route("/visits", post(visit))
            .route("/upstream", get(upstream))
            .route("/events", get(events))
            .route("/ws", get(websocket))
            .fallback_service(ServeDir::new(argument(4, "public")))
            .layer((TraceLayer::new_for_http(), timeout))
            .with_state(clients);
        let server = groups
            .server()
            .child_handler(async |channel: TcpChannel| hyper1::serve(channel, app).await)
            .bind(argument(1, "127.0.0.1:3000"))
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn visit(State(clients): State<LoopLocal<Clients>>) -> Result<String, StatusCode> {
    // axum wants a future that is `Send`, so the `Rc` must be gone before the first `await`.
    let database = clients.get().database.clone();
    let insert = sqlx::query_scalar("INSERT INTO visits (thread) VALUES ($1) RETURNING id");
    let insert = insert.bind(thread::current().name().map(String::from));
    let id: i32 = insert.fetch_one(&database).await.map_err(bad_gateway)?;
    Ok(format!("You are visitor {id}.\n"))
}

async fn upstream(State(clients): State<LoopLocal<Clients>>) -> Result<String, StatusCode> {
    let Clients { http, upstream, .. } = Clients::clone(&clients.get());
    let fetch = async {
        http.get(upstream)
            .send()
            .await?
            .error_for_status()?
            .text()
            .await
    };
    fetch.await.map_err(bad_gateway)
}

fn bad_gateway(error: impl Error) -> StatusCode {
    tracing::error!(?error);
    StatusCode::BAD_GATEWAY
}

/// A drain waits for every response, so this one ends when the drain begins.
async fn events() -> impl IntoResponse {
    let minutes = tokio::time::interval(Duration::from_secs(60));
    let ticks = stream::unfold(minutes, async |mut minutes| {
        minutes.tick().await;
        Some((Ok::<_, Infallible>(Event::default().data("tick")), minutes))
    });
    Sse::new(ticks.take_until(loopgroup::shutting_down())).keep_alive(KeepAlive::new())
}

/// Sends back each message. A drain waits for the socket too, so it is closed when the drain begins.
async fn websocket(upgrade: WebSocketUpgrade) -> Response {
    let mut shutting_down = loopgroup::shutting_down();
    upgrade.on_upgrade(async move |mut socket| {
        while let Some(next) = shutting_down.race(socket.recv()).await {
            let Some(Ok(message)) = next else { return };
            let is_data = matches!(message, Message::Text(_) | Message::Binary(_));
            if is_data && socket.send(message).await.is_err() {
                return;
            }
        }
        let farewell = CloseFrame {
            code: close_code::AWAY,
            reason: "shutting down".into(),
        };
        let _ = socket.send(Message::Close(Some(farewell))).await;
    })
}

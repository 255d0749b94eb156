//! A web service that loses nothing at SIGTERM, made of crates written for tokio: axum, tower-http,
//! sqlx and reqwest.
//!
//! ```text
//! cargo run --release --features hyper,prometheus,tokio-runtime --example web_service -- \
//!     127.0.0.1:3000 postgres://user:secret@127.0.0.1/demo http://127.0.0.1:8080/ public data
//! curl --data-binary @README.md 127.0.0.1:3000/uploads
//! curl 127.0.0.1:3000/{ready,primes,metrics,upstream,events}
//! python3 -m websockets ws://127.0.0.1:3000/ws
//! ```
//!
//! After the address come the database, in which it makes a table `uploads`; the URL that `/upstream`
//! fetches, such as the `http` example's; the folder from which every other path is served; and the
//! folder for the uploads and `audit.log`.

use std::convert::Infallible;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;
use std::{env, io, thread};

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::extract::ws::{CloseFrame, Message, WebSocketUpgrade, close_code};
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use futures::{StreamExt, stream};
use loopgroup::interop::hyper1::{self, OffloadLayer};
use loopgroup::interop::prometheus026::Exporter;
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, Groups, LoopLocal, Runner, task, until_shutdown};
use sqlx::postgres::{PgPool, PgPoolOptions};
use tokio::{fs, io::AsyncWriteExt, sync::mpsc};
use tower_http::{services::ServeDir, timeout::TimeoutLayer, trace::TraceLayer};

/// Each loop has its own, so a request and the connections that it uses share a thread.
#[derive(Clone)]
struct Clients {
    database: PgPool,
    http: reqwest::Client,
    upstream: String,
    folder: PathBuf,
    audit: mpsc::Sender<String>,
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let logs = tracing_subscriber::fmt().with_writer(io::stderr);
    logs.with_max_level(tracing::Level::DEBUG).init();

    // After SIGTERM it serves on for 3 s while `/ready` fails, and then sends its clients away over
    // 2 s. Add both to the service manager's grace period.
    let workers = EventLoopGroup::builder()
        .name("worker")
        .with_tokio()
        .stall_threshold(Duration::from_millis(250))
        .shutdown_pace(Duration::from_secs(2));
    let report = Runner::new()
        .with_tokio()
        .workers(workers.build()?)
        .leaving_delay(Duration::from_secs(3))
        .run_with_report(set_up)?;
    println!("{report}");
    Ok(ExitCode::from(u8::from(!report.is_clean())))
}

async fn set_up(groups: &Groups) -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    let folder = PathBuf::from(argument(5, "data"));
    fs::create_dir_all(&folder).await?;
    let audit = start_audit(groups, folder.join("audit.log")).await?;

    let connect = async move || {
        // The database sees this many connections for each loop.
        let pool = PgPoolOptions::new().max_connections(4);
        Ok::<_, axum::BoxError>(Clients {
            database: pool.connect(&argument(2, "postgres://127.0.0.1")).await?,
            http: reqwest::Client::builder().build()?,
            upstream: argument(3, "http://127.0.0.1:8080/"),
            folder,
            audit,
        })
    };
    let close = async |clients: Rc<Clients>| clients.database.close().await;
    let clients = LoopLocal::with_clean_up(groups.workers(), connect, close).await?;

    // The set-up has no `Clients` of its own, so a worker makes the table.
    let migrate = async move || {
        let sql = "CREATE TABLE IF NOT EXISTS uploads (id serial PRIMARY KEY, thread text)";
        sqlx::query(sql).execute(&clients.get().database).await
    };
    groups.workers().spawn_with(migrate).await??;

    let readiness = groups.readiness();
    let ready = async move || match readiness.is_ready() {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    let heavy = EventLoopGroup::builder().name("heavy").size(2).build()?;
    let exporter = Exporter::new();
    let exported = exporter.clone();
    let metrics = async move || ([(CONTENT_TYPE, Exporter::CONTENT_TYPE)], exported.to_text());
    let limit = Duration::from_secs(14);
    let timeout = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, limit);
    let app = Router::new()
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .route("/uploads", post(upload))
        .route("/primes", get(primes).layer(OffloadLayer::new(&heavy)))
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
    exporter.add_group(groups.workers());
    exporter.add_group(&heavy);
    exporter.add_server("web", &server);
    println!("listening on {}", server.local_addr());
    Ok(())
}

/// A task of the set-up is told of a shutdown only after the last request, so this one gets every line.
async fn start_audit(groups: &Groups, path: PathBuf) -> io::Result<mpsc::Sender<String>> {
    let mut options = fs::File::options();
    let mut file = options.create(true).append(true).open(path).await?;
    let (audit, mut lines) = mpsc::channel::<String>(1024);
    let writer = task::spawn_local(async move {
        while let Some(Some(line)) = until_shutdown(lines.recv()).await {
            file.write_all(line.as_bytes()).await?;
        }
        // `until_shutdown` does not wait for the queue to empty.
        lines.close();
        while let Some(line) = lines.recv().await {
            file.write_all(line.as_bytes()).await?;
        }
        file.flush().await
    });
    // This puts the writer's error in the report.
    groups.after_drain(async || writer.await?);
    Ok(audit)
}

/// Stores a row, a file and an audit line, and answers with their number. axum limits the body to 2 MB.
async fn upload(State(key): State<LoopLocal<Clients>>, body: Bytes) -> Result<String, StatusCode> {
    // axum wants a future that is `Send`, so the `Rc` must be gone before the first `await`.
    let clients = Clients::clone(&key.get());
    let insert = sqlx::query_scalar("INSERT INTO uploads (thread) VALUES ($1) RETURNING id");
    let insert = insert.bind(thread::current().name().map(String::from));
    let id: i32 = insert.fetch_one(&clients.database).await.map_err(failed)?;
    let path = clients.folder.join(id.to_string());
    fs::write(path, &body).await.map_err(failed)?;
    let line = format!("{id} has {} bytes\n", body.len());
    clients.audit.send(line).await.map_err(failed)?;
    Ok(format!("{id}\n"))
}

/// On a worker, this would hold up every other connection of that loop.
async fn primes() -> String {
    let is_prime = |n: &u32| (2..=n.isqrt()).all(|divisor| !n.is_multiple_of(divisor));
    format!("{}\n", (2..1_000_000).filter(is_prime).count())
}

async fn upstream(State(key): State<LoopLocal<Clients>>) -> Result<String, StatusCode> {
    let Clients { http, upstream, .. } = Clients::clone(&key.get());
    let response = http.get(upstream).send().await.map_err(failed)?;
    let response = response.error_for_status().map_err(failed)?;
    response.text().await.map_err(failed)
}

fn failed(error: impl Error) -> StatusCode {
    tracing::error!(?error);
    StatusCode::INTERNAL_SERVER_ERROR
}

/// A drain waits for every response, so this one ends at its turn.
async fn events() -> impl IntoResponse {
    let minutes = tokio::time::interval(Duration::from_secs(60));
    let ticks = stream::unfold(minutes, async |mut minutes| {
        minutes.tick().await;
        Some((Ok::<_, Infallible>(Event::default().data("tick")), minutes))
    });
    Sse::new(ticks.take_until(loopgroup::shutting_down())).keep_alive(KeepAlive::new())
}

/// Sends back each message. A drain waits for the socket too, so it is closed at its turn.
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

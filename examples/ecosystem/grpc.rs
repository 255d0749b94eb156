//! A gRPC service on tonic, without tonic's transport and without `protoc`.
//!
//! ```proto
//! package demo;
//! message Text { string value = 1; }
//! service Greeter {
//!   rpc Greet(Text) returns (Text);
//!   rpc Shout(stream Text) returns (stream Text);
//! }
//! ```
//!
//! `cargo run --release --features hyper --example grpc 127.0.0.1:50051`, then, with the above in
//! demo.proto, `grpcurl -plaintext -proto demo.proto -d '{"value": "you"}' 127.0.0.1:50051 demo.Greeter/Greet`.
//!
//! A server that tonic has generated is a tower service, and is passed to `serve` in the same way.

use std::{env, io};

use axum::Router;
use axum::extract::Request as HttpRequest;
use axum::routing::post;
use futures::{Stream, TryStreamExt};
use loopgroup::interop::hyper1;
use loopgroup::net::TcpChannel;
use tonic::server::Grpc;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

#[derive(Clone, PartialEq, prost::Message)]
struct Text {
    #[prost(string, tag = "1")]
    value: String,
}

async fn greet(request: Request<Text>) -> Result<Response<Text>, Status> {
    match request.into_inner().value.as_str() {
        "" => Err(Status::invalid_argument("the name is empty")),
        name => Ok(Response::new(Text {
            value: format!("Hello, {name}!"),
        })),
    }
}

async fn shout(
    request: Request<Streaming<Text>>,
) -> Result<Response<impl Stream<Item = Result<Text, Status>>>, Status> {
    let replies = request.into_inner().map_ok(|text| Text {
        value: text.value.to_uppercase(),
    });
    Ok(Response::new(replies))
}

/// What tonic's code generator would write.
fn routes() -> Router {
    let grpc = || Grpc::new(ProstCodec::<Text, Text>::default());
    let greet =
        move |request: HttpRequest| async move { grpc().unary(service_fn(greet), request).await };
    let shout = move |request: HttpRequest| async move {
        grpc().streaming(service_fn(shout), request).await
    };
    Router::new()
        .route("/demo.Greeter/Greet", post(greet))
        .route("/demo.Greeter/Shout", post(shout))
        .with_state(())
}

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:50051".into());
    let routes = routes();
    loopgroup::run(async |groups| {
        let server = groups
            .server()
            .child_handler(async |channel: TcpChannel| hyper1::serve(channel, routes).await)
            .bind(addr)
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

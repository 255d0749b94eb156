//! loopgroup, with default settings, as in the examples.

use std::io;

use axum::{Router, extract::Request, routing::any};
use contestant::{Job, server};
use loopgroup::codec::{BytesCodec, LinesCodec};
use loopgroup::interop::hyper1;
use loopgroup::interop::quinn011::{QuicChannel, QuicSettings};
use loopgroup::interop::rustls023::Acceptor;
use loopgroup::net::{TcpChannel, UdpChannel};
use loopgroup::pipeline::{ChannelSet, Context, Pipeline};
use loopgroup::websocket::{Message, WebSocket};
use loopgroup::{EventLoopGroup, Server, ServerBootstrap};

fn main() {
    contestant::run(|order| {
        let (app, tls) = (web::app(), Acceptor::new(web::tls()?));
        let sockets = &*Box::leak(Box::new(WebSocket::new()));
        match (order.job, order.tls) {
            (Job::Http, false) => serve(async |channel| hyper1::serve(channel, app).await),
            (Job::Http, true) => {
                serve(async move |channel| hyper1::serve(tls.accept(channel).await?, app).await)
            }
            (Job::Lines, true) => serve(async move |channel| {
                let lines = Pipeline::new(tls.accept(channel).await?)
                    .codec(LinesCodec::new(server::MAX_LINE));
                lines.run(async |line, ctx| ctx.write(line).await).await
            }),
            (Job::WebSocket, false) if order.variant == "axum" => {
                let upgrade = move |request: Request| async move {
                    sockets.upgrade(request, async |it| it.run(reply).await)
                };
                let app = Router::new().route("/", any(upgrade)).with_state(());
                serve(async |channel| hyper1::serve(channel, app).await)
            }
            (Job::WebSocket, false) => {
                serve(async move |channel| sockets.accept(channel).await?.run(reply).await)
            }
            (Job::WebSocket, true) => serve(async move |channel| {
                sockets
                    .accept(tls.accept(channel).await?)
                    .await?
                    .run(reply)
                    .await
            }),
            (Job::Room, false) => {
                let room = ChannelSet::new();
                serve(async move |channel| {
                    let pipeline = sockets.accept(channel).await?;
                    room.insert(pipeline.handle());
                    pipeline
                        .run(async |message, ctx| match message.as_bytes() {
                            [] => ctx.write(message).await,
                            _ => {
                                room.broadcast(message).await;
                                Ok(())
                            }
                        })
                        .await
                })
            }
            (Job::Datagrams, _) => {
                let echo = async |socket: UdpChannel| {
                    let pipeline = Pipeline::datagrams(socket, BytesCodec::new());
                    pipeline
                        .run(async |datagram, ctx| ctx.write(datagram).await)
                        .await
                };
                run(bootstrap(order.loops)?
                    .child_handler(echo)
                    .bind(server::ADDRESS))
            }
            (Job::Quic, _) => {
                let settings = QuicSettings::new(Default::default(), web::quic()?);
                let serve =
                    async |connection: QuicChannel| connection.serve_streams(web::answer).await;
                run(bootstrap(order.loops)?
                    .child_handler(serve)
                    .bind(server::ADDRESS, settings))
            }
            _ => order.unsupported(),
        }
    })
}

fn serve(
    handler: impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
) -> io::Result<()> {
    // The load needs more than four fifths of a small limit on descriptors.
    let bootstrap = bootstrap(1)?
        .backlog(server::BACKLOG.into())
        .max_connections(usize::MAX);
    run(bootstrap.child_handler(handler).bind(server::ADDRESS))
}

fn bootstrap(loops: usize) -> io::Result<ServerBootstrap> {
    EventLoopGroup::new(loops).map(|group| ServerBootstrap::new(&group, &group))
}

fn run(bind: impl Future<Output = io::Result<Server>>) -> io::Result<()> {
    loopgroup::block_on(async {
        server::announce(bind.await?.local_addr());
        std::future::pending().await
    })
}

async fn reply(message: Message, ctx: &Context<Message>) -> io::Result<()> {
    ctx.write(message).await
}

//! loopgroup, with default settings, as in the examples.

use std::io;

use contestant::{Job, server};
use loopgroup::codec::LinesCodec;
use loopgroup::interop::hyper1;
use loopgroup::interop::rustls023::Acceptor;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Pipeline;
use loopgroup::{EventLoopGroup, ServerBootstrap};

fn main() {
    contestant::run(|order| {
        let (app, tls) = (web::app(), Acceptor::new(web::tls()?));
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
            _ => order.unsupported(),
        }
    })
}

fn serve(
    handler: impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
) -> io::Result<()> {
    let group = EventLoopGroup::new(1)?;
    let bootstrap = ServerBootstrap::new(&group, &group).backlog(server::BACKLOG.into());
    // The load needs more than four fifths of a small limit on descriptors.
    let bootstrap = bootstrap.max_connections(usize::MAX).child_handler(handler);
    loopgroup::block_on(async {
        let listening = bootstrap.bind(server::ADDRESS).await?;
        server::announce(listening.local_addr());
        std::future::pending().await
    })
}

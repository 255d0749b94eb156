//! The program that introduces the crate, on a free port.

use loopgroup::{EventLoopGroup, ServerBootstrap, net::TcpChannel};

fn main() -> std::io::Result<()> {
    let boss = EventLoopGroup::new(1)?;
    let workers = EventLoopGroup::new(0)?; // 0 asks for the default size
    loopgroup::block_on(async {
        assert_eq!(workers.spawn(async { 6 * 7 }).await?, 42);
        let server = ServerBootstrap::new(&boss, &workers)
            .backlog(1024)
            .child_handler(async |channel: TcpChannel| {
                futures::io::copy(&channel, &mut &channel).await?;
                Ok(())
            })
            .bind("127.0.0.1:0")
            .await?;
        let stop = loopgroup::signal::shutdown()?; // Ctrl-C or SIGTERM
        println!("listening on {}", server.local_addr());
        stop.await;
        boss.shutdown_gracefully().await;
        workers.shutdown_gracefully().await;
        Ok(())
    })
}

#[test]
fn it_echoes_until_it_is_told_to_stop() {
    let mut program = crate::child::Child::start(|| main().unwrap());
    let addr = program.expect("listening on ").parse().unwrap();
    crate::support::run(async {
        crate::fixtures::assert_echoes(&mut crate::fixtures::connect(addr).await).await;
    });
    program.signal(rustix::process::Signal::INT);
    assert_eq!(program.wait().code(), Some(0));
}

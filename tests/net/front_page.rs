//! The program that introduces the crate, on a free port.

use loopgroup::net::TcpChannel;

fn main() -> std::io::Result<()> {
    loopgroup::run(async |groups| {
        let echo =
            async |channel: TcpChannel| futures::io::copy(&channel, &mut &channel).await.map(drop);
        let server = groups
            .server()
            .child_handler(echo)
            .bind("127.0.0.1:0")
            .await?;
        println!("listening on {}", server.local_addr());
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

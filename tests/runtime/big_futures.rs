//! A debug build copies a future in every frame that passes it on, so those frames must be few.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::{hint, io};

use loopgroup::codec::LinesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Context, Handler, Next, Pipeline};
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::{EventLoopGroup, ServerBootstrap};

use crate::fixtures::*;
use crate::support::{PATIENCE, isolated, run};

const SIZE: usize = 256 * 1024;

async fn big() -> usize {
    let mut buffer = [0u8; SIZE];
    yield_now().await;
    hint::black_box(&mut buffer).len()
}

/// An overflow aborts. The variable undoes a larger stack that the environment may ask for.
fn on_default_stacks(test: impl FnOnce(EventLoopGroup)) {
    isolated(&[("RUST_MIN_STACK", "2097152")], || test(group(1)));
}

fn assert_answers(
    handler: impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
) {
    on_default_stacks(|group| {
        let bootstrap = ServerBootstrap::new(&group, &group).child_handler(handler);
        let server = run(bootstrap.bind("127.0.0.1:0")).unwrap();
        let mut client = TcpStream::connect(server.local_addr()).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client.write_all(b"ping\n").unwrap();
        let mut reply = [0; 5];
        client.read_exact(&mut reply).unwrap();
        assert_eq!(&reply, b"ping\n");
    });
}

#[test]
fn spawn_takes_one() {
    on_default_stacks(|group| assert_eq!(run(group.spawn(big())).unwrap(), SIZE));
}

#[test]
fn spawn_local_takes_one() {
    on_default_stacks(|group| {
        let [task] = run(group.submit(|| [spawn_local(big())])).unwrap();
        assert_eq!(run(task).unwrap(), SIZE);
    });
}

#[test]
fn spawn_with_takes_one_from_another_thread() {
    on_default_stacks(|group| {
        assert_eq!(run(group.spawn_with(async || big().await)).unwrap(), SIZE)
    });
}

#[test]
fn spawn_with_takes_one_on_its_own_loop() {
    on_default_stacks(|group| {
        let [task] = run(group.submit(|| [current().spawn_with(async || big().await)])).unwrap();
        assert_eq!(run(task).unwrap(), SIZE);
    });
}

#[test]
fn a_child_handler_may_be_one() {
    assert_answers(async |channel| {
        big().await;
        echo(channel).await
    });
}

#[test]
fn a_pipelines_closure_may_be_one() {
    assert_answers(async |channel| {
        let lines = Pipeline::new(channel).codec(LinesCodec::new(64));
        let answer = async |line, ctx: &Context<String>| {
            big().await;
            ctx.write(line).await
        };
        lines.run(answer).await
    });
}

#[test]
fn a_pipelines_handler_may_be_one() {
    struct Big;

    impl Handler<String, String> for Big {
        type Out = String;

        async fn on_message(
            &mut self,
            line: String,
            _: &Context<String>,
            next: &mut impl Next<String>,
        ) -> io::Result<()> {
            big().await;
            next.send(line).await
        }
    }

    assert_answers(async |channel| {
        let lines = Pipeline::new(channel).codec(LinesCodec::new(64));
        let lines = lines.handler(Big);
        lines.run(async |line, ctx| ctx.write(line).await).await
    });
}

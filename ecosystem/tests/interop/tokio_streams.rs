//! Pipelines over tokio's own streams, which share tokio's budget.

use std::io;

use futures::AsyncWriteExt;
use loopgroup::codec::LinesCodec;
use loopgroup::interop::tokio1;
use loopgroup::net::{ChannelInfo, WithInfo};
use loopgroup::pipeline::{Context, Handler, Idle, Next, Pipeline};
use loopgroup::time;
use tokio::task::coop::{consume_budget, has_budget_remaining};

use crate::fixtures::SOON;
use crate::tokio_crates::run_on_a_tokio_loop;

struct FailsWhenIdle;

impl Handler<String, String> for FailsWhenIdle {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        next.send(line).await
    }

    async fn on_idle(
        &mut self,
        _: Idle,
        _: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        Err(io::Error::other("idle"))
    }
}

#[test]
fn a_read_that_tokio_refuses_is_not_taken_for_silence() {
    let serve = async || {
        time::pause();
        let (near, far) = tokio::io::duplex(64);
        let mut far = tokio1::Io::new(far);
        far.write_all(b"first\n").await?;
        let info = ChannelInfo::new(None, None)?;
        let pipeline =
            Pipeline::new(WithInfo::new(tokio1::Io::new(near), info)).codec(LinesCodec::new(80));
        let pipeline = pipeline.idle_event(Idle::Reader, SOON);
        let handle = async |line: String, ctx: &Context<String>| {
            if line == "last" {
                ctx.close();
                return Ok(());
            }
            far.write_all(b"last\n").await?;
            time::sleep(2 * SOON).await;
            while has_budget_remaining() {
                consume_budget().await;
            }
            Ok(())
        };
        pipeline.handler(FailsWhenIdle).run(handle).await
    };
    run_on_a_tokio_loop(async move || serve().await.unwrap());
}

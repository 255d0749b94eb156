//! Sends each argument to `rpc_server` as a call, all at once, and prints the replies as they come.
//!
//! `cargo run --example rpc_client 127.0.0.1:7000 5000 10`. Heartbeats keep the connection alive
//! through the slow call. Suspend the server meanwhile, and the client gives up.

#[path = "rpc/protocol.rs"]
mod protocol;

use std::{env, io};

use loopgroup::net::TcpChannel;

use crate::protocol::Message;

fn main() -> io::Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let Some((addr, calls)) = args.split_first().filter(|_| args.len() > 1) else {
        return Err(io::Error::other("usage: rpc_client SERVER MILLISECONDS..."));
    };
    loopgroup::block_on(async {
        let pipeline = protocol::pipeline(TcpChannel::connect(addr.as_str()).await?);
        let handle = pipeline.handle();
        let ask = async {
            for (id, call) in (1..).zip(calls) {
                let body = call.clone().into();
                handle.write(Message { id, body }).await?;
            }
            Ok(())
        };
        let mut unanswered = calls.len();
        let listen = pipeline.run(async |reply, ctx| {
            let text = String::from_utf8_lossy(&reply.body);
            println!("call {}: {text}", reply.id);
            unanswered -= 1;
            if unanswered == 0 {
                ctx.close();
            }
            Ok(())
        });
        futures::try_join!(listen, ask)?;
        match unanswered {
            0 => Ok(()),
            _ => Err(io::Error::other(format!(
                "the server closed with {unanswered} calls unanswered"
            ))),
        }
    })
}

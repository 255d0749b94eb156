//! A chat room whose members are on different loops. Your first line is your name.
//!
//! `cargo run --release --example chat 127.0.0.1:7000`, then `nc 127.0.0.1 7000` a few times.

use std::{env, io};

use loopgroup::codec::LinesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{ChannelSet, Context, Handler, Next, Pipeline};

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    let room = ChannelSet::new();
    loopgroup::run(async |groups| {
        let server = groups
            .server()
            .child_handler(async move |channel| chat(channel, room).await)
            .bind(addr)
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

/// A member leaves the room by closing. One who stops reading is disconnected.
async fn chat(channel: TcpChannel, room: ChannelSet<String>) -> io::Result<()> {
    let me = channel.id();
    Pipeline::new(channel)
        .codec(LinesCodec::new(1024))
        .handler(Join {
            room: room.clone(),
            name: None,
        })
        .run(async |news, _| {
            room.broadcast_to(|member| member.id() != me, news).await;
            Ok(())
        })
        .await
}

/// Takes the first line as a name, and turns every line into news for the others.
struct Join {
    room: ChannelSet<String>,
    name: Option<String>,
}

impl Handler<String, String> for Join {
    type Out = String;

    async fn on_active(&mut self, ctx: &Context<String>) -> io::Result<()> {
        ctx.write("* what is your name?").await
    }

    async fn on_message(
        &mut self,
        line: String,
        ctx: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        if let Some(name) = &self.name {
            return next.send(format!("{name}: {line}")).await;
        }
        let name = self.name.insert(line);
        self.room.insert(ctx.handle());
        ctx.write(format!("* welcome, {name}")).await?;
        next.send(format!("* {name} has joined")).await
    }
}

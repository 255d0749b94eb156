//! Chat rooms whose members are on different loops, for browsers and for `nc` on one port. Your first line
//! is your name.
//!
//! `cargo run --release --features websocket --example chat 127.0.0.1:7000`, then open
//! `http://127.0.0.1:7000/lobby` a few times. Any other path is another room, and `nc 127.0.0.1 7000` joins the lobby.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{env, io};

use loopgroup::codec::LinesCodec;
use loopgroup::net::{Peekable, TcpChannel};
use loopgroup::pipeline::{ChannelSet, Context, Handler, Next, Pipeline};
use loopgroup::websocket::http::Response;
use loopgroup::websocket::{Message, WebSocket};

const LONGEST_LINE: usize = 1024;

/// A member leaves by closing. One who stops reading is disconnected.
type Room = ChannelSet<Message>;

/// A room lasts as long as somebody is in it.
#[derive(Clone, Default)]
struct Rooms(Arc<Mutex<HashMap<String, Weak<Room>>>>);

impl Rooms {
    fn named(&self, name: &str) -> Arc<Room> {
        let mut rooms = self.0.lock().unwrap();
        rooms.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let room = Arc::default();
            rooms.retain(|_, room| room.strong_count() > 0);
            rooms.insert(name.into(), Arc::downgrade(&room));
            room
        })
    }
}

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    let rooms = Rooms::default();
    loopgroup::run(async |groups| {
        let serve = async move |channel: TcpChannel| {
            // A browser speaks first, and a person waits to be asked.
            let mut channel = Peekable::new(channel);
            let first_word = |bytes: &[u8]| bytes.first().map(|_| bytes.starts_with(b"GET /"));
            match channel
                .peek_until(Duration::from_millis(300), first_word)
                .await
            {
                Ok(true) => browser(channel, rooms).await,
                _ => terminal(channel, rooms).await,
            }
        };
        let server = groups.server().child_handler(serve).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn browser(channel: Peekable<TcpChannel>, rooms: Rooms) -> io::Result<()> {
    let settings = WebSocket::new().max_message_size(LONGEST_LINE);
    let handshake = settings.read_request(channel).await?;
    if !handshake.is_upgrade() {
        let page = Response::builder().header("content-type", "text/html; charset=utf-8");
        let page = page
            .body(include_str!("page.html"))
            .map_err(io::Error::other)?;
        return handshake.respond(page).await;
    }
    let room = match handshake.request().uri().path() {
        "/" => rooms.named("/lobby"),
        path => rooms.named(path),
    };
    let pipeline = handshake.accept().await?;
    pipeline
        .handler(Member { room, name: None })
        .run(async |(), _| Ok(()))
        .await
}

async fn terminal(channel: Peekable<TcpChannel>, rooms: Rooms) -> io::Result<()> {
    let room = rooms.named("/lobby");
    Pipeline::new(channel)
        .codec(LinesCodec::new(LONGEST_LINE))
        .handler_fn(async |line, _, next| next.send(Message::Text(line)).await)
        .outbound_fn(|news: Message, next| next.write(news.as_text().unwrap_or("")))
        .handler(Member { room, name: None })
        .run(async |(), _| Ok(()))
        .await
}

/// Takes the first line as a name, and tells the room of every later one.
struct Member {
    room: Arc<Room>,
    name: Option<String>,
}

impl Handler<Message, Message> for Member {
    type Out = ();

    async fn on_active(&mut self, ctx: &Context<Message>) -> io::Result<()> {
        ctx.write("* what is your name?").await
    }

    async fn on_message(
        &mut self,
        message: Message,
        ctx: &Context<Message>,
        _: &mut impl Next<()>,
    ) -> io::Result<()> {
        // It may go to somebody's terminal.
        let line = message
            .as_text()
            .unwrap_or("")
            .replace(char::is_control, " ");
        if let Some(name) = &self.name {
            let me = ctx.info().id();
            self.room
                .broadcast_to(|member| member.id() != me, format!("{name}: {line}"))
                .await;
            return Ok(());
        }
        let name = self.name.insert(line);
        self.room.broadcast(format!("* {name} has joined")).await;
        self.room.insert(ctx.handle());
        ctx.write(format!("* welcome, {name}")).await
    }

    fn on_inactive(&mut self, _: &Context<Message>) {
        if let Some(name) = &self.name {
            self.room.broadcast_now(format!("* {name} has left"));
        }
    }
}

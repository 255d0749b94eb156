//! The stages, servers and clients that the tests are made from.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, mpsc};

use futures::{AsyncRead, AsyncWrite};
use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, TcpChannel};
use loopgroup::pipeline::{
    ChannelHandle, Context, Handler, Idle, Next, Pipeline, PipelineTransport, Stages, TestChannel,
    TestStream, UserEvent,
};
use loopgroup::{EventLoopGroup, Server, ServerBootstrap, task, time};

use crate::support::{PATIENCE, patient_group, run};
pub(crate) use crate::support::{pattern, secs};

pub(crate) const KIB: usize = 1024;
pub(crate) const MIB: usize = 1024 * KIB;

pub(crate) fn lines<T: Channel + AsyncRead + AsyncWrite + Unpin>(
    transport: T,
) -> Pipeline<T, impl Stages<Message = String, Reply = String>> {
    Pipeline::new(transport).codec(LinesCodec::new(80))
}

pub(crate) async fn echo(line: String, ctx: &Context<String>) -> io::Result<()> {
    ctx.write(line).await
}

/// Echoes from another task, after as many seconds as the line says.
pub(crate) async fn echo_later(line: String, ctx: &Context<String>) -> io::Result<()> {
    let ctx = ctx.clone();
    task::spawn_local(async move {
        time::sleep(secs(line.parse().unwrap())).await;
        ctx.write(line).await
    });
    Ok(())
}

/// Starts a test channel, whose handler is given a log to write to.
pub(crate) fn start(
    handler: impl AsyncFnOnce(TestStream, Log) -> io::Result<()> + 'static,
) -> (TestChannel, Log) {
    let log = Log::default();
    let its_log = log.clone();
    let channel = TestChannel::new(async move |stream| handler(stream, its_log).await);
    (channel.unwrap(), log)
}

/// A test channel that echoes lines, and a handle to it.
pub(crate) fn echo_with_handle() -> (TestChannel, ChannelHandle<String>) {
    let (channel, handle, _) = start_with_handle(|stream, _| lines(stream), echo);
    (channel, handle)
}

/// A test channel that runs the pipeline from `build`, and a handle to its end.
pub(crate) fn start_with_handle<T: PipelineTransport, S: Stages>(
    build: impl FnOnce(TestStream, Log) -> Pipeline<T, S> + 'static,
    closure: impl AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()> + 'static,
) -> (TestChannel, ChannelHandle<S::Reply>, Log) {
    let (sender, receiver) = mpsc::channel();
    let (channel, log) = start(async move |stream, log| {
        let pipeline = build(stream, log);
        sender.send(pipeline.handle()).unwrap();
        pipeline.run(closure).await
    });
    (channel, receiver.recv().unwrap(), log)
}

/// Writes messages of this size until the mailbox is full, and returns how many.
pub(crate) fn fill(handle: &ChannelHandle<String>, size: usize) -> usize {
    let taken = |_: &_| handle.try_write("x".repeat(size)).is_ok();
    (0..).take_while(taken).count()
}

/// Polls a future once.
pub(crate) fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    futures::FutureExt::now_or_never(future)
}

#[track_caller]
pub(crate) fn assert_ended_well(channel: &mut TestChannel) {
    channel.result().expect("it is still running").unwrap();
    assert!(channel.is_closed());
}

#[track_caller]
pub(crate) fn failure(channel: &mut TestChannel) -> io::Error {
    assert!(channel.is_closed());
    channel.result().expect("it is still running").unwrap_err()
}

#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub(crate) fn push(&self, entry: impl Into<String>) {
        self.0.lock().unwrap().push(entry.into());
    }

    /// The entries since the last call.
    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub(crate) fn recorder(&self, name: &'static str) -> Recorder {
        Recorder {
            name,
            log: self.clone(),
            takes_errors: false,
        }
    }
}

/// Logs each call, and passes everything on.
pub(crate) struct Recorder {
    name: &'static str,
    log: Log,
    takes_errors: bool,
}

impl Recorder {
    pub(crate) fn taking_errors(self) -> Self {
        Self {
            takes_errors: true,
            ..self
        }
    }
}

impl<Reply> Handler<String, Reply> for Recorder {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<Reply>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        self.log.push(format!("{} read {line}", self.name));
        next.send(line).await
    }

    async fn on_active(&mut self, _: &Context<Reply>) -> io::Result<()> {
        self.log.push(format!("{} active", self.name));
        Ok(())
    }

    async fn on_idle(
        &mut self,
        idle: Idle,
        _: &Context<Reply>,
        _: &mut impl Next<Self::Out>,
    ) -> io::Result<()> {
        self.log.push(format!("{} idle {idle:?}", self.name));
        Ok(())
    }

    /// An event is a `String`. One that is the recorder's name is taken.
    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        _: &Context<Reply>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        let text: &String = event.get().expect("an event of another type");
        self.log.push(format!("{} event {text}", self.name));
        if text == self.name {
            assert!(event.take::<u8>().is_none() && event.take::<String>().is_some());
        }
        Ok(())
    }

    async fn on_error(&mut self, error: io::Error, _: &Context<Reply>) -> io::Result<()> {
        self.log
            .push(format!("{} error {:?}", self.name, error.kind()));
        if self.takes_errors {
            Ok(())
        } else {
            Err(error)
        }
    }

    fn on_inactive(&mut self, _: &Context<Reply>) {
        self.log.push(format!("{} inactive", self.name));
    }
}

/// Fails in `on_active`, for this reason.
pub(crate) struct Refuse(pub(crate) &'static str);

impl Handler<String, String> for Refuse {
    type Out = String;

    async fn on_active(&mut self, _: &Context<String>) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::PermissionDenied, self.0))
    }

    async fn on_message(
        &mut self,
        _: String,
        _: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        Ok(())
    }
}

/// A server on loopback, with a group of its own.
pub(crate) fn serve(
    loops: usize,
    handler: impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
) -> (EventLoopGroup, Server) {
    let group = patient_group(loops);
    let server = serve_on(&group, handler);
    (group, server)
}

pub(crate) fn serve_on(
    group: &EventLoopGroup,
    handler: impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
) -> Server {
    let bootstrap = ServerBootstrap::new(group, group).child_handler(handler);
    run(bootstrap.bind("127.0.0.1:0")).unwrap()
}

/// A server that runs the pipeline from `build`, its one client, and a handle to that pipeline's end.
pub(crate) fn connect_with_handle<T: PipelineTransport, S: Stages<Reply: Send>>(
    build: impl FnOnce(TcpChannel) -> Pipeline<T, S> + Clone + Send + 'static,
    closure: impl AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()> + Clone + Send + 'static,
) -> (EventLoopGroup, Client, ChannelHandle<S::Reply>) {
    let (sender, handles) = mpsc::channel();
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        let pipeline = build(channel);
        sender.send(pipeline.handle()).unwrap();
        pipeline.run(closure).await
    });
    let client = Client::connect(server.local_addr());
    let handle = handles.recv().unwrap();
    // Until the poll that sent the handle is over, the pipeline may not run, and writes do not wait.
    run(group.submit(|| ())).unwrap();
    (group, client, handle)
}

#[track_caller]
pub(crate) fn stop(group: &EventLoopGroup) {
    let report = run(group.shutdown_gracefully());
    assert!(report.is_clean(), "{report:?}");
}

/// A blocking client.
pub(crate) struct Client(pub(crate) BufReader<TcpStream>);

impl Client {
    pub(crate) fn connect(addr: SocketAddr) -> Self {
        let socket = TcpStream::connect(addr).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(socket))
    }

    pub(crate) fn socket(&self) -> &TcpStream {
        self.0.get_ref()
    }

    #[track_caller]
    pub(crate) fn send(&self, bytes: impl AsRef<[u8]>) {
        self.socket().write_all(bytes.as_ref()).unwrap();
    }

    /// The next line without its ending, or `None` at EOF.
    #[track_caller]
    pub(crate) fn next_line(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        (!line.is_empty()).then(|| line.strip_suffix('\n').expect("half a line").to_owned())
    }

    #[track_caller]
    pub(crate) fn line(&mut self) -> String {
        self.next_line().expect("EOF")
    }

    #[track_caller]
    pub(crate) fn ask(&mut self, line: &str) -> String {
        self.send(format!("{line}\n"));
        self.line()
    }

    #[track_caller]
    pub(crate) fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Everything up to EOF. A reset fails the test.
    #[track_caller]
    pub(crate) fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).unwrap();
        bytes
    }
}

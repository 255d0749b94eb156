//! The traits that users may rely on. Auto traits follow private fields, so a change to one of
//! those could break the API unseen. What this file checks, it checks by compiling.

use std::error::Error;
use std::fmt::Debug;
use std::future::Pending;
use std::io;
use std::marker::PhantomPinned;
use std::rc::Rc;

use futures::future::FusedFuture;
use loopgroup::chooser::{LeastLoadedChooser, RoundRobinChooser};
use loopgroup::net::TcpChannel;
use loopgroup::{codec, net, pipeline, signal, task, time};

/// Each type has all the traits.
macro_rules! has {
    ([$($bounds:tt)+] $($name:ty),+ $(,)?) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            $(check::<$name>();)+
        };
    };
}

/// No type has the trait. For one that has, both impls apply and `_` cannot be inferred.
macro_rules! lacks {
    ([$bound:path] $($name:ty),+ $(,)?) => {
        const _: () = {
            trait Lacks<Which> {
                const CHECK: () = ();
            }
            impl<T> Lacks<()> for T {}
            impl<T: $bound> Lacks<u8> for T {}
            $(let () = <$name as Lacks<_>>::CHECK;)+
        };
    };
}

// Handles and values: they go anywhere, and can be cloned.
has!([Send + Sync + Unpin + Debug + Clone]
    loopgroup::Bootstrap, loopgroup::EventLoop, loopgroup::EventLoopGroup, loopgroup::LoopReport,
    loopgroup::Metrics, loopgroup::Server, loopgroup::ServerMetrics, loopgroup::ShutdownReport,
    loopgroup::Stall, loopgroup::State, loopgroup::TaskDump, loopgroup::ThreadPerChannelGroup,
    codec::ByteLinesCodec, codec::BytesCodec, codec::DelimiterCodec, codec::FixedLengthCodec,
    codec::LengthFieldCodec, codec::LinesCodec, codec::Stacked<codec::BytesCodec, codec::LinesCodec>,
    net::ChannelId, net::ChannelInfo, net::FileRegion, net::ProxyHeader, net::RateLimit, loopgroup::PoolMetrics,
    pipeline::ChannelHandle<String>, pipeline::ChannelSet<String>,
    pipeline::Ending, pipeline::Idle, pipeline::Logging, pipeline::SlowMember,
    pipeline::Optional<pipeline::Logging>, pipeline::TimerId,
    task::AbortHandle, task::Builder, task::Id, task::TaskInfo,
    time::MissedTicks,
    loopgroup::Groups, loopgroup::ReadinessFlag, net::CloseReason,
);

// Owners: they go anywhere too.
has!([Send + Sync + Unpin + Debug]
    loopgroup::LoopThread, loopgroup::Reservation, loopgroup::Runner, loopgroup::Shutdown,
    RoundRobinChooser, LeastLoadedChooser,
    codec::WriteBuf,
    net::Attributes, net::Closed, net::Closed<io::Result<()>>, net::ReadHalf<TcpChannel>, net::WriteHalf<TcpChannel>,
    net::SourceChannel<net::mio::net::UdpSocket>, net::TcpChannel, net::TcpListener, net::UdpChannel,
    pipeline::Broadcast, pipeline::Framed<TcpChannel, codec::LinesCodec>,
    net::MessageChannel<pipeline::Framed<TcpChannel, codec::LinesCodec>>,
    net::Peekable<TcpChannel>, net::Throttled<TcpChannel>, loopgroup::chooser::LeastBusyChooser,
    signal::ShutdownSignal,
    task::AbortOnDropHandle<String>, task::JoinSet<String>,
    task::JoinHandle<String>, task::ShuttingDown, task::UntilShutdown<Pending<()>>,
    time::Interval, time::Sleep, time::Timeout<Pending<()>>,
);

#[cfg(unix)]
has!([Send + Sync + Unpin + Debug]
    net::PeerCredentials, net::UnixChannel, net::UnixDatagramChannel, net::UnixListener,
    signal::Signal, signal::Signals,
    loopgroup::Server<std::os::unix::net::SocketAddr>,
);

// These hold closures of which only `Send` is asked.
has!([Send + Unpin + Debug] loopgroup::GroupBuilder, net::BoxChannel);
has!([Send + Unpin + Debug + Clone] loopgroup::ServerBootstrap, loopgroup::ServerBootstrap<TcpChannel>);
lacks!([Sync] loopgroup::GroupBuilder, loopgroup::ServerBootstrap<TcpChannel>);

/// What belongs to one loop must not leave its thread.
macro_rules! local {
    ($($name:ty),+ $(,)?) => {
        has!([Unpin + Debug] $($name),+);
        lacks!([Send] $($name),+);
        lacks!([Sync] $($name),+);
    };
}

local!(
    pipeline::ChannelHandle<Rc<str>>,
    pipeline::Context<String>,
    pipeline::Emitter<'static, String>,
    pipeline::Pipeline<TcpChannel>,
    pipeline::TestChannel,
    pipeline::UserEvent,
    task::LocalSpawner,
    loopgroup::Pool<String, TcpChannel>, loopgroup::PoolBuilder<String, TcpChannel>,
    loopgroup::Lease<String, TcpChannel>,
);
lacks!([Send] task::JoinHandle<Rc<str>>, task::AbortOnDropHandle<Rc<str>>, task::JoinSet<Rc<str>>);
has!([Send + Unpin] task::JoinSet<(std::cell::Cell<u8>, PhantomPinned)>);
has!([Copy + Ord + std::hash::Hash + std::fmt::Display] task::Id);
has!([Send + Sync + Unpin + Debug + net::Channel] pipeline::TestStream);
lacks!([Unpin] task::UntilShutdown<PhantomPinned>, time::Timeout<PhantomPinned>);

// What is picked at run time can be boxed.
has!([net::Channel] Box<dyn net::Channel>, std::pin::Pin<Box<dyn net::Channel>>);
has!([loopgroup::chooser::Chooser] Box<dyn loopgroup::chooser::Chooser>);
has!([codec::Decoder + codec::Encoder] Box<codec::LinesCodec>, &'static mut codec::LinesCodec);
has!([pipeline::Outbound<String>] Box<dyn pipeline::Outbound<String, In = u32>>);

has!([Error + Send + Sync + 'static] loopgroup::ShutdownReport);
has!([Copy + Eq + std::hash::Hash + std::fmt::Display] net::CloseReason);

has!([FusedFuture] signal::ShutdownSignal, task::ShuttingDown);

has!([Error + Send + Sync + Unpin + Into<io::Error> + 'static]
    loopgroup::SpawnError, codec::FrameError, pipeline::TryWriteError<String>, task::JoinError,
    time::Elapsed,
);

#[cfg(feature = "hyper")]
mod hyper1 {
    use loopgroup::interop::hyper1::*;

    use super::*;

    has!([Send + Sync + Unpin + Debug + Clone] Connector, Executor, Http, Timer);
    has!([Send + Sync + Unpin + Debug + net::Channel] ClientStream, Io<TcpChannel>);

    has!([Send + Sync + Unpin + Debug + Clone] OffloadLayer, Offload<axum::Router>);
    has!([Send + Unpin + Future] Offloaded<(std::cell::Cell<u8>, PhantomPinned)>);

    const _: fn(TcpChannel, axum::Router) = |channel, app| {
        fn send(_: impl Future + Send) {}
        send(serve(channel, app));
    };
}

#[cfg(feature = "rustls")]
has!([Send + Sync + Unpin + Debug + Clone]
    loopgroup::interop::rustls023::Acceptor, loopgroup::interop::rustls023::Connector,
);

#[cfg(feature = "prometheus")]
has!([Send + Sync + Unpin + Debug + Clone + Default] loopgroup::interop::prometheus026::Exporter);

#[cfg(feature = "tokio")]
has!([Send + Sync + Unpin + Debug + net::Channel] loopgroup::interop::tokio1::Io<TcpChannel>);

#[cfg(feature = "tokio-util")]
has!([Send + Sync + Unpin + Debug + Clone]
    loopgroup::interop::tokio_util07::Codec<tokio_util::codec::LinesCodec, Rc<str>>,
);

#[cfg(feature = "websocket")]
mod websocket {
    use loopgroup::websocket::*;

    use super::*;

    has!([Send + Sync + Unpin + Debug + Clone + Default] WebSocket);
    has!([Send + Sync + Unpin + Debug + Clone + Eq] Close, Message);
    has!([Send + Sync + Unpin + Debug]
        Handshake<TcpChannel>, pipeline::ChannelHandle<Message>, pipeline::ChannelSet<Message>,
    );
    local!(
        WebSocketPipeline<TcpChannel>,
        WebSocketStage,
        WebSocketTransport<TcpChannel>
    );
}

/// Futures whose types have no name. They must be `Send` for `spawn` and for axum's handlers.
mod futures_are_send {
    use loopgroup::{Bootstrap, EventLoopGroup, Server, ServerBootstrap, ThreadPerChannelGroup};

    use super::*;

    fn send(_: impl Future + Send) {}

    /// It also borrows nothing, so it can be spawned as it is.
    fn spawnable(_: impl Future + Send + 'static) {}

    const _: fn(&EventLoopGroup, &ThreadPerChannelGroup) = |group, per_channel| {
        send(group.dump());
        send(per_channel.dump());
        spawnable(group.terminated());
        spawnable(per_channel.terminated());
    };

    const _: fn(&ServerBootstrap<TcpChannel>, &Server, &Bootstrap) = |bootstrap, server, client| {
        spawnable(bootstrap.bind(""));
        spawnable(server.close());
        spawnable(server.closed());
        spawnable(client.connect(""));
    };

    const _: fn(&TcpChannel, &net::TcpListener) = |channel, listener| {
        spawnable(net::resolve(""));
        spawnable(TcpChannel::connect(""));
        spawnable(net::TcpListener::bind(""));
        send(listener.accept());
        send(channel.peek(&mut []));
        send(channel.readable());
        send(channel.writable());
        send(channel.closed());
        send(net::close_gracefully(channel));
        send(net::relay(channel, channel));
    };

    const _: fn(&net::UdpChannel, std::net::SocketAddr) = |channel, addr| {
        spawnable(net::UdpChannel::bind(""));
        send(channel.connect(""));
        send(channel.send(&[]));
        send(channel.send_to(&[], addr));
        send(channel.recv(&mut []));
        send(channel.recv_from(&mut []));
        send(channel.peek_from(&mut []));
    };

    const _: fn(&net::SourceChannel<net::mio::net::UdpSocket>) = |source| {
        send(source.readable());
        send(source.writable());
        send(source.read_with(|_| Ok(())));
        send(source.write_with(|_| Ok(())));
    };

    #[cfg(unix)]
    const _: fn(&net::UnixListener, &mut signal::Signals) = |listener, signals| {
        spawnable(net::UnixChannel::connect(""));
        spawnable(Bootstrap::new().connect_unix(""));
        send(listener.accept());
        send(signals.recv());
    };

    #[cfg(unix)]
    const _: fn(&net::UnixDatagramChannel) = |channel| {
        send(channel.send(&[]));
        send(channel.send_to(&[], ""));
        send(channel.recv_from(&mut []));
    };

    const _: fn(task::JoinSet<std::cell::Cell<u8>>) = |mut set| {
        send(set.join_next());
        send(set.join_next_with_id());
        send(set.shutdown());
        spawnable(set.join_all());
    };

    const _: fn(&pipeline::ChannelHandle<String>, &pipeline::ChannelSet<String>) = |handle, set| {
        send(handle.write(""));
        spawnable(handle.close());
        spawnable(handle.closed());
        send(set.broadcast(""));
        send(set.broadcast_to(|_| true, ""));
        spawnable(set.close_all());
    };

    const _: fn(&mut time::Interval, &mut task::ShuttingDown) = |interval, shutting_down| {
        spawnable(task::yield_now());
        spawnable(time::advance(interval.period()));
        send(shutting_down.race(interval.tick()));
    };

    #[cfg(feature = "rustls")]
    mod tls {
        use loopgroup::interop::rustls023::{Acceptor, Connector};

        use super::*;

        const _: fn(&Acceptor, &Connector, &TcpChannel) = |acceptor, connector, channel| {
            send(acceptor.accept(channel));
            send(connector.connect("", channel));
        };
    }
}

import io.netty.bootstrap.ServerBootstrap;
import io.netty.buffer.PooledByteBufAllocator;
import io.netty.channel.Channel;
import io.netty.channel.ChannelHandler.Sharable;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.netty.channel.ChannelInitializer;
import io.netty.channel.ChannelOption;
import io.netty.channel.ChannelPipeline;
import io.netty.channel.group.ChannelGroup;
import io.netty.channel.group.ChannelMatchers;
import io.netty.channel.group.DefaultChannelGroup;
import io.netty.channel.nio.NioEventLoopGroup;
import io.netty.channel.socket.nio.NioServerSocketChannel;
import io.netty.handler.codec.LineBasedFrameDecoder;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.net.InetSocketAddress;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Consumer;

/**
 * Netty on its NIO transport. It takes the arguments of the Rust contestants, answers each line of
 * input with the bytes of heap that survive a full collection, and exits when its input closes.
 */
public final class OnNetty {
    private static final int BACKLOG = 4096;
    private static final int MAX_LINE = 8 * 1024;

    public static void main(String[] args) throws Exception {
        Map<String, String> order = new HashMap<>();
        for (String arg : args) {
            String[] pair = arg.split("=", 2);
            order.put(pair[0], pair[1]);
        }
        NioEventLoopGroup group = new NioEventLoopGroup(Integer.parseInt(order.get("loops")));
        Consumer<ChannelPipeline> handlers = handlers(order.get("job"), group);
        Channel listener = new ServerBootstrap()
                .group(group)
                .channel(NioServerSocketChannel.class)
                .option(ChannelOption.SO_BACKLOG, BACKLOG)
                .childOption(ChannelOption.TCP_NODELAY, true)
                .childOption(ChannelOption.ALLOCATOR, PooledByteBufAllocator.DEFAULT)
                .childHandler(new ChannelInitializer<Channel>() {
                    @Override
                    protected void initChannel(Channel channel) {
                        handlers.accept(channel.pipeline());
                    }
                })
                .bind("127.0.0.1", 0)
                .sync()
                .channel();
        int port = ((InetSocketAddress) listener.localAddress()).getPort();
        System.out.println("listening on 127.0.0.1:" + port);

        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        while (input.readLine() != null) {
            System.out.println(liveHeap());
        }
        System.exit(0);
    }

    private static long liveHeap() {
        System.gc();
        return ManagementFactory.getMemoryPoolMXBeans().stream()
                .filter(pool -> pool.getCollectionUsage() != null)
                .mapToLong(pool -> pool.getCollectionUsage().getUsed())
                .sum();
    }

    private static Consumer<ChannelPipeline> handlers(String job, NioEventLoopGroup group) {
        Echo echo = new Echo();
        ChannelGroup room = new DefaultChannelGroup(group.next());
        switch (job) {
            case "echo":
                return pipeline -> pipeline.addLast(echo);
            case "lines":
                return pipeline -> pipeline.addLast(lines(), echo);
            case "broadcast":
                return pipeline -> pipeline.addLast(lines(), new Chat(room));
            default:
                throw new IllegalArgumentException("the contestant has no `" + job + "` job");
        }
    }

    /** Lines keep their delimiter, so that writing one back needs no encoder and no copy. */
    private static LineBasedFrameDecoder lines() {
        return new LineBasedFrameDecoder(MAX_LINE, false, true);
    }

    /** The load ends its connections with a reset, which is not worth a stack trace. */
    private abstract static class Quiet extends ChannelInboundHandlerAdapter {
        @Override
        public void exceptionCaught(ChannelHandlerContext ctx, Throwable cause) {
            ctx.close();
        }
    }

    @Sharable
    private static final class Echo extends Quiet {
        @Override
        public void channelRead(ChannelHandlerContext ctx, Object message) {
            ctx.write(message, ctx.voidPromise());
        }

        @Override
        public void channelReadComplete(ChannelHandlerContext ctx) {
            ctx.flush();
        }
    }

    private static final class Chat extends Quiet {
        private final ChannelGroup room;

        Chat(ChannelGroup room) {
            this.room = room;
        }

        @Override
        public void channelRead(ChannelHandlerContext ctx, Object line) {
            if (room.add(ctx.channel())) {
                ctx.writeAndFlush(line, ctx.voidPromise());
            } else {
                room.writeAndFlush(line, ChannelMatchers.all(), true);
            }
        }
    }
}

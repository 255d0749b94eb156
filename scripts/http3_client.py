"""Runs one case against the `http3` example, for real-clients: ADDR CERT CASE [PID].

The case `drain` takes the server's PID, and stops it.
"""

import asyncio
import os
import signal
import sys

from aioquic.asyncio import QuicConnectionProtocol
from aioquic.h3.connection import H3_ALPN, ErrorCode, H3Connection
from aioquic.h3.events import DataReceived, HeadersReceived
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.connection import QuicConnection
from aioquic.quic.events import ConnectionTerminated, StreamReset


class Client(QuicConnectionProtocol):
    def __init__(self, quic):
        super().__init__(quic)
        self.http, self.events, self.close_code = H3Connection(quic), {}, None

    def quic_event_received(self, event):
        if isinstance(event, ConnectionTerminated):
            self.close_code = event.error_code
        for queue in self.events.values() if isinstance(event, ConnectionTerminated) else []:
            queue.put_nowait(event)
        for each in [event] if isinstance(event, StreamReset) else self.http.handle_event(event):
            self.events[each.stream_id].put_nowait(each)

    async def move(self):
        """Goes on from a new port."""
        loop = asyncio.get_running_loop()
        await loop.create_datagram_endpoint(lambda: self, local_addr=("127.0.0.1", 0))

    def start(self, method, path, more={}):
        stream = self._quic.get_next_available_stream_id()
        self.events[stream] = asyncio.Queue()
        head = {":method": method, ":scheme": "https", ":authority": "localhost", ":path": path, **more}
        self.http.send_headers(stream, [(name.encode(), value.encode()) for name, value in head.items()], method == "GET")
        self.transmit()
        return stream

    def send(self, stream, data, is_last=False):
        self.http.send_data(stream, data, is_last)
        self.transmit()

    async def receive(self, stream, count=None, status=b"200"):
        """Gives the next `count` bytes of the body or more, or else all the rest."""
        body = bytearray()
        while count is None or len(body) < count:
            event = await self.events[stream].get()
            if isinstance(event, HeadersReceived):
                assert dict(event.headers)[b":status"] == status, event
            elif isinstance(event, DataReceived):
                body += event.data
            else:
                raise ConnectionError(event)
            if event.stream_ended:
                break
        return body

    async def echo(self, stream, data):
        self.send(stream, data)
        assert await self.receive(stream, len(data)) == data


async def connect():
    host, port = sys.argv[1].rsplit(":", 1)
    configuration = QuicConfiguration(alpn_protocols=H3_ALPN, server_name=host, cafile=sys.argv[2])
    client = Client(QuicConnection(configuration=configuration))
    await client.move()
    client.connect((host, int(port)))
    await client.wait_connected()
    return client


async def routes(client):
    assert await client.receive(client.start("GET", "/")) == b"Hello, World!"
    assert await client.receive(client.start("GET", "/absent"), status=b"404") == b""


async def concurrent(client):
    bodies = await asyncio.gather(*[client.receive(client.start("GET", "/")) for _ in range(300)])
    assert bodies == [b"Hello, World!"] * 300


async def streaming(client):
    stream = client.start("POST", "/echo")
    for size in [1, 1000, 2_000_000]:
        await client.echo(stream, os.urandom(size))
        client.send(stream, b"")
    client.send(stream, b"", is_last=True)
    assert await client.receive(stream) == b""


async def cut_upload(client):
    stream = client.start("POST", "/echo")
    await client.echo(stream, b"part")
    client._quic.reset_stream(stream, ErrorCode.H3_REQUEST_CANCELLED)
    client.transmit()
    assert isinstance(await client.events[stream].get(), StreamReset), "a part of the echo looks whole"


async def short_upload(client):
    stream = client.start("POST", "/echo", {"content-length": "1000"})
    await client.echo(stream, b"part")
    client.send(stream, b"", is_last=True)
    assert isinstance(await client.events[stream].get(), StreamReset), "a part of the echo looks whole"


async def migration(client):
    stream = client.start("POST", "/echo")
    for _ in range(6):
        await client.echo(stream, os.urandom(20_000))
        await client.move()
        client.change_connection_id()


async def drain(client):
    slow, stream, data = client.start("GET", "/slow"), client.start("POST", "/echo"), os.urandom(1_000_000)
    await client.echo(stream, b"before")
    os.kill(int(sys.argv[4]), signal.SIGTERM)
    assert await client.receive(slow) == b"Sorry for the wait."
    client.send(stream, data, is_last=True)
    assert await client.receive(stream) == data
    await client.wait_closed()
    assert client.close_code == ErrorCode.H3_NO_ERROR, client.close_code


async def main():
    async with asyncio.timeout(60):
        client = await connect()
        await globals()[sys.argv[3]](client)
        client.close()
    print("passed")


asyncio.run(main())

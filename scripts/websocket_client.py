"""Runs one case against the `websocket` example, for real-clients: ADDR CASE [CERT].

With a certificate to trust, it connects over TLS.
"""

import os
import ssl
import sys

from websockets.sync.client import connect


def text(socket):
    socket.send("grüße")
    assert socket.recv() == "grüße"


def large_binary(socket):
    message = os.urandom(2_000_000)
    socket.send(message)
    assert socket.recv() == message


def fragments(socket):
    socket.send(["one ", "whole ", "message"])
    assert socket.recv() == "one whole message"


def ping(socket):
    assert socket.ping().wait(30)


def compression(socket):
    agreed = socket.response.headers.get("Sec-WebSocket-Extensions", "")
    assert agreed.startswith("permessage-deflate"), agreed
    # Twice, since the second fails to inflate if the sides disagree about context takeover.
    for _ in range(2):
        message = "again and " * 10_000
        socket.send(message)
        assert socket.recv() == message


def close(socket):
    socket.close()
    assert socket.close_code == 1000, socket.close_code


addr, case, *cert = sys.argv[1:]
tls = ssl.create_default_context(cafile=cert[0]) if cert else None
with connect(f"{'wss' if tls else 'ws'}://{addr}", ssl=tls, max_size=None, proxy=None) as connection:
    globals()[case](connection)
print("passed")

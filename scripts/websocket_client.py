"""Runs one case against the `websocket` example, for real-clients: ADDR CASE."""

import os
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


def close(socket):
    socket.close()
    assert socket.close_code == 1000, socket.close_code


addr, case = sys.argv[1:]
with connect(f"ws://{addr}", max_size=None, proxy=None) as connection:
    globals()[case](connection)
print("passed")

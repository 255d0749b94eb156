"""Runs one case against the `grpc` example, for real-clients: ADDR CASE."""

import queue
import sys

import grpc

# This has the fields of demo.Text, so nothing needs to be generated.
from google.protobuf.wrappers_pb2 import StringValue as Text


def unary(greet, _):
    assert greet(Text(value="Python")).value == "Hello, Python!"


def status(greet, _):
    error = greet.future(Text()).exception()
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
    assert error.details() == "the name is empty", error


def streaming(_, shout):
    """Each reply has to arrive before the next message is sent."""
    outbox = queue.Queue()
    replies = shout(iter(outbox.get, None))
    for word in ["one", "two", "long" * 100_000]:
        outbox.put(Text(value=word))
        assert next(replies).value == word.upper()
    outbox.put(None)
    assert list(replies) == []


def concurrent(greet, _):
    calls = [greet.future(Text(value=str(n))) for n in range(100)]
    assert [call.result().value for call in calls] == [f"Hello, {n}!" for n in range(100)]


addr, case = sys.argv[1:]
codec = Text.SerializeToString, Text.FromString
with grpc.insecure_channel(addr) as channel:
    globals()[case](
        channel.unary_unary("/demo.Greeter/Greet", *codec),
        channel.stream_stream("/demo.Greeter/Shout", *codec),
    )
print("passed")

"""Runs one case against the `mqtt` example, for real-clients: ADDR TRANSPORT CASE."""

import os
import queue
import socket
import sys

import paho.mqtt.client as mqtt

PATIENCE = 30


class Client:
    """A paho client whose calls wait for their answers."""

    def __init__(self, name="", will=None, keepalive=60, over=None):
        self.messages, self.answers, self.ends = queue.Queue(), queue.Queue(), queue.Queue()
        paho = self.paho = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, name, transport=over or transport, reconnect_on_failure=False
        )
        paho.on_message = lambda _, __, message: self.messages.put(message)
        paho.on_connect = lambda _, __, ___, code, ____: self.answers.put(code)
        paho.on_subscribe = paho.on_unsubscribe = lambda _, __, ___, codes, ____: self.answers.put(codes)
        paho.on_disconnect = lambda _, __, ___, code, ____: self.ends.put(code)
        if will:
            paho.will_set(*will)
        paho.connect(host, int(port), keepalive)
        paho.loop_start()
        assert self.answers.get(timeout=PATIENCE) == 0

    def subscribe(self, topic, qos=0):
        self.paho.subscribe(topic, qos)
        return self.answers.get(timeout=PATIENCE)[0].value

    def publish(self, topic, payload, qos=1, retain=False):
        sent = self.paho.publish(topic, payload, qos, retain)
        sent.wait_for_publish(PATIENCE)
        assert sent.is_published()

    def next(self):
        message = self.messages.get(timeout=PATIENCE)
        return message.topic, message.payload, message.qos, message.retain

    def until(self, last):
        """The topics of the messages before the one on `last`."""
        return list(iter(lambda: self.next()[0], last))


def wildcards():
    topics = ["a", "a/b", "a/b/c", "a//c", "x/b", "$SYS/b"]
    expected = {"a/#": topics[:4], "+/b": ["a/b", "x/b"], "a/+/c": topics[2:4], "$SYS/#": topics[5:]}
    readers, writer = {wanted: Client() for wanted in expected}, Client()
    for wanted, reader in readers.items():
        reader.subscribe(wanted)
        reader.subscribe("end")
    for topic in topics + ["end"]:
        writer.publish(topic, "")
    assert {wanted: reader.until("end") for wanted, reader in readers.items()} == expected


def qos():
    client = Client()
    for asked, granted, sent, got in [(0, 0, 1, 0), (1, 1, 0, 0), (2, 1, 1, 1)]:
        assert client.subscribe("qos", asked) == granted
        client.publish("qos", str(asked), sent)
        assert client.next() == ("qos", b"%d" % asked, got, False)
    client.paho.unsubscribe("qos")
    client.answers.get(timeout=PATIENCE)
    client.subscribe("end")
    client.publish("qos", "")
    client.publish("end", "")
    assert client.until("end") == []


def retained():
    Client().publish("kept/a", "old", retain=True)
    Client().publish("kept/a", "new", retain=True)
    reader = Client()
    reader.subscribe("kept/#", 1)
    assert reader.next() == ("kept/a", b"new", 1, True)
    reader.publish("kept/a", "", retain=True)
    assert reader.next() == ("kept/a", b"", 1, False)
    reader.subscribe("kept/#", 1)
    reader.publish("kept/end", "")
    assert reader.until("kept/end") == []


def wills():
    reader = Client()
    reader.subscribe("will/#")
    polite = Client(will=("will/polite", "gone"))
    polite.paho.disconnect()
    polite.ends.get(timeout=PATIENCE)
    Client(will=("will/cut", "gone")).paho._sock_close()
    assert reader.next() == ("will/cut", b"gone", 0, False)


def keep_alive():
    reader = Client()
    reader.subscribe("alive/#")
    pinging = Client(will=("alive/pinging", "gone"), keepalive=2)
    silent = Client(will=("alive/silent", "gone"), keepalive=3)
    silent.paho.loop_stop()
    assert reader.next()[0] == "alive/silent"
    pinging.publish("alive/end", "")
    assert reader.until("alive/end") == []


def takeover():
    reader = Client()
    reader.subscribe("name/#")
    old = Client("same", will=("name/old", "gone"))
    Client("same").publish("name/new", "here")
    assert old.ends.get(timeout=PATIENCE).is_failure
    assert reader.until("name/new") == ["name/old"]


def fan_out():
    readers = [Client(over=over) for over in ["tcp", "websockets"] * 6]
    for reader in readers:
        reader.subscribe("fan", 1)
    payloads, writer = [os.urandom(size) for size in [1, 70_000, 300_000] + [20] * 200], Client()
    for payload in payloads:
        writer.publish("fan", payload)
    for reader in readers:
        assert [reader.next()[1] for _ in payloads] == payloads


def slow_subscriber():
    reader, writer = Client(over="tcp"), Client(over="tcp")
    slow = Client(will=("slow/will", "gone"), keepalive=0)
    slow.subscribe("slow/data")
    slow.paho.loop_stop()
    reader.subscribe("slow/#")
    # Far fewer than 1,024 messages, and far more than the limit and the system's buffers.
    topics = []
    for _ in range(80):
        writer.publish("slow/data", bytes(500_000))
        topics += reader.until("slow/data")
    assert (topics or [reader.next()[0]]) == ["slow/will"]


def refusals():
    for sent, answer in [
        (b"\x10\x0c\x00\x04MQTT\x09\x02\x00\x00\x00\x00", b"\x20\x02\x00\x01"),  # An unknown version.
        (b"\x10\x0c\x00\x04MQTT\x04\x00\x00\x00\x00\x00", b"\x20\x02\x00\x02"),  # A session with no name.
        (b"\xc0\x00", b""),  # A ping before the CONNECT.
        (b"\x10\xff\xff\xff\x7f", b""),  # 256 MiB.
    ]:
        with socket.create_connection((host, int(port)), PATIENCE) as raw:
            raw.sendall(sent)
            assert raw.makefile("rb").read() == answer, sent


def drain():
    """real-clients sends SIGTERM once this has said that it is ready."""
    reader, writer = Client(), Client()
    reader.subscribe("drain", 1)
    reader.paho.loop_stop()
    for _ in range(30):
        writer.publish("drain", bytes(100_000))
    print("ready", flush=True)
    writer.ends.get(timeout=PATIENCE)
    reader.paho.loop_start()
    assert [len(reader.next()[1]) for _ in range(30)] == [100_000] * 30
    reader.ends.get(timeout=PATIENCE)


addr, transport, case = sys.argv[1:]
host, port = addr.rsplit(":", 1)
globals()[case]()
print("passed")

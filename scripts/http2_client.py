"""Checks a server against RFC 9113 and RFC 7541, frame by frame, for real-clients: ADDR [CA_FILE].

With CA_FILE it speaks TLS. The server must answer `GET /` with 200 and a body of several bytes.
Each case has a connection of its own, and is named after the section that it checks.
"""

import socket
import ssl
import struct
import sys

import hpack

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
UNKNOWN = 0xEE
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 1, 1, 4, 8, 32
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 2, 3, 4, 5
PROTOCOL_ERROR, FLOW_CONTROL_ERROR, STREAM_CLOSED, FRAME_SIZE_ERROR = 1, 3, 5, 6
REFUSED_STREAM, CANCEL, COMPRESSION_ERROR = 7, 8, 9
LARGEST_WINDOW = 2**31 - 1
PATIENCE = 10

addr, *ca_file = sys.argv[1:]
GET = [(":method", "GET"), (":scheme", "https" if ca_file else "http"), (":path", "/"), (":authority", addr)]


def word(number):
    return struct.pack("!I", number)


def frame(kind, flags, stream, payload=b""):
    return word(len(payload))[1:] + bytes([kind, flags]) + word(stream) + payload


def setting(name, value):
    return frame(SETTINGS, 0, 0, struct.pack("!HI", name, value))


def block(fields, huffman=False):
    """The fields stay out of the dynamic table, so a block means the same wherever it is sent."""
    return hpack.Encoder().encode([(name, value, True) for name, value in fields], huffman=huffman)


def raw_request(payload, stream=1, flags=0):
    return frame(HEADERS, END_STREAM | END_HEADERS | flags, stream, payload)


def request(fields=GET, stream=1):
    return raw_request(block(fields), stream)


def without(name):
    return [field for field in GET if field[0] != name]


def opening(*fields):
    return frame(HEADERS, END_HEADERS, 1, block([*GET, *fields]))


# With no window a response cannot finish, so its stream stays in the state that a case needs.
HOLD = setting(INITIAL_WINDOW_SIZE, 0)
UNFINISHED = frame(HEADERS, END_STREAM, 1, block(GET)[:5])
REST = block(GET)[5:]
CANCELLED = HOLD + opening() + frame(RST_STREAM, 0, 1, word(CANCEL))


class Connection:
    def __init__(self):
        host, port = addr.rsplit(":", 1)
        self.socket = socket.create_connection((host, port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if ca_file:
            context = ssl.create_default_context(cafile=ca_file[0])
            context.set_alpn_protocols(["h2"])
            self.socket = context.wrap_socket(self.socket, server_hostname=host)
            assert self.socket.selected_alpn_protocol() == "h2", "ALPN did not choose h2"
        self.input, self.decoder, self.send = self.socket.makefile("rb"), hpack.Decoder(), self.socket.sendall
        self.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0))
        kind, flags, _, payload = self.read()
        assert (kind, flags) == (SETTINGS, 0), "the server's preface is not SETTINGS"
        self.settings = dict(struct.iter_unpack("!HI", payload))
        self.send(frame(SETTINGS, ACK, 0))
        assert self.expect(SETTINGS) == (ACK, 0, b""), "SETTINGS is not acknowledged"

    def read(self):
        head = self.input.read(9)
        assert len(head) == 9, "the connection was closed"
        payload = self.input.read(int.from_bytes(head[:3], "big"))
        if head[3] == HEADERS:
            payload = dict(self.decoder.decode(payload))
        return head[3], head[4], int.from_bytes(head[5:], "big"), payload

    def next_of(self, *kinds):
        """Skips to a frame of these kinds, or to one that reports an error."""
        while (got := self.read())[0] not in (*kinds, GOAWAY, RST_STREAM):
            pass
        return got

    def expect(self, kind):
        got = self.next_of(kind)
        assert got[0] == kind, f"expected a frame of type {kind}, got {got}"
        return got[1:]

    def close(self):
        self.input.close()
        self.socket.close()


def served(frames, stream=1):
    def case(connection):
        connection.send(frames)
        _, on, fields = connection.expect(HEADERS)
        assert (on, fields[":status"]) == (stream, "200"), f"got {fields} on stream {on}"
        body, flags = b"", 0
        while not flags & END_STREAM:
            flags, _, data = connection.expect(DATA)
            body += data
        assert len(body) == int(fields["content-length"]), f"got the body {body}"

    return case


def tolerated(frames):
    def case(connection):
        connection.send(frames + frame(PING, 0, 0, b"still on"))
        got = connection.expect(PING)
        assert got == (ACK, 0, b"still on"), f"got {got}"

    return case


def connection_error(frames, *codes):
    def case(connection):
        connection.send(frames)
        check_code(connection.expect(GOAWAY)[2][4:8], codes)
        assert connection.input.read() == b"", "frames follow the GOAWAY"

    return case


def stream_error(frames, *codes):
    """Section 5.4.1 lets a server treat it as an error of the connection."""

    def case(connection):
        connection.send(frames)
        kind, _, _, payload = connection.next_of()
        check_code(payload[4:8] if kind == GOAWAY else payload, codes)

    return case


def check_code(code, codes):
    """Section 5.4 allows the generic PROTOCOL_ERROR in place of a more specific code."""
    code = int.from_bytes(code, "big")
    assert code in (*codes, PROTOCOL_ERROR), f"got the error code {code}"


def malformed(fields):
    return stream_error(request(fields))


def too_many_streams(connection):
    limit = connection.settings[MAX_CONCURRENT_STREAMS]
    requests = b"".join(request(stream=2 * index + 1) for index in range(limit + 1))
    connection.send(HOLD + requests)
    _, stream, code = connection.expect(RST_STREAM)
    assert stream == 2 * limit + 1, f"stream {stream} was reset"
    check_code(code, [REFUSED_STREAM])


def windows_are_obeyed(connection):
    def gets(frames, count):
        connection.send(frames)
        data = connection.expect(DATA)[2]
        assert len(data) == count, f"got {data} for a window of {count}"

    gets(setting(INITIAL_WINDOW_SIZE, 1) + request(), 1)
    gets(frame(WINDOW_UPDATE, 0, 1, word(2)), 2)
    gets(setting(INITIAL_WINDOW_SIZE, 2), 1)
    # The window falls to -2.
    connection.send(HOLD)
    connection.expect(SETTINGS)
    gets(frame(WINDOW_UPDATE, 0, 1, word(3)), 1)


def head_has_no_body(connection):
    connection.send(request([(":method", "HEAD"), *without(":method")]))
    flags, _, fields = connection.expect(HEADERS)
    assert fields[":status"] == "200", f"got {fields}"
    assert flags & END_STREAM or connection.expect(DATA) == (END_STREAM, 1, b""), "it has a body"


def dynamic_table(connection):
    encoder = hpack.Encoder()
    for stream in (1, 3):
        served(raw_request(encoder.encode(GET), stream), stream)(connection)


def oversized(kind, flags, start):
    def case(connection):
        payload = start.ljust(connection.settings.get(MAX_FRAME_SIZE, 16384) + 1, b"\0")
        before = HOLD + opening() if kind == DATA else b""
        stream_error(before + frame(kind, flags, 1, payload), FRAME_SIZE_ERROR)(connection)

    return case


CASES = {
    "4.1 unknown flags": served(raw_request(block(GET), flags=0xD2)),
    "4.1 the reserved bit": served(request(stream=2**31 + 1)),
    "4.2 DATA of the largest size": tolerated(HOLD + opening() + frame(DATA, 0, 1, bytes(16384))),
    "4.2 DATA that is too large": oversized(DATA, 0, b""),
    "4.2 HEADERS that is too large": oversized(HEADERS, END_HEADERS, block(GET)),
    "4.3 a block that is cut short": connection_error(raw_request(block(GET)[:-1]), COMPRESSION_ERROR),
    "4.3 PRIORITY within a block": connection_error(UNFINISHED + frame(PRIORITY, 0, 1, bytes(5))),
    "4.3 HEADERS within a block": connection_error(UNFINISHED + request(stream=3)),
    "5.1 DATA on an idle stream": connection_error(frame(DATA, 0, 1, b"x")),
    "5.1 RST_STREAM on an idle stream": connection_error(frame(RST_STREAM, 0, 1, word(CANCEL))),
    "5.1 WINDOW_UPDATE on an idle stream": connection_error(frame(WINDOW_UPDATE, 0, 1, word(1))),
    "5.1 DATA after END_STREAM": stream_error(HOLD + request() + frame(DATA, 0, 1, b"x"), STREAM_CLOSED),
    "5.1 HEADERS after END_STREAM": stream_error(HOLD + request() + request(), STREAM_CLOSED),
    "5.1 DATA after RST_STREAM": stream_error(CANCELLED + frame(DATA, 0, 1, b"x"), STREAM_CLOSED),
    "5.1.1 an even stream": connection_error(request(stream=2)),
    "5.1.1 a lower stream": connection_error(HOLD + request(stream=5) + request(stream=3)),
    "5.1.2 too many streams": too_many_streams,
    "5.5 an unknown frame": tolerated(frame(UNKNOWN, 0, 0, b"x")),
    "5.5 an unknown frame within a block": connection_error(UNFINISHED + frame(UNKNOWN, 0, 1)),
    "6.1 padded DATA": tolerated(HOLD + opening() + frame(DATA, PADDED, 1, b"\2x\0\0")),
    "6.1 DATA on stream 0": connection_error(frame(DATA, 0, 0, b"x")),
    "6.1 too much padding": connection_error(HOLD + opening() + frame(DATA, PADDED, 1, b"\2x")),
    "6.2 padded HEADERS": served(raw_request(b"\2" + block(GET) + b"\0\0", flags=PADDED)),
    "6.2 HEADERS with a priority": served(raw_request(bytes(5) + block(GET), flags=HAS_PRIORITY)),
    "6.2 HEADERS on stream 0": connection_error(request(stream=0)),
    "6.2 too much padding": connection_error(raw_request(b"\xff" + block(GET), flags=PADDED)),
    "6.3 PRIORITY on an idle stream": served(frame(PRIORITY, 0, 3, bytes(5)) + request()),
    "6.3 PRIORITY on stream 0": connection_error(frame(PRIORITY, 0, 0, word(1) + b"\0")),
    "6.3 PRIORITY of 4 bytes": stream_error(frame(PRIORITY, 0, 1, bytes(4)), FRAME_SIZE_ERROR),
    "6.4 a cancelled stream": tolerated(CANCELLED),
    "6.4 RST_STREAM on stream 0": connection_error(frame(RST_STREAM, 0, 0, word(CANCEL))),
    "6.4 RST_STREAM of 3 bytes": connection_error(
        HOLD + opening() + frame(RST_STREAM, 0, 1, bytes(3)), FRAME_SIZE_ERROR
    ),
    "6.5 an ACK with a payload": connection_error(frame(SETTINGS, ACK, 0, bytes(6)), FRAME_SIZE_ERROR),
    "6.5 SETTINGS on a stream": connection_error(frame(SETTINGS, 0, 1)),
    "6.5 SETTINGS of 5 bytes": connection_error(frame(SETTINGS, 0, 0, bytes(5)), FRAME_SIZE_ERROR),
    "6.5.2 ENABLE_PUSH of 2": connection_error(setting(ENABLE_PUSH, 2)),
    "6.5.2 too large a window": connection_error(setting(INITIAL_WINDOW_SIZE, 2**31), FLOW_CONTROL_ERROR),
    "6.5.2 too small a frame size": connection_error(setting(MAX_FRAME_SIZE, 16383)),
    "6.5.2 too large a frame size": connection_error(setting(MAX_FRAME_SIZE, 2**24)),
    "6.5.2 an unknown setting": tolerated(setting(UNKNOWN, 1)),
    "6.7 an ACK is not answered": tolerated(frame(PING, ACK, 0, bytes(8))),
    "6.7 PING on a stream": connection_error(frame(PING, 0, 1, bytes(8))),
    "6.7 PING of 7 bytes": connection_error(frame(PING, 0, 0, bytes(7)), FRAME_SIZE_ERROR),
    "6.8 GOAWAY on a stream": connection_error(frame(GOAWAY, 0, 1, bytes(8))),
    "6.9 windows are obeyed": windows_are_obeyed,
    "6.9 no increment for the connection": connection_error(frame(WINDOW_UPDATE, 0, 0, word(0))),
    "6.9 no increment for a stream": stream_error(HOLD + opening() + frame(WINDOW_UPDATE, 0, 1, word(0))),
    "6.9 WINDOW_UPDATE of 3 bytes": connection_error(frame(WINDOW_UPDATE, 0, 0, bytes(3)), FRAME_SIZE_ERROR),
    "6.9.1 the connection's window overflows": connection_error(
        frame(WINDOW_UPDATE, 0, 0, word(LARGEST_WINDOW)), FLOW_CONTROL_ERROR
    ),
    "6.9.1 a stream's window overflows": stream_error(
        opening() + frame(WINDOW_UPDATE, 0, 1, word(LARGEST_WINDOW)), FLOW_CONTROL_ERROR
    ),
    "6.10 a block in three frames": served(
        UNFINISHED + frame(CONTINUATION, 0, 1) + frame(CONTINUATION, END_HEADERS, 1, REST)
    ),
    "6.10 CONTINUATION on another stream": connection_error(UNFINISHED + frame(CONTINUATION, END_HEADERS, 3, REST)),
    "6.10 CONTINUATION of a whole block": connection_error(HOLD + request() + frame(CONTINUATION, END_HEADERS, 1)),
    "7 an unknown error code": tolerated(HOLD + opening() + frame(RST_STREAM, 0, 1, word(UNKNOWN))),
    "8.1 HEAD": head_has_no_body,
    "8.1 trailers": served(opening() + frame(DATA, 0, 1, b"x") + request([("sum", "1")])),
    "8.1 trailers without END_STREAM": stream_error(
        HOLD + opening() + frame(HEADERS, END_HEADERS, 1, block([("a", "b")]))
    ),
    "8.1.1 more DATA than the length": stream_error(
        HOLD + opening(("content-length", "1")) + frame(DATA, END_STREAM, 1, b"xx")
    ),
    "8.1.1 less DATA than the length": stream_error(
        HOLD + opening(("content-length", "3")) + frame(DATA, END_STREAM, 1, b"xx")
    ),
    "8.2.1 a name in upper case": malformed([*GET, ("Name", "x")]),
    "8.2.1 a line break in a value": malformed([*GET, ("name", "x\r\ny: z")]),
    "8.2.2 a Connection field": malformed([*GET, ("connection", "keep-alive")]),
    "8.2.2 TE: trailers": served(request([*GET, ("te", "trailers")])),
    "8.2.2 another TE": malformed([*GET, ("te", "gzip")]),
    "8.3 an unknown pseudo-header": malformed([*GET, (":name", "x")]),
    "8.3 a response's pseudo-header": malformed([*GET, (":status", "200")]),
    "8.3 a pseudo-header behind a field": malformed([("name", "x"), *GET]),
    **{f"8.3 two of {name}": malformed([*GET, (name, value)]) for name, value in GET},
    **{f"8.3.1 no {name}": malformed(without(name)) for name in (":method", ":scheme", ":path")},
    "8.3.1 an empty :path": malformed([*without(":path"), (":path", "")]),
    "8.4 a client's PUSH_PROMISE": connection_error(
        HOLD + opening() + frame(PUSH_PROMISE, END_HEADERS, 1, word(2) + block(GET))
    ),
    "HPACK 2.3.2 the dynamic table": dynamic_table,
    "HPACK 2.3.3 an index beyond the tables": connection_error(raw_request(block(GET) + b"\xfe"), COMPRESSION_ERROR),
    "HPACK 4.2 a size update": served(raw_request(b"\x20" + block(GET))),
    "HPACK 4.2 a size update behind a field": connection_error(raw_request(block(GET) + b"\x20"), COMPRESSION_ERROR),
    "HPACK 5.2 Huffman codes": served(raw_request(block(GET, huffman=True))),
    "HPACK 5.2 padding of zeros": connection_error(raw_request(block(GET) + b"\0\1a\x81\0"), COMPRESSION_ERROR),
    "HPACK 6.1 index 0": connection_error(raw_request(block(GET) + b"\x80"), COMPRESSION_ERROR),
    "HPACK 6.3 too large a table": connection_error(raw_request(b"\x3f\xff\xff\x7f" + block(GET)), COMPRESSION_ERROR),
}

failed = 0
for name, case in CASES.items():
    try:
        connection = Connection()
        case(connection)
        connection.close()
    except (AssertionError, KeyError, OSError) as error:
        failed += 1
        print(f"{name}: {error!r}", flush=True)
if failed:
    sys.exit(f"{failed} of {len(CASES)} cases failed")
print(f"all {len(CASES)} cases passed")

"""HTTP/2 for tests: a server that speaks nothing else, and a client that can misbehave."""

import gzip
import socket
import ssl
import threading
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from hyperframe.frame import GoAwayFrame

GRPC = ("content-type", "application/grpc")


def message(data, flags=0):
    return bytes([flags]) + len(data).to_bytes(4) + data


class Peer:
    """Either end. It gives a stream's window back only if `reads(stream)`."""

    def __init__(self, connection, *, client_side, **options):
        self.socket, self.reads = connection, lambda _: True
        self.h2 = H2Connection(H2Configuration(client_side, header_encoding="latin-1", **options))
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self.streams, self.unsent, self.goaway, self.is_open = {}, {}, None, True

    def send(self, number, data, trailers=()):
        """Ends the stream, as soon as its window allows."""
        self.unsent[number] = memoryview(data), trailers

    def flush(self):
        for number in list(self.unsent):
            data, trailers = self.unsent.pop(number)
            with suppress(ProtocolError):
                while data and (room := min(self.h2.local_flow_control_window(number), 16384)):
                    self.h2.send_data(number, bytes(data[:room]))
                    data = data[room:]
                if data:
                    self.unsent[number] = data, trailers
                elif trailers:
                    self.h2.send_headers(number, trailers, end_stream=True)
                else:
                    self.h2.end_stream(number)
        self.socket.sendall(self.h2.data_to_send())

    def step(self):
        """Returns the streams that have ended."""
        self.flush()
        data, ended = self.socket.recv(1 << 20), []
        self.is_open = bool(data)
        for event in self.h2.receive_data(data):
            number = getattr(event, "stream_id", 0)
            seen = self.streams.setdefault(number, {"body": b""})
            if isinstance(event, events.DataReceived):
                seen["body"] += event.data
                if self.reads(number):
                    self.h2.acknowledge_received_data(event.flow_controlled_length, number)
            elif isinstance(event, events.StreamEnded):
                seen["end"] = "complete"
                ended.append(number)
            elif isinstance(event, events.StreamReset):
                seen.setdefault("end", event.error_code.name)
            elif isinstance(event, events.ConnectionTerminated):
                self.goaway, self.is_open = event.error_code.name, False
            else:
                seen |= dict(getattr(event, "headers", ()))
        return ended


class Client(Peer):
    def __init__(self, connection, authority):
        options = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        super().__init__(connection, client_side=True, **options)
        self.authority = authority

    def start(self, path, *headers, method="GET", body=None, authority=None, trailers=()):
        number = self.h2.get_next_available_stream_id()
        head = [(":method", method), (":scheme", "https"), (":path", path)]
        head += [(":authority", authority or self.authority), *headers]
        self.h2.send_headers(number, head, end_stream=body is None)
        if isinstance(body, bytes):
            self.send(number, body, trailers)
        return number

    def wait(self, number):
        while self.is_open and "end" not in self.streams.get(number, ()):
            self.step()
        return self.streams.get(number, {})

    def get(self, *arguments, **options):
        return self.wait(self.start(*arguments, **options))


class Http2Server:
    """Answers each request once it is complete, by the first part of its path."""

    def __init__(self, certificate):
        self.listener, self.context = socket.create_server(("127.0.0.1", 0)), None
        self.port, self.peers, self.requests = self.listener.getsockname()[1], [], []
        self.place = f"api.test:{self.port}"
        self.url = f"http{'s' * bool(certificate)}://{self.place}"
        if certificate:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(certificate)
            self.context.set_alpn_protocols(["h2"])
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                accepted = self.listener.accept()[0]
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=(accepted,), daemon=True).start()

    def _serve(self, plain):
        wrap = self.context.wrap_socket if self.context else lambda s, **_: s
        with suppress(OSError, ProtocolError), wrap(plain, server_side=True) as connection:
            self.peers.append(peer := Peer(connection, client_side=False))
            while peer.is_open:
                for number in peer.step():
                    self.requests.append(peer.streams[number])
                    with suppress(ProtocolError):
                        self._answer(peer, number, peer.streams[number])

    def _answer(self, peer, number, request):
        token = request.get("authorization", "").partition(" ")[2]
        headers, body, trailers, echo = [], b"%d" % len(request["body"]), [], token.encode()
        route, _, rest = request[":path"][1:].partition("/")
        match route:
            case "echo":
                headers, body, trailers = [("x-echo", token)], echo, [("x-last", token)]
            case "gzip":
                headers, body = [("content-encoding", "gzip")], gzip.compress(echo)
            case "messages":
                headers = [GRPC, *([("grpc-encoding", rest)] if rest else [])]
                body = message(b"plain " + echo) + message(gzip.compress(b"packed " + echo), 1)
                trailers = [("grpc-status", "0")]
            case "large":
                body = bytes(int(rest))
            case "never":
                return
            case "reset":
                peer.h2.reset_stream(number, int(rest))
                return
            case "cut":
                peer.h2.send_headers(number, [(":status", "200")])
                peer.h2.send_data(number, b"half")
                peer.h2.reset_stream(number, 2)
                return
            case "goaway":
                peer.flush()
                peer.socket.sendall(GoAwayFrame(last_stream_id=number).serialize())
        peer.h2.send_headers(number, [(":status", "200"), *headers])
        peer.send(number, body, trailers)

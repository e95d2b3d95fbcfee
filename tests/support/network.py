"""Real HTTP and TLS servers on loopback, with certificates from openssl."""

import base64
import gzip
import hashlib
import json
import socket
import ssl
import subprocess
import threading
import zlib
from contextlib import ExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

from fumehood import Secrets

CANARY = "ghp_Canary+Value/0123456789=abc"
NAMES = "DNS:api.test,DNS:other.test,DNS:localhost,IP:127.0.0.1"


def make_certificates(folder, names=NAMES):
    """Returns the authority's certificate, and a file with the server's and its key."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for line in (
        f"{new} -subj /CN=test-ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        f"{new} -subj /CN=server -keyout s.key -out s.crt -CA ca.crt -CAkey ca.key "
        f"-addext subjectAltName={names} -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(line.split(), cwd=folder, check=True, capture_output=True)
    (folder / "server.both").write_text(
        (folder / "s.crt").read_text() + (folder / "s.key").read_text()
    )
    return folder / "ca.crt", folder / "server.both"


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, handler, certificate):
        super().__init__(("127.0.0.1", 0), handler)
        self.port, self.requests, self.connections = self.server_port, [], 0
        self.release, self.context = threading.Event(), None
        if certificate:
            self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.context.load_cert_chain(certificate)
        self.place = f"api.test:{self.port}" if certificate else f"127.0.0.1:{self.port}"
        self.url = f"http{'s' * bool(certificate)}://{self.place}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, address):
        self.connections += 1
        with (
            suppress(OSError),
            self.context.wrap_socket(request, server_side=True)
            if self.context
            else request as wrapped,
        ):
            super().finish_request(wrapped, address)

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.socket.close()


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while size := int(self.rfile.readline(), 16):
            parts.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(parts)

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def chunks(self, pieces, **headers):
        self.send_response(200)
        for name, value in {"Transfer-Encoding": "chunked", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def events(self):
        yield b"data: first\n\n"
        self.server.release.wait(60)
        yield b"data: second\n\n"

    def websocket(self, token):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        for name, value in {
            "Upgrade": "websocket",
            "Connection": "Upgrade",
            "Sec-WebSocket-Accept": accept,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        length, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        text = bytes(b ^ mask[n % 4] for n, b in enumerate(self.rfile.read(length))) + b" " + token
        self.wfile.write(bytes([0x81, len(text)]) + text)
        self.close_connection = True

    def do_GET(self):
        seen = {"method": self.command, "path": self.path, "body": self.body().decode("latin-1")}
        self.server.requests.append(seen | {k.lower(): v for k, v in self.headers.items()})
        token = self.headers.get("Authorization", "").partition(" ")[2].encode()
        route, _, rest = self.path[1:].partition("/")
        forms = [
            token,
            quote(token, safe="").encode(),
            *(base64.b64encode(b"x" * n + token) for n in range(3)),
        ]
        echo = b"echo " + b" ".join(forms)
        match route:
            case "files":
                self.path = f"/{rest}"
                super().do_GET()
            case "echo":
                self.answer(echo, X_Echo=token.decode())
            case "bytes":
                self.chunks(echo[n : n + 1] for n in range(len(echo)))
            case "gzip" | "deflate" | "br":
                packed = (
                    zlib.compress(echo)
                    if route == "deflate"
                    else gzip.compress(echo[:12]) + gzip.compress(echo[12:])
                )
                self.answer(packed, Content_Encoding=route)
            case "first":
                self.answer(str(self.server.requests[0]).replace("+", "\\u002B").encode())
            case "redirect":
                self.answer(b"", 302, Location=unquote(rest))
            case "events":
                self.chunks(self.events(), Content_Type="text/event-stream")
            case "socket":
                self.websocket(token)
            case "nonsense":
                self.wfile.write(b"nonsense " + token + b"\r\n\r\n")
            case _:
                self.answer(json.dumps({"ok": len(seen["body"])}).encode())

    do_POST = do_DELETE = do_GET


class UpstreamProxy(Handler):
    """Takes every name for this machine."""

    def do_CONNECT(self):
        self.server.requests.append({"method": "CONNECT", "path": self.path, **dict(self.headers)})
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=pump, args=(far, self.connection), daemon=True).start()
            pump(self.connection, far)
        self.close_connection = True


def pump(source, sink, record=bool):
    with suppress(OSError):
        while data := source.recv(65536):
            record(data)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Network(ExitStack):
    def __init__(self, hood):
        super().__init__()
        self.hood, self.files, self.resolved = hood, hood.base / "served", []
        self.files.mkdir()
        self.authority, self.certificate = make_certificates(hood.base)
        self.tls, self.plain = self.server(tls=True), self.server()

    def server(self, *, tls=False, handler=Handler):
        return self.enter_context(
            Server(partial(handler, directory=self.files), self.certificate if tls else None)
        )

    def resolve(self, host, port):
        self.resolved.append(host)
        return ["127.0.0.1"]

    def secret(self, name="TOKEN", value=CANARY, **binding):
        with Secrets() as secrets:
            secrets.set(name, value, **{"hosts": [self.tls.place, self.plain.place]} | binding)

    def allowing(self, *patterns, **more):
        patterns = patterns or (self.tls.place, self.plain.place)
        return self.hood.policy({"who": "*", "allow": {"net": patterns, "secret": ["*"]}, **more})

    def conversation(self, *, tuning=(), **options):
        """No name is ever looked up for real."""
        options.setdefault("policy", None)
        options["policy"] = options["policy"] or self.allowing()
        conversation = self.hood.conversation(**options)
        conversation._gate.confinement.tuning |= {"resolver": self.resolve, **dict(tuning)}
        return conversation

    def call(self, command, **options):
        return self.conversation(**options).call(command, timeout=100)

    def ok(self, command, **options):
        result = self.call(command, **options)
        assert (result.outcome, result.status) == ("applied", 0), (result.summary(), result.stderr)
        return result.stdout.decode()

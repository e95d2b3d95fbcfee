import base64
import json
import select
import socket
from contextlib import closing

import pytest

from fumehood import FumehoodError
from fumehood.runtime.agent.providers.fallback import connect_all
from fumehood.runtime.agent.providers.profile import Endpoint
from support.network import Handler, Server, make_certificates

EVENT = {"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}]}


class Model(Handler):
    """It keeps its connections, except after its second reply. It is also a proxy."""

    def do_POST(self):
        self.body()
        self.server.requests.append((self.path, self.headers))
        self.answer(f"data: {json.dumps(EVENT)}\n\ndata: [DONE]\n\n".encode())
        self.close_connection = len(self.server.requests) == 2

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        self.close_connection = True


def ask(url, times=1):
    notes = []
    with closing(connect_all([Endpoint("openai:m", url)], lambda *_: "KEY", notes.append)) as model:
        assert [model.reply("", ["hi"], (), len).text for _ in range(times)] == ["Hi."] * times
    assert notes == []


def test_a_connection_is_kept_and_one_that_was_closed_is_replaced_quietly():
    with Server(Model, None) as server:
        ask(f"http://me:p%40ss@{server.place}/v1/?api-version=1", times=4)
    path, headers = server.requests[0]
    assert (server.connections, path) == (2, "/v1/chat/completions?api-version=1")
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_certificate_is_checked_and_the_proxy_of_the_environment_is_used(tmp_path, monkeypatch):
    authority, certificate = make_certificates(tmp_path)
    with Server(Model, certificate) as server, Server(Model, None) as proxy:
        place = f"localhost:{server.port}"
        monkeypatch.setenv("no_proxy", "localhost")
        for name in ("https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://me:pw@{proxy.place}")
        with pytest.raises(FumehoodError, match="certificate verify failed"):
            ask(f"https://{place}/v1")
        assert (server.connections, proxy.connections) == (1, 0)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        monkeypatch.setenv("no_proxy", "")
        ask(f"https://{place}/v1")
        ask(f"http://{place}/v1")
    assert [path for path, _ in proxy.requests] == [place, f"http://{place}/v1/chat/completions"]
    sent = [headers for _, headers in (*proxy.requests, *server.requests)]
    assert ["Proxy-Authorization" in headers for headers in sent] == [True, True, False]
    assert ["KEY" in str(headers) for headers in sent] == [False, True, True]

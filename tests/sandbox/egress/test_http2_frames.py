"""HTTP/2's edge cases, with a client that writes its own frames to a call's proxy."""

import asyncio
import gzip
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import Answer
from fumehood.runtime.gate import Streams
from fumehood.runtime.gate.request import InProcessRequest
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import RefusedError
from fumehood.sandbox.egress.compression import MAX_MESSAGE, MessageInflater
from fumehood.sandbox.egress.connection import ProxyConnection
from fumehood.sandbox.egress.dial import Dialer
from fumehood.sandbox.egress.stream import ByteStream
from support import until
from support.http2 import GRPC, Client, Http2Server, message
from support.network import CANARY

STARS = "*" * len(CANARY)


class Proxied:
    """One call's proxy, which the test connects to as a sandbox would."""

    def __init__(self, egress, loop, stack):
        self.loop, self.stack, self.dialer = loop, stack, Dialer(egress, lambda work: work())
        self.notes = egress.authorizer.notes
        self.bearer = (
            "authorization",
            f"Bearer {egress.authorizer.placeholders.variables['TOKEN']}",
        )
        self.context = ssl.create_default_context(
            cadata=egress.trust.authority.certificate.decode()
        )
        self.context.set_alpn_protocols(["h2"])

    async def serve(self, far):
        with far:
            await ProxyConnection(ByteStream(far), self.dialer).serve(None, None)

    def client(self, place):
        near, far = socket.socketpair()
        near.settimeout(30)
        served = asyncio.run_coroutine_threadsafe(self.serve(far), self.loop)
        self.stack.callback(served.result, 30)
        near.sendall(f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n\r\n".encode())
        assert near.recv(100).startswith(b"HTTP/1.1 200")
        wrapped = self.context.wrap_socket(near, server_hostname="api.test")
        return Client(self.stack.enter_context(wrapped), place)


@pytest.fixture
def server(net):
    made = net.enter_context(Http2Server(net.certificate))
    net.secret(hosts=[made.place, net.tls.place])
    return made


@contextmanager
def proxied(net, server, answer=None, tuning=(), **rule):
    policy = net.allowing(server.place, net.tls.place)
    if rule:
        allow = {"net": [server.place], "secret": ["*"]}
        policy = net.hood.policy({"who": "*", "allow": allow}, {"who": "*", **rule})
    found = []
    keep = lambda egress, _: found.append(egress) or Result(outcome=Outcome.APPLIED)  # noqa: E731
    gate = net.conversation(policy=policy, ask=answer, tuning=tuning)._gate
    gate.call(InProcessRequest(None, "test", Streams(), run_online=keep))
    found[0].authorizer.ended.clear()
    with ExitStack() as stack:
        stack.callback((loop := asyncio.new_event_loop()).close)
        (thread := threading.Thread(target=loop.run_forever)).start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield Proxied(found[0], loop, stack)


def test_each_stream_is_judged_by_itself_and_a_bad_one_harms_no_other(net, server):
    with proxied(net, server, deny={"net": [f"* {server.place}/admin/**"]}) as proxy:
        client = proxy.client(server.place)
        refused = [
            ("403", client.get("/admin/x")),
            ("403", client.get("/a/../admin/x")),
            ("403", client.get(f"https://{server.place}/admin/x")),
            ("400", client.get("/a/%2e%2e/admin/x")),
            ("421", client.get("/", authority="other.test")),
            ("400", client.get("/", ("host", "other.test"))),
            ("400", client.get("/ HTTP/1.1\r\nHost: api.test\r\n\r\nGET /admin/x")),
            ("400", client.get("/", ("x", "a\r\n\r\nGET /admin/x HTTP/1.1"))),
            ("400", client.get("/", (":path", "/admin/x"))),
            ("400", client.get("/", method="GET /admin/x")),
            ("400", client.get("api.test:1", method="CONNECT")),
            ("400", client.get("/", ("Content-Length", "1"), method="POST", body=b"more")),
        ]
        assert [got[":status"] for _, got in refused] == [status for status, _ in refused]
        assert (b"may not reach GET" in refused[0][1]["body"], server.requests) == (True, [])

        hidden = [("Transfer-Encoding", "chunked"), ("x-http-method-override", "DELETE")]
        late = [("x-http-method", "DELETE"), proxy.bearer]
        got = client.get(
            "/", *hidden, ("x", " padded "), method="POST", body=b"0\r\n\r\n", trailers=late
        )
        assert (got[":status"], got["body"]) == ("200", b"5")
        assert {name for name in server.requests[0] if name[0] != ":"} == {
            "x",
            "accept-encoding",
            "body",
            "end",
        }


def test_no_part_of_a_response_has_the_secret(net, server):
    with proxied(net, server) as proxy:
        client = proxy.client(server.place)
        got = client.get("/echo", proxy.bearer)
        assert (got["x-echo"], got["body"].decode(), got["x-last"]) == (STARS,) * 3
        plain = message(f"plain {STARS}".encode()) + message(f"packed {STARS}".encode())
        for path in ("/messages/gzip", "/messages"):
            got = client.get(path, proxy.bearer, GRPC, ("grpc-accept-encoding", "zstd"))
            assert (got["body"], got["grpc-status"], "grpc-encoding" in got) == (plain, "0", False)
        got = client.get("/messages/zstd", proxy.bearer, GRPC)
        assert (got["body"], got["grpc-status"]) == (b"", "14")
        assert "cannot be searched" in got["grpc-message"]
        assert {r["authorization"] for r in server.requests} == {f"Bearer {CANARY}"}
        assert not any("grpc-accept-encoding" in request for request in server.requests)


def test_a_stream_that_is_not_read_holds_up_its_sender_and_no_other_stream(net, server):
    with proxied(net, server) as proxy:
        client = proxy.client(server.place)
        client.reads = lambda number: number != slow
        slow = client.start("/large/4000000")
        assert len(client.get("/large/2000000")["body"]) == 2000000
        (far,) = server.peers
        assert len(far.unsent[1][0]) > 2000000
        client.h2.increment_flow_control_window(4000000, slow)
        assert len(client.wait(slow)["body"]) == 4000000

        far.reads = lambda number: number != 5
        slow = client.start("/", method="POST", body=bytes(4000000))
        assert client.get("/", method="POST", body=bytes(2000000))["body"] == b"2000000"
        assert len(client.unsent[slow][0]) > 2000000


def test_a_question_holds_up_its_own_stream_alone_and_outlasts_a_reset(net, server):
    asked, answer = [], threading.Event()

    def ask(question, *_):
        asked.append(question.items[0].target.rpartition("/")[2])
        return Answer(allow=answer.wait(30))

    with proxied(net, server, ask, ask={"net": [f"* {server.place}/ask/**"]}) as proxy:
        client = proxy.client(server.place)
        dropped = client.start("/ask/dropped")
        assert client.get("/first")[":status"] == "200"
        until(lambda: asked)
        client.h2.reset_stream(dropped)
        waiting = client.start("/ask/waiting", method="POST", body=bytes(1000000))
        assert (client.get("/second")[":status"], asked) == ("200", ["dropped"])
        answer.set()
        assert (client.wait(waiting)["body"], asked) == (b"1000000", ["dropped", "waiting"])
        assert [r[":path"] for r in server.requests] == ["/first", "/second", "/ask/waiting"]


def test_resets_pass_both_ways_and_a_goaway_loses_nothing(net, server):
    with proxied(net, server) as proxy:
        client = proxy.client(server.place)
        assert client.get("/reset/7")["end"] == "REFUSED_STREAM"
        assert client.get("/cut")["end"] == "INTERNAL_ERROR"
        assert client.get("/reset/2")[":status"] == "502"
        never = client.start("/never")
        assert client.get("/goaway")["body"] == b"0"
        assert (client.get("/")["body"], len(server.peers)) == (b"0", 2)

        half = client.start("/", method="POST", body=True)
        client.h2.send_data(half, b"half")
        client.get("/")
        client.h2.reset_stream(half)
        client.flush()
        until(lambda: server.peers[1].streams[3].get("end") == "CANCEL")
        client.h2.reset_stream(never)
        client.flush()
        until(lambda: not proxy.dialer.open_streams)


def test_a_grpc_call_may_idle_and_another_request_may_not(net, server):
    with proxied(net, server, tuning={"timeout": 1}) as proxy:
        client = proxy.client(server.place)
        idle = client.start("/messages", GRPC, method="POST", body=True)
        assert client.get("/", method="POST", body=True)[":status"] == "408"
        client.send(idle, b"")
        assert client.wait(idle)["grpc-status"] == "0"


def test_limits_on_streams_heads_and_resets(net, server, monkeypatch):
    monkeypatch.setattr("fumehood.sandbox.egress.http2.serving.MAX_RESETS", 10)
    monkeypatch.setattr("fumehood.sandbox.egress.http2.serving.MAX_STREAMS_OF_CALL", 3)
    with proxied(net, server) as proxy:
        many, large, resetting, greedy = (proxy.client(server.place) for _ in range(4))
        for _ in range(9):
            resetting.h2.reset_stream(resetting.start("/never"))
            resetting.get("/")
        assert resetting.goaway is None
        for _ in range(2):
            resetting.h2.reset_stream(resetting.start("/never"))
        resetting.wait(0)
        assert resetting.goaway == "ENHANCE_YOUR_CALM"

        assert large.get("/", ("x", "a" * 60000))[":status"] == "200"
        large.get("/", ("x", "a" * 70000))
        assert large.goaway == "ENHANCE_YOUR_CALM"

        until(lambda: not proxy.dialer.open_streams)
        assert (
            greedy.wait([greedy.start("/never") for _ in range(4)][-1])["end"] == "REFUSED_STREAM"
        )
        for _ in range(101):
            many.start("/never")
        many.wait(0)
        assert many.goaway == "PROTOCOL_ERROR"
        until(lambda: len(proxy.notes) == 4)
    for cause in ("10 streams were reset", "over 64 KiB", "3 HTTP/2 streams", "over 100 streams"):
        assert cause in "".join(proxy.notes)


def test_a_server_of_http1_gets_a_bounded_number_of_connections(net, server, monkeypatch):
    monkeypatch.setattr("fumehood.sandbox.egress.http2.servers.MAX_EXTRA_CONNECTIONS", 2)
    with proxied(net, server) as proxy:
        client = proxy.client(net.tls.place)
        started = [client.start("/x") for _ in range(20)]
        assert {client.wait(number)["body"] for number in started} == {b'{"ok": 0}'}
        assert net.tls.connections <= 3
    assert (proxy.dialer.extra_connections, proxy.dialer.open_streams) == (0, 0)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.binary(max_size=40), st.booleans()), max_size=5), st.integers(1, 50))
def test_messages_come_out_plain_however_they_are_cut(messages, size):
    sent = b"".join(
        message(gzip.compress(m), 1) if packed else message(m) for m, packed in messages
    )
    inflater, cuts = MessageInflater(), range(0, len(sent), size)
    got = b"".join(piece for at in cuts for piece in inflater.pieces(sent[at : at + size]))
    assert got == b"".join(message(m) for m, _ in messages)


@pytest.mark.parametrize("kind", ["damaged", "huge"])
def test_a_message_that_cannot_be_searched_is_refused(kind):
    packed = b"not gzip" if kind == "damaged" else gzip.compress(bytes(MAX_MESSAGE + 1), 1)
    with pytest.raises(RefusedError):
        next(MessageInflater().pieces(message(packed, 1)))

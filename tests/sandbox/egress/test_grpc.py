"""grpcio's client in a sandbox, and its server outside."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from support.network import CANARY

CLIENT = """
import grpc, os, queue, sys
metadata = [("authorization", "Bearer " + os.environ.get("TOKEN", "none"))]
out = open("seen", "w")  # No redaction of output covers for the proxy there.
for way in sys.argv[1:]:
    kind, place = way.split("=")
    options = [("grpc.enable_http_proxy", "direct" not in kind)]
    options += [("grpc.default_authority", "other.test")] if "fronted" in kind else []
    if "tls" in kind:
        channel = grpc.secure_channel(place, grpc.ssl_channel_credentials(), options)
    else:
        channel = grpc.insecure_channel(place, options)
    try:
        said = queue.Queue()
        call = channel.stream_stream("/demo.Demo/Chat")(iter(said.get, None), 30, metadata)
        for word in (b"ping", b"x" * 1000000):  # Each waits for its answer.
            said.put(word)
            print(next(call)[-45:].decode().strip("x "), file=out)
        said.put(None)
        print(list(call), *call.initial_metadata()[0], *call.trailing_metadata()[0], file=out)
        channel.unary_unary("/demo.Demo/Fail")(b"", 30, metadata)
    except grpc.RpcError as error:
        print(error.code().name, error.details().splitlines()[0], file=out)
"""


@pytest.fixture
def demo(net, monkeypatch):
    """Its TLS port, its plain one, and the tokens that it was sent."""
    tokens = []

    def token_of(context):
        tokens.append(dict(context.invocation_metadata())["authorization"].split()[1])
        return tokens[-1]

    def chat(requests, context):
        token = token_of(context)
        context.send_initial_metadata([("first", token)])
        context.set_trailing_metadata([("last-bin", token.encode())])
        for request in requests:  # The padding is what makes it worth compressing.
            yield b" " * 1000 + token.encode() + b" " + request[:4] if len(request) < 9 else request

    def fail(_, context):
        context.abort(grpc.StatusCode.NOT_FOUND, f"no {token_of(context)}")

    methods = {
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
    }
    handlers = [grpc.method_handlers_generic_handler("demo.Demo", methods)]
    pool = net.enter_context(ThreadPoolExecutor(4))
    server = grpc.server(pool, handlers, compression=grpc.Compression.Gzip)
    both = net.certificate.read_bytes()
    tls = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(both, both)]))
    plain = server.add_insecure_port("127.0.0.1:0")
    server.start()
    net.callback(lambda: server.stop(0).wait())
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    return tls, plain, tokens


def run(net, policy, *ways):
    net.ok(["python3", "-c", CLIENT, *ways], policy=policy)
    return net.hood.read("seen").splitlines()


def test_a_streaming_call_gets_its_token_outside(net, demo):
    tls, plain, tokens = demo
    places = [f"api.test:{tls}", f"127.0.0.1:{plain}"]
    net.secret(hosts=places)
    ways = [f"tls={places[0]}", f"tls-direct={places[0]}", f"plain={places[1]}"]
    seen = run(net, net.allowing(*places), *ways)
    stars = "*" * len(CANARY)
    assert (tokens, seen[:2], seen[3]) == (
        [CANARY] * 6,
        [f"{stars} ping", ""],
        f"NOT_FOUND no {stars}",
    )
    assert seen[2].startswith(f"[] first {stars} last-bin")
    assert (seen, "Canary" in seen[2]) == (seen[:4] * 3, False)


def test_a_rule_names_a_method_and_plaintext_needs_only_its_port(net, demo):
    tls, plain = (f"api.test:{port}" for port in demo[:2])
    policy = net.allowing(tls, plain, deny={"net": [f"POST {tls}/demo.Demo/Fail"]})
    ways = [f"tls={tls}", f"plain={plain}", f"plain-direct={plain}", f"plain-fronted={plain}"]
    chat = ["none ping", "", "[] first none last-bin b'none'"]
    assert run(net, policy, *ways) == [
        *(*chat, f"PERMISSION_DENIED fumehood: agent may not reach POST {tls}/demo.Demo/Fail."),
        *[*chat, "NOT_FOUND no none"] * 2,
        "INTERNAL fumehood: the connection is to api.test, but Host names other.test",
    ]

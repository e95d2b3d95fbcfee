"""HTTP/2 through the proxy, with curl and with a client that writes its own frames."""

import pytest

from support.http2 import Http2Server
from support.network import CANARY

STARS = "*" * len(CANARY)
CURL = 'curl -sS --http2 -H "Authorization: Bearer $TOKEN"'


@pytest.fixture
def server(net):
    made = net.enter_context(Http2Server(net.certificate))
    net.secret(hosts=[made.place, net.tls.place])
    return made


def test_curl_speaks_http2_to_a_server_of_either_version(net, server, backend):
    upload = "head -c 3000000 /dev/zero"
    script = f"""
        for url in {server.url} {net.tls.url}; do
            {CURL} -w ' %{{http_version}}\\n' -D /tmp/head $url/echo | tr -d '\\n' | tail -c 2; echo
            grep -ih '^x-' /tmp/head | tr -d '\\r'
            {CURL} $url/gzip | head -c 20; echo
            {upload} | {CURL} -X POST -T - $url/; echo
            {upload} | {CURL} --data-binary @- $url/; echo
            {CURL} -Z --no-progress-meter -o /dev/null -w '%{{http_code}}\\n' "$url/?[1-30]" | grep -c 200
        done
        {CURL} {server.url}/large/3000000 | wc -c
    """
    said = net.ok(script, policy=net.allowing(server.place, net.tls.place)).splitlines()
    assert said == [
        *(" 2", f"x-echo: {STARS}", f"x-last: {STARS}", STARS[:20], "3000000", "3000000", "30"),
        *(" 2", f"x-echo: {STARS}", f"echo {STARS[:15]}", *['{"ok": 3000000}'] * 2, "30"),
        "3000000",
    ]
    requests = [*server.requests, *net.tls.requests]
    assert {request["authorization"] for request in requests} == {f"Bearer {CANARY}"}
    assert len(server.peers) == 6  # One for each curl.


def test_plaintext_http2_needs_a_server_that_speaks_it(net):
    server, old = net.enter_context(Http2Server(None)), f"api.test:{net.plain.port}"
    curl = "curl -sS --noproxy '*' --http2-prior-knowledge"
    said = net.ok(f"{curl} {server.url}; {curl} {old}", policy=net.allowing(server.place, old))
    assert said == f"0fumehood: {old} does not speak HTTP/2\n"

"""The network and secrets, on each backend with each kind of stage."""

import hashlib
import os

import pytest

from support import write
from support.network import CANARY, UpstreamProxy

CLIENTS = """set -e
curl -fsS -H "Authorization: Bearer $TOKEN" URL/x
curl -fsS --noproxy '*' -H "Authorization: token $TOKEN" URL/x
curl -fsS -H "x-api-key: $TOKEN" URL/x; curl -fsS -H "x-own: $TOKEN" URL/x
curl -fsS -u "me:$TOKEN" URL/x; curl -fsS "URL/x?key=$TOKEN"
node -e "fetch('URL/x', {headers: {'x-api-key': process.env.TOKEN}}).then(r => r.text()).then(console.log)"
python3 -c "
import os, ssl, urllib.request as u
c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT
u.urlopen(u.Request('URL/x', headers={'x-api-key': open(os.path.expanduser('~/.token')).read().strip()}), context=c)"
case $TOKEN in ghp_*) echo prefix;; esac
curl -fsS -H "Authorization: Bearer $TOKEN" URL/echo > echoed
"""
MANY = """
import http.client, os, ssl, sys, threading
from concurrent.futures import ThreadPoolExecutor
all_open = threading.Barrier(200)
def one(_):
    c = http.client.HTTPConnection(sys.argv[1])
    c.request("GET", "/x")
    status = c.getresponse().status
    all_open.wait()
    return status
print(list(ThreadPoolExecutor(200).map(one, range(200))).count(200))
"""


@pytest.mark.places("bwrap-overlay", "docker-overlay")
def test_unchanged_clients_use_a_secret_that_they_never_hold(anywhere, net):
    net.secret(headers=["authorization", "x-api-key", "x-own"], query=["key"], file="~/.token")
    net.secret("UNUSED", "never-fetched-0123456789")
    conversation = net.conversation()
    result = conversation.call(CLIENTS.replace("URL", net.tls.url))
    assert (result.status, result.stdout.split()[-1], result.secrets) == (
        0,
        b"prefix",
        ("TOKEN",),
    ), result
    assert result.connections[0].secrets == {"TOKEN": 9}
    assert net.tls.requests[0]["authorization"] == f"Bearer {CANARY}"
    assert net.tls.requests[7]["x-api-key"] == CANARY
    assert ("echo ***" in anywhere.read("echoed"), CANARY in anywhere.read("echoed")) == (
        True,
        False,
    )
    assert list(conversation._state.redactor.values) == ["TOKEN"]
    anywhere.write({"settings": f"key = {CANARY}\n"})
    marked = conversation.call("cat settings").stdout
    assert conversation.call("cat > settings", stdin=marked + b"more\n").outcome == "refused"


@pytest.mark.places("bwrap-overlay", "docker-overlay")
def test_a_request_with_no_rule_is_blocked_and_explained(anywhere, net):
    result = net.call(
        f"curl -s {net.plain.url}/x; curl -s {net.tls.url}/x; curl -s --noproxy '*' http://other.test/",
        policy=net.allowing(net.plain.place),
    )
    assert ([len(s.requests) for s in (net.plain, net.tls)], net.tls.connections) == ([1, 0], 0)
    assert [(d.target, "approvals allow" in d.fix) for d in result.denials] == [
        (net.tls.place, True),
        ("other.test", True),
    ]


@pytest.mark.places("bwrap-overlay", "docker-overlay")
def test_the_hosts_proxy_is_chained_and_keeps_its_password(anywhere, net, monkeypatch):
    upstream = net.server(handler=UpstreamProxy)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:PROXYCANARY@{upstream.place}")
    output = net.ok(f"curl -fsS {net.tls.url}/x; env")
    assert ('{"ok": 0}' in output, "PROXYCANARY" in output) == (True, False)
    assert [request["path"] for request in upstream.requests] == [net.tls.place]


def test_long_streams_many_connections_and_a_stalled_one(backend, net):
    content = os.urandom(1 << 20) * 20
    write(net.files, {"big": content})
    backend.write({"many.py": MANY})
    script = f"""set -e
    curl -s {net.plain.url}/files/big | sleep 60 &
    curl -fsS {net.tls.url}/files/big | tee /tmp/big | sha256sum
    curl -fsS --data-binary @/tmp/big {net.tls.url}/x; echo; python3 many.py {net.plain.place}"""
    digest, uploaded, finished = net.ok(script).splitlines()
    assert (digest.split()[0], uploaded, finished) == (
        hashlib.sha256(content).hexdigest(),
        f'{{"ok": {len(content)}}}',
        "200",
    )

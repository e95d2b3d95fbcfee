"""Unchanged clients, through a tunnel and with a secret swapped in."""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support import write
from support.network import CANARY, UpstreamProxy

STRICT = "c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT"
HEADERS = "{'Authorization': 'Bearer ' + os.environ['TOKEN']}"
CLIENTS = {
    "curl": 'curl -fsS -H "Authorization: Bearer $TOKEN" URL',
    "curl, with no proxy": 'curl -fsS --noproxy "*" -H "Authorization: Bearer $TOKEN" URL',
    "urllib, strict": f"python -c \"import os, ssl, urllib.request as u; {STRICT}; print(u.urlopen(u.Request('URL', headers={HEADERS}), context=c).read().decode())\"",
    "requests": f"python -c \"import os, requests; print(requests.get('URL', headers={HEADERS}).text)\"",
    "httpx": f"python -c \"import os, httpx; print(httpx.get('URL', headers={HEADERS}).text)\"",
    "fetch": "node -e \"fetch('URL', {headers: {authorization: 'Bearer ' + process.env.TOKEN}}).then(r => r.text()).then(console.log)\"",
}


def use_our_python(monkeypatch):
    """Only where it is needed: its many files take a second to search."""
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("client", CLIENTS)
def test_a_request_with_a_secret_and_one_through_a_tunnel(net, client, monkeypatch):
    if client in ("requests", "httpx"):
        use_our_python(monkeypatch)
    tunnelled = net.server(tls=True)
    net.secret()
    conversation = net.conversation(
        policy=net.allowing(net.tls.place, net.plain.place, tunnelled.place)
    )
    for server in (net.tls, net.plain, tunnelled):
        result = conversation.call(CLIENTS[client].replace("URL", f"{server.url}/x"))
        assert (result.stdout.strip(), result.hosts) == (b'{"ok": 0}', (server.place,)), (
            result.stderr
        )
        assert (server.requests[0]["authorization"] == f"Bearer {CANARY}") == (
            server is not tunnelled
        )


@pytest.fixture(params=["tunnel", "inspected"])
def files(request, net):
    if request.param == "inspected":
        net.secret()
    return f"{net.tls.url}/files"


def test_git(net, hood, files):
    hood.repository({"a": "cloned"}, hood.base / "origin")
    hood.git("clone", "-q", "--bare", str(hood.base / "origin"), str(net.files / "r.git"))
    hood.git("update-server-info", cwd=net.files / "r.git")
    assert net.ok(f"git clone -q {files}/r.git /tmp/r && cat /tmp/r/a") == "cloned"


@pytest.mark.parametrize("installer", ["python -m pip install -q", "uv pip install -q"])
def test_pip_and_uv(net, files, installer, monkeypatch):
    use_our_python(monkeypatch)
    write(net.files / "tiny", {})
    with zipfile.ZipFile(net.files / "tiny/tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "print('tiny')")
        archive.writestr(
            "tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n"
        )
        archive.writestr(
            "tiny-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    assert (
        net.ok(f"{installer} --index-url {files} --target /tmp/t tiny && python /tmp/t/tiny.py")
        == "tiny\n"
    )


def test_npm(net, hood, files):
    write(
        hood.base / "package",
        {"package.json": '{"name": "tiny", "version": "1.0.0"}', "index.js": "console.log('tiny')"},
    )
    with tarfile.open(net.files / "tiny.tgz", "w:gz") as archive:
        archive.add(hood.base / "package", "package")
    version = {"name": "tiny", "version": "1.0.0", "dist": {"tarball": f"{files}/tiny.tgz"}}
    write(
        net.files,
        {
            "tiny": json.dumps(
                {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
            )
        },
    )
    command = f"npm install -s --no-audit --no-update-notifier --registry {files} tiny && node -r tiny -e 0"
    assert net.ok(command) == "tiny\n"
    assert (
        (hood.ws / "node_modules/tiny/index.js").exists(),
        net.ok("ls ~/.npm | grep cacache"),
    ) == (True, "_cacache\n")


def test_keep_alive_chunked_uploads_and_100_continue(net):
    net.secret()
    upload = (
        "head -c 3M /dev/zero > /tmp/f; curl -fsS --data-binary @/tmp/f -H 'Expect: 100-continue'"
    )
    output = net.ok(
        f"{upload} {net.tls.url}/a {net.tls.url}/b; curl -fsS -T - -X POST {net.tls.url}/c < /tmp/f"
    )
    assert (output, net.tls.connections) == ('{"ok": 3145728}' * 3, 2)


def test_events_arrive_as_they_are_sent(net):
    net.secret()
    command = f'curl -fsSN -H "Authorization: Bearer $TOKEN" {net.tls.url}/events'
    result = net.conversation().call(command, on_stdout=lambda _: net.tls.release.set(), timeout=30)
    assert result.stdout == b"data: first\n\ndata: second\n\n"


def test_a_websocket_is_upgraded_and_searched(net, hood):
    net.secret()
    hood.write({"client.py": f"""
import os, socket, ssl
s = ssl.create_default_context().wrap_socket(socket.create_connection(("api.test", {net.tls.port})), server_hostname="api.test")
s.sendall(f"GET /socket HTTP/1.1\\r\\nHost: api.test\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\nSec-WebSocket-Key: a2V5\\r\\nAuthorization: Bearer {{os.environ['TOKEN']}}\\r\\n\\r\\n".encode())
f = s.makefile("rb")
print(f.readline().split()[1].decode())
while f.readline().strip(): pass
s.sendall(b"\\x81\\x82\\0\\0\\0\\0hi")
print(f.read(f.read(2)[1]).decode())
"""})  # fmt: skip
    assert net.ok("python client.py") == f"101\nhi {'*' * len(CANARY)}\n"


def test_two_hundred_connections_at_once_all_finish(net, hood):
    net.secret()
    hood.write({"many.py": f"""
import http.client, os, ssl, threading
from concurrent.futures import ThreadPoolExecutor
context, all_open = ssl.create_default_context(), threading.Barrier(200)
def one(_):
    c = http.client.HTTPSConnection("{net.tls.place}", context=context)
    try:
        c.request("GET", "/x", headers={{"x-api-key": os.environ["TOKEN"]}})
        return c.getresponse().status
    finally:
        all_open.wait()
print(list(ThreadPoolExecutor(200).map(one, range(200))).count(200))
"""})  # fmt: skip
    assert net.ok("python many.py") == "200\n"


def test_the_hosts_own_proxy_comes_after_the_policy_and_keeps_its_password(net, monkeypatch):
    upstream, tunnelled = net.server(handler=UpstreamProxy), net.server(tls=True)
    for name in ("HTTPS_PROXY", "http_proxy"):
        monkeypatch.setenv(name, f"http://me:PROXYCANARY@{upstream.place}")
    net.secret()

    def unknown(*_):
        raise OSError("only the proxy knows names")

    policy = net.allowing(net.tls.place, tunnelled.place, "plain.test")
    command = f'curl -s -H "x-api-key: $TOKEN" {net.tls.url}/x {tunnelled.url}/x http://plain.test/x https://other.test:{net.tls.port}/; env'
    result = net.call(command, policy=policy, tuning={"resolver": unknown})
    assert (result.stdout.count(b'{"ok": 0}'), b"PROXYCANARY" in result.stdout) == (3, False)
    assert [r["path"] for r in upstream.requests] == [
        net.tls.place,
        tunnelled.place,
        "http://plain.test/x",
    ]
    assert upstream.requests[0]["Proxy-Authorization"] == "Basic bWU6UFJPWFlDQU5BUlk="
    assert (net.tls.requests[0]["x-api-key"], "proxy-authorization" in net.tls.requests[0]) == (
        CANARY,
        False,
    )


def test_through_the_command_line(net, hood):
    place = f"localhost:{net.tls.port}"
    assert hood.cli("secret", "set", "TOKEN", "--host", place, input=f"{CANARY}\n").returncode == 0
    command = ("sh", "-c", f'curl -fsS -H "Authorization: token $TOKEN" https://{place}/x; touch a')
    done = hood.cli(
        "exec",
        "--skill",
        hood.skill(),
        "--policy",
        net.allowing(place),
        "--result",
        "../r",
        *command,
    )
    result = json.loads(hood.read("../r"))
    assert (done.returncode, net.tls.requests[0]["authorization"]) == (75, f"token {CANARY}")
    assert f"it had reached {place}, which cannot be undone" in done.stderr
    assert (result["hosts"], result["secrets"]) == ([place], ["TOKEN"])
    assert result["connections"] == [
        {"host": "localhost", "port": net.tls.port, "count": 1, "secrets": {"TOKEN": 1}}
    ]
    events = [(e["event"], e.get("secret"), e.get("port")) for e in hood.json("audit")][2:4]
    assert events == [("connect", None, net.tls.port), ("secret", "TOKEN", net.tls.port)]
    assert subprocess.run(["grep", "-rqF", CANARY, hood.state]).returncode == 1


def test_the_hosts_proxy_cannot_quote_its_password_to_a_sandbox(net, hood, monkeypatch):
    class Quoting(UpstreamProxy):
        def do_GET(self):
            self.answer(str(self.headers).encode())

    monkeypatch.setenv("http_proxy", f"http://me:PROXYCANARY@{net.server(handler=Quoting).place}")
    net.ok("curl -s http://plain.test:81/ > seen", policy=net.allowing("plain.test:81"))
    assert "Proxy-Authorization: Basic ****" in hood.read("seen")


def test_a_long_download_is_whole_and_searched_and_the_connection_goes_on(net, hood):
    net.secret()
    block = os.urandom(1 << 20)
    write(net.files, {"big": (block + CANARY.encode()) * 20})
    net.ok(
        f'curl -fsS -H "x-api-key: $TOKEN" {net.tls.url}/files/big -o /tmp/big {net.tls.url}/x -o small; sha256sum </tmp/big > sum'
    )
    expected = hashlib.sha256((block + b"*" * len(CANARY)) * 20).hexdigest()
    assert (hood.read("sum").split()[0], hood.read("small")) == (expected, '{"ok": 0}')

"""Protocols other than HTTP, from clients with no proxy setting. Every name leads to loopback."""

import hashlib
import os
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, strategies as st

from fumehood import Answer
from fumehood.sandbox.egress import dns
from fumehood.sandbox.egress.naming import is_address
from support import until
from support.network import UpstreamProxy
from support.postgres import Postgres, password_of

# As a program does that is linked statically, it goes round the C library's `connect`.
STATIC = """
import ctypes, os, socket, sys
host, port = sys.argv[1], int(sys.argv[2])
to = b"\\2\\0" + port.to_bytes(2) + socket.inet_aton(socket.gethostbyname(host)) + bytes(8)
s, number = socket.socket(), {"x86_64": 42, "aarch64": 203}[os.uname().machine]
if ctypes.CDLL(None).syscall(number, s.fileno(), to, 16):
    sys.exit(f"dial tcp {socket.gethostbyname(host)}:{port}: connect: connection refused")
print(s.recv(100).decode(), end="")
"""
BULK = """
import hashlib, socket, sys, threading
s, data = socket.create_connection(("db.test", int(sys.argv[1])), 60), open("data", "rb").read()
threading.Thread(target=lambda: (s.sendall(data), s.shutdown(1))).start()
print(hashlib.sha256(s.makefile("rb").read()).hexdigest())
"""
SPELLINGS = """
import ast, socket, sys
for query in ast.literal_eval(sys.argv[2]):
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.sendto(query, ("127.0.0.2", 53))
    s = socket.create_connection((socket.inet_ntoa(resolver.recv(512)[-4:]), int(sys.argv[1])), 60)
    s.sendall(b"*1\\n")
    print(s.recv(5).decode())
"""


class Greeter(socketserver.BaseRequestHandler):
    """It speaks first, and then echoes."""

    def handle(self):
        self.server.heard.append(heard := bytearray())
        with suppress(OSError):
            self.request.sendall(b"hello\n")
            while data := self.request.recv(1 << 20):
                heard += data[:100]
                self.request.sendall(data)


@pytest.fixture
def greeter():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Greeter) as server:
        server.port, server.heard = server.server_address[1], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def greeting(host, port):
    return f"head -n 1 </dev/tcp/{host}/{port}"


@contextmanager
def serving(command_for):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command_for(port), stdout=subprocess.DEVNULL) as process:
        try:
            until(is_up)
            yield port
        finally:
            process.terminate()


def test_real_clients_reach_postgresql_mariadb_redis_and_sshd_by_name(net, hood):
    for key in (hood.base / "host", hood.ws / "mine"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    with suppress(PermissionError):
        os.makedirs("/run/sshd", exist_ok=True)
    sshd = [shutil.which("sshd", path="/usr/sbin:/usr/bin"), "-D", "-f", os.devnull]
    sshd += ["-h", hood.base / "host", f"-oAuthorizedKeysFile={hood.ws}/mine.pub"]
    sshd += ["-oListenAddress=127.0.0.1", "-oStrictModes=no", "-oPidFile=none"]
    redis = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", hood.base]
    (hood.base / "data").mkdir()
    mariadb = [shutil.which("mariadbd", path="/usr/sbin:/usr/bin"), "--no-defaults", "--user=root"]
    mariadb += [f"--datadir={hood.base}/data", "--socket=socket", "--bind-address=127.0.0.1"]
    mariadb += ["--skip-grant-tables", "--skip-innodb", "--default-storage-engine=MyISAM"]
    with (
        Postgres() as postgres,
        serving(lambda port: [*mariadb, f"--port={port}"]) as mariadb_port,
        serving(lambda port: [*redis, "--port", str(port)]) as redis_port,
        serving(lambda port: [*sshd, "-p", str(port)]) as ssh_port,
    ):
        url = f"postgresql://alice:{password_of('alice')}@db.test:{postgres.port}/postgres"
        script = f"""psql -XAtc 'select 6 * 7' {url}
        mariadb --no-defaults -h sql.test -P {mariadb_port} -Ne 'select 5 * 7'
        redis-cli -h cache.test -p {redis_port} incr n
        ssh -F none -i mine -o StrictHostKeyChecking=no -p {ssh_port} shell.test echo in"""
        places = [f"db.test:{postgres.port}", f"sql.test:{mariadb_port}"]
        places += [f"cache.test:{redis_port}", f"shell.test:{ssh_port}"]
        denied = net.call(script, policy=hood.policy())
        assert (denied.stdout, [d.target for d in denied.denials]) == (b"", places)
        assert (denied.stderr.count(b"Permission denied"), net.resolved) == (3, [])
        result = net.call(script, policy=net.allowing(*places))
        assert (result.stdout, list(result.hosts)) == (b"42\n35\n1\nin\n", places), result


def test_a_server_may_speak_first_to_any_program(backend, net, greeter):
    port, data = greeter.port, os.urandom(1 << 20) * 8
    backend.write({"static.py": STATIC, "bulk.py": BULK, "data": data})
    node = (
        f"net.connect({port}, 'db.test').once('data', d => process.exit(+!console.log(d.length)))"
    )
    script = f"""python3 static.py db.test {port}; python3 bulk.py {port}
    python3 -c 'import socket; socket.create_server(("127.0.0.1", {port}))' && echo its-own"""
    digest = hashlib.sha256(b"hello\n" + data).hexdigest()
    named = net.conversation(policy=net.allowing(f"db.test:{port}"))
    assert named.call(script).stdout.decode().split() == ["hello", digest, "its-own"]
    # With no listener for that name, only the C library's `connect` gets a verdict.
    result = named.call(f"{greeting('other.test', port)}; python3 static.py other.test {port}")
    denied = {denial.target for denial in result.denials}
    assert (result.stdout, denied) == (b"", {f"other.test:{port}", f"HOST:{port}"})
    assert f"a rule that names its host with :{port}" in result.summary()

    # A pattern's names are told apart by their addresses. One that leads here must be spelt out.
    script = f"python3 static.py db.test {port}; python3 static.py other.test {port} >&2"
    result = net.call(script, policy=net.allowing(f"*.test:{port}", f"db.test:{port}"))
    assert (result.stdout, result.hosts) == (b"hello\n", (f"db.test:{port}",))
    assert "other.test leads to 127.0.0.1, a private address" in result.summary()

    any_port = net.allowing("db.test:*", f"127.0.0.1:{port}")
    assert net.call(f'node -e "{node}"', policy=any_port).stdout == b"6\n"
    assert len(greeter.heard) == 4


def test_a_port_or_an_address_with_no_rule_is_a_question(backend, net, greeter, monkeypatch):
    """The upstream proxy takes every host for this machine, so no address is ever dialled."""
    upstream, asked, port = net.server(handler=UpstreamProxy), [], greeter.port
    monkeypatch.setenv("HTTPS_PROXY", upstream.url)

    def ask(question, *_):
        asked.extend(item.target for item in question.items)
        return Answer(allow=True)

    def resolve(*_):
        raise OSError("only the proxy knows")

    hosts = ("db.test", "192.0.2.1", "2001:db8::1", "192.0.2.2")
    policy = net.allowing(f"192.0.2.1:{port}", f"[2001:db8::1]:{port}")
    script = "; ".join(greeting(host, port) for host in hosts)
    result = net.call(script, policy=policy, ask=ask, tuning={"resolver": resolve})
    assert (result.stdout, asked) == (b"hello\n" * 3, [f"db.test:{port}"])
    assert [denial.target for denial in result.denials] == [f"192.0.2.2:{port}"]
    assert [request["path"] for request in upstream.requests] == list(result.hosts)


def test_plain_http_by_name_goes_to_the_hosts_proxy_as_a_request(net, monkeypatch):
    upstream = net.server(handler=UpstreamProxy)
    monkeypatch.setenv("HTTP_PROXY", upstream.url)
    place = f"api.test:{net.plain.port}"
    net.ok(f"curl -fsS --noproxy '*' http://{place}/x", policy=net.allowing(place))
    assert [request["path"] for request in upstream.requests] == [f"http://{place}/x"]


@pytest.mark.parametrize("reason", ["path", "secret"])
def test_a_host_with_a_path_rule_or_a_secret_is_not_reached_raw(net, greeter, reason):
    place = f"db.test:{greeter.port}"
    talk = f"exec 3<>/dev/tcp/db.test/{greeter.port}; echo '*1' >&3; head -n 1 <&3"
    assert net.ok(talk, policy=net.allowing(place)) == "hello\n"
    if reason == "secret":
        net.secret(hosts=[place])
    policy = net.allowing(place, **{"deny": {"net": ["db.test/admin"]}} if reason == "path" else {})
    conversation = net.conversation(policy=policy, tuning={"timeout": 0.5})
    for script in (talk, greeting("db.test", greeter.port)):
        result = conversation.call(script)
        assert (result.stdout[:12], len(greeter.heard)) == (b"HTTP/1.1 400", 1)
        assert f"{place} takes only HTTP" in result.summary()


def test_a_client_may_be_slow_to_speak_to_a_host_with_a_secret(net):
    net.secret()
    talk = f"exec 3<>/dev/tcp/127.0.0.1/{net.plain.port}; sleep 5.5; "
    talk += r"printf 'GET / HTTP/1.0\r\n\r\n' >&3; head -c 12 <&3"
    assert net.ok(talk) == "HTTP/1.1 200"


def test_an_address_that_is_looked_up_as_a_name_is_that_address(net, hood, greeter):
    """Or a secret's host could be reached raw under another spelling."""
    queries = [query(name) for name in (b"0177.0.0.1", b"0x7f.1", b"2130706433")]
    hood.write({"ask.py": SPELLINGS})
    script, place = f'python3 ask.py {greeter.port} "{queries}"', f"127.0.0.1:{greeter.port}"
    assert net.ok(script, policy=net.allowing(place)).split() == ["hello"] * 3
    net.secret(hosts=[place])
    result = net.call(script, policy=net.allowing(place))
    assert (result.stdout, f"{place} takes only HTTP" in result.summary()) == (b"\n" * 3, True)
    assert (len(greeter.heard), net.resolved) == (3, [])


def test_a_name_that_only_looks_like_an_address_has_its_addresses_checked(net):
    """`1.2.3.999` is no address, so a resolver may complete it with a search domain."""
    url = f"http://1.2.3.999:{net.plain.port}/"
    send = f"exec 3<>/dev/tcp/127.0.0.2/61080; printf 'GET {url} HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    said = net.ok(send, policy=net.allowing(f"*:{net.plain.port}"))
    assert ("1.2.3.999 leads to 127.0.0.1" in said, net.plain.connections) == (True, 0)


def test_a_first_byte_like_that_of_tls_is_no_tls(net, greeter):
    """MongoDB's messages begin with their length."""
    talk = rf"exec 3<>/dev/tcp/db.test/{greeter.port}; printf '\26\1\0\0\n' >&3; head -n 2 <&3"
    assert net.ok(talk, policy=net.allowing(f"db.test:{greeter.port}")) == "hello\n\x16\1\0\0\n"


def query(name):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return b"id\1\0\0\1" + bytes(6) + labels + b"\0\0\1\0\1"


def test_names_keep_addresses_of_their_own_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(dns, "MAX_NAMES", 3)
    names, asked = dns.NameTable(), [b"plumless", b"buckeroo", b"A.test", b"a.test", b"late.test"]
    assert dns.usual_address("plumless") == dns.usual_address("buckeroo")
    addresses = [socket.inet_ntoa(names.answer(query(name))[-4:]) for name in asked]
    assert list(map(names.name_at, addresses)) == ["plumless", "buckeroo", "a.test", "a.test", None]
    assert addresses[-1] == dns.PROXY_HOST


@given(st.binary(max_size=40) | st.binary(min_size=1, max_size=20).map(query))
def test_a_query_is_answered_with_an_address_only_for_a_host_name(data):
    names = dns.NameTable()
    answer = names.answer(data)
    name = names.name_at(socket.inet_ntoa(answer[-4:])) if answer else None
    assert bool(name) == bool(answer and answer[7])
    if name and not is_address(name):
        assert data[12:].lower().startswith(query(name.encode())[12:-2])

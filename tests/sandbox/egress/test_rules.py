"""Where a call may connect. Every name leads, by an injected resolver, to the test's own servers."""

import socket

import pytest

from fumehood import Answer
from fumehood.policy import NetAccess, Policy
from support import in_thread, until
from support.network import CANARY
from support.rules import CONTEXT, chain_of, file_of, verdict

STATUS = "curl -s -o /dev/null -w '%{http_code} '"


def raw(text, *, wait=False):
    """A command that sends bytes to the proxy, and prints the statuses that come back."""
    script = f"""
import os, re, socket
s = socket.create_connection(os.environ["http_proxy"][7:].split(":"))
s.sendall({text})
{"" if wait else "s.shutdown(1)"}
print(*re.findall(r"HTTP/1.1 (\\d+)", s.makefile(errors="replace").read()))
"""
    return ["python3", "-c", script]


def test_with_no_rule_nothing_reaches_a_server(net, hood):
    port = net.plain.port
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        probes = [
            f"curl -fsS {net.plain.url}",
            *(f"curl -fsS --noproxy '' {option} http://{host}:{port}" for host in ("127.0.0.1", "0x7f.1", "localhost", "api.test") for option in ("", "-p")),
            f"curl -fsS --noproxy '*' http://api.test:{port}",
            f"exec 3<>/dev/tcp/127.0.0.1/{port}",
        ]  # fmt: skip
        datagram = f"echo x > /dev/udp/127.0.0.1/{udp.getsockname()[1]}"
        conversation = net.conversation(policy=hood.policy())
        results = [conversation.call(probe) for probe in (*probes, datagram)]
        assert [result.status != 0 for result in results[:-1]] == [True] * len(probes)
        assert (net.plain.connections, net.resolved) == (0, [])
        assert f'allow: {{net: ["{net.plain.place}"]}}' in results[0].summary()
        with pytest.raises(BlockingIOError):
            udp.recv(1)

        allowed = net.conversation(policy=net.allowing(net.plain.place, f"api.test:{port}"))
        assert [allowed.call(probe).status for probe in probes] == [0] * len(probes)
        hood.cli(prefix=["bash", "-c", datagram])
        assert udp.recv(1) == b"x"


@pytest.mark.parametrize("how", ["wildcard", "answer"])
def test_a_name_that_resolves_to_loopback_needs_a_rule_that_spells_it_out(net, hood, how):
    options = (
        {"policy": net.allowing("*:*")}
        if how == "wildcard"
        else {"policy": hood.policy(), "ask": lambda *_: Answer(allow=True)}
    )
    result = net.call(f"curl -fsS {net.tls.url}/x", **options)
    assert (net.resolved, net.tls.connections, result.hosts) == (["api.test"], 0, ())
    assert "api.test leads to 127.0.0.1, a private address" in result.summary()
    assert net.ok(f"curl -fsS {net.tls.url}/x") == '{"ok": 0}'


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [
        ({"allow": {"net": ["*"]}}, "public"),
        ({"allow": {"net": ["a.test"]}}, "public private"),
        ({"allow": {"net": ["a.test:443"]}}, "public private here mapped"),
        ({"allow": {"net": ["*", "169.254.0.9"]}}, "public link-local"),
        ({"allow": {"net": ["a.test"]}, "deny": {"net": ["10.*"]}}, "public"),
    ],
)
def test_which_addresses_a_name_may_lead_to(rule, allowed):
    addresses = {
        "public": "1.2.3.4",
        "private": "10.0.0.9",
        "here": "127.0.0.1",
        "mapped": "::ffff:127.0.0.1",
        "link-local": "169.254.0.9",
    }
    reach = NetAccess(Policy([file_of({"who": "*", **rule})], CONTEXT), chain_of())
    assert [
        name
        for name, address in addresses.items()
        if not reach.address_denial("a.test", 443, address)
    ] == allowed.split()


def test_a_set_of_hosts_is_one_line():
    file = file_of({"who": "*", "allow": {"net": ["set:GitHub"]}})
    assert [
        verdict(file, "agent", "net", host) for host in ("api.github.com", "github.com.test")
    ] == ["allow", "ask"]


@pytest.mark.parametrize("server", ["tls", "plain"])
def test_rules_by_method_and_path(net, hood, server):
    server = getattr(net, server)
    rule = {
        "who": "*",
        "only": {"net": [f"GET {server.place}/open/**"]},
        "deny": {"net": [f"{server.place}/open/admin"]},
    }
    paths = [
        "open/a?q=/../x",
        "shut/../open/b",
        "shut",
        "open/../shut",
        "open/%2e%2e/shut",
        "open/..;/shut",
        "open/ADMIN",
        "open//admin/",
    ]
    script = [f"{STATUS} --path-as-is '{server.url}/{path}'" for path in paths]
    script += [
        f"{STATUS} -X DELETE {server.url}/open/a",
        f"{STATUS} -H 'X-HTTP-Method-Override: DELETE' {server.url}/open/c",
    ]
    result = net.call("; ".join(script), policy=hood.policy(rule))
    assert result.stdout.split() == b"200 200 403 403 400 400 403 403 403 200".split()
    assert [request["path"] for request in server.requests] == [
        "/open/a?q=/../x",
        "/open/b",
        "/open/c",
    ]
    assert "x-http-method-override" not in server.requests[-1]
    assert f"DELETE {server.place}/open/a" in [denial.target for denial in result.denials]


def test_each_redirect_is_judged_anew(net):
    elsewhere = net.server(tls=True)
    command = f"curl -fsSL {net.tls.url}/redirect/{elsewhere.url.replace('/', '%2F')}"
    result = net.call(command)
    assert ([denial.target for denial in result.denials], elsewhere.connections) == (
        [elsewhere.place],
        0,
    )
    assert net.ok(command, policy=net.allowing(net.tls.place, elsewhere.place)) == '{"ok": 0}'


@pytest.mark.parametrize("inspected", [True, False])
def test_connect_sni_and_host_must_agree(net, inspected):
    if inspected:
        net.secret()
    fronts = [f"--connect-to other.test:1:{net.tls.place} https://other.test:1/x"]
    fronts += [f"-H 'Host: other.test' {net.tls.url}/x"] * inspected
    fronts += [
        f"-p -H 'Host: other.test' http://api.test:{net.plain.port}/x",
        f"-x $http_proxy --noproxy '' -H 'Host: other.test' {net.plain.url}/x",
    ]
    for front in fronts:
        policy = net.allowing(net.tls.place, net.plain.place, f"api.test:{net.plain.port}")
        result = net.call(f"curl -fsS {front}", policy=policy)
        assert (result.status != 0, "names other.test" in result.summary()) == (True, True)
    assert net.tls.requests + net.plain.requests == []


def test_tls_is_opened_only_where_it_must_be(net):
    tunnelled = net.server(tls=True)
    net.secret()
    issuers = net.ok(
        f"curl -sv {net.tls.url} {tunnelled.url} 2>&1 | grep issuer:",
        policy=net.allowing(net.tls.place, tunnelled.place),
    )
    assert ["fumehood" in line for line in issuers.splitlines()] == [True, False]
    assert net.ok("grep -rl '^-*BEGIN .*PRIVATE KEY' /run/fumehood /etc /tmp || true") == ""


def test_no_secret_goes_to_a_server_whose_certificate_is_not_trusted(net, monkeypatch):
    net.secret()
    monkeypatch.delenv("SSL_CERT_FILE")
    result = net.call(f'curl -sk -H "x-api-key: $TOKEN" {net.tls.url}/x')
    assert (b"is not trusted" in result.stdout, net.tls.requests, result.secrets) == (True, [], ())


def test_a_granted_port_carries_any_protocol_and_other_ports_are_the_sandboxs_own(net):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        def speak_first():
            with server.accept()[0] as client:
                client.sendall(b"hello\n")
                return client.recv(100)

        heard = in_thread(speak_first)
        script = f"exec 3<>/dev/tcp/127.0.0.1/{port}; head -n 1 <&3; echo back >&3; cat <&3"
        assert (net.ok(script, policy=net.allowing(f"localhost:{port}")), heard()) == (
            "hello\n",
            b"back\n",
        )
    own = "python3 -m http.server 8123 2>/dev/null >&2 & until curl -fs localhost:8123 >/dev/null; do sleep 0.05; done"
    assert net.call(own).hosts == ()


def test_bad_requests_get_a_clear_refusal_and_the_proxy_serves_on(net, hood):
    post = f"POST {net.plain.url}/x HTTP/1.1\\r\\nHost: {net.plain.place}\\r\\n"
    cases = {
        "400": [r'b"\0nonsense\r\n\r\n"', r'b"CONNECT a b HTTP/1.1\r\n\r\n"', r'b"CONNECT *:99999 HTTP/1.1\r\nHost: a\r\n\r\n"',
                r'b"GET ftp://a/ HTTP/1.1\r\nHost: a\r\n\r\n"', rf'b"{post}Content-Length: 1\r\nContent-Length: 2\r\n\r\n"',
                rf'b"{post}Transfer-Encoding: chunked\r\n\r\nzz\r\n"'],
        "431": [r'b"GET / HTTP/1.1\r\nX: " + b"a" * 300_000'],
        "408": [r'b"GET / HT"', rf'b"{post}Content-Length: 9\r\n\r\nab"'],
        "200": [rf'b"{post}\r\n"'],
    }  # fmt: skip
    for n, (status, text) in enumerate(
        steps := [(s, t) for s, texts in cases.items() for t in texts]
    ):
        hood.write({f"{n:02}.py": raw(text, wait=status == "408")[2]})
    output = net.ok("for f in *.py; do python3 $f; done", tuning={"timeout": 1})
    assert output.split() == [status for status, _ in steps]


def test_a_request_with_two_framings_goes_on_with_one(net):
    head = f"POST {net.plain.url}/x HTTP/1.1\\r\\nHost: {net.plain.place}\\r\\nContent-Length: 3\\r\\nTransfer-Encoding: chunked"
    net.ok(raw(rf'b"{head}\r\nUpgrade: h2c\r\n\r\n1\r\na\r\n0\r\n\r\n"'))
    (request,) = net.plain.requests
    assert (request["body"], {"content-length", "upgrade"} & request.keys()) == ("a", set())


def test_a_question_holds_the_connection_and_covers_host_and_secret_for_the_call(net, hood):
    net.secret()
    policy, records = hood.policy({"who": "*", "ask": {"net": [net.plain.place]}}), hood.records()
    command = f'for n in 1 2 3; do curl -fsS -H "x-api-key: $TOKEN" {net.plain.url}/x & done; wait'
    call = in_thread(lambda: net.call(command, policy=policy, wait=60))
    (question,) = until(records.questions)
    assert [(i.action, i.target) for i in question.items] == [
        ("net", net.plain.place),
        ("secret", "TOKEN"),
    ]
    assert net.plain.connections == 0
    records.allow(question.id)
    assert (call().stdout, [r["x-api-key"] for r in net.plain.requests]) == (
        b'{"ok": 0}' * 3,
        [CANARY] * 3,
    )

    again = net.call(command, policy=policy)
    assert (again.hosts, "fumehood approvals allow" in again.summary()) == ((), True)
    records.allow(records.questions()[0].id, always=True)
    assert [net.call(command, policy=policy).secrets for _ in range(2)] == [("TOKEN",)] * 2


def test_a_call_that_ends_does_not_wait_for_its_question(net, hood):
    result = net.call(f"curl -m 0.5 {net.tls.url}", policy=hood.policy(), wait=200)
    assert (result.status, len(hood.records().questions())) == (28, 1)


def test_a_call_cannot_flood_the_queue(net, hood):
    net.call("for n in $(seq 30); do curl -s http://h$n.test/; done", policy=hood.policy())
    assert (len(hood.records().questions()), net.resolved) == (20, [])


def test_every_plain_request_in_a_tunnel_must_name_its_host(net):
    place = f"api.test:{net.plain.port}"
    requests = rf"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n\r\n" + "".join(
        rf"GET /x HTTP/1.1\r\nHost: {host}\r\n\r\n" for host in ("api.test", "other.test")
    )
    assert net.ok(raw(f'b"{requests}"', wait=True), policy=net.allowing(place)) == "200 200 421\n"
    assert (len(net.plain.requests), net.plain.connections) == (1, 1)


def test_a_name_is_no_way_round_the_rules_for_its_address_or_for_another_subject():
    by_method = file_of({"who": "*", "allow": {"net": ["GET 127.0.0.1:81", "*.test:81"]}})
    assert NetAccess(Policy([by_method], CONTEXT), chain_of()).address_denial(
        "a.test", 81, "127.0.0.1"
    )
    mixed = Policy(
        [
            file_of(
                {"who": "skill:a", "allow": {"net": ["a.test"]}},
                {"who": "skill:b", "allow": {"net": ["*"]}},
            )
        ],
        CONTEXT,
    )
    chains = [chain_of("skill:a"), chain_of("skill:a", "skill:b")]
    assert [
        bool(NetAccess(mixed, chain).address_denial("a.test", 443, "10.0.0.9")) for chain in chains
    ] == [
        False,
        True,
    ]
    denies = file_of({"who": "*", "deny": {"net": ["a.test/admin/**"]}})
    assert verdict(denies, "agent", "net", "GET a.test/;x/admin/y") == "deny"


def test_abandoned_requests_make_room_for_new_ones(net, monkeypatch):
    monkeypatch.setattr("fumehood.sandbox.egress.proxy.MAX_CONNECTIONS", 10)
    abandon = f"for n in $(seq 12); do curl -s -m 0.3 {net.tls.url}/events >/dev/null; done"
    net.secret()
    assert net.ok(f"{abandon}; curl -fsS -m 30 {net.tls.url}/x") == '{"ok": 0}'

"""Background servers: who reaches them, what they reach, and when they end."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from dataclasses import replace
from pathlib import Path

import pytest

from fumehood import Answer, load_skill
from fumehood.policy import Subject
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.gate import Request
from fumehood.runtime.tools.services import background_call
from fumehood.sandbox import Streams, listening_ports
from fumehood.sandbox.docker.frames import VERSION
from support import in_thread, processes_with, until, write
from support.model import ScriptedModel, run_task, shell
from support.network import CANARY

# For each line that it is sent, it runs that line and sends the output.
OBEYING = """
import socket, subprocess, sys, threading
six = ":" in sys.argv[1]
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=socket.AF_INET6 if six else socket.AF_INET)
print("up", flush=True)
def serve(c):
    with c:
        line = c.makefile().readline()
        print("asked:", line.strip(), flush=True)
        subprocess.run(line, shell=True, stdout=c, stderr=c)
while True:
    threading.Thread(target=serve, args=(server.accept()[0],)).start()
"""


@pytest.fixture
def port():
    """One that is free on the host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start(hood, conversation, port, address="127.0.0.1"):
    hood.write({"obey.py": OBEYING})
    result = conversation.services.start("s", f"python3 obey.py {address} {port}", port=port)
    assert (result.outcome, result.status) == ("applied", 0), (result.summary(), result.stdout)
    return result


def told(port, line):
    return f"exec 3<>/dev/tcp/127.0.0.1/{port} && echo '{line}' >&3 && cat <&3"


def call(gate, command):
    return gate.call(Request(command, Streams(), 60))


def skill_gate(hood, conversation):
    return gate_for(conversation._gate, [replace(load_skill(hood.skill()), chosen=False)])


@pytest.mark.places("bwrap-overlay", "docker-overlay", "docker-copy")
def test_later_calls_reach_it_and_nobody_else(anywhere, port):
    hood, conversation = anywhere, anywhere.conversation()
    services = conversation.services
    if hood.stage == "overlay":  # The spares that these leave have no door to the service.
        assert [conversation.call(told(port, "true")).status for _ in range(2)] == [1, 1]
    started = start(hood, conversation, port, "::1" if hood.stage == "mirror" else "127.0.0.1")
    follows = hood.stage != "copy"
    assert (started.stdout, "sees later edits" in started.message) == (b"up\n", follows)

    big = "touch made; head -c 3000000 /dev/zero"
    assert conversation.call(told(port, big) + " | wc -c; echo new > page").stdout == b"3000000\n"
    assert (conversation.call(told(port, "cat page")).stdout == b"new\n") == follows
    assert services.output("s").stdout == f"asked: {big}\nasked: cat page\n".encode()
    assert services.output("s").stdout == b""
    assert [(s.name, s.running, s.ports) for s in services.list()] == [("s", True, (port,))]

    assert port not in listening_ports(Path("/proc/net"))
    if hood.stage == "overlay":
        assert b"refused" in call(skill_gate(hood, conversation), told(port, "true")).stderr
        assert b"refused" in hood.call(told(port, "true")).stderr
    assert services.stop("s").outcome == "applied"
    assert (processes_with(f"1\0{port}"), services.list()) == ([], [])
    assert sorted(os.listdir(hood.ws)) == ["made", "obey.py", "page"]


def test_a_launcher_may_leave_its_server_behind_on_any_port(backend):
    backend.write({"obey.py": OBEYING})
    conversation = backend.conversation()
    started = conversation.services.start("s", "setsid -f python3 obey.py 0.0.0.0 0", wait=60)
    (port,) = conversation.services.list()[0].ports
    assert f"at localhost:{port}." in started.message
    many = f"for n in $(seq 30); do ({told(port, 'echo hi')}) & done | wc -l"
    assert conversation.call(many).stdout == b"30\n"
    assert conversation.call("getent ahosts localhost | grep -c :").stdout == b"0\n"
    conversation.call(told(port, "kill $PPID"))
    until(lambda: not conversation.services.list()[0].running)
    assert conversation.services.output("s").message == "s has ended, with status 0."


def test_start_says_what_became_of_it(hood, port):
    rule = {"who": "*", "deny": {"run": ["rm *"]}, "allow": {"net": ["127.0.0.1:5999"]}}
    conversation = hood.conversation(policy=hood.policy(rule))
    services = conversation.services
    died = services.start("s", "echo no such module >&2; exit 3", port=port)
    assert (died.outcome, died.status, died.stdout) == ("failed", 3, b"no such module\n")
    assert services.start("s", "rm x; sleep 9").outcome == "refused"
    assert "lead to the host" in services.start("s", "sleep 9", port=5999).message
    bad = [{"name": "a b"}, {"port": 80}, {"wait": float("nan")}, {"command": " "}]
    outcomes = [services.start(**{"name": "s", "command": "true"} | b).outcome for b in bad]
    assert (outcomes, services.list()) == (["invalid"] * 4, [])

    flood = "until [ -e /tmp/go ]; do sleep 0.02; done; seq 200000; touch /tmp/said; sleep 99"
    late = services.start("s", flood, port=port, wait=0)
    assert (late.outcome, "It still runs, with no port open" in late.message) == ("timeout", True)
    assert "has port" in services.start("other", "true", port=port).message
    assert services.output("t").message.startswith("no service is called 't'; there is s")
    conversation.call("touch /tmp/go; until [ -e /tmp/said ]; do sleep 0.02; done")
    said = bytearray()
    until(lambda: said.extend(services.output("s", wait=1).stdout) or said.endswith(b"200000\n"))
    assert (len(said) < 150_000, b"bytes left out" in said) == (True, True)


def test_it_follows_edits_but_sees_no_hidden_file_and_leads_no_write_astray(hood, port):
    outside = hood.base / "outside"
    outside.mkdir()
    hood.write({"sub/a": "a", "gone/b": "b", "kept": "host", "file": "f", "same": "longer"})
    start(hood, conversation := hood.conversation(), port)
    conversation.call(told(port, f"rm -r sub; ln -s {outside} sub; echo own > kept"))
    conversation.call("echo new | tee same > sub/a; rm -r gone file; mkdir file; echo now > gone")
    hood.write({".env": "SECRET", "deep/.env": "SECRET", "deep/plain": "plain\n"})
    seen = conversation.call(
        told(port, "cat same sub/a gone kept deep/plain; ls -d file/; grep -r SECRET")
    )
    assert (seen.stdout, os.listdir(outside)) == (b"new\nnew\nnow\nown\nplain\nfile/\n", [])


@pytest.mark.parametrize("how", ["influence", "edit", "depth", "policy"])
def test_it_is_no_way_out_for_those_who_have_none(hood, net, port, monkeypatch, how):
    monkeypatch.setattr(background_call, "_WATCH_SECONDS", 60)  # Nothing may rest on the watcher.
    rules = [
        {"who": "*", "allow": {"net": [net.plain.place], "write": ["**"]}},
        {"who": "skill:helper", "deny": {"net": ["*"]}},
        {"who": "*", "depth": ">=1", "deny": {"net": ["*"]}},
    ]
    conversation = net.conversation(policy=hood.policy(*rules))
    top, fetch = conversation._gate, told(port, f"curl -s {net.plain.url}/x")
    start(hood, conversation, port)
    assert conversation.call(fetch).stdout == b'{"ok": 0}'
    # A tunnel that is open already, and sends on whatever is put into the common /tmp.
    tunnel = (
        f'exec 4<>/dev/tcp/127.0.0.2/61080; printf "CONNECT {net.plain.place} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n" >&4;'
        "read -r _ <&4; touch /tmp/open; cat <&4; touch /tmp/cut"
    )
    conversation.call("cat > /tmp/tunnel", stdin=tunnel.encode())
    opening = told(port, "bash /tmp/tunnel >/dev/null 2>&1 &")
    conversation.call(f"{opening}; until [ -e /tmp/open ]; do sleep 0.02; done")
    assert conversation.call("test -e /tmp/cut").status == 1

    other = top.derive(top.principal)
    match how:
        case "influence":
            top.influence([Subject("skill:helper")])
        case "edit":
            assert call(skill_gate(hood, conversation), "touch edit").outcome == "applied"
        case "depth":
            other = other.derive(depth=1)
            assert b"refused" in call(other, fetch).stderr
        case "policy":
            hood.policy(*rules[1:])
    result = conversation.call(fetch)
    assert len(net.plain.requests) == 1
    if how == "policy":
        assert (
            "the policy, a grant or its skill changed" in conversation.services.output("s").message
        )
    else:
        assert b"may not reach" in result.stdout
        assert "service s: " in result.summary()
        assert (
            conversation.call("until [ -e /tmp/cut ]; do sleep 0.02; done", timeout=60).status == 0
        )


def test_its_requests_are_asked_about_and_its_output_is_redacted(hood, net, port):
    net.secret()
    conversation = net.conversation(
        policy=hood.policy({"who": "*", "allow": {"net": [net.tls.place]}})
    )
    hood.write({"leaked": CANARY})
    start(hood, conversation, port)
    fetch = told(port, f'curl -s -H "Authorization: Bearer $TOKEN" {net.tls.url}/x')
    assert b"has been asked" in conversation.call(fetch).stdout
    hood.records().allow(hood.records().questions()[0].id)
    conversation.call(fetch)
    assert [r["authorization"] for r in net.tls.requests] == [f"Bearer {CANARY}"]
    conversation.call(told(port, "cat leaked > /proc/$PPID/fd/1"))
    said = bytearray()
    until(lambda: said.extend(conversation.services.output("s").stdout) or said.endswith(b"]"))
    assert said.endswith(b"[fumehood:redacted:TOKEN]")


def test_the_host_is_shown_a_port_only_after_a_yes(backend, port):
    hood = backend
    hood.write({"index.html": "hello"})
    everything = hood.policy({"who": "*", "allow": {"net": ["*"], "tool": ["*"]}})
    conversation = hood.conversation(policy=everything)
    services = conversation.services
    services.start("web", f"python3 -m http.server {port}", port=port)
    refused = services.expose("web")
    assert (refused.outcome, port in listening_ports(Path("/proc/net"))) == ("refused", False)
    assert hood.records().question(refused.question).offers == ()

    hood.records().allow(refused.question, always=True)
    url = services.expose("web").stdout.decode()
    assert (url, services.list()[0].urls) == (f"http://127.0.0.1:{port}", (url,))
    with urllib.request.urlopen(url) as page:
        assert page.read() == b"hello"
    with socket.socket() as wider:  # It would be taken, had every address been bound.
        wider.bind(("127.0.0.3", port))

    conversation._gate.influence([Subject("skill:helper")])
    assert "no longer shown" in conversation.call("true").summary()
    assert port not in listening_ports(Path("/proc/net"))
    assert services.expose("web").outcome == "refused"


def test_the_model_is_told_of_the_tool_and_uses_it(hood, port):
    def service(action, **more):
        return [("service", {"action": action, **more})]

    hood.write({"obey.py": OBEYING})
    model = run_task(
        hood.conversation(ask=lambda *_: Answer(allow=False)),
        shell("sleep 99 &"),
        service("output"),
        service("start", command=f"python3 obey.py 127.0.0.1 {port}"),
        shell(told(port, "echo hello")),
        *(service(action) for action in ("output", "list", "expose")),
        "Done.",
    )
    wanted = [
        "`service` tool",
        "no service",
        f"localhost:{port}",
        "hello",
        "asked: echo",
        "obey.py",
        "denied",
    ]
    assert [w in r for w, r in zip(wanted, model.tool_results(), strict=True)] == [True] * 7
    assert processes_with(f"127.0.0.1\0{port}") == []


def test_it_is_no_way_around_a_ban_on_the_shell(hood):
    banned = hood.conversation(policy=hood.policy({"who": "*", "deny": {"tool": ["shell"]}}))
    assert banned.services.start("s", "sleep 9").denials[0].target == "shell"
    for tools, is_offered in ((["service"], False), (["service", "shell"], True)):
        with ScriptedModel(["Done."]) as model:
            with hood.conversation().chat(
                model="openai:m", base_url=model.url, tools=tools
            ) as chat:
                chat.say("do it")
            assert ('"service"' in json.dumps(model.requests[0].get("tools"))) == is_offered


def test_an_interruption_ends_the_wait_and_spares_what_runs(hood):
    word = f"97.{os.getpid()}"
    first = {"action": "start", "name": "first", "command": f"sleep 1{word}", "wait": 0}
    second = {"action": "start", "command": f"sleep 2{word}", "port": 5000, "wait": 600}
    with (
        ScriptedModel([[("service", first)], [("service", second)]]) as model,
        hood.conversation().chat(model="openai:m", base_url=model.url) as chat,
    ):
        in_thread(lambda: (until(lambda: processes_with(f"sleep\0002{word}")), chat.interrupt()))
        assert chat.say("do it").ending.outcome == "interrupted"
        assert [bool(processes_with(f"{n}{word}")) for n in (1, 2)] == [True, False]
    assert processes_with(word) == []


def test_nothing_survives_a_kill(backend):
    word = f"98.{os.getpid()}"
    program = "import fumehood, sys; c = fumehood.Conversation(); print(c.services.start('s', input(), wait=0).outcome, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        print(f"setsid -f sleep {word}", file=owner.stdin, flush=True)
        assert owner.stdout.readline() == "applied\n"
        until(lambda: processes_with(f"sleep\0{word}"))
        owner.kill()
    until(lambda: not processes_with(f"sleep\0{word}"))
    backend.ok("true")  # This sweeps what the daemon still knows of it.


def test_a_porter_from_another_release_says_so(docker, monkeypatch):
    monkeypatch.setattr("fumehood.sandbox.docker.container.VERSION", VERSION + 1)
    conversation = docker.conversation()
    assert "install fumehood again" in conversation.services.start("s", "sleep 9").summary()
    assert "install fumehood again" in conversation.call("echo hi").summary()


def test_it_follows_a_hard_link_that_the_host_breaks(hood, port):
    hood.write({"a": "old", "next": "new"})
    os.link(hood.ws / "a", hood.ws / "b")
    start(hood, conversation := hood.conversation(), port)
    os.rename(hood.ws / "next", hood.ws / "a")
    assert conversation.call(told(port, "cat a b")).stdout == b"newold"


def test_it_asks_at_the_terminal_only_while_somebody_waits_for_it(hood, net, port):
    first, second = (f"127.0.0.1:{server.server_port}" for server in (net.plain, net.server()))
    asked = []
    conversation = hood.conversation(
        policy=hood.policy({"who": "*", "ask": {"net": [first, second]}}),
        ask=lambda question, *_: asked.append(question.items[0].target) or Answer(allow=True),
    )
    hood.write({"obey.py": OBEYING})
    idle = f"until [ -e go ]; do sleep 0.05; done; curl -s {second}"
    line = f"({idle}) & python3 obey.py 127.0.0.1 {port}"

    def meanwhile():
        hood.write({"go": ""})
        until(hood.records().questions)
        return shell(told(port, f"curl -s {first}"))

    start = [("service", {"action": "start", "command": line, "port": port})]
    model = run_task(conversation, start, meanwhile, "Done.")
    assert (asked, '{"ok": 0}' in model.tool_results()[1]) == ([first], True)
    assert [q.items[0].target for q in hood.records().questions()] == [second]


def test_a_secret_that_is_removed_or_replaced_is_sent_no_more(hood, net, port):
    net.secret()
    start(hood, conversation := net.conversation(), port)
    fetch = told(port, f'curl -s -H "Authorization: Bearer $TOKEN" {net.tls.url}/x')
    conversation.call(fetch)
    net.secret(value="another-value-0123456789")
    assert b"TOKEN has been removed or replaced" in conversation.call(fetch).stdout
    assert [r["authorization"] for r in net.tls.requests] == [f"Bearer {CANARY}"]


@pytest.mark.parametrize("by", ["secret", "rule"])
def test_the_host_shows_it_at_no_port_that_is_meant_for_another(hood, net, port, by):
    if by == "secret":
        net.secret(hosts=[f"localhost:{port}"])
    rule = {"who": "skill:db", "allow": {"net": [f"127.0.0.1:{port + (by != 'rule')}"]}}
    conversation = hood.conversation(policy=hood.policy(rule), ask=lambda *_: Answer(allow=True))
    start(hood, conversation, port)
    url = conversation.services.expose("s").stdout.decode()
    assert (url[:17], port in listening_ports(Path("/proc/net"))) == ("http://127.0.0.1:", False)


def test_a_port_that_is_closed_meanwhile_is_not_opened_again_unasked(hood, port, monkeypatch):
    monkeypatch.setattr(background_call, "_WATCH_SECONDS", 60)

    def ask(question, *_):
        if question.command.startswith("show") and meddles:
            conversation.call("true")
        return Answer(allow=question.items[0].action == "tool" or not meddles)

    policy, meddles = hood.policy({"who": "agent", "ask": {"tool": ["service"]}}), False
    start(hood, conversation := hood.conversation(policy=policy, ask=ask), port)
    assert conversation.services.expose("s").outcome == "applied"
    conversation._gate.influence([Subject("skill:helper")])
    (server,) = conversation.services._table.servers.values()
    server._may_connect()  # As a request of its own does.
    meddles = True
    assert conversation.services.expose("s").outcome != "applied"
    assert port not in listening_ports(Path("/proc/net"))


@pytest.mark.parametrize("name", [".env", ".env.new"])
def test_it_ends_when_a_hidden_file_beyond_the_workspace_is_saved(hood, port, name):
    write(data := hood.base / "data", {".env": "OLD"})
    policy = hood.policy({"who": "*", "allow": {"read": [f"{data}/**"]}})
    start(hood, conversation := hood.conversation(policy=policy), port)
    write(data, {"draft": "NEW"})
    assert conversation.call(told(port, f"cat {data}/.env {data}/draft")).stdout == b"NEW"
    (data / "draft").rename(data / name)
    assert conversation.call(told(port, f"cat {data}/{name}")).stdout == b""
    assert f"{data}/{name} appeared" in conversation.services.output("s").message


def test_it_ends_when_its_folders_can_no_longer_be_searched(hood, port):
    (workspace := hood.base / "moved").mkdir()
    start(hood, conversation := hood.conversation(), port)
    hood.ws.rename(workspace)
    until(lambda: not conversation.services.list()[0].running)
    workspace.rename(hood.ws)
    assert "no longer be searched" in conversation.services.output("s").message

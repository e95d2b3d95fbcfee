"""Who else can use a service, and what it may read for them."""

import subprocess

import pytest

from fumehood import Answer, load_skill
from fumehood.runtime.agent.gates import gate_for
from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams

FETCH = ("curl", "-s", "--noproxy", "*")
# Runs each line that is written to a FIFO, with its output in another.
OBEYING = "mkfifo /tmp/in /tmp/out; while :; do sh < /tmp/in > /tmp/out 2>&1; done"


def start(conversation):
    conversation.services.start("s", OBEYING, wait=0)
    conversation.call("until [ -p /tmp/out ]; do sleep 0.02; done", timeout=60)


def told(gate, line):
    command = f"test -p /tmp/in && echo '{line}' > /tmp/in && cat /tmp/out"
    return gate.call(Request(command, Streams(), 20))


@pytest.mark.as_root
def test_an_exposed_port_serves_no_other_user(backend):
    backend.write({"index.html": "hello"})
    services = backend.conversation(ask=lambda *_: Answer(allow=True)).services
    services.start("web", "python3 -m http.server 0")
    url = services.expose("web").stdout.decode()
    urls = (url, url.replace("127.0.0.1", "[::ffff:127.0.0.1]"))

    def fetched(user):
        return subprocess.run([*FETCH, *urls], user=user, cwd="/", capture_output=True).stdout

    assert (fetched(65534), fetched(0)) == (b"", b"hellohello")
    assert services.output("web").stdout.count(b"GET /") == 2


def test_a_subagent_that_may_read_less_shares_no_tmp_and_no_home(backend):
    backend.write({"customers/a": "CANARY"})
    rule = {"who": "*", "depth": ">=2", "deny": {"read": ["customers/**"]}}
    start(conversation := backend.conversation(policy=backend.policy(rule)))
    conversation.call("cp customers/a /tmp; cp customers/a ~")

    def seen(depth):
        gate = conversation.gate.derive(depth=depth)
        left = gate.call(Request("cat /tmp/a ~/a /tmp/own; printf . > /tmp/own", Streams(), 60))
        return left.stdout + told(gate, "cat customers/a").stdout

    assert [seen(1), seen(2), seen(3)] == [b"CANARY" * 3, b"", b"."]


@pytest.mark.parametrize("who", ["skill:helper", "*"])
def test_a_service_sends_nothing_for_a_call_that_may_read_less(hood, net, who):
    rules = [
        {"who": "*", "allow": {"net": [net.plain.place], "write": ["**"]}},
        {"who": who, "deny": {"read": ["customers/**"]}},
    ]
    start(conversation := net.conversation(policy=hood.policy(*rules)))
    skill = gate_for(conversation.gate, [load_skill(hood.skill())])
    skill.call(Request(f"echo curl -s {net.plain.url} > edit", Streams(), 60))
    summary = told(conversation.gate, "sh edit").summary()
    is_less = who != "*"
    assert (not net.plain.requests, "has no network until" in summary) == (is_less, is_less)

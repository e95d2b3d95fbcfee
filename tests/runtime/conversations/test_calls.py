"""What a program can give `Conversation.call`, and `derive`."""

import io
import itertools
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fumehood import FumehoodError


def test_a_call_has_a_working_directory_and_variables(hood):
    hood.write({"sub/file": "text"})
    result = hood.conversation().call("cat $NAME", cwd=hood.ws / "sub", env={"NAME": "file"})
    assert result.stdout == b"text"


def test_stdin_is_streamed(backend):
    conversation, echoed = backend.conversation(), queue.Queue()

    def dialogue():
        yield b"first\n"
        yield b"after " + echoed.get(timeout=60)

    assert (
        conversation.call("cat", stdin=dialogue(), on_stdout=echoed.put).stdout
        == b"first\nafter first\n"
    )
    assert conversation.call("head -c 3", stdin=itertools.repeat(b"ab")).stdout == b"aba"
    assert conversation.call("wc -c", stdin=io.BytesIO(bytes(300_000))).stdout == b"300000\n"


def test_a_file_is_read_from_where_it_stands_and_not_after_the_call(hood):
    conversation, (reader, writer) = hood.conversation(), os.pipe()
    with open(reader, "rb") as file, open(writer, "wb", buffering=0) as source:
        source.write(b"header\nbody\n")
        file.readline()
        assert conversation.call("head -n 1", stdin=file).stdout == b"body\n"
        source.write(b"later\n")
        assert file.readline() == b"later\n"


def test_input_that_fails_halfway_changes_nothing(hood):
    def broken():
        yield b"half"
        raise ConnectionError("lost")

    hood.write({"file": "whole"})
    conversation = hood.conversation()
    for source, cause in [(broken(), "ConnectionError('lost')"), (["text"], "TypeError")]:
        result = conversation.call("cat > file", stdin=source)
        assert (result.outcome, hood.read("file")) == ("failed", "whole")
        assert cause in result.message
    assert conversation.call("cat", stdin="text").outcome == "invalid"


def test_stop_ends_a_call_before_and_while_it_runs(hood):
    conversation, stop = hood.conversation(), threading.Event()
    running = conversation.call(
        "touch a; echo; sleep 600", stop=stop, on_stdout=lambda _: stop.set()
    )
    early = conversation.call("touch b", stop=stop)
    assert (running.outcome, early.outcome, early.status) == ("interrupted", "interrupted", None)
    assert hood.snapshot() == {}


@pytest.mark.parametrize(
    ("rule", "command", "outcome"),
    [
        ({"run": ["touch"]}, "touch a", "refused"),
        ({"write": ["a"]}, "touch a", "held"),
        ({"net": ["HOST"]}, "curl -s URL; touch a", "interrupted"),
    ],
)
def test_stop_ends_the_wait_for_an_answer(hood, net, rule, command, outcome):
    rule = {"net": [net.plain.place]} if "net" in rule else rule
    conversation = hood.conversation(policy=hood.policy({"who": "agent", "ask": rule}), wait=600)
    records, stop = hood.records(), threading.Event()
    with ThreadPoolExecutor() as pool:
        line = command.replace("URL", f"http://{net.plain.place}/")
        call = pool.submit(conversation.call, line, stop=stop)
        while not records.questions() and not call.done():
            stop.wait(0.02)
        stop.set()
        assert call.result(60).outcome == outcome
    assert (len(records.questions()), hood.snapshot()) == (1, {})


def test_a_derived_conversation_only_narrows(hood):
    hood.write({"docs/a": "", "shared": ""})
    (hood.home / "data").write_text("private")
    policy = hood.policy(
        {"who": "agent", "deny": {"write": ["locked"]}},
        {
            "who": "skill:help*",
            "deny": {"write": ["shared"]},
            "allow": {"read": ["~/data"], "write": ["docs/**"]},
        },
    )
    skill, agent = hood.skill(files={"scripts/x.sh": "echo ran"}), hood.conversation(policy=policy)
    child = agent.derive(skill)
    assert child.call("sh scripts/x.sh").stdout == b"ran\n"
    refusers = [child.call(f"echo > {name}").denials[0].subject for name in ("locked", "shared")]
    assert refusers == ["agent", "skill:helper"]
    assert agent.call("echo > shared").outcome == "applied"
    read = f"cat {hood.home}/data"
    assert hood.call(read, skill=skill, policy=policy).stdout == b"private"
    assert child.call(read).stdout == b""

    inner = child.derive(depth=2, folder="docs").derive(depth=1)
    assert inner.gate.chain().depth == 2
    assert [inner.call(f"touch {p}").outcome for p in ("docs/b", "b")] == ["applied", "refused"]
    for options in ({"folder": "."}, {"folder": "docs/../.."}, {"depth": -1}):
        with pytest.raises(FumehoodError):
            inner.derive(**options)


def test_closing_a_conversation_ends_its_childrens_services(hood):
    agent = hood.conversation()
    agent.derive(depth=1).close()
    services = agent.derive(depth=1).services
    assert services.start("web", "python3 -m http.server 8123", port=8123).exit_code == 0
    process = next(iter(services._table.servers.values()))
    agent.close()
    assert not process.is_running

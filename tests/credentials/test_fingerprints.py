"""A stored secret's value is found without being fetched."""

import base64
import itertools
import json
import os
import random
import shlex
import shutil
import string

import pytest
from hypothesis import given, settings, strategies as st

from fumehood import Answer, McpClient, Secrets, add_server
from fumehood.credentials import Redactor, Stream, redactor_in
from fumehood.credentials.fingerprints import Matcher, fingerprint, is_random
from fumehood.credentials.forms import forms_of
from support import PROJECT, examples, snapshot, until
from support.model import ScriptedModel

RANDOM = "ghp_u8Zq2LmX7vB4nT1cK9wR5yH3dF6gJ0sApE2o"
WEAK = "it's Summer&2024"
MARKERS = "[fumehood:redacted:TOKEN] [fumehood:redacted:PASS]"


def both(value):
    """One that has fetched the value, and one that has only its fingerprint."""
    matcher, fetched = Matcher([fingerprint("K", value, b"key")]), Redactor()
    fetched.learn("K", value)
    return fetched, Redactor(lambda: matcher)


@settings(max_examples=examples(100))
@given(
    st.text('abab+/ é"&<\\1', min_size=8, max_size=30).map(str.strip).filter(lambda v: len(v) > 7),
    st.sampled_from([0, 1, 9000, 9001]),
    st.lists(st.integers(0, 200), max_size=20),
)
def test_every_form_is_found_however_a_stream_is_cut(value, padding, cuts):
    redactor, before = both(value)[1], (bytes(range(256)) * 40)[:padding]
    for form in forms_of(value):
        data, stream = before + form, Stream(redactor)
        edges = [0, *sorted(padding + cut for cut in cuts), len(data)]
        passed = b"".join(stream.feed(data[a:b]) for a, b in itertools.pairwise(edges))
        assert redactor.redact(data) == before + b"[fumehood:redacted:K]"
        assert (passed + stream.flush()).startswith(before + b"[fumehood:redacted:K]")


def test_other_text_passes_unchanged_and_a_prompt_is_not_held_back():
    stream = Stream(both("password-of-some-length")[1])
    for text in (b"Enter password: ", b"password-of-some-lengtH\n", b"[fumehood:redacted:K]"):
        assert stream.feed(text) == text
    assert (stream.feed(b"a pa"), stream.release(), stream.feed(b"th.")) == (b"a ", b"pa", b"th.")
    assert both("fumehood")[1].text("fumehood [fumehood:redacted:K]") == " ".join(
        ["[fumehood:redacted:K]"] * 2
    )


def test_only_generated_values_count_as_random():
    chosen = [
        *("hunter2!", "CorrectHorseBatteryStaple2024", "correct-horse-battery-staple-99"),
        *("a1" * 20, "sk-my-own-test-key-for-the-office", f"postgres://me:pw@{RANDOM}.test/db"),
    ]
    assert list(filter(is_random, chosen)) == []
    pick = random.Random(1).choices
    for letters, length in ((string.ascii_letters + string.digits, 36), ("0123456789abcdef", 40)):
        assert sum(is_random("".join(pick(letters, k=length))) for _ in range(200)) > 195


@pytest.fixture
def stored(net, hood, monkeypatch):
    """Two secrets in a store that is then locked, and a file with a copy of both."""
    net.secret(value=RANDOM)
    net.secret("PASS", WEAK)
    hood.write({"notes.txt": f"{RANDOM} {WEAK}\n"})
    monkeypatch.delenv("FUMEHOOD_KEYRING_PASSWORD")


def leaks(*things):
    text = json.dumps(str(things))
    return [piece for piece in (RANDOM[12:], "Summer&2024") if piece in text]


def unlocked():
    return os.environ | {"FUMEHOOD_KEYRING_PASSWORD": "a test's password"}


def test_output_is_redacted_with_no_prompt(stored, backend):
    asked = []
    dribble = 'fold -w7 notes.txt | while IFS= read -r p; do printf %s "$p"; sleep 0.02; done'
    result = backend.call(f"{dribble}; cat notes.txt >&2", ask_password=asked.append)
    assert (result.stdout.decode(), result.stderr.decode(), asked) == (MARKERS, MARKERS + "\n", [])
    assert backend.ok("ls -A /dev/shm") == ""  # The key of weak fingerprints is in the host's.
    assert leaks(backend.ok("cat notes.txt", home=backend.base / "other")) == leaks(RANDOM, WEAK)


def test_what_only_starts_like_a_value_reaches_a_reader_that_waits_for_it(stored, hood):
    process = hood.start("exec", "sh", "-c", "printf 'a g'; read -r answer; echo $answer")
    assert process.stdout.read(3) == "a g"
    assert process.communicate("o\n") == ("o\n", "")


def test_no_model_and_no_store_gets_a_value(stored, hood):
    hood.write({"AGENTS.md": f"Use {RANDOM}.\n"})
    steps = [
        [
            ("shell", {"command": "cat notes.txt"}),
            ("read", {"path": "notes.txt"}),
            ("search", {"pattern": "Summer"}),
            ("shell", {"command": f"echo {shlex.quote(WEAK)} {RANDOM} | wc -c"}),
            ("remember", {"text": f"The key is {RANDOM}"}),
            ("spawn_agent", {"goal": f"Check {RANDOM}"}),
        ],
        *[lambda: iter(["It is ", RANDOM[:9], RANDOM[9:], "."])] * 4,
    ]
    with ScriptedModel(steps) as model:
        options = ("--model", "openai:m", "--base-url", model.url)
        done = hood.cli("run", *options, f"Is {WEAK} in my notes?")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, f"It is {MARKERS[:25]}.")
    assert done.stderr.count(f"  {len(WEAK) + len(RANDOM) + 2}\n") == 1  # It ran as it was made.
    assert MARKERS in str(model.requests)
    assert leaks(model.requests, done.stdout, done.stderr, snapshot(hood.state)) == []


def test_no_question_has_a_value(stored, hood):
    notified = hood.base / "notified"
    (hood.state / "policy.yaml").write_text(
        json.dumps({"version": 1, "notify": {"command": ["tee", "-a", str(notified)]}})
    )
    policy = hood.policy({"who": "*", "ask": {"run": ["printf *"], "write": ["**"]}})
    shown = []
    for command in (f"printf %s {RANDOM}", f"echo more >> notes.txt # {RANDOM}"):
        result = hood.call(command, policy=policy)
        shown += [result, hood.cli("approvals", "show", result.question).stdout]
    assert (MARKERS in shown[-1], "redacted:TOKEN" in notified.read_text()) == (True, True)
    assert leaks(shown, notified.read_text(), snapshot(hood.state)) == []


def test_no_workflow_and_no_memory_has_a_value(stored, hood):
    steps = [{"id": "a", "run": 'cat notes.txt; echo "$INPUT_K"', "with": {"k": "${{ inputs.k }}"}}]
    flow = {"version": 1, "name": "w", "inputs": {"k": {"type": "text"}}, "steps": steps}
    (hood.base / "w.yaml").write_text(json.dumps(flow))
    done = hood.cli("workflow", "run", hood.base / "w.yaml", "--input", f"k={RANDOM}")
    assert (done.returncode, MARKERS in done.stderr) == (0, True), done.stderr
    assert "TOKEN is redacted from the inputs" in done.stderr
    assert hood.cli("schedule", "add", "s", "--every", "1h", "--task", RANDOM, "--model", "openai:m").returncode == 0  # fmt: skip
    assert hood.cli("memory", "add", f"{RANDOM} {WEAK}").returncode == 0
    assert [entry["text"] for entry in hood.json("memory", "list")] == [MARKERS]
    assert leaks(done.stdout, done.stderr, snapshot(hood.state)) == []


def test_a_copy_of_the_disk_tells_nothing_of_a_weak_value(stored, hood, monkeypatch):
    text = f"{RANDOM} {WEAK}"
    assert redactor_in(hood.state).text(text) == MARKERS
    (empty := hood.base / "after-a-restart").mkdir()
    monkeypatch.setattr("fumehood.credentials.fingerprint_file._MEMORY", empty)
    assert redactor_in(hood.state).text(text) == f"[fumehood:redacted:TOKEN] {WEAK}"
    file = (hood.state / "secrets.fingerprints").read_text()
    assert (RANDOM[:9].encode().hex() in file, WEAK[:5].encode().hex() in file) == (True, False)
    with Secrets(ask_password=lambda _: "a test's password") as secrets:
        assert list(secrets.uncovered()) == ["PASS"]
        secrets.cover()
        assert (secrets.uncovered(), redactor_in(hood.state).text(text)) == ({}, MARKERS)


def test_an_earlier_secret_is_covered_from_the_next_unlock(stored, net, hood):
    def check():
        (found,) = (c for c in hood.json("doctor", "--backend", "bwrap") if c["name"] == "secrets")
        return found["status"], found["fix"], "PASS, TOKEN" in found["detail"]

    file = hood.state / "secrets.fingerprints"
    use = ("exec", "--policy", net.allowing(), "sh", "-c", f'curl -u "$TOKEN:" {net.plain.url}')
    for unlock in (use, ("secret", "cover")):
        file.unlink()
        assert hood.ok("cat notes.txt") == hood.read("notes.txt")
        assert check() == ("warning", "fumehood secret cover", True)
        assert hood.cli(*unlock, env=unlocked()).returncode == 0
        assert hood.ok("cat notes.txt") == MARKERS + "\n"
    assert check() == ("ok", "", False)

    file.write_text("{")
    done = hood.cli("exec", "cat", "notes.txt")
    assert (done.returncode, done.stdout, "secret cover" in done.stderr) == (125, "", True)
    assert hood.cli("secret", "cover", env=unlocked()).returncode == 0
    assert hood.ok("cat notes.txt") == MARKERS + "\n"


def test_an_open_conversation_follows_the_store(stored, hood):
    conversation, other = hood.conversation(), RANDOM[::-1]
    command = f"cat notes.txt; echo {other} postal"
    assert conversation.call(command).stdout.decode() == f"{MARKERS}\n{other} postal\n"
    for name, value in (("TOKEN", other), ("SHORT", "postal")):
        done = hood.cli("secret", "set", name, "--host", "a.test", input=value, env=unlocked())
    assert "SHORT is redacted only in a conversation that uses it" in done.stderr
    hood.cli("secret", "remove", "PASS", env=unlocked())
    assert conversation.call(command).stdout.decode() == f"{RANDOM} {WEAK}\n{MARKERS[:25]} postal\n"


def test_a_marker_never_overwrites_a_value(stored, hood):
    encoded = base64.b64encode(RANDOM.encode()).decode()
    hood.write({"a.yaml": f"key: {RANDOM}\n", "b.yaml": f"data: {encoded}\n", "log": "one\n"})
    marker = MARKERS[:25]
    for command in (f"echo 'other: {marker}' > a.yaml", f"echo 'data: {marker}A==' > b.yaml"):
        assert hood.call(command).outcome == "refused"
    hood.ok(f"echo 'saw {marker}' >> log; echo more >> a.yaml")
    hood.cli("secret", "set", "TOKEN", "--host", "a.test", input=RANDOM[::-1], env=unlocked())
    assert hood.call(f"echo 'key: {marker}' > a.yaml").outcome == "refused"
    for name in ("TOKEN", "PASS"):
        hood.cli("secret", "remove", name, env=unlocked())
    assert hood.call(f"echo 'key: {marker}' > a.yaml").outcome == "refused"
    assert hood.read("a.yaml") == f"key: {RANDOM}\nmore\n"


def test_no_service_log_and_no_mcp_result_has_a_value(stored, hood):
    conversation = hood.conversation(policy=hood.policy({"who": "*", "allow": {"tool": ["*"]}}))
    said = bytearray(conversation.services.start("s", "cat notes.txt; sleep 60").stdout)
    until(lambda: said.extend(conversation.services.output("s").stdout) or b"\n" in said)
    assert MARKERS in said.decode()
    (folder := hood.base / "server").mkdir()
    server = shutil.copy(PROJECT / "tests/support/mcp_server.py", folder)
    add_server("s", ["python3", server], cwd=folder)
    with McpClient(hood.conversation(ask=lambda *_: Answer(allow=True))) as client:
        result = client.call("s/sh", {"line": f"cat {hood.ws}/notes.txt"})
    stores = {path: kept for path, kept in snapshot(hood.state).items() if "notes.txt" not in path}
    assert (result.stdout.decode().strip(), leaks(stores)) == (MARKERS, [])


@pytest.mark.parametrize(
    ("width", "end"), [(76, b"\n"), (64, b"\r\n"), (60, b"\\n"), (64, b"\n    "), (76, b"\\r\\n")]
)
def test_wrapped_base64_is_redacted_wherever_its_lines_and_chunks_end(width, end):
    def wrap(data):
        text = base64.b64encode(data)
        return b"".join(text[at : at + width] + end for at in range(0, len(text), width))

    value = RANDOM.encode()
    for redactor, pad in itertools.product(both(RANDOM), range(0, 60, 2)):
        data = wrap(b"." * pad + value + b"\nB=" + value + b"." * 9)
        clean = redactor.redact(data)
        assert clean.count(b"[fumehood:redacted:K]") == 2
        for size in (1, 50) if pad % 10 == 0 else (50,):
            stream, chunks = Stream(redactor), range(0, len(data), size)
            passed = b"".join(stream.feed(data[at : at + size]) for at in chunks) + stream.flush()
            assert passed.count(b"[fumehood:redacted:K]") == 2
        if redactor.forms:
            stars = redactor.redact(data, same_length=True)
            assert (len(stars), stars.count(b"*") >= 2 * 52) == (len(data), True)
        other = wrap(b"." * pad + value[:-3] + b"xyz...")
        assert redactor.redact(other) == other
    assert Stream(redactor).feed(b"a line that ends in g\n") == b"a line that ends in g\n"

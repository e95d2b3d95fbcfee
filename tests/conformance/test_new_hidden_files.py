"""A hidden file that the host makes during a call never leaves the sandbox."""

import os
import time

import pytest

from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams
from fumehood.sandbox.view.scanner import TreeScanner
from support import in_thread, until

CANARY = "CANARY-5d1c"


def call_with(hood, meanwhile, then, **options):
    """Starts a call, does `meanwhile` on the host, and lets the call go on with `then`."""
    conversation = hood.conversation(**options)
    reader, writer = os.pipe()

    def on_stdout(data):
        if b"ready" in data:
            meanwhile()
            os.write(writer, b"\n")

    with open(reader), open(writer, "w"):
        request = Request(f"echo ready; read -r _; {then}", Streams(on_stdout, bool, reader), 60)
        return conversation, conversation.submit(request)


def holds_canary(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.name for path in files if CANARY.encode() in path.read_bytes()}


def test_its_content_reaches_no_output_file_or_later_call(anywhere):
    hood = anywhere
    copy = "cp {0} copy; cp {0} /tmp/copy; cp {0} ~/copy; mkdir /tmp/$(cat {0}); cat {0}"
    later = "cat /tmp/copy ~/copy; ls /tmp"
    conversation, result = call_with(
        hood, lambda: hood.write({".env": CANARY}), copy.format(".env")
    )
    assert CANARY.encode() not in result.stdout + result.stderr + conversation.call(later).stdout
    assert holds_canary(hood.base) == {".env"}
    if hood.stage != "overlay":
        assert (result.outcome, result.status) == ("applied", 1)  # Its copy has no such file.
        return
    assert (result.outcome, result.exit_code) == ("refused", 77)
    assert "the hidden .env appeared during the call" in result.message
    assert hood.records().recoverable() == []

    conversation, result = call_with(hood, lambda: hood.write({"a": CANARY}), copy.format("a"))
    assert result.stdout.endswith(CANARY.encode())
    assert conversation.call(later).stdout.count(CANARY.encode()) == 3


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("src/.env", "base64 src/.env >&2"),
        ("src/.env", "ln src/.env src/a/b/x; cat src/a/b/x"),
        ("src/.env", "ln src/.env x; rm -r src; mkdir src; cat x"),
        (".env", "mv .env src/a/b/x; cat src/a/b/x"),
        (".env", "ln -s ../../../.env src/a/b/x; cat src/a/b/x"),
        ("src/a/b/id_rsa", "cat src/a/b/id_rsa"),
        ("new/folder/.env", "cat new/folder/.env"),
        (".aws/credentials", "cat .aws/credentials"),
    ],
)
def test_by_any_route(hood, path, command):
    hood.write({"src/a/b/c": ""} | {f"src/{n}/c": "" for n in range(50)})  # src/a/b is not watched.
    _, result = call_with(hood, lambda: hood.write({path: CANARY}), command)
    assert (result.outcome, result.stdout, result.stderr) == ("refused", b"ready\n", b"")


@pytest.mark.parametrize("path", [".git/config", ".git/logs/HEAD"])
def test_so_is_a_credential_that_is_written_into_a_file_of_gits(hood, path):
    def appending(line):
        def append():
            with open(hood.ws / path, "a") as file:
                file.write(f"# https://{line}example.com\n")

        return call_with(hood, append, f"cat {path}")[1]

    hood.repository({"a": ""})
    assert b"https://example.com" in appending("").stdout
    result = appending(f"user:{CANARY}@")
    assert (result.outcome, result.stdout) == ("refused", b"ready\n")


def test_without_watches_one_scan_covers_much_output(hood, monkeypatch):
    scans, view = [], TreeScanner.view

    def slow_view(*arguments):
        scans.append(time.sleep(0.05))
        return view(*arguments)

    monkeypatch.setattr("fumehood.sandbox.view.watcher._LOCAL", "")
    monkeypatch.setattr(TreeScanner, "view", slow_view)
    blocks, received = 200, []
    streams = Streams(lambda data: received.append(len(data)), bool)
    hood.conversation().submit(Request(f"head -c {blocks << 16} /dev/zero", streams, 60))
    assert (sum(received), len(scans) < blocks / 2) == (blocks << 16, True)
    _, result = call_with(hood, lambda: hood.write({".env": CANARY}), "cat .env")
    assert (result.outcome, result.stdout) == ("refused", b"ready\n")


def test_a_call_that_leaves_it_alone_goes_on(backend):
    hood = backend
    hood.write({"src/a": "a", "src/b/c/d": "", "app/deep/.env": "old"})

    def save():
        hood.write({".env": CANARY, "src/b/c/k.pem": CANARY, "app/deep/draft": CANARY})
        os.rename(hood.ws / "app/deep/draft", hood.ws / "app/deep/.env")

    _, result = call_with(hood, save, "ls -l . src >/dev/null; cat src/a app/deep/.env >out")
    assert (result.outcome, result.status, hood.read("out")) == ("applied", 0, "a")


@pytest.mark.parametrize("name", [".env", "draft"])
def test_one_that_is_gone_or_renamed_before_the_output(hood, name):
    def save():
        hood.write({name: CANARY})

        def later():
            until(lambda: list(hood.state.glob("scratch/*/tmp/read")))
            os.rename(hood.ws / name, hood.base / "gone" if name == ".env" else hood.ws / ".env")
            hood.write({"done": ""})

        in_thread(later)

    wait = "until ls | grep -q done; do sleep 0.02; done"
    _, result = call_with(hood, save, f"x=$(cat {name}); touch /tmp/read; {wait}; echo $x")
    assert (result.outcome, result.stdout) == ("refused", b"ready\n")


def test_it_is_not_sent_to_an_allowed_host(backend, net):
    hood, server = backend, net.server()
    policy = hood.policy({"who": "agent", "allow": {"net": [f"127.0.0.1:{server.port}"]}})
    for name in ("plain", ".env"):
        send = f"curl -s -d @{name} http://127.0.0.1:{server.port}/ >/dev/null"
        call_with(hood, lambda name=name: hood.write({name: name}), send, policy=policy)
    assert [request["body"] for request in server.requests] == ["plain"]


def test_in_a_folder_that_a_rule_shows(backend):
    hood, data = backend, backend.base / "data"
    data.mkdir()
    policy = hood.policy({"who": "agent", "allow": {"read": [f"{data}/**"]}})
    results = [
        call_with(hood, lambda p=path: p.write_text(CANARY), f"cat {path}", policy=policy)[1]
        for path in (data / "plain", data / ".env")
    ]
    assert [(r.outcome, CANARY.encode() in r.stdout) for r in results] == [
        ("applied", True),
        ("refused", False),
    ]


def test_a_call_that_shares_its_tmp_is_stopped_too(hood):
    conversation = hood.conversation()
    wait = "touch /tmp/waits; until [ -s /tmp/copy ]; do sleep 0.001; done; cat /tmp/copy"
    other = in_thread(lambda: conversation.call(wait, timeout=60))
    copy = "touch /tmp/runs; until ls -A | grep -q env; do :; done; cp .env /tmp/copy; sleep 30"
    first = in_thread(lambda: conversation.call(copy, timeout=60))
    until(lambda: len(list(hood.state.glob("scratch/*/tmp/[rw]*s"))) == 2)
    hood.write({".env": CANARY})
    assert [(r.outcome, r.stdout) for r in (first(), other())] == [("refused", b"")] * 2


def test_a_hard_link_to_a_hidden_file_is_hidden(anywhere):
    hood = anywhere
    hood.write({".env": CANARY, "a": "plain", "docs/x": ""})
    os.link(hood.ws / ".env", hood.ws / "docs/notes")
    os.link(hood.ws / "a", hood.ws / "docs/b")
    assert hood.ok("cat docs/notes docs/b") == "plain"

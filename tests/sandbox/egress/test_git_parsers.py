"""What is read from a push, from ssh's arguments and from a request's path."""

import asyncio
import gzip
import shlex
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

from fumehood.sandbox import Outbound, RefusedError
from fumehood.sandbox.egress.git.over_http import read_request
from fumehood.sandbox.egress.git.push import MAX_LINES
from fumehood.sandbox.egress.git.ssh_command import SshCall, SshSettings

ZERO, ONE = "0" * 40, "1" * 40
EMPTY_PACK = b"PACK\0\0\0\2\0\0\0\0"


def packets(*lines):
    return b"".join(b"%04x%s" % (len(line) + 4, line) for line in lines) + b"0000"


def read(body, size=1 << 16, target=b"/a/git-receive-pack", headers=()):
    pieces = (body[at : at + size] for at in range(0, len(body), size))

    async def receive():
        return next(pieces, b"")

    headers = [(b"Content-Type", b"application/x-git-receive-pack-request"), *headers]
    return asyncio.run(read_request(Outbound("h", 443, "POST", target, headers), receive))


def as_git_reads(body):
    """The commands, as lax as read_head_info in git's builtin/receive-pack.c."""
    commands = []
    while length := int(body[:4], 16):
        line, body = body[4:length].removesuffix(b"\n").partition(b"\0")[0], body[length:]
        if not line.startswith(b"shallow "):
            commands.append(tuple(line.decode().split(" ", 2)))
    return tuple(commands)


ids = st.sampled_from([ZERO, ONE, "ab" * 20])
refs = st.sampled_from(["refs/heads/main", "refs/tags/v1.0", "refs/heads/é#%"])
updates = st.lists(st.tuples(ids, ids, refs), min_size=1, max_size=3)


def push_of(commands, options):
    first, *rest = (" ".join(command).encode() for command in commands)
    first += b"\0 report-status" + b" push-options" * bool(options)
    body = packets(f"shallow {ONE}".encode(), first, *rest)
    body += packets(*map(str.encode, options)) if options else b""
    return body + (EMPTY_PACK if any(new != ZERO for _, new, _ in commands) else b"")


@settings(max_examples=60)
@given(updates, st.sampled_from([(), ("a=b c", "d")]), st.integers(1, 99), st.booleans())
def test_a_push_is_read_however_it_is_cut_or_compressed(commands, options, size, is_zipped):
    body, headers = push_of(commands, options), [(b"Content-Encoding", b"gzip")] * is_zipped
    push = read(gzip.compress(body) if is_zipped else body, size, headers=headers)
    assert (push.updates, push.options) == (tuple(commands), options)


@settings(max_examples=400)
@given(updates, st.integers(0, 300), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_push_is_refused_or_read_as_git_would(commands, at, removed, added):
    body = push_of(commands, ())
    body = body[:at] + added + body[at + removed :]
    try:
        push = read(body)
    except RefusedError:
        return
    assert push.updates == as_git_reads(body)


@pytest.mark.parametrize(
    ("lines", "rest", "cause"),
    [
        ([f"{ONE} {ZERO} refs/a"] * (MAX_LINES + 1), b"", "over 10,000 refs"),
        ([f"{ONE} {ZERO} refs/{'a' * 1000}"] * 9000, b"", "over 8 MiB"),
        (["push-cert\0 report-status"], b"", "--no-signed"),
        ([f"{ONE} {ZERO} refs/a", f"{ONE} {ZERO} refs/b\0 push-options"], b"", "no command"),
        ([f"{ONE} {ZERO} refs/heads/agent/../main"], b"", "invalid ref"),
        ([f"{ONE} {ZERO} HEAD"], b"", "invalid ref"),
        ([f"{ONE} {ZERO} refs/a\x1b[2J"], b"", "not printable"),
        ([f"{ONE} {ZERO} refs/a"], b"0009merge0000", "more follows"),
        ([f"{ONE} {ONE} refs/a"], b"0009merge0000", "no pack"),
    ],
)
def test_what_cannot_be_judged_is_refused(lines, rest, cause):
    with pytest.raises(RefusedError, match=cause):
        read(packets(*map(str.encode, lines)) + rest)


@pytest.mark.parametrize(
    ("hash_name", "option"), [("sha1", "--delta-base-offset"), ("sha256", "-q")]
)
def test_the_commits_of_a_pack_with_deltas_and_of_a_damaged_one(hood, hash_name, option):
    hood.git("init", "-q", f"--object-format={hash_name}")
    for n in range(4):
        hood.git("commit", "-q", "--allow-empty", "-m", f"Step {n}\n\n{list(range(500 + n))}")
    command = ["git", "pack-objects", "-q", "--revs", "--stdout", option]
    pack, log = subprocess.check_output(command, input=b"HEAD"), hood.git("log", "--format=%H %s")
    head = packets(f"{log.split()[0]} {log.split()[0]} refs/a".encode())
    assert len(pack) < 2500  # Or they are no deltas.
    found = {f"{commit.id} {commit.subject}" for commit in read(head + pack, 100).commits}
    assert found == set(log.splitlines())
    for at in range(4, len(pack), 13):
        damaged = read(head + pack[:at] + bytes([pack[at] ^ 0xC1]) + pack[at + 1 :])
        assert {f"{commit.id} {commit.subject}" for commit in damaged.commits} <= found


def test_only_a_plain_download_of_large_files_is_a_fetch():
    def kind(body):
        return read(body, target=b"/a.git/info/lfs/objects/batch").kind

    assert kind(b'{"operation": "download", "objects": []}') == "fetch"
    assert kind(b'{"operation": "upload"}') == "lfs"
    twice = b'{"operation": "download", "Operation": "upload"}'
    for body in (twice, b'[["operation", "download"]]', b"[" * 100_000):
        with pytest.raises(RefusedError, match="no plain LFS batch"):
            kind(body)


words = st.lists(st.sampled_from([*"a-/'\"`$;@%! \n\\", "-o", "x=y"]), max_size=4).map("".join)


@settings(max_examples=400)
@given(words, words)
def test_nothing_from_the_sandbox_becomes_an_option_or_a_command(host, path):
    for place, name in ((host, "a"), ("a", path)):
        try:
            call = SshCall.parse("", place, f"git-upload-pack '{name}'")
        except RefusedError:
            continue
        if call:
            *_, dashes, named, command = call.arguments()
            assert (dashes, shlex.split(command)) == ("--", ["git-upload-pack", name])
            assert not any(word.startswith("-") for word in (named, name, call.user or ""))
            assert not set(named + (call.user or "") + name) & set("'\"`$;!\n\\")


def test_an_ssh_command_that_forces_forwarding_is_refused():
    arguments = SshCall.parse("", "a", "git-upload-pack 'a'").arguments("-G")

    def settings_with(*options):
        command = ["ssh", "-F", "none", *options, *arguments]
        return SshSettings(subprocess.check_output(command, text=True))

    assert settings_with("-A", "-X", "-L", "1:a:1").host == "a"
    with pytest.raises(RefusedError, match="forces permitlocalcommand"):
        settings_with("-oPermitLocalCommand=yes")

"""fumehood takes from its stdin only what the command reads."""

import os
import random
import socket

import pytest

from fumehood.runtime.gate import Request
from fumehood.sandbox import Streams
from support import in_thread


def channel(kind):
    return os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]


def output(conversation, command, stdin):
    parts = []
    result = conversation.submit(Request(command, Streams(parts.append, stdin=stdin), 60))
    assert result.exit_code == 0, result.summary()
    return b"".join(parts)


def test_a_shell_loop_keeps_its_input(backend):
    loop = 'seq 2 | while read n; do "$@" exec echo round $n; done'
    assert backend.cli(prefix=["sh", "-c", loop, "sh"]).stdout == "round 1\nround 2\n"


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_each_command_goes_on_where_the_last_one_stopped(backend, kind):
    conversation, (reader, writer) = backend.conversation(), channel(kind)
    data = b"one\ntwo\n" + random.Random(1).randbytes(6_000_000)

    def produce():
        with open(writer, "wb") as file:
            file.write(data)

    in_thread(produce)
    with open(reader, "rb") as rest:
        assert output(conversation, "read -r line; echo $line; head -c1", reader) == b"one\nt"
        assert output(conversation, "head -c 3000001", reader) == data[5:3_000_006]
        assert rest.read() == data[3_000_006:]


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_input_that_comes_later_arrives_while_earlier_input_is_unread(backend, kind):
    reader, writer = channel(kind)
    os.write(writer, b"first ")
    parts = []

    def answer(data):
        if not parts:
            os.write(writer, b"second")
            os.close(writer)
        parts.append(data)

    script = "head -c1; sleep 0.2; cat"
    backend.conversation().submit(Request(script, Streams(answer, stdin=reader), 60))
    os.close(reader)
    assert b"".join(parts) == b"first second"


def test_a_command_cannot_write_to_the_callers_pipe_or_rewind_its_file(hood):
    conversation, (reader, writer) = hood.conversation(), os.pipe()
    os.write(writer, b"kept")
    script = "printf forged > /proc/self/fd/0; echo $?"
    assert output(conversation, script, reader) == b"0\n"
    os.close(writer)
    with open(reader, "rb") as rest:
        assert rest.read() == b"kept"
    hood.write({"list": "already read|kept"})
    with open(hood.ws / "list", "rb", buffering=0) as file:
        file.read(13)
        output(conversation, script, file.fileno())
        assert file.read() == b"kept"

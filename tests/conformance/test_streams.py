"""A command feels like the bare one, on either backend."""

import os
import signal
import time

import pexpect
import pytest

from support import FUMEHOOD


def test_input_output_and_status_pass_through(backend):
    data = "x" * 3_000_000
    done = backend.cli("exec", "--", "sh", "-c", "cat; echo err >&2; exit 3", input=data)
    assert (done.stdout == data, done.stderr, done.returncode) == (True, "err\n", 3)
    assert backend.cli("exec", "--", "sh", "-c", "kill -9 $$").returncode == 137
    assert (
        backend.cli("exec", "printf", "%s|", "--help", "a b", "$HOME").stdout == "--help|a b|$HOME|"
    )


def test_a_reader_that_leaves_ends_the_writer(backend):
    process = backend.start("exec", "--", "yes")
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait() == 128 + signal.SIGPIPE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_forwarded_and_nothing_is_applied(backend, number):
    script = "trap 'echo told; exit 0' INT TERM; touch a; echo ready; sleep 60 & wait"
    process = backend.start("exec", "--", "sh", "-c", script)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    assert (process.stdout.read(), process.wait(), backend.snapshot()) == ("told\n", 130, {})


def test_a_command_that_ignores_the_signal_is_killed(backend):
    process = backend.start("exec", "--", "sh", "-c", "trap '' TERM; echo ready; sleep 999")
    process.stdout.readline()
    process.terminate()
    assert process.wait() == 130


def test_merged_output_keeps_its_order_and_unread_input_stays_in_its_file(backend):
    backend.write({"list": "1\n2\n"})
    loop = 'while read n; do "$@" exec sh -c "echo a$n; echo b >&2; echo c" 2>&1; done < list'
    assert backend.cli(prefix=["sh", "-c", loop, "sh"]).stdout.split() == [
        "a1",
        "b",
        "c",
        "a2",
        "b",
        "c",
    ]


def test_a_slow_reader_gets_all_of_the_output(backend):
    parts = []

    def slowly(data):
        parts.append(data)
        time.sleep(0.01)

    result = backend.conversation().call("seq 200000; no-such-program", on_stdout=slowly)
    assert (b"".join(parts).split(), result.status) == ([b"%d" % n for n in range(1, 200_001)], 127)


def test_any_word_and_variable_arrives_as_it_is(backend, monkeypatch):
    words = ["", "'", '"$(id)"', "a\nb", "\\", os.fsdecode(bytes(range(1, 256)))]
    monkeypatch.setenv("ODD", "".join(words))
    conversation = backend.conversation(policy=backend.policy({"who": "*", "env": ["ODD"]}))
    script = 'printf "%s\\0" "$ODD" "$@"'
    result = conversation.call(["sh", "-c", script, "sh", *words])
    assert result.stdout.split(b"\0") == [*map(os.fsencode, ["".join(words), *words]), b""]
    assert "command not found" in conversation.call(["no-such-program"]).summary()


def test_a_terminal_of_its_own_with_its_size_and_ctrl_c(backend):
    script = "trap 'stty size' WINCH; trap 'echo got INT; exit 3' INT; stty size; read a; echo got $a; while :; do sleep 0.05; done"
    command = [*FUMEHOOD[1:], "exec", "sh", "-c", script]
    with pexpect.spawn(FUMEHOOD[0], command, dimensions=(30, 90), timeout=60) as terminal:
        terminal.expect("30 90")
        terminal.sendline("typed")
        terminal.expect("got typed")
        terminal.setwinsize(40, 100)
        terminal.expect("40 100")
        terminal.sendintr()
        terminal.expect("got INT")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 130

"""Ctrl-Z, `fg` and `bg` in a real shell, and what a command cannot gain by them."""

import shlex
import subprocess
import time

import pytest

from support import FUMEHOOD, until
from support.model import ScriptedModel, shell as shell_call
from support.terminal import Terminal

pytestmark = pytest.mark.meets_rights
EXEC = shlex.join([*FUMEHOOD, "exec"])
PROMPT = "outer> "
# It stops itself, with a timer that is to continue it while nothing enforces the limits.
WAKER = r"""
#include <signal.h>
#include <time.h>
#include <unistd.h>
int main(void) {
    timer_t timer;
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGCONT}, &timer);
    timer_settime(timer, 0, &(struct itimerspec){.it_value = {2}}, 0);
    raise(SIGTSTP);
    sleep(100);
}
"""
# Each wait ends before keys would be passed on unasked.
WAITER = """
import selectors
for way in ("Select", "Poll", "Epoll"):
    waiter = getattr(selectors, f"{way}Selector")()
    waiter.register(0, selectors.EVENT_READ)
    print(f"{way}?")
    assert waiter.select(8)
    print(way, "got", input())
print("tty?")
print("tty got", open("/dev/tty").readline())
"""


@pytest.fixture
def shell(hood):
    terminal = Terminal(f"PS1='{PROMPT}' exec bash --norc --noediting -ib")
    terminal.wait_for(PROMPT)
    yield terminal
    terminal.child.close(force=True)


def enter(shell, line, *expected):
    shell.child.sendline(line)
    for text in expected:
        shell.wait_for(text)


def suspend(shell):
    shell.child.send("\x1a")
    shell.wait_for("Stopped")
    shell.wait_for(PROMPT)


def ticks(hood):
    """From the call's private home, which the host can see while the call runs."""
    return sum(path.stat().st_size for path in hood.state.glob("homes/*/*/ticks"))


@pytest.mark.parametrize("piped", ["", "| cat"])
def test_ctrl_z_stops_everything_until_bg_or_fg(backend, shell, piped):
    # The counter is in a session of its own, where no signal of the terminal reaches it.
    counter = "setsid sh -c 'while :; do echo >> ~/ticks; sleep 0.02; done' </dev/null &"
    backend.write({"job.sh": f"{counter}\necho ready; read word; echo got $word; touch done"})
    enter(shell, f"stty -g > ~/before; {EXEC} sh job.sh {piped}", "ready")
    until(lambda: ticks(backend))
    suspend(shell)
    counted = ticks(backend)
    enter(shell, "stty -g | cmp - ~/before; echo mode $?; sleep 0.3", "mode 0", PROMPT)
    assert ticks(backend) == counted
    if piped:
        enter(shell, "bg", PROMPT)
        until(lambda: ticks(backend) > counted)
        enter(shell, "echo for the $((1+1))nd", "for the 2nd")
    else:  # It reads its terminal, which stops a background job.
        enter(shell, "bg", "Stopped")
    enter(shell, "fg", "job.sh")
    enter(shell, "typed", "got typed", "applied 1 change", PROMPT)


def test_ctrl_z_on_an_agent_freezes_its_call(backend, shell):
    counter = "until [ -e ~/end ]; do echo >> ~/ticks; sleep 0.02; done; touch done"
    with ScriptedModel([shell_call(counter), "Finished."]) as model:
        enter(shell, f"{shlex.join(FUMEHOOD)} run --model openai:m --base-url {model.url} count")
        until(lambda: ticks(backend))
        suspend(shell)
        counted = ticks(backend)
        enter(shell, "sleep 0.3; echo slept $?", "slept 0")
        assert ticks(backend) == counted
        enter(shell, "fg")
        until(lambda: ticks(backend) > counted)
        next(backend.state.glob("homes/*/*/ticks")).with_name("end").touch()
        shell.wait_for("Finished.")
        shell.wait_for(PROMPT)
    assert (backend.ws / "done").exists()


def test_the_time_limit_leaves_out_the_pause(hood, shell):
    enter(shell, f"{EXEC} --timeout 3 sh -c 'echo re''ady; read a; echo got $a'", "ready")
    suspend(shell)
    time.sleep(3)
    enter(shell, "fg", "read a")
    enter(shell, "typed", "got typed", PROMPT)
    enter(shell, "echo status $?", "status 0")


def test_a_shell_inside_keeps_its_own_jobs(backend, shell):
    enter(shell, f"{EXEC} env PS1=in'ner> ' bash --norc --noediting", "inner> ")
    enter(shell, "sh -c 'echo re''ady; exec sleep 100'", "ready")
    shell.child.send("\x1a")
    shell.wait_for("Stopped")
    shell.wait_for("inner> ")
    enter(shell, "suspend", "Stopped", PROMPT)
    enter(shell, "fg", "inner> ")
    enter(shell, "cut -d' ' -f3 /proc/$(jobs -p)/stat | sed 's/^/state /'", "state T")
    enter(shell, "exec true", PROMPT)


def test_a_background_job_stops_only_when_it_reads_the_terminal(backend, shell):
    enter(shell, f"{EXEC} sh -c 'test -t 0 -a -t 1 && echo has $((1+1))' &", "has 2", "Done")
    enter(shell, f"{EXEC} sh -c 'read a; echo got $a' &", "Stopped")
    enter(shell, "fg", "read a")
    enter(shell, "typed", "got typed", PROMPT)


def test_a_stopped_job_can_be_killed_and_leaves_nothing(backend, shell):
    enter(shell, f"{EXEC} sh -c 'touch a; echo re''ady; exec sleep 100'", "ready")
    suspend(shell)
    enter(shell, "kill %1", "Exit 130")
    assert backend.snapshot() == {}


def test_without_a_terminal_a_command_that_stops_itself_runs_out_of_time(hood, shell):
    enter(shell, f"{EXEC} --timeout 0.5 sh -c 'kill -STOP $$' </dev/null; echo is $?", "is 124")


def test_a_command_that_wakes_itself_wakes_the_limits_too(hood, shell):
    subprocess.run(["cc", "-xc", "-", "-o", "waker", "-lrt"], input=WAKER, text=True, check=True)
    enter(shell, f"{EXEC} --timeout 3 ./waker", "Stopped")
    shell.wait_for("Exit 124")


def test_keys_that_the_command_does_not_read_are_left_for_the_shell(backend, shell):
    for piped in ("", "| cat"):
        enter(
            shell, f"{EXEC} sh -c 'echo re''ady; read a; echo got $a; sleep 0.5' {piped}", "ready"
        )
        enter(shell, "first\recho second $((1+1))", "got first", "second 2")


def test_keys_reach_a_command_however_it_waits(backend, shell):
    backend.write({"wait.py": WAITER})
    enter(shell, f"{EXEC} python3 wait.py; echo status $?")
    for way in ("Select", "Poll", "Epoll", "tty"):
        shell.wait_for(f"{way}?")
        enter(shell, "typed", f"{way} got typed")
    shell.wait_for("status 0")

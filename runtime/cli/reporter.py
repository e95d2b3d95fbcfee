"""Live output of a task or workflow: the model's text on stdout, everything else on stderr.

Guarantees: control characters in the model's text are escaped. While a question or the input
line holds the terminal, all other output is buffered, and shown afterwards.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from fumehood.approvals import Answer, Question, pieces, shortened, visible
from fumehood.credentials import AskPassword
from fumehood.runtime.agent import Observer
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import Result
from fumehood.runtime.state.diffs import Line

from .output import escape_lines

if TYPE_CHECKING:
    from fumehood.runtime.agent.subagent import Agent

_OUTPUT_LINES = 6
_POLL_SECONDS = 0.05
_MAX_BUFFERED_EVENTS = 10_000


class _WithdrawnError(KeyboardInterrupt):
    """The answer is no longer needed. The prompt handles this like Ctrl-C on its own thread."""


def terminal_size() -> os.terminal_size:
    with suppress(OSError):
        if all(size := os.get_terminal_size(2)):
            return size
    return os.terminal_size((80, 24))


def label_of(agent: "Agent") -> str:
    return click.style(f"[{shortened(agent.id, 40)}] ", fg="magenta")


class CallPrinter(Observer):
    """Prints the tool calls of one agent's thread, with `label` before each line."""

    def __init__(self, say: Callable[[str], None], label: str = "") -> None:
        self._say, self._label, self._tool = say, label, ""

    def _print(self, *lines: str) -> None:
        if lines:
            self._say("\n".join(self._label + line for line in lines))

    def rows(self, line: str) -> list[str]:
        """A line of untrusted text, escaped. A terminal must not wrap it into the first column."""
        if not os.isatty(2):
            return [visible(line.expandtabs(4))]
        width = terminal_size().columns - len(click.unstyle(self._label)) - 2
        return pieces(line, max(width, 10))

    def call(self, tool: str, command: str) -> None:
        self._tool, mark = tool, "$" if tool == "shell" else ">"
        self._print(
            *(click.style(f"{mark} {r}", bold=True) for r in self.rows(shortened(command, 300)))
        )

    def within(self, agent: "Agent") -> Observer:
        return CallPrinter(self._say, label_of(agent))

    def note(self, sentence: str) -> None:
        self._print(f"fumehood: {sentence}")

    def result(self, result: Result) -> None:
        tool, self._tool = self._tool, ""
        output = result.stdout + result.stderr if tool in ("shell", "todo") else result.stderr
        lines = output.decode(errors="replace").splitlines()
        if len(lines) > _OUTPUT_LINES and tool != "todo":
            lines[:-_OUTPUT_LINES] = [f"({len(lines) - _OUTPUT_LINES:,} lines before these)"]
        if result.status:
            lines.append(f"(exit status {result.status})")
        shown = (
            click.style(f"  {row}", dim=not (tool == "todo" and line.startswith("[>]")))
            for line in lines
            for row in self.rows(shortened(line.expandtabs(4), 200))
        )
        self._print(*shown, *self.outcome_rows(result))

    def outcome_rows(self, result: Result) -> list[str]:
        return result.summary().splitlines()


class Reporter(Observer):
    """Prints the events of tasks and workflows, and lets one prompt at a time use the terminal."""

    def __init__(self) -> None:
        self._calls, self._shows_all = CallPrinter(self.say), False
        self.interrupted = False
        """While set, prompts are dismissed and their questions stay in the queue."""
        self.waiting: list[object] = []
        """One entry for each prompt that holds the terminal or waits for it."""
        self.before_question: Callable[[Callable[[], object]], object] | None = None
        """Runs before each prompt. If it blocks, it must poll its argument, which may raise."""
        self._mid_line = False
        self._last_state: dict[str, str] = {}
        self._buffer: list[tuple[str, bool]] | None = None
        self._write_lock, self._terminal_lock = threading.RLock(), threading.RLock()

    @contextmanager
    def working(self, *, whole_output: bool = False) -> Iterator[None]:
        """Around a task, or with `whole_output` around a command of the user's own."""
        self._shows_all = whole_output
        yield

    def call(self, tool: str, command: str) -> None:
        self._calls.call(tool, command)

    def within(self, agent: "Agent") -> Observer:
        return self._calls.within(agent)

    def note(self, sentence: str) -> None:
        self._calls.note(sentence)

    def result(self, result: Result) -> None:
        if self._shows_all:
            self.text((result.stdout + result.stderr).decode(errors="replace"))
            result = replace(result, stdout=b"", stderr=b"")
        self._calls.result(result)

    def text(self, piece: str) -> None:
        if piece:
            with self._write_lock:
                self._mid_line = not piece.endswith("\n")
                self._write(escape_lines(piece), err=False)

    def say(self, text: str = "") -> None:
        """End the model's line, and print a message that the caller has escaped."""
        with self._write_lock:
            if self._mid_line:
                self.text("\n")
            if text:
                self._write(text + "\n", err=True)

    def _write(self, text: str, *, err: bool) -> None:
        if self._buffer is None:
            self._emit(text, err=err)
        else:
            self._buffer.append((text, err))

    def _emit(self, text: str, *, err: bool) -> None:
        click.echo(text, nl=False, err=err)

    @property
    def _is_held(self) -> bool:
        return self._buffer is not None

    def _make_way(self) -> None:
        """A prompt is about to use the terminal."""

    def _await_turn(self, question: Question, check: Callable[[], object]) -> None:
        """A question is about to wait for the terminal."""

    def agent(self, agent: "Agent") -> None:
        if agent.state in ("queued", "waiting") or self._last_state.get(agent.id) == agent.state:
            return
        self._last_state[agent.id] = agent.state
        about = agent.goal if agent.state == "running" else agent.summary
        line = f"{agent.state}: {' '.join(about[:400].split())}" if about else agent.state
        self.say(label_of(agent) + click.style(shortened(line, 100), fg="magenta"))

    def step_event(self, step: str, event: str, text: str) -> None:
        """Print an event of a workflow step."""
        if event == "output":
            message = f"{step} | {shortened(text.expandtabs(), 20_000)}"
        elif event == "note":
            lines = map(visible, text.split("\n"))
            message = "\n".join(
                line.replace("fumehood:", f"fumehood: {step}:", 1) for line in lines
            )
        else:
            verbs = {"waiting": "waits for question", "again": "did not succeed:", "calls": "calls"}
            verb = verbs.get(event, f"{event}:" if text else event)
            message = f"fumehood: {step} {verb} {shortened(text, 600)}".rstrip()
        with self._write_lock:
            self.say(message)
            if self._buffer:
                del self._buffer[:-_MAX_BUFFERED_EVENTS]

    @contextmanager
    def hold_terminal(self, check: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Hold the terminal. `check` is polled while another thread holds it, and may raise."""
        while not self._terminal_lock.acquire(timeout=_POLL_SECONDS):
            check()
        with ExitStack() as stack:
            stack.callback(self._terminal_lock.release)
            with self._write_lock:
                if self._buffer is None:  # Otherwise this is a password prompt inside a question.
                    self.say()
                    self._make_way()
                    stack.callback(self._flush)
                    self._buffer = []
            yield

    def _flush(self) -> None:
        with self._write_lock:
            buffered, self._buffer = self._buffer or [], None
            for text, err in buffered:
                self._write(text, err=err)

    def wrap_password_prompt(self, ask: AskPassword | None) -> AskPassword | None:
        if ask is None:
            return None

        def ask_exclusively(is_new: bool) -> str:
            with self._queued():
                return ask(is_new)

        return ask_exclusively

    @contextmanager
    def _queued(self, check: Callable[[], object] = lambda: None) -> Iterator[None]:
        self.waiting.append(ticket := object())
        try:
            with self.hold_terminal(check):
                yield
        finally:
            self.waiting.remove(ticket)

    def wrap_prompt(self, ask: Ask | None) -> Ask | None:
        """Wrap a prompt so that it holds the terminal while it asks."""
        if ask is None:
            return None

        def ask_exclusively(
            question: Question, lines: Iterator[Line], is_waiting: Callable[[], bool]
        ) -> Answer | None:
            def is_wanted() -> bool:
                if self.interrupted:
                    raise _WithdrawnError
                return is_waiting()

            def check() -> None:
                if not is_wanted():
                    raise _WithdrawnError

            try:
                self._await_turn(question, check)
                with self._queued(check):
                    check()
                    if self.before_question:
                        self.before_question(check)
                    return ask(question, lines, is_wanted)
            except _WithdrawnError:
                return None

        return ask_exclusively

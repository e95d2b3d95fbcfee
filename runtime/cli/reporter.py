"""Showing a task as it goes: the model's words on standard output, the rest on standard error.

Guarantees: the model's words reach the terminal as plain characters. While a question or the
input line has the terminal, nothing else is written: it is kept, and shown afterwards.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import click

from fumehood.approvals import Answer, Question, shortened, visible
from fumehood.credentials import AskPassword
from fumehood.runtime.agent import Observer
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.result import Result
from fumehood.runtime.state.diffs import Line

if TYPE_CHECKING:
    from fumehood.runtime.conversations.subagents.roster import Agent

_OUTPUT_LINES = 6
_POLL_SECONDS = 0.05


class _WithdrawnError(KeyboardInterrupt):
    """Nobody waits for the answer any more. To the prompt, it is a Ctrl-C on its own thread."""


def plain(text: str) -> str:
    return "\n".join(map(visible, text.replace("\r\n", "\n").replace("\t", "    ").split("\n")))


def _label(agent: "Agent") -> str:
    return click.style(f"[{shortened(agent.id, 40)}] ", fg="magenta")


class _Calls(Observer):
    """Of one thread. `label` starts each of its lines."""

    def __init__(self, say: Callable[[str], None], label: str = "") -> None:
        self._say, self._label, self._tool = say, label, ""

    def _tell(self, *lines: str) -> None:
        if lines:
            self._say("\n".join(self._label + line for line in lines))

    def call(self, tool: str, command: str) -> None:
        self._tool, mark = tool, "$" if tool == "shell" else ">"
        self._tell(click.style(f"{mark} {shortened(command, 300)}", bold=True))

    def within(self, agent: "Agent") -> Observer:
        return _Calls(self._say, _label(agent))

    def note(self, sentence: str) -> None:
        self._tell(f"fumehood: {sentence}")

    def result(self, result: Result) -> None:
        output = result.stdout * (self._tool == "shell") + result.stderr
        self._tool = ""
        lines = output.decode(errors="replace").splitlines()
        if len(lines) > _OUTPUT_LINES:
            lines = [
                f"({len(lines) - _OUTPUT_LINES:,} lines before these)",
                *lines[-_OUTPUT_LINES:],
            ]
        lines += [f"(exit status {result.status})"] * bool(result.status)
        shown = (click.style(f"  {shortened(line.expandtabs(4), 200)}", dim=True) for line in lines)
        self._tell(*shown, *result.summary().splitlines())


class Narrator(_Calls):
    def __init__(self) -> None:
        super().__init__(self.say)
        self.interrupted = False
        """While this is set, questions leave the terminal, and stay in the queue."""
        self.waiting: list[object] = []
        """One for each question that has the terminal, or waits for it."""
        self.before_question: Callable[[Callable[[], object]], object] = bool
        """Gets a check to call while it waits."""
        self._mid_line = False
        self._told: dict[str, str] = {}
        self._kept: list[tuple[str, bool]] | None = None
        self._writing, self._floor = threading.RLock(), threading.RLock()

    def text(self, piece: str) -> None:
        if piece:
            with self._writing:
                self._mid_line = not piece.endswith("\n")
                self._write(plain(piece), err=False)

    def say(self, text: str = "") -> None:
        """fumehood's own words, which the caller has made safe. It ends the model's line."""
        with self._writing:
            self.text("\n" * self._mid_line)
            if text:
                self._write(text + "\n", err=True)

    def _write(self, text: str, *, err: bool) -> None:
        if self._kept is None:
            click.echo(text, nl=False, err=err)
        else:
            self._kept.append((text, err))

    def agent(self, agent: "Agent") -> None:
        if agent.state in ("queued", "waiting") or self._told.get(agent.id) == agent.state:
            return
        self._told[agent.id] = agent.state
        about = agent.goal if agent.state == "running" else agent.summary
        line = f"{agent.state}{': ' * bool(about)}{' '.join(about[:400].split())}"
        self.say(_label(agent) + click.style(shortened(line, 100), fg="magenta"))

    @contextmanager
    def alone(self, check: Callable[[], object] = bool) -> Iterator[None]:
        """Have the terminal. `check` is called while another has it, and may raise."""
        while not self._floor.acquire(timeout=_POLL_SECONDS):
            check()
        with ExitStack() as stack:
            stack.callback(self._floor.release)
            with self._writing:
                if self._kept is None:  # Else it is a password, asked for within a question.
                    self.say()
                    stack.callback(self._catch_up)
                    self._kept = []
            yield

    def _catch_up(self) -> None:
        with self._writing:
            kept, self._kept = self._kept or [], None
            for text, err in kept:
                self._write(text, err=err)

    def around_password(self, ask: AskPassword | None) -> AskPassword | None:
        if ask is None:
            return None

        def ask_alone(is_new: bool) -> str:
            with self._in_line():
                return ask(is_new)

        return ask_alone

    @contextmanager
    def _in_line(self, check: Callable[[], object] = bool) -> Iterator[None]:
        self.waiting.append(ticket := object())
        try:
            with self.alone(check):
                yield
        finally:
            self.waiting.remove(ticket)

    def around(self, ask: Ask | None) -> Ask | None:
        """The same prompt, with the terminal to itself."""
        if ask is None:
            return None

        def ask_alone(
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
                with self._in_line(check):
                    check()
                    self.before_question(check)
                    return ask(question, lines, is_wanted)
            except _WithdrawnError:
                return None

        return ask_alone

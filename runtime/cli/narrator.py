"""Showing a task as it goes: the model's words on standard output, the rest on standard error."""

import click

from fumehood.approvals import shortened, visible

from ..agent import Observer
from ..result import Result
from .common import say

_OUTPUT_LINES = 6


class Narrator(Observer):
    def __init__(self) -> None:
        self._mid_line, self._tool = False, ""

    def text(self, piece: str) -> None:
        if piece:
            self._mid_line = not piece.endswith("\n")
            lines = piece.replace("\t", "    ").split("\n")
            click.echo("\n".join(map(visible, lines)), nl=False)

    def end_line(self) -> None:
        self.text("\n" * self._mid_line)

    def call(self, tool: str, command: str) -> None:
        self.end_line()
        self._tool = tool
        say(click.style(f"{'$' if tool == 'shell' else '>'} {shortened(command, 300)}", bold=True))

    def note(self, sentence: str) -> None:
        self.end_line()
        say(f"fumehood: {sentence}")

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
        for line in lines:
            say(click.style(f"  {shortened(line.expandtabs(4), 200)}", dim=True))
        say(result.summary())

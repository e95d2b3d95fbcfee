"""A task at a terminal. Below the finished rows are some that are redrawn until it ends.

Guarantees: those rows are erased, and no key is read here, while a prompt holds the terminal. A row
of a model's or a command's text fits the width, so none of it starts in the first column.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import click

from fumehood.approvals import Question, shortened
from fumehood.approvals.diff import Diff
from fumehood.runtime.agent import Observer
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, Result, count

from ..reporter import CallPrinter, Reporter, label_of, terminal_size
from ..shell_job import is_foreground_tty

if TYPE_CHECKING:
    from fumehood.runtime.agent.subagent import Agent

    from .keys import Keys
    from .markdown import MarkdownStream

_TICK_SECONDS = 0.06
_LIVE_LINES, _LIVE_BYTES = 8, 16 << 10
_DIFF_FILES, _DIFF_ROWS, _DIFF_BYTES, _MOST_CHANGES = 5, 24, 1 << 20, 1000
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_ERASE, _NO_WRAP, _WRAP = "\r\x1b[J", "\x1b[?7l", "\x1b[?7h"


class _RowPrinter(CallPrinter):
    """Also shows what each call has changed."""

    def __init__(self, reporter: "TerminalReporter", label: str = "") -> None:
        super().__init__(reporter.say_aside if label else reporter.say, label)
        self._reporter = reporter

    def within(self, agent: "Agent") -> Observer:
        return _RowPrinter(self._reporter, label_of(agent))

    def outcome_rows(self, result: Result) -> list[str]:
        reporter, rows = self._reporter, list[str]()
        if result.outcome is not Outcome.APPLIED:
            return super().outcome_rows(result)
        if 0 < len(result.changes) <= _MOST_CHANGES and result.id not in reporter.reviewed:
            with contextlib.suppress(FumehoodError), explained():  # It need have no checkpoint.
                from fumehood.runtime.api.records import Records

                with Records(reporter.workspace) as records:
                    rows = list(self._diff_rows(records.diff(result.id), result.id))
        if reporter.keys:  # The chat has /undo.
            result = replace(result, hints=tuple(h for h in result.hints if h[0] != "undo"))
        return rows + super().outcome_rows(result)

    def _diff_rows(self, diff: Diff, call: str) -> Iterator[str]:
        outline, colours = diff.outline, {"added": "green", "removed": "red", "hunk": "cyan"}
        pairs = zip(outline.rows, outline.starts, strict=False)
        files = [(row, start) for row, start in pairs if row.kind in ("file", "link")]
        shown = [pair for pair in files if outline.sizes[pair[1]] <= _DIFF_BYTES][:_DIFF_FILES]
        is_cut = len(shown) < len(files)
        for (row, _), lines in zip(shown, diff.files([start for _, start in shown]), strict=True):
            roles = [role for role, _ in lines]
            title = f"{row.change} {row.id}  +{roles.count('added')} -{roles.count('removed')}"
            yield from (f"  {piece}" for piece in self.rows(title))
            body = (
                f"  {click.style(piece, fg=colours.get(role), dim=role not in colours)}"
                for role, text in lines
                if role != "file"
                for piece in self.rows(text[:1000])
            )
            yield from islice(body, _DIFF_ROWS if len(shown) < 3 else _DIFF_ROWS // 2)
            is_cut = is_cut or next(body, None) is not None
        if is_cut:
            command = "/diff" if self._reporter.keys else "fumehood diff"
            yield click.style(f"  ({command} {call} shows all)", dim=True)


class TerminalReporter(Reporter):
    """For standard output and error that are one terminal."""

    def __init__(self, workspace: str) -> None:
        super().__init__()
        self.workspace = workspace
        self.keys: Keys | None = None
        """Set in a chat."""
        self.reviewed: set[str] = set()
        """The calls whose diff a question has shown."""
        self._calls, self._output = _RowPrinter(self), bytearray()
        self._markdown: MarkdownStream | None = None
        self._drawn, self._began = list[str](), 0.0
        self._awaited_enters: list[object] = []

    @contextlib.contextmanager
    def working(self, *, whole_output: bool = False) -> Iterator[None]:
        ended = threading.Event()

        def redraw() -> None:
            try:
                while not ended.wait(_TICK_SECONDS):
                    self._tick()
            finally:  # Here, where no KeyboardInterrupt can come between.
                with self._write_lock:
                    self._make_way()

        self._began, self._shows_all = time.monotonic(), whole_output
        thread = threading.Thread(target=redraw, daemon=True)
        try:
            thread.start()
            yield
        finally:
            ended.set()
            thread.join()
            self._output.clear()
            self.say()

    def text(self, piece: str) -> None:
        if piece and self._markdown is None:
            from .markdown import MarkdownStream

            self._markdown = MarkdownStream(sys.stdout)
        with self._write_lock:
            if self._markdown:
                self._markdown.feed(piece)

    def say(self, text: str = "") -> None:
        with self._write_lock:
            self._finish_blocks(at_end=True)
            super().say(text)

    def call(self, tool: str, command: str) -> None:
        self.say(" ")
        super().call(tool, command)

    def say_aside(self, text: str) -> None:
        """Print it above a block of the reply that is still being written."""
        with self._write_lock:
            super().say(text)

    def output(self, data: bytes) -> None:
        with self._write_lock:
            self._output += data
            if self._shows_all:
                end = self._output.rfind(b"\n") + 1
                self._print_output(len(self._output) if len(self._output) > _LIVE_BYTES else end)
            del self._output[:-_LIVE_BYTES]

    def _print_output(self, end: int) -> None:
        lines = self._output[:end].decode(errors="replace").splitlines()
        del self._output[:end]
        self.say("\n".join(f"  {row}" for line in lines for row in self._calls.rows(line)))

    def result(self, result: Result) -> None:
        with self._write_lock:
            if self._shows_all:
                self._print_output(len(self._output))
                result = replace(result, stdout=b"", stderr=b"")
            self._output.clear()
        super().result(result)

    def _await_turn(self, question: Question, check: Callable[[], object]) -> None:
        """Wait for a partial line to end, or its next `y` or `a` would answer."""
        self.reviewed.update([question.call] if question.holds_stage else ())
        self._awaited_enters.append(ticket := object())
        try:
            while self.keys:
                with self._write_lock:
                    if self._is_held or not self.keys.typed:
                        self.keys.hold_back()
                        return
                check()
                time.sleep(_TICK_SECONDS)
        finally:
            self._awaited_enters.remove(ticket)

    def _make_way(self) -> None:
        self._draw([])
        if self.keys:
            self.keys.release()

    def _emit(self, text: str, *, err: bool) -> None:
        self._draw([])
        super()._emit(text, err=err)

    def _finish_blocks(self, *, at_end: bool = False) -> None:
        if self._markdown and (
            rows := self._markdown.take_final(terminal_size().columns, at_end=at_end)
        ):
            self._write("\n".join((*rows, "")), err=False)

    def _tick(self) -> None:
        with self._write_lock, contextlib.suppress(OSError):
            if self._is_held or not is_foreground_tty(2):
                return
            if self.keys:
                self.keys.poll()
            self._finish_blocks()
            width, height = terminal_size()
            rows = self._markdown.preview(width) if self._markdown else []
            lines = self._output.decode(errors="replace").removesuffix("\n").split("\n")
            for line in lines[-_LIVE_LINES:] if self._output else ():
                latest = line.rstrip("\r").rpartition("\r")[2].expandtabs(4)
                rows = [*rows, click.style(f"  {shortened(latest, width - 2)}", dim=True)]
            self._draw([*rows, *self._status(width)][-max(height - 2, 1) :])

    def _status(self, width: int) -> list[str]:
        seconds, keys = time.monotonic() - self._began, self.keys
        parts = [f"{_SPINNER[int(seconds * 8) % len(_SPINNER)]} {seconds:.0f}s"]
        parts.append("Esc stops" if keys else "Ctrl-C stops")
        parts += [f"{count(len(keys.queued), 'message')} queued"] if keys and keys.queued else []
        rows = [click.style(" · ".join(parts), dim=True)]
        if keys and keys.typed:
            if self._awaited_enters:
                rows = [click.style("fumehood: a question waits: press Enter", bold=True)]
            end = keys.typed[8 - width :].replace("\n", "⏎")
            rows.append(f"{click.style('next>', dim=True)} {shortened(end, width)}")
        return rows

    def _draw(self, rows: list[str]) -> None:
        """The cursor stays above them, so no resize or other output makes us erase too much."""
        if rows != self._drawn:
            up = f"\x1b[{len(rows) - 1}A" if rows[1:] else ""
            shown = _NO_WRAP + "\r\n".join(rows) + f"{_WRAP}\r{up}" if rows else ""
            self._drawn = rows
            with contextlib.suppress(OSError):
                click.echo(_ERASE + shown, nl=False, err=True)

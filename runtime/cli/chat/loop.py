"""The chat's main loop: read a line, run it, and print the result."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from fumehood.approvals import State, shortened
from fumehood.credentials.password import is_password
from fumehood.runtime.agent import TaskResult
from fumehood.runtime.api.records import Records
from fumehood.runtime.conversations.catalog import Conversations
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, count, listed
from fumehood.runtime.skills.bundles import list_bundles
from fumehood.runtime.skills.catalog import list_skills
from fumehood.runtime.state.state import places

from ..display.keys import Keys
from ..display.terminal_reporter import TerminalReporter
from ..output import escape_lines, say
from ..password import WITHHELD
from ..reporter import Reporter
from .conversations import format_usage
from .slash_commands import commands, run_slash_command
from .typeahead import typed_ahead

if TYPE_CHECKING:
    from fumehood.runtime.conversations.chat import Chat

_HISTORY_SIZE = 500
_MAX_LINE_BYTES = 4 << 20


class ChatLoop:
    """Runs a chat from a terminal or a pipe. `report` gets each task's result as JSON."""

    def __init__(
        self,
        chat: "Chat",
        records: Records,
        reporter: Reporter,
        report: Callable[[object], object],
        replacing: Callable[["Chat"], "Chat"],
    ) -> None:
        """`replacing` closes a chat, and returns the new one that takes its place."""
        self._replacing, self._keys = replacing, Keys(_interrupt_once(reporter))
        if isinstance(reporter, TerminalReporter):
            reporter.workspace = chat.workspace
        self.chat, self.records, self._reporter, self._report = chat, records, reporter, report
        self.draft = ""
        """Text to prefill the next input line with."""
        self.held: str | None = None
        """The question on which the last task stopped."""
        self.code = 0
        self._terminated, self._read_error_code = False, 0

    def at_terminal(self, *, continuing: bool) -> int:
        from .line_editor import LineEditor

        editor = LineEditor(self._history, self.words, self._files, self._toolbar)
        if isinstance(self._reporter, TerminalReporter):
            self._reporter.keys = self._keys
        else:
            self._reporter.before_question = self._save_typeahead
        with self._signals(), suppress(EOFError):
            if continuing:
                self._guarded(self.go_on)
            while not self._terminated:
                self._guarded(lambda: self._read_and_run(editor.read))
        return 130 if self._terminated else self._read_error_code

    def from_pipe(self, *, continuing: bool = False) -> int:
        """A line is a message. The exit code is the last one's, as in a shell."""
        with self._signals(), suppress(EOFError):
            if continuing:
                self._guarded(self.go_on)
                return self.code
            while self.code != 130:
                self._guarded(self._read_and_run_piped)
        return self.code

    @contextmanager
    def _signals(self) -> Iterator[None]:
        """SIGINT stops the task and any thread's prompt. SIGTERM and SIGHUP end the chat."""

        def stop(number: int, _: object) -> None:
            self._reporter.interrupted = True
            if number != signal.SIGINT:
                self._terminated = True
            if number == signal.SIGHUP:  # The terminal is gone, but cleanup still prints.
                devnull = os.open(os.devnull, os.O_WRONLY)
                os.dup2(devnull, 1)
                os.dup2(devnull, 2)
            raise KeyboardInterrupt

        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, stop))
            yield

    def _guarded(self, step: Callable[[], object]) -> None:
        try:
            with explained():
                step()
        except FumehoodError as error:
            self._reporter.say(error.result.summary())
            self.code = error.result.exit_code
        except KeyboardInterrupt:
            self.code = 130

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A read error ends the chat, since a retry would fail the same way."""
        try:
            with explained():
                yield
        except FumehoodError as error:
            self._reporter.say(error.result.summary())
            self.code = self._read_error_code = error.result.exit_code
            raise EOFError from None

    def _read_and_run_piped(self) -> None:
        with self._reading():
            line = _piped_line()
        self._run_line(line)

    def _save_typeahead(self, check: Callable[[], object]) -> None:
        self.draft = "\n".join(filter(None, (self.draft, typed_ahead(check))))

    def _read_and_run(self, read: Callable[[str, Callable[[], bool]], str | None]) -> None:
        keys = self._keys
        if self._reporter.interrupted or self.held:
            keys.hold_back()
        with self._reading(), self._reporter.hold_terminal():
            self._reporter.interrupted, line = False, keys.queued.pop(0) if keys.queued else None
            if line is None:
                draft = "\n".join(filter(None, (self.draft, keys.typed)))
                self.draft = keys.typed = ""
                line = read(draft, self._is_answered)
            else:
                say(click.style("you> ", "cyan", bold=True) + escape_lines(line))
        while self._reporter.waiting:  # Prompts that waited for Enter go first.
            time.sleep(0.05)
        if line is None:
            self._reporter.note(f"question {self.held} has been answered; going on.")
            self.go_on()
        elif _is_password(line):
            self._reporter.note(WITHHELD)
        else:
            self._run_line(line)

    def _run_line(self, line: str) -> None:
        if line.startswith("!"):
            self._run_command(line[1:].strip())
        elif line.strip() and not run_slash_command(self, line):
            before = len(self.chat.turns()) if self.chat.unfinished else None
            self._run_task(lambda: self.chat.say(line))
            if self.held and before == len(self.chat.turns()):
                self._reporter.note("your message was not sent, as that question comes first.")

    def _run_command(self, command: str) -> None:
        if not command:
            raise FumehoodError(
                "there is no command after the !", fix="type one, as in !git status"
            )
        with self._reporter.working(whole_output=True):
            self._reporter.result(result := self.chat.shell(command))
        self.code = result.exit_code

    def clear(self) -> None:
        earlier = f" To go back: fumehood resume {self.chat.id}" if self.chat.turns() else ""
        self.chat, self.held = self._replacing(self.chat), None
        self._reporter.note(f"this is the new conversation {self.chat.id}.{earlier}")

    def go_on(self) -> None:
        self._run_task(self.chat.go_on)

    def _run_task(self, do: Callable[[], TaskResult]) -> None:
        self.held = None
        try:
            with self._reporter.working():
                done = do()
        except FumehoodError as error:
            self._report(error.result.to_json())
            raise
        ending, tell = done.ending, self._reporter.say
        self.code = ending.exit_code
        self.held = ending.question if ending.outcome is Outcome.HELD else None
        self._report(done.to_json())
        tell(replace(ending, denials=()).summary())  # Denials were already shown.
        tell(click.style(f"{format_usage(done.usage)}; {self._influence()}", dim=True))

    def _influence(self) -> str:
        names = self.chat.influences
        return f"influenced by {listed(names)}" if names else "no influence"

    def _is_answered(self) -> bool:
        if self.held is None:
            return False
        try:
            question = self.records.question(self.held)
        except FumehoodError:  # Continuing will report the error.
            return True
        if question.state is State.REPLACED:
            self.held = question.why
        return question.state not in (State.WAITING, State.REPLACED)

    def _toolbar(self) -> str:
        """What matters most comes first, since a narrow terminal wraps the rest."""
        parts = [self._influence(), count(self.chat.usage.tokens, "token")]
        if self._reporter.waiting:
            parts.insert(0, "a question waits: press Enter")
        elif self.held:
            parts.insert(0, f"held on {self.held}: /continue")
        elif self.chat.unfinished:
            parts.insert(0, "unfinished: /continue")
        return " | ".join([*parts, shortened(self.chat.model, 40)])

    def words(self, before: str) -> dict[str, str]:
        """The completions that can follow `before`, with their descriptions."""
        if before == "/influence":
            return {"clear": "stop their rules from binding"}
        if before == "/influence clear":
            return dict.fromkeys(self.chat.influences, "")
        if before == "/model":
            return {each.model: "" for each in self.chat.known_models}
        if before:
            return {}
        words = {name: command.about for name, command in commands().items()}
        with suppress(FumehoodError):
            named = [(b.name, b.description) for b in list_bundles() if not b.error]
            named += [
                (s.name, s.description) for s in list_skills(self.chat.workspace) if not s.error
            ]
            for name, description in named:
                words.setdefault(f"/{name}", description)
        return words

    def _files(self) -> list[str]:
        with suppress(FumehoodError):
            return self.chat.files()
        return []

    def _history(self) -> list[str]:
        """The user's earlier messages in this workspace, newest first."""
        texts: dict[str, None] = {}
        with suppress(FumehoodError), Conversations(self.chat.workspace) as conversations:
            for stored_chat in conversations.list():
                texts |= dict.fromkeys(
                    t.text for t in reversed(conversations.turns(stored_chat.id))
                )
                if len(texts) >= _HISTORY_SIZE:
                    break
        return list(texts)


def _interrupt_once(reporter: Reporter) -> Callable[[], None]:
    """Esc acts as Ctrl-C, except that a second one does not cut the cleanup short."""

    def interrupt() -> None:
        if not reporter.interrupted:
            reporter.interrupted = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    return interrupt


def _is_password(line: str) -> bool:
    """A model or a command may have imitated the prompt for it."""
    is_command = line.split(" ")[0] in commands()
    return "\n" not in line and not is_command and is_password(places(None)[0], line)


def _piped_line() -> str:
    if not sys.stdin or not (data := sys.stdin.buffer.readline(_MAX_LINE_BYTES + 1)):
        raise EOFError
    if len(data) > _MAX_LINE_BYTES:
        raise click.UsageError(f"a line may be at most {_MAX_LINE_BYTES >> 20} MiB")
    return data.decode("utf-8-sig", errors="replace").rstrip("\r\n")

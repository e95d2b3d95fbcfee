"""A person and a conversation: read a line, do it, tell how things stand."""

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
from fumehood.runtime.agent import TaskResult
from fumehood.runtime.agent.providers.provider import split_model
from fumehood.runtime.api.records import Records
from fumehood.runtime.conversations.catalog import Conversations
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.result import Outcome, count, listed
from fumehood.runtime.skills.bundles import list_bundles
from fumehood.runtime.skills.catalog import list_skills

from ..reporter import Narrator
from .conversations import spent
from .slash_commands import commands, obeyed
from .typeahead import typed_ahead

if TYPE_CHECKING:
    from fumehood.runtime.conversations.chat import Chat

_REMEMBERED = 500
_LONGEST_LINE = 4 << 20


class ChatLoop:
    def __init__(
        self, chat: "Chat", records: Records, narrator: Narrator, report: Callable[[object], object]
    ) -> None:
        """`report` gets each task's result as JSON."""
        self.chat, self.records, self._narrator, self._report = chat, records, narrator, report
        self.draft = ""
        """What the next input line starts with."""
        self.held: str | None = None
        """The question on which the last task stopped."""
        self.code = 0
        self._signal = self._broken = 0
        self._warming: threading.Thread | None = None

    def at_terminal(self, *, going_on: bool) -> int:
        from .line_editor import Keyboard

        keyboard = Keyboard(self._earlier, self.words, self._bar, self._warm_up)
        self._narrator.before_question = self._keep_typed
        with self._signals(), suppress(EOFError):
            if going_on:
                self._guarded(self.go_on)
            while not self._signal:
                self._guarded(lambda: self._take(keyboard.read))
        return 130 if self._signal else self._broken

    def from_pipe(self, *, going_on: bool = False) -> int:
        """A line is a message. The exit code is the last one's, as in a shell."""
        with self._signals(), suppress(EOFError):
            if going_on:
                self._guarded(self.go_on)
                return self.code
            while self.code != 130:
                self._guarded(self._take_piped)
        return self.code

    @contextmanager
    def _signals(self) -> Iterator[None]:
        """Ctrl-C ends what is going on, also another thread's question. The others end the chat."""

        def stop(number: int, _: object) -> None:
            self._narrator.interrupted = True
            self._signal = self._signal or number * (number != signal.SIGINT)
            if number == signal.SIGHUP:  # The task must be put away, with no terminal to tell.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, 1)
                os.dup2(nowhere, 2)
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
            self._narrator.say(error.result.summary())
            self.code = error.result.exit_code
        except KeyboardInterrupt:
            self.code = 130

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """An error here ends the chat, since it would come again at once."""
        try:
            with explained():
                yield
        except FumehoodError as error:
            self._narrator.say(error.result.summary())
            self.code = self._broken = error.result.exit_code
            raise EOFError from None

    def _take_piped(self) -> None:
        with self._reading():
            line = _piped_line()
        self._do(line)

    def _keep_typed(self, check: Callable[[], object]) -> None:
        self.draft = "\n".join(filter(None, (self.draft, typed_ahead(check))))

    def _take(self, read: Callable[[str, Callable[[], bool]], str | None]) -> None:
        draft, self.draft = self.draft, ""
        with self._reading(), self._narrator.alone():
            self._narrator.interrupted = False
            line = read(draft, self._is_due)
        while self._narrator.waiting:  # Such a question has waited for the Enter.
            time.sleep(0.05)
        if line is None:
            self._narrator.note(f"question {self.held} has been answered; going on.")
            self.go_on()
        else:
            self._do(line)

    def _warm_up(self, typed: str) -> None:
        """The SDK takes seconds to load, and so does a message to type."""
        if self._warming is None and " " in typed and typed.split(" ")[0] not in commands():
            protocol = split_model(self.chat.model)[0]
            self._warming = threading.Thread(target=_import_provider, args=(protocol,))
            self._warming.start()

    def _do(self, line: str) -> None:
        if self._warming:
            self._warming.join()
        if line.strip() and not obeyed(self, line):
            before = len(self.chat.turns()) if self.chat.unfinished else None
            self._task(lambda: self.chat.say(line))
            if self.held and before == len(self.chat.turns()):
                self._narrator.note("your message was not sent, as that question comes first.")

    def go_on(self) -> None:
        self._task(self.chat.go_on)

    def _task(self, do: Callable[[], TaskResult]) -> None:
        self.held = None
        try:
            done = do()
        except FumehoodError as error:
            self._report(error.result.to_json())
            raise
        ending, say = done.ending, self._narrator.say
        self.code = ending.exit_code
        self.held = ending.question if ending.outcome is Outcome.HELD else None
        self._report(done.to_json())
        say(replace(ending, denials=()).summary())  # Each was told when it happened.
        say(click.style(f"{spent(done.usage)}; {self._influence()}", dim=True))

    def _influence(self) -> str:
        names = self.chat.influences
        return f"influenced by {listed(names)}" if names else "no influence"

    def _is_due(self) -> bool:
        if self.held is None:
            return False
        try:
            question = self.records.question(self.held)
        except FumehoodError:  # Going on will tell what is wrong.
            return True
        if question.state is State.REPLACED:
            self.held = question.why
        return question.state not in (State.WAITING, State.REPLACED)

    def _bar(self) -> str:
        """What matters most comes first, since a narrow terminal wraps the rest."""
        parts = [self._influence(), count(self.chat.usage.tokens, "token")]
        if self._narrator.waiting:
            parts.insert(0, "a question waits: press Enter")
        elif self.held:
            parts.insert(0, f"held on {self.held}: /continue")
        elif self.chat.unfinished:
            parts.insert(0, "unfinished: /continue")
        return " | ".join([*parts, shortened(self.chat.model, 40)])

    def words(self, before: str) -> dict[str, str]:
        """What completes a line that starts so, with descriptions."""
        if before == "/influence":
            return {"clear": "stop their rules from binding"}
        if before == "/influence clear":
            return dict.fromkeys(self.chat.influences, "")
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

    def _earlier(self) -> list[str]:
        """What the person has said in this workspace, newest first."""
        texts: dict[str, None] = {}
        with suppress(FumehoodError), Conversations(self.chat.workspace) as conversations:
            for talk in conversations.list():
                texts |= dict.fromkeys(t.text for t in reversed(conversations.turns(talk.id)))
                if len(texts) >= _REMEMBERED:
                    break
        return list(texts)


def _import_provider(protocol: str) -> None:
    if protocol == "anthropic":
        from fumehood.runtime.agent.providers import anthropic  # noqa: F401
    else:
        from fumehood.runtime.agent.providers import openai  # noqa: F401


def _piped_line() -> str:
    if not sys.stdin or not (data := sys.stdin.buffer.readline(_LONGEST_LINE + 1)):
        raise EOFError
    if len(data) > _LONGEST_LINE:
        raise click.UsageError(f"a line may be at most {_LONGEST_LINE >> 20} MiB")
    return data.decode("utf-8-sig", errors="replace").rstrip("\r\n")

"""The chat's input line: history, completion and a status toolbar.

History is read from the stored conversations and has no file of its own, so removing a
conversation removes its history too.
"""

import asyncio
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import History, ThreadedHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from fumehood.approvals import shortened, visible
from fumehood.runtime.tools.files.mentions import best_matches

_POLL_SECONDS = 0.25
_MENTION = re.compile(r'(?<![\w@])@("[^"]*|[^\s"]*)\Z')
Completions = Callable[[str], Mapping[str, str]]
"""Maps a command to its completions and their descriptions; "" gives the commands and skills."""


class _StoredHistory(History):
    def __init__(self, texts: Callable[[], Iterable[str]]) -> None:
        super().__init__()
        self._texts = texts

    def load_history_strings(self) -> Iterable[str]:
        return self._texts()

    def store_string(self, string: str) -> None:
        """The conversation stores it."""


class _Completer(Completer):
    def __init__(self, words: Completions, files: Callable[[], list[str]]) -> None:
        self._words, self._files = words, files

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        mention = _MENTION.search(document.current_line_before_cursor[-300:])
        if mention and not document.text.startswith("!"):
            for path in best_matches(self._files(), mention[1].lstrip('"')):
                if path == visible(path) and '"' not in path:
                    text = f'"{path}"' if re.search(r"[\s\\]", path) else path
                    yield Completion(text, -len(mention[1]), display=path)
        elif document.text.startswith("/") and "\n" not in document.text:
            before, _space, start = document.text_before_cursor.lower().rpartition(" ")
            for word, about in self._words(before).items():
                if word.lower().startswith(start) and word == visible(word):
                    meta = shortened(" ".join(about[:300].split()), 70)
                    yield Completion(word, -len(start), display_meta=meta)


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
        buffer.delete_before_cursor()
        _new_line(event)
    else:
        buffer.validate_and_handle()


def _tab(event: KeyPressEvent) -> None:
    """The default binding loses a Tab that is pressed while the menu is loading."""
    buffer = event.current_buffer
    if buffer.complete_state and buffer.complete_state.current_completion:
        buffer.complete_next()
        return
    found = list(buffer.completer.get_completions(buffer.document, CompleteEvent()))
    if len(found) == 1:
        buffer.apply_completion(found[0])
        buffer.insert_text("" if found[0].text.endswith("/") else " ")
    elif buffer.complete_state:
        buffer.complete_next()
    else:
        buffer.start_completion(select_first=True)


class LineEditor:
    """Reads one message at a time with prompt_toolkit."""

    def __init__(
        self,
        history: Callable[[], Iterable[str]],
        words: Completions,
        files: Callable[[], list[str]],
        bar: Callable[[], str],
    ) -> None:
        self._words, self._files, self._bar, self._shown = words, files, bar, ""
        keys = KeyBindings()
        keys.add("enter", filter=has_focus(DEFAULT_BUFFER))(_enter)
        keys.add("tab", filter=has_focus(DEFAULT_BUFFER))(_tab)
        keys.add("escape", "enter", filter=has_focus(DEFAULT_BUFFER))(_new_line)
        self._line = PromptSession[str | None](
            [("bold ansicyan", "you> ")],
            prompt_continuation="     ",
            history=ThreadedHistory(_StoredHistory(history)),
            key_bindings=keys,
            bottom_toolbar=lambda: self._shown,
            reserve_space_for_menu=5,
            enable_suspend=True,
            output=create_output(sys.stderr),
        )

    def read(self, draft: str, should_stop: Callable[[], bool]) -> str | None:
        """Return None once `should_stop()` holds and nothing is typed. Raise EOFError on Ctrl-D."""
        app, self._shown = self._line.app, self._bar()

        async def watch() -> None:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if should_stop() and not app.current_buffer.text and not app.is_done:
                    app.exit(result=None)
                elif (bar := self._bar()) != self._shown:
                    self._shown = bar
                    app.invalidate()

        def start() -> None:
            app.create_background_task(watch())

        completer = ThreadedCompleter(_Completer(cache(self._words), cache(self._files)))
        return self._line.prompt(
            default=draft, completer=completer, pre_run=start, handle_sigint=False
        )

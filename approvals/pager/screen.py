"""The pager on a terminal, drawn by prompt_toolkit."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial

from prompt_toolkit import Application
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.output import create_output

from ..text import visible
from .view import View

_POLL_SECONDS = 0.2
_STATUS_ROWS = 2


class Pager:
    """Shows a view until the person leaves it, or the question no longer waits."""

    def __init__(self, view: View, title: str, is_waiting: Callable[[], bool]) -> None:
        self._view, self._title, self._is_waiting = view, title, is_waiting
        self._typed: str | None = None  # The search that is being typed.

    def run(self, terminal: int) -> None:
        rows = [
            Window(FormattedTextControl(self._body), always_hide_cursor=True),
            Window(FormattedTextControl(self._status), height=1, style="reverse bold"),
            Window(FormattedTextControl(self._keys), height=1),
        ]
        with open(terminal, closefd=False) as keyboard:
            self._app = Application[None](
                Layout(HSplit(rows)),
                key_bindings=self._bindings(),
                full_screen=True,
                input=create_input(keyboard),
                output=create_output(sys.stderr),
            )
            self._app.ttimeoutlen = 0.05
            self._app.run(self._start, set_exception_handler=False, handle_sigint=False)

    def _start(self) -> None:
        def fail(_: object, context: dict[str, object]) -> None:
            error = context.get("exception")
            if isinstance(error, BaseException) and not self._app.is_done:
                self._app.exit(exception=error)

        asyncio.get_running_loop().set_exception_handler(fail)
        self._app.create_background_task(self._watch())

    async def _watch(self) -> None:
        while self._is_waiting():
            await asyncio.sleep(_POLL_SECONDS)
        self._leave()

    def _leave(self) -> None:
        if not self._app.is_done:
            self._app.exit()

    def _body(self) -> StyleAndTextTuples:
        size = self._app.output.get_size()
        self._view.height = max(size.rows - _STATUS_ROWS, 1)
        rows = self._view.body(size.columns)
        return [*[part for row in rows for part in (("", "\n"), *row)][1:]]

    def _status(self) -> str:
        view = self._view
        return f" {view.status()}" if view.message else f" {self._title}  |  {view.status()}"

    def _keys(self) -> str:
        return self._view.keys() if self._typed is None else f"/{visible(self._typed)}"

    def _bindings(self) -> KeyBindings:
        view, bindings = self._view, KeyBindings()

        def page(step: float) -> None:
            view.scroll(round(step * max(view.height - 1, 2)))

        commands: dict[str, Callable[[], None]] = {
            "down j c-n": partial(view.scroll, 1),
            "up k c-p": partial(view.scroll, -1),
            "pagedown f c-f": partial(page, 1),
            "pageup b c-b": partial(page, -1),
            "d c-d": partial(page, 0.5),
            "u c-u": partial(page, -0.5),
            "space": lambda: view.toggle() if view.is_list else page(1),
            "enter c-j": lambda: view.switch() if view.is_list else view.scroll(1),
            "home g": partial(view.to_edge, -1),
            "end G": partial(view.to_edge, 1),
            "] right": partial(view.to_file, 1),
            "[ left": partial(view.to_file, -1),
            "tab": view.switch,
            "x": view.toggle,
            "a": partial(view.toggle, every=True),
            "/": partial(self._type, ""),
            "n": view.search,
            "N": partial(view.search, "", -1),
            "q Q c-c": self._leave,
        }
        while_typing: dict[str, Callable[[], None]] = {
            "enter c-j": self._search,
            "backspace": lambda: self._type(self._typed[:-1] if self._typed else None),
            "escape c-c": partial(self._type, None),
        }
        is_typing = Condition(lambda: self._typed is not None)
        for table, condition in ((commands, ~is_typing), (while_typing, is_typing)):
            for keys, command in table.items():
                for key in keys.split():
                    bindings.add(key, filter=condition)(partial(self._obey, command))

        @bindings.add("<any>", filter=is_typing)
        @bindings.add("<bracketed-paste>", filter=is_typing)
        def _(event: KeyPressEvent) -> None:
            self._type(f"{self._typed}{event.data if event.data.isprintable() else ''}")

        return bindings

    def _obey(self, command: Callable[[], None], _: KeyPressEvent) -> None:
        self._view.message = ""
        command()

    def _type(self, text: str | None) -> None:
        self._typed = text

    def _search(self) -> None:
        text, self._typed = self._typed, None
        self._view.search(text or "")

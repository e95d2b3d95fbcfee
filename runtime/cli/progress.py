"""Progress on the terminal: a status line for slow steps, and a bar for image pulls."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened

from .output import say

if TYPE_CHECKING:
    from rich.progress import Progress

    from fumehood.runtime.gate.confining.backends import OnPull

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.2
_ERASE = b"\r\x1b[K"


class StatusLine:
    """Shows the innermost running step, once steps have run for a second without a pause."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], str]] = []
        self._began = self._ended = 0.0
        self._is_shown = False
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @contextmanager
    def __call__(self, describe: Callable[[], str]) -> Iterator[None]:
        with self._lock:
            if not self._steps and time.monotonic() > self._ended + _REFRESH_SECONDS:
                self._began = time.monotonic()
            self._steps.append(describe)
            if self._thread is None:
                self._thread = threading.Thread(target=self._refresh, daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._steps.remove(describe)
                self._ended = time.monotonic()
                if self._is_shown and not self._steps:
                    self._write(_ERASE)
                    self._is_shown = False

    def _refresh(self) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            with self._lock:
                seconds = time.monotonic() - self._began
                if self._steps and seconds >= _QUIET_SECONDS:
                    # The command's last line may have no line end, and must not be erased.
                    start = _ERASE if self._is_shown else self._fresh_line()
                    self._write(start + f"fumehood: {self._steps[-1]()} ({seconds:.0f} s)".encode())
                    self._is_shown = True

    @staticmethod
    def _fresh_line() -> bytes:
        """A full row of spaces wraps only if the cursor is not at the start of a line."""
        try:
            return b" " * os.get_terminal_size(2).columns + _ERASE
        except OSError:
            return b""

    @staticmethod
    def _write(data: bytes) -> None:
        with suppress(OSError):
            os.write(2, data)


def pull_progress() -> "OnPull":
    """A bar on a terminal, and one line anywhere else."""
    bars: dict[str, Progress | None] = {}

    def show(image: str, done: int, total: int) -> None:
        if image not in bars:
            say(f"fumehood: pulling the image {shortened(image, 200)}")
            bars[image] = _bar() if os.isatty(2) else None
        if bar := bars[image]:
            bar.update(bar.task_ids[0], completed=done, total=total)
            if done == total:
                bar.stop()

    return show


def _bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    click.get_current_context().with_resource(bar).add_task("", total=None)
    return bar

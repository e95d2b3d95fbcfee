"""Stopping a loop from another thread, even while it waits for a silent model."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING

from fumehood.runtime.result import Outcome, Result

from .messages import Message, Reply, Tool
from .providers.provider import Admit, OnText, failure

if TYPE_CHECKING:
    from .providers.fallback import Fallback


class StopCause(StrEnum):
    """Why a loop is stopped."""

    SUSPEND = "suspend"
    """The whole task stops, or a loop above this one."""
    INTERRUPT = "interrupt"
    EXPIRE = "expire"
    CANCEL = "cancel"


_Event = str | Reply | Exception | Callable[[], None]
INTERRUPTED = Result(outcome=Outcome.INTERRUPTED, message="interrupted.")


class StopError(Exception):
    """The loop cannot continue now. It resumes later from its stored history."""

    def __init__(self, ending: Result) -> None:
        self.ending = ending


class StopToken:
    """A thread-safe request to stop. It is set once; only CANCEL can replace an earlier cause."""

    def __init__(self) -> None:
        self.cause: StopCause | None = None
        self.ending = INTERRUPTED
        self._lock, self._waiting = threading.RLock(), list[Callable[[], object]]()

    def set(self, cause: StopCause, ending: Result = INTERRUPTED) -> None:
        with self._lock:
            if self.cause is None:
                self.ending, self.cause = ending, cause
                for wake in self._waiting:
                    wake()
            elif cause is StopCause.CANCEL:
                self.cause = cause

    @contextmanager
    def on_stop(self, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake` on a stop, but only during the block. It must not block."""
        with self._lock:
            self._waiting.append(wake)
            if self.cause:
                wake()
        try:
            yield
        finally:
            with self._lock:
                self._waiting.remove(wake)

    @contextmanager
    def after(self, seconds: float | None, message: str) -> Iterator[None]:
        if seconds is None:
            yield
            return
        ending = Result(outcome=Outcome.TIMEOUT, message=message)
        timer = threading.Timer(min(seconds, 1e9), self.set, (StopCause.EXPIRE, ending))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()


class _AbandonedError(BaseException):
    """Aborts a request whose caller has stopped waiting."""


class StoppableProvider:
    """A provider whose requests are judged, and whose replies can be aborted.

    `on_text` runs on the caller's thread. So does `admit`, since it may ask at the terminal.
    """

    def __init__(
        self, provider: "Fallback", admit: Admit, stop: StopToken, silence: float | None = None
    ) -> None:
        self._provider, self._admit, self._stop, self._silence = provider, admit, stop, silence

    def close(self) -> None:
        """The wrapped provider is closed by its owner."""

    def reply(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool], on_text: OnText
    ) -> Reply:
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        verdicts: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        abandoned, stop = threading.Event(), self._stop

        def pass_on(piece: str) -> None:
            if abandoned.is_set():
                raise _AbandonedError
            events.put(piece)

        def judge(model: str, base_url: str, size: int) -> None:
            try:
                self._admit(model, base_url, size)
            except Exception as error:
                verdicts.put(error)
            else:
                verdicts.put(None)

        def admit(model: str, base_url: str, size: int) -> None:
            events.put(partial(judge, model, base_url, size))
            if refusal := verdicts.get():
                raise refusal

        def work() -> None:
            try:
                events.put(self._provider.reply(system, history, tools, pass_on, admit))
            except (AttributeError, KeyError, TypeError) as error:
                events.put(failure(f"its reply is not in the protocol's form ({error!r})"))
            except Exception as error:
                events.put(error)
            except _AbandonedError:
                pass

        threading.Thread(target=work, daemon=True).start()
        try:
            with stop.on_stop(lambda: events.put("")):
                while not isinstance(item := self._next(events), Reply | Exception):
                    if stop.cause:
                        raise StopError(stop.ending)
                    if callable(item):
                        item()
                    elif item:
                        on_text(item)
        finally:
            abandoned.set()
            verdicts.put(_AbandonedError())
        if isinstance(item, Exception):
            raise item
        return item

    def _next(self, events: queue.SimpleQueue[_Event]) -> _Event:
        try:
            return events.get(timeout=self._silence)
        except queue.Empty:
            message = f"its model was silent for {self._silence:g} s."
            self._stop.set(StopCause.EXPIRE, Result(outcome=Outcome.TIMEOUT, message=message))
            return ""

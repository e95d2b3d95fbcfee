"""Stopping a loop from another thread, even while it waits for a silent model."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum

from fumehood.runtime.result import Outcome, Result

from .messages import Message, Reply, Tool
from .providers.provider import OnText, Provider, failure


class StopCause(StrEnum):
    """Why a loop is stopped."""

    SUSPEND = "suspend"
    """The whole task stops, or a loop above this one."""
    INTERRUPT = "interrupt"
    EXPIRE = "expire"
    CANCEL = "cancel"


_Event = str | Reply | Exception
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
    """Wraps a provider so that a reply can be aborted. `on_text` runs on the caller's thread."""

    def __init__(self, provider: Provider, stop: StopToken, silence: float | None = None) -> None:
        self._provider, self._stop, self._silence = provider, stop, silence

    def close(self) -> None:
        """The wrapped provider is closed by its owner."""

    def reply(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool], on_text: OnText
    ) -> Reply:
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        abandoned, stop = threading.Event(), self._stop

        def pass_on(piece: str) -> None:
            if abandoned.is_set():
                raise _AbandonedError
            events.put(piece)

        def work() -> None:
            try:
                events.put(self._provider.reply(system, history, tools, pass_on))
            except (AttributeError, KeyError, TypeError) as error:
                events.put(failure(f"its reply is not in the protocol's form ({error!r})"))
            except Exception as error:
                events.put(error)
            except _AbandonedError:
                pass

        threading.Thread(target=work, daemon=True).start()
        try:
            with stop.on_stop(lambda: events.put("")):
                while isinstance(item := self._next(events), str):
                    if stop.cause:
                        raise StopError(stop.ending)
                    if item:
                        on_text(item)
        finally:
            abandoned.set()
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

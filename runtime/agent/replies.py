"""Getting one reply in a way that can be given up at any moment, even if the server is silent."""

import queue
import threading
from collections.abc import Callable, Sequence

from fumehood.runtime.result import Outcome, Result

from .halt import Cause, Halt
from .messages import Message, Reply, Tool
from .progress import StopError
from .providers.provider import Provider, failure


class _AbandonedError(BaseException):
    """Ends the request that nobody waits for any more."""


class Haltable:
    """A provider. Its text comes on the caller's thread."""

    def __init__(self, provider: Provider, halt: Halt, silence: float | None = None) -> None:
        self._provider, self._halt, self._silence = provider, halt, silence

    def close(self) -> None:
        """The provider is not this one's own."""

    def reply(
        self,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: Callable[[str], object],
    ) -> Reply:
        news: queue.SimpleQueue[str | Reply | Exception] = queue.SimpleQueue()
        abandoned, halt = threading.Event(), self._halt

        def pass_on(piece: str) -> None:
            if abandoned.is_set():
                raise _AbandonedError
            news.put(piece)

        def work() -> None:
            try:
                news.put(self._provider.reply(system, history, tools, pass_on))
            except (AttributeError, KeyError, TypeError) as error:
                news.put(failure(f"its reply is not in the protocol's form ({error!r})"))
            except Exception as error:
                news.put(error)
            except _AbandonedError:
                pass

        threading.Thread(target=work, daemon=True).start()
        try:
            with halt.calling(lambda: news.put("")):
                while isinstance(item := self._next(news), str):
                    if halt.cause:
                        raise StopError(halt.ending)
                    if item:
                        on_text(item)
        finally:
            abandoned.set()
        if isinstance(item, Exception):
            raise item
        return item

    def _next(self, news: "queue.SimpleQueue[str | Reply | Exception]") -> str | Reply | Exception:
        try:
            return news.get(timeout=self._silence)
        except queue.Empty:
            message = f"its model was silent for {self._silence:g} s."
            self._halt.set(Cause.EXPIRE, Result(outcome=Outcome.TIMEOUT, message=message))
            return ""

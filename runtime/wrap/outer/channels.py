"""Serving the outer sandbox's channel commands with ordinary functions, each on a thread."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING

from fumehood.runtime.agent.stop import StopCause, StopToken
from fumehood.runtime.errors import FumehoodError, explained

if TYPE_CHECKING:
    from fumehood.sandbox.egress.channel import Channel

_ALIVE_SECONDS = 0.1
_FAILED = 125


class Invocation:
    """One run of a channel command. All that it holds is the program's word."""

    def __init__(self, channel: "Channel") -> None:
        self._channel, self._loop = channel, asyncio.get_running_loop()
        self.cwd, *self.arguments = channel.arguments or ("/",)
        self.stop = StopToken()
        """Set once the command has been killed, as on Esc, or the program has ended."""

    def _wait(self, work: Callable[[], "asyncio.Future[bytes] | asyncio.Task[None]"]) -> object:
        done: Future[object] = Future()

        def start() -> None:
            work().add_done_callback(
                lambda task: done.set_result(
                    None if task.cancelled() or task.exception() else task.result() or b""
                )
            )

        with contextlib.suppress(RuntimeError, CancelledError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(start)
            while not self.stop.cause:
                with contextlib.suppress(TimeoutError):
                    return done.result(_ALIVE_SECONDS)
        return None

    def write(self, data: bytes, fd: int = 1) -> None:
        """It waits for the program to take it. Once that has gone, output is dropped."""
        self._wait(lambda: self._loop.create_task(self._channel.write(data, fd)))

    def error(self, data: bytes) -> None:
        self.write(data, 2)

    def receive(self) -> bytes:
        """The next part of stdin. Empty at its end."""
        data = self._wait(lambda: asyncio.ensure_future(self._channel.stdin.receive()))
        return data if isinstance(data, bytes) else b""

    def read(self, limit: int) -> bytes:
        data = bytearray()
        while piece := self.receive():
            data += piece
            if len(data) > limit:
                raise FumehoodError(f"the input is over {limit >> 10:,} KiB")
        return bytes(data)

    def lines(self, limit: int) -> Iterator[bytes]:
        pending = bytearray()
        while piece := self.receive():
            first, *rest = piece.split(b"\n")
            pending += first
            if len(pending) > limit:
                raise FumehoodError(f"a line of input is over {limit >> 10:,} KiB")
            for part in rest:
                yield bytes(pending)
                pending = bytearray(part)


Handler = Callable[[Invocation], int]


class Channels:
    """Keeps count of the threads, so that no call outlasts the run."""

    def __init__(self) -> None:
        self._running: dict[threading.Thread, Invocation] = {}

    def close(self) -> None:
        running = dict(self._running)
        for invocation in running.values():
            invocation.stop.set(StopCause.CANCEL)
        for thread in running:
            thread.join()

    async def serve(self, handler: Handler, channel: "Channel") -> int:
        invocation, status = Invocation(channel), Future[int]()
        thread = threading.Thread(
            target=self._work, args=(handler, invocation, status), daemon=True
        )
        self._running[thread] = invocation
        thread.start()
        ended = asyncio.wrap_future(status)
        try:
            # The end of stdin looks like a hang-up, so only a write can tell them apart.
            while not (await asyncio.wait([ended], timeout=_ALIVE_SECONDS))[0]:
                await channel.write(b"")
            return ended.result()
        finally:
            invocation.stop.set(StopCause.CANCEL)

    def _work(self, handler: Handler, invocation: Invocation, status: Future[int]) -> None:
        code = _FAILED
        try:
            with explained():
                code = handler(invocation)
        except FumehoodError as error:
            invocation.error(f"{error.result.summary()}\n".encode(errors="replace"))
            code = error.result.exit_code
        except Exception as error:  # A traceback would land on the program's screen.
            logging.getLogger("fumehood").debug("a channel failed", exc_info=True)
            invocation.error(f"fumehood: this failed ({type(error).__name__}).\n".encode())
        finally:
            status.set_result(code)
            del self._running[threading.current_thread()]

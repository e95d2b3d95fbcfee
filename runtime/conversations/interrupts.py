"""Ending a call as a terminal would: the command gets the signal, and can tidy up."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.gate.hooks import CallHooks
from fumehood.runtime.result import Result
from fumehood.sandbox import Signals, Streams

_POLL_SECONDS = 0.05


def call_until(gate: Gate, request: Request, is_stopped: Callable[[], bool]) -> Result:
    """Once `is_stopped`, the call does not start, run on, wait for an answer, or apply.

    A live command still applies what it has written. An open question stays in the queue.
    """
    gives_up = gate.asker.gives_up
    gate = gate.with_asker(gate.asker.until(lambda: is_stopped() or gives_up()))
    gate = gate.with_hooks(_Stopper(is_stopped, live=request.live), *gate.hooks)
    with _interruptible(request.streams, is_stopped) as streams:
        return gate.call(replace(request, streams=streams))


class _Stopper(CallHooks):
    """Covers the times at which there is no command to get a signal."""

    def __init__(self, is_stopped: Callable[[], bool], *, live: bool) -> None:
        self._is_stopped, self._live = is_stopped, live

    def before_run(self, *_: object) -> None:
        if self._is_stopped():
            raise KeyboardInterrupt

    def before_apply(self, *_: object) -> None:
        if not self._live:
            self.before_run()


@contextlib.contextmanager
def _interruptible(streams: Streams, is_stopped: Callable[[], bool]) -> Iterator[Streams]:
    """By Ctrl-C if this is the main thread, and by `is_stopped`."""
    signals, ended = streams.signals or Signals(), threading.Event()

    @contextlib.contextmanager
    def during() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.during())
            is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if is_default and threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGINT, lambda number, _: signals.send(number))
                stack.callback(signal.signal, signal.SIGINT, earlier)
            yield

    def await_stop() -> None:
        while not ended.wait(_POLL_SECONDS):
            if is_stopped():
                signals.send(signal.SIGTERM)
                return

    thread = threading.Thread(target=await_stop, daemon=True)
    thread.start()
    try:
        yield replace(streams, signals=signals, during=during)
    finally:
        ended.set()
        thread.join()
        if not streams.signals:
            signals.close()

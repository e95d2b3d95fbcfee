"""Ending a call as a terminal would: the command gets the signal, and can tidy up."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace

from fumehood.sandbox import Signals, Streams

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def interruptible(streams: Streams, stop: threading.Event | None) -> Iterator[Streams]:
    """By Ctrl-C if this is the main thread, and by setting `stop`."""
    signals, ended = Signals(), threading.Event()

    @contextlib.contextmanager
    def during() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if is_default and threading.current_thread() is threading.main_thread():
                earlier = signal.signal(signal.SIGINT, lambda number, _: signals.send(number))
                stack.callback(signal.signal, signal.SIGINT, earlier)
            yield

    def await_stop() -> None:
        while stop and not ended.wait(_POLL_SECONDS):
            if stop.is_set():
                signals.send(signal.SIGTERM)
                return

    thread = threading.Thread(target=await_stop, daemon=True)
    thread.start()
    try:
        yield replace(streams, signals=signals, during=during)
    finally:
        ended.set()
        thread.join()
        signals.close()

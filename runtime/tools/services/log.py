"""What a service has written and nobody has read yet."""

import threading

from fumehood.credentials import Redactor, Stream
from fumehood.runtime.host.output import Output

KEPT_BYTES = 24_000


class Log:
    """Of a flood it keeps the start and the end, which is where the causes are."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor, self._stream = redactor, Stream(redactor)
        self._unread, self._lock = Output(kept=KEPT_BYTES), threading.Lock()
        self.has_more = threading.Event()

    def write(self, data: bytes) -> None:
        self._keep(self._stream.feed(data))

    def end(self) -> None:
        self._keep(self._stream.flush())

    def _keep(self, data: bytes) -> None:
        if data:
            with self._lock:
                self._unread(data)
                self.has_more.set()

    def read(self) -> bytes:
        with self._lock:
            unread, self._unread = self._unread, Output(kept=KEPT_BYTES)
            self.has_more.clear()
        return self._redactor.redact(bytes(unread))  # It may have learnt a value since.

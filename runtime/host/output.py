"""Keeping a bounded part of a stream."""

from collections.abc import Callable

KEPT_BYTES = 1 << 20


class Output:
    """Keeps the start and the end of what passes, and hands all of it on."""

    def __init__(
        self, onward: Callable[[bytes], object] | None = None, kept: int = KEPT_BYTES
    ) -> None:
        self._onward, self._half = onward, kept // 2
        self._head, self._tail, self._total = bytearray(), bytearray(), 0

    def __call__(self, data: bytes) -> None:
        self._total += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -self._half]
        if self._onward:
            self._onward(data)

    def __bytes__(self) -> bytes:
        cut = self._total - len(self._head) - len(self._tail)
        gap = f"\n[... {cut:,} bytes left out ...]\n".encode() if cut else b""
        return bytes(self._head + gap + self._tail)


def clipped(data: bytes, kept: int) -> bytes:
    output = Output(kept=kept)
    output(data)
    return bytes(output)

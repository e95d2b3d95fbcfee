"""Results that are worked out once, of which only the latest are kept."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_KEPT = 256


class Memo:
    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __call__(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            value: T = self._values.pop(key) if key in self._values else make()
            self._values[key] = value
            if len(self._values) > _KEPT:
                del self._values[next(iter(self._values))]
            return value

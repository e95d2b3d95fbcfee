"""Finding the few patterns that may match a text, however many there are.

A pattern has *literals*: pieces that every text it matches must hold. It is filed under the rarest
few letters of those, wherever they stand, so that neither a shared prefix nor a leading wildcard
puts many patterns in one place.

Guarantees: `candidates` leaves out no value whose literals are all there.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Generic, TypeVar

T = TypeVar("T")

_KEY_LENGTH = 5
_FEW = 12
_MAX_LEVELS = 6


class LiteralIndex(Generic[T]):
    """A tree of buckets, keyed by substrings of the literals."""

    def __init__(self, rows: Sequence[tuple[Sequence[str], T]], used: tuple[str, ...] = ()) -> None:
        """`used` has the keys that led here, which tell these rows apart no further."""
        self._rows, self._used = rows, used

    @cached_property
    def _buckets(self) -> "tuple[dict[str, LiteralIndex[T]], list[int]]":
        keys = [_keys(literals).difference(self._used) for literals, _ in self._rows]
        counts = Counter(key for own in keys for key in own)
        filed = defaultdict(list)
        for own, row in zip(keys, self._rows, strict=True):
            filed[min(own, key=lambda k: (counts[k], -len(k), k), default="")].append(row)
        buckets = {key: LiteralIndex(rows, (*self._used, key)) for key, rows in filed.items()}
        return buckets, sorted({len(key) for key in buckets if key})

    def candidates(self, text: str) -> Iterator[T]:
        if len(self._rows) <= _FEW or len(self._used) == _MAX_LEVELS or "" in self._used:
            for literals, value in self._rows:
                if all(map(text.__contains__, literals)):
                    yield value
            return
        buckets, lengths = self._buckets
        pieces = [text[at : at + n] for n in lengths for at in range(len(text) - n + 1)]
        for key in sorted(buckets.keys() & {"", *pieces}):
            yield from buckets[key].candidates(text)


def _keys(literals: Sequence[str]) -> set[str]:
    return {
        literal[at : at + _KEY_LENGTH]
        for literal in literals
        if literal
        for at in range(max(len(literal) - _KEY_LENGTH, 0) + 1)
    }

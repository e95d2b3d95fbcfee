"""Recognising a skill's text in what a model is sent, also with numbered lines."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
_WORD = re.compile(r"[^\W\d_]{1,12}")  # A script with no spaces is cut into such pieces.
_RUN = 8
"""Words in one fingerprint. Any two of a skill's count as its text."""
_SHORTEST = 3


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _runs(words: list[str], length: int) -> Iterator[int]:
    return map(hash, zip(*(words[start:] for start in range(length)), strict=False))


class TextIndex(Generic[K]):
    """It keeps one number for every eight words."""

    def __init__(self) -> None:
        self._owners: dict[int, dict[int, set[K]]] = {}  # By length, then by fingerprint.
        self._needed: dict[K, int] = {}

    def add(self, key: K, body: str, listed: str) -> None:
        """`listed` is what every request has of it anyway."""
        words = _words(body)
        if (length := min(len(words), _RUN)) < _SHORTEST:
            return
        runs = set(list(_runs(words, length))[::length]) - set(_runs(_words(listed), length))
        self._needed[key] = min(len(runs), 2)
        for run in runs:
            self._owners.setdefault(length, {}).setdefault(run, set()).add(key)

    def find(self, text: str) -> list[K]:
        words, counts = _words(text) if self._owners else [], Counter[K]()
        for length, owners in self._owners.items():
            for run in owners.keys() & _runs(words, length):
                counts.update(owners[run])
        return [key for key, count in counts.items() if count >= self._needed[key]]

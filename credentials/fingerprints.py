"""Finding a secret's value in data without knowing it.

For each form of a value, a fingerprint has its first characters (the anchor), its length and a
keyed hash. A search looks for the anchors, and hashes only what follows one.

Whoever has a fingerprint can test guesses as fast as a search runs, whatever the hash. So only that
of a value which `is_random` may lie on a disk as it is.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from hashlib import blake2b
from typing import NamedTuple

from .binding import MARKER, marker_of, prefix_of

_ANCHOR = 5  # Characters after any well-known prefix. `_Pairs` needs five bytes.
_SHORTEST_WORD = 8
_RANDOM_LENGTH, _RANDOM_SWITCHES, _RANDOM_DISTINCT = 24, 8, 10
_LARGE, _FEW = 8192, 5  # Beyond both, one pass for all anchors is quicker than one for each.
_SEVEN_BITS = bytes(range(128)) * 2
_SPACED = re.compile(rb"[^\0-\x1f]*")
_UNSPACED = re.compile(rb"[^\0-\x20]*")


class Form(NamedTuple):
    """One encoding of a value."""

    anchor: bytes
    length: int
    digest: bytes


class Fingerprint(NamedTuple):
    """All that is kept of one value."""

    name: str
    key: bytes
    forms: tuple[Form, ...]
    has_space: bool
    is_random: bool


def fingerprint(name: str, value: str, key: bytes) -> Fingerprint:
    """A short word or number gets no forms: it is in much ordinary text, and easily guessed."""
    from .forms import encodings

    is_word = len(value) < _SHORTEST_WORD and (value.isalpha() or value.isdigit())
    head = value[: len(prefix_of(value)) + _ANCHOR]
    pairs = zip(encodings(head), encodings(value), strict=True)
    forms = {Form(anchor, len(form), _digest(form, key)) for anchor, form in pairs}
    kept = () if is_word or len(value) < _ANCHOR else tuple(sorted(forms))
    return Fingerprint(name, key, kept, " " in value, is_random(value))


def is_random(value: str) -> bool:
    """Whether all of it looks generated. In doubt it does not: a URL may have a weak password.

    Generated text often goes from a letter to a digit or back, or from lower to upper case. Words,
    also several with a year or capitals, seldom do.
    """
    rest = value.removeprefix(prefix_of(value))
    switches = re.findall(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])", rest)
    return (
        re.fullmatch(r"[A-Za-z0-9_+/.=~-]+", rest) is not None
        and len(rest) >= _RANDOM_LENGTH
        and len(switches) >= _RANDOM_SWITCHES
        and len(set(rest)) >= _RANDOM_DISTINCT
    )


def _digest(data: bytes, key: bytes) -> bytes:
    return blake2b(data, key=key, digest_size=16).digest()


class Matcher:
    """Searches for the values of several fingerprints at once."""

    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self.fingerprints = tuple(fingerprints)
        self._by_anchor: dict[bytes, list[tuple[Form, Fingerprint]]] = {}
        for whole in self.fingerprints:
            for form in whole.forms:
                self._by_anchor.setdefault(form.anchor, []).append((form, whole))
        self._bytes = set(b"".join(self._by_anchor))
        self._starts = {a[:n] for a in self._by_anchor for n in range(1, len(a))}
        self._longest_anchor = max(map(len, self._by_anchor), default=0)
        self.longest = max((f.length for p in self.fingerprints for f in p.forms), default=0)

    def __bool__(self) -> bool:
        return bool(self._by_anchor)

    @property
    def names(self) -> set[str]:
        """The secrets that it can find."""
        return {whole.name for whole in self.fingerprints if whole.forms}

    @cached_property
    def of_random(self) -> "Matcher":
        """For the values that cannot be guessed."""
        return Matcher(whole for whole in self.fingerprints if whole.is_random)

    def find(self, data: bytes) -> list[tuple[int, int, str]]:
        """The start, end and secret's name of each match, in order, and the longer first."""
        anchors: Collection[bytes] = self._by_anchor
        if len(data) >= _LARGE:
            present = set(filter(data.__contains__, self._bytes))  # A byte is found very quickly.
            anchors = list(filter(present.issuperset, anchors))
            anchors = anchors if len(anchors) <= _FEW else self._pairs.anchors_in(data)
        found = [
            (at, at + form.length, whole.name)
            for anchor in anchors
            if anchor in data
            for at in _positions(anchor, data)
            for form, whole in self._by_anchor[anchor]
            if _digest(data[at : at + form.length], whole.key) == form.digest
        ]
        return sorted(found, key=lambda match: (match[0], -match[1]))

    def redact(self, data: bytes, *, same_length: bool = False) -> bytes:
        if not (found := self.find(data)):
            return data
        # Text may pass here twice, and a value may be a part of a marker.
        markers = () if same_length else MARKER.finditer(data)  # A host can write one itself.
        in_marker = {at for marker in markers for at in range(*marker.span())}
        pieces, done = [], 0
        for start, end, name in found:
            if end > done and not (start in in_marker and end - 1 in in_marker):
                stars = b"*" * (end - max(start, done))
                pieces += [data[done:start], stars if same_length else marker_of(name)]
                done = end
        return b"".join([*pieces, data[done:]])

    def open_end(self, data: bytes) -> int:
        """The length of the longest end of `data` that may be the start of a value."""
        tail = data[-self.longest :].rpartition(b"\n")[2]
        lengths = range(1, min(len(tail), self._longest_anchor) + 1)
        held = max((n for n in lengths if tail[-n:] in self._starts), default=0)
        for anchor in filter(tail.__contains__, self._by_anchor):
            for at in _positions(anchor, tail):
                for form, whole in self._by_anchor[anchor]:
                    rest = _SPACED if whole.has_space else _UNSPACED
                    if at + form.length > len(tail) and rest.fullmatch(tail, at):
                        held = max(held, len(tail) - at)
        return held

    @cached_property
    def _pairs(self) -> "_Pairs":
        return _Pairs(self._by_anchor)


class _Pairs:
    """Tells in one pass which anchors may be in some data, however many there are.

    Read as UTF-16, two bytes are one character, and a character class tests for many pairs at once.
    Five bytes contain two whole characters, wherever they stand.
    """

    def __init__(self, anchors: Iterable[bytes]) -> None:
        self._anchors: dict[tuple[str, str], list[bytes]] = {}
        for anchor in anchors:
            for four in (anchor[-5:-1], anchor[-4:]):
                text = _paired(four)
                self._anchors.setdefault((text[0], text[1]), []).append(anchor)
        firsts, seconds = (re.escape("".join(side)) for side in zip(*self._anchors, strict=True))
        self._search = re.compile(f"([{firsts}])(?=([{seconds}]))").findall

    def anchors_in(self, data: bytes) -> set[bytes]:
        pairs = set(self._search(_paired(data)))
        return {anchor for pair in pairs for anchor in self._anchors.get(pair, ())}


def _paired(data: bytes) -> str:
    """Without the eighth bit, no pair is a surrogate."""
    plain = data if data.isascii() else data.translate(_SEVEN_BITS)
    return plain[: len(plain) // 2 * 2].decode("utf-16-le")


def _positions(anchor: bytes, data: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(anchor, at + 1)) >= 0:
        yield at

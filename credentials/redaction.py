"""Removing secret values from data: those that were fetched, and those with a fingerprint."""

import threading
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from .binding import marker_of

if TYPE_CHECKING:
    from .fingerprints import Fingerprint, Matcher

EAGER = 3
"""How much of what may be a value's start is passed on where someone waits for it."""
_NOTED, _SHORT = 256, 256


def tokens_of(name: str) -> str:
    """The owner of what all of a secret's hosts may be sent, although its value may not."""
    return f"{name} tokens"


class Redactor:
    """Replaces secret values by markers. It may learn more while streams use it."""

    def __init__(self, stored: "Callable[[], Matcher | None]" = lambda: None) -> None:
        self.stored = stored
        """Gives what finds the stored secrets' values without their being fetched, if any are."""
        self.values: dict[str, str] = {}
        """Those that were fetched."""
        self.forms: tuple[tuple[bytes, bytes], ...] = ()
        """Each form of those with its marker, longest first."""
        self._watched: Matcher | None = None
        self._by_owner: dict[str, frozenset[bytes]] = {}
        self._clean: tuple[object, Matcher | None, set[str]] = (), None, set()
        """Texts in which these forms and this matcher have found nothing."""
        self._lock = threading.Lock()

    def watch(self, fingerprint: "Fingerprint") -> None:
        """Let it count as a fetched value, for one that a command gave to an earlier process."""
        from .fingerprints import Matcher

        with self._lock:
            known = self._watched.fingerprints if self._watched is not None else ()
            self._watched = Matcher({*known, fingerprint})

    def also(self, owner: str, *more: bytes) -> "Redactor":
        """A copy for one response, which takes those out too."""
        made = Redactor(self.stored)
        forms = sorted(
            (*self.forms, *((form, b"*") for form in more)), key=lambda pair: -len(pair[0])
        )
        made.forms, made._watched = tuple(forms), self._watched
        made._by_owner = {**self._by_owner, owner: frozenset(more).union(self._of([owner]))}
        return made

    def matcher(self, *, same_length: bool) -> "Matcher | None":
        return self._watched if same_length else self.stored()

    def learn(self, name: str, value: str, owner: str | None = None) -> None:
        """`owner` is what a `Stream` knows the value by, if not `name`."""
        from .forms import forms_of  # Slow to import, and most calls have no secret.

        with self._lock:
            if self.values.get(name) != value:
                self.values[name] = value
                forms, owner = forms_of(value), name if owner is None else owner
                self._by_owner = {
                    **self._by_owner,
                    owner: frozenset(forms).union(self._of([owner])),
                }
                known = dict(self.forms) | dict.fromkeys(forms, marker_of(name))
                self.forms = tuple(sorted(known.items(), key=lambda pair: -len(pair[0])))

    def redact(self, data: bytes, *, same_length: bool = False) -> bytes:
        """With `same_length`, stars take the marker's place, so that lengths and frames hold.

        That is for what a sandbox receives, so only fetched values count. Otherwise a command
        could have its guesses echoed, and see which one is some other secret.
        """
        return self._redact(data, self.matcher(same_length=same_length), same_length)

    def _redact(self, data: bytes, matcher: "Matcher | None", same_length: bool) -> bytes:
        if not (matcher or self.forms):
            return data
        from . import wrapped

        if flat := wrapped.joined(data):
            found = {flat[a:b]: marker_of(n) for a, b, n in matcher.find(flat)} if matcher else {}
            found |= {form: marker for form, marker in self.forms if form in flat}
            for form in sorted(found, key=len, reverse=True):
                data = wrapped.replace(data, form, None if same_length else found[form])
        if matcher:
            data = matcher.redact(data, same_length=same_length)
        for form, marker in self.forms:
            if form in data:
                data = data.replace(form, b"*" * len(form) if same_length else marker)
        return data

    def text(self, text: str) -> str:
        matcher = self.stored()
        return self._text(text, matcher) if self.forms or matcher else text

    def _text(self, text: str, matcher: "Matcher | None") -> str:
        """The audit log repeats a few short texts for each request, so clean ones are noted."""
        forms, searched_by, clean = self._clean
        if forms is not self.forms or searched_by is not matcher or len(clean) >= _NOTED:
            self._clean = self.forms, matcher, (clean := set())
        if text in clean:
            return text
        data = text.encode(errors="surrogatepass")
        if (redacted := self._redact(data, matcher, False)) == data and len(data) <= _SHORT:
            clean.add(text)
        return redacted.decode(errors="surrogatepass")

    def json(self, value: Any) -> Any:
        """The same for each string in nested lists, tuples and dictionaries."""
        matcher = self.stored()
        return self._nested(value, matcher) if self.forms or matcher else value

    def _nested(self, value: Any, matcher: "Matcher | None") -> Any:
        if isinstance(value, str):
            return self._text(value, matcher)
        if isinstance(value, dict):
            return {key: self._nested(part, matcher) for key, part in value.items()}
        if isinstance(value, list | tuple):
            parts = [self._nested(part, matcher) for part in value]
            return parts if isinstance(value, list) else tuple(parts)
        return value

    def open_end(
        self, data: bytes, *, same_length: bool = False, owners: Collection[str] | None = None
    ) -> int:
        """The length of the longest end of `data` that may be the start of a value of `owners`."""
        from . import wrapped

        matcher = self.matcher(same_length=same_length)
        longest = max(matcher.longest if matcher else 0, len(self.forms[0][0]) if self.forms else 0)
        forms = [form for form, _ in self.forms] if owners is None else self._of(owners)
        if matcher and owners is not None:
            matcher = type(matcher)(each for each in matcher.fingerprints if each.name in owners)
        unbroken = partial(_unbroken_end, forms, matcher)
        return max(unbroken(data), wrapped.open_end(data, longest, unbroken))

    def _of(self, owners: Iterable[str]) -> list[bytes]:
        return [form for owner in owners for form in self._by_owner.get(owner, ())]


class Stream:
    """Redacts across the borders of chunks, holding back only what may be a value's start.

    Where someone waits for each byte, as at a terminal, up to `eager` bytes of such a start are
    passed on at once. If the value then follows, its rest is still taken out.

    What is held back confirms a guess at a value's start, and so gives it away character by
    character. So where both ends may be hostile, `owners` names the values that the sender knows
    anyway. The start of any other is passed on at once.
    """

    def __init__(
        self,
        redactor: Redactor,
        *,
        same_length: bool = False,
        eager: int = 0,
        owners: Collection[str] | None = None,
    ) -> None:
        self._owners = owners
        self._redactor, self._same_length, self._eager = redactor, same_length, eager
        self._tail = b""  # What may be the start of a value, after a part of its line.
        self._held = 0  # The length of that start.
        self._sent = 0  # How much of the tail has been passed on.
        self.has_redacted = False

    def feed(self, data: bytes) -> bytes:
        redactor = self._redactor
        if not (self._tail or redactor.forms or redactor.matcher(same_length=self._same_length)):
            return data
        from .wrapped import line_end

        data, sent = self._tail + data if self._tail else data, self._sent
        clean = self._redactor.redact(data, same_length=self._same_length)
        self.has_redacted |= clean != data
        if not self._same_length:
            while clean[:sent] != data[:sent]:  # A marker begins within what was passed on.
                sent -= 1
        held = self._redactor.open_end(clean, same_length=self._same_length)
        start = len(clean) - held
        if held and self._owners is not None:
            own = redactor.open_end(clean, same_length=self._same_length, owners=self._owners)
            held = min(held, own)
        end = max(len(clean) - (0 if held <= self._eager else held), sent)
        start -= len(line_end(clean, start))
        self._tail, self._held, self._sent = bytes(clean[start:]), held, end - start
        return clean if (sent, end) == (0, len(clean)) else clean[sent:end]

    def whole(self, data: bytes) -> bytes:
        """For what has no part before or after it."""
        return self._redactor.redact(data, same_length=self._same_length)

    def release(self) -> bytes:
        """After a pause: pass on a held start, if it is short. Its reader may be waiting for it."""
        if self._held > EAGER:
            return b""
        rest, self._sent = self._tail[self._sent :], len(self._tail)
        return rest

    def flush(self) -> bytes:
        rest, self._tail, self._sent = self._tail[self._sent :], b"", 0
        return rest


def _unbroken_end(forms: Iterable[bytes], matcher: "Matcher | None", data: bytes) -> int:
    fetched = max((_overlap(data, form) for form in forms), default=0)
    return max(fetched, matcher.open_end(data) if matcher else 0)


def _overlap(data: bytes, form: bytes) -> int:
    """The length of the longest end of `data` that is a start of `form`."""
    at = data.find(form[:1], max(len(data) - len(form) + 1, 0))
    while at >= 0 and not form.startswith(data[at:]):
        at = data.find(form[:1], at + 1)
    return 0 if at < 0 else len(data) - at

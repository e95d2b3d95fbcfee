"""Removing secret values from data, in the encodings that servers echo them in."""

import base64
import json
import re
import threading
from urllib.parse import quote, quote_plus

MARKER = re.compile(rb"\[fumehood:redacted:(\w+)\]")
_SHORTEST_FORM = 4


def _encodings(value: str) -> set[bytes]:
    import html  # Slow to import, and most calls have no secret.

    raw = value.encode()
    urls = {quote(value), quote(value, safe=""), quote_plus(value)}
    urls |= {re.sub("%..", lambda found: found[0].lower(), url) for url in urls}
    escaped = json.dumps(value)[1:-1]
    forms = {raw, *(text.encode() for text in (*urls, escaped, escaped.replace("/", "\\/")))}
    forms.add(html.escape(value).encode())
    # Each of .NET, Gson and Go spells some characters of a JSON string by number.
    for characters, digits in (("+&<>'`", "04X"), ("=&<>'", "04x"), ("&<>", "04x")):
        numbered = {ord(c): f"\\u{ord(c):{digits}}" for c in characters}
        forms.add(escaped.translate(numbered).encode())
    for offset in range(3):
        # The characters that depend on the value alone, wherever in a longer text it stands.
        start, end = (offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6
        core = base64.b64encode(bytes(offset) + raw)[start:end]
        urlsafe = core.translate(bytes.maketrans(b"+/", b"-_"))
        forms |= {core, urlsafe, quote(core, safe="").encode()}
    return {form for form in forms if len(form) >= _SHORTEST_FORM}


class Redactor:
    """Replaces known secret values by markers. It may learn more while streams use it."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.forms: tuple[tuple[bytes, bytes], ...] = ()
        """Each form with its marker, longest first."""
        self._lock = threading.Lock()

    def learn(self, name: str, value: str) -> None:
        with self._lock:
            if self.values.get(name) != value:
                self.values[name], marker = value, f"[fumehood:redacted:{name}]".encode()
                known = dict(self.forms) | dict.fromkeys(_encodings(value), marker)
                self.forms = tuple(sorted(known.items(), key=lambda pair: -len(pair[0])))

    def redact(self, data: bytes, *, same_length: bool = False) -> bytes:
        """With `same_length`, stars take the marker's place, so that lengths and frames hold."""
        for form, marker in self.forms:
            if form in data:
                data = data.replace(form, b"*" * len(form) if same_length else marker)
        return data

    def text(self, text: str) -> str:
        if not self.forms:
            return text
        return self.redact(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")


class Stream:
    """Redacts across the borders of chunks, holding back only what may be a value's start.

    Where someone waits for each byte, as at a terminal, up to `eager` bytes of such a start are
    passed on at once. If the value then follows, its rest is still taken out.
    """

    def __init__(self, redactor: Redactor, *, same_length: bool = False, eager: int = 0) -> None:
        self._redactor, self._same_length, self._eager = redactor, same_length, eager
        self._tail = b""  # What may be the start of a value.
        self._sent = 0  # How much of that has been passed on.

    def feed(self, data: bytes) -> bytes:
        if not self._redactor.forms:
            return data
        data, sent = self._tail + data if self._tail else data, self._sent
        clean = self._redactor.redact(data, same_length=self._same_length)
        if not self._same_length:
            while clean[:sent] != data[:sent]:  # A marker begins within what was passed on.
                sent -= 1
        held = max(_overlap(clean, form) for form, _ in self._redactor.forms)
        start = len(clean) - held
        end = max(len(clean) if held <= self._eager else start, sent)
        self._tail, self._sent = bytes(clean[start:]), end - start
        return clean if (sent, end) == (0, len(clean)) else clean[sent:end]

    def flush(self) -> bytes:
        rest, self._tail, self._sent = self._tail[self._sent :], b"", 0
        return rest


def _overlap(data: bytes, form: bytes) -> int:
    """The length of the longest end of `data` that is a start of `form`."""
    at = data.find(form[:1], max(len(data) - len(form) + 1, 0))
    while at >= 0 and not form.startswith(data[at:]):
        at = data.find(form[:1], at + 1)
    return 0 if at < 0 else len(data) - at

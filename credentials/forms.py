"""The forms in which a value is looked for: as it is, and as servers and shells spell it."""

import base64
import html
import json
import re
from urllib.parse import quote, quote_plus

_SHORTEST_FORM = 4


def forms_of(value: str) -> set[bytes]:
    return {form for form in encodings(value) if len(form) >= _SHORTEST_FORM}


def encodings(value: str) -> list[bytes]:
    """Always in one order. Each starts with the same encoding of any start of the value."""
    urls = [quote(value), quote(value, safe=""), quote_plus(value)]
    urls += [re.sub("%..", lambda found: found[0].lower(), url) for url in urls]
    escaped = json.dumps(value)[1:-1]
    texts = [value, *urls, escaped, escaped.replace("/", "\\/"), html.escape(value)]
    quoted = value.replace("'", "'\"'\"'")  # As in the text of a call.
    texts += [quoted, json.dumps(quoted)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]]
    # Each of .NET, Gson and Go spells some characters of a JSON string by number.
    for characters, digits in (("+&<>'`", "04X"), ("=&<>'", "04x"), ("&<>", "04x")):
        texts.append(escaped.translate({ord(c): f"\\u{ord(c):{digits}}" for c in characters}))
    forms, raw = [text.encode() for text in texts], value.encode()
    for offset in range(3):
        # The characters that depend on the value alone, wherever in a longer text it stands.
        start, end = (offset * 8 + 5) // 6, (offset + len(raw)) * 8 // 6
        core = base64.b64encode(bytes(offset) + raw)[start:end]
        urlsafe = core.translate(bytes.maketrans(b"+/", b"-_"))
        forms += [core, urlsafe, quote(core, safe="").encode()]
    return forms

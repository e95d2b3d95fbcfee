"""The skills that a skill requires: `requires-skills` in its metadata."""

import re
from collections.abc import Mapping
from typing import Any

from fumehood.runtime.errors import FumehoodError

_KEY = "requires-skills"
NAME = re.compile(r"\w[\w.-]{0,63}")
"""Those that can be installed: each is also the name of a folder."""


def requirements_of(name: str, metadata: Mapping[str, Any]) -> dict[str, str]:
    """Each name, with the URL that follows it as in `NAME=URL`, or with nothing."""
    value = metadata.get(_KEY) or []
    texts = value if isinstance(value, list) else [value]
    found = {}
    for word in (word for text in texts for word in str(text).replace(",", " ").split()):
        other, _, url = word.partition("=")
        if not NAME.fullmatch(other) or (url and not url.startswith("https://")):
            message = f"{name}: `{_KEY}` has {word[:100]!r}, and not NAME or NAME=https://URL"
            raise FumehoodError(message)
        found[other.lower()] = url
    found.pop(name, None)
    return found

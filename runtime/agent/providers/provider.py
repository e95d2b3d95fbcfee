"""What the loop needs of a model. The key stays in this process."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import field
from typing import Any, Protocol
from urllib.parse import urlsplit

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

from ..messages import Message, Reply, Tool
from .profile import Endpoint

KeyFor = Callable[[str, str | None], str]
"""Takes a key's name and the base URL that it would go to."""
OnText = Callable[[str], object]
Admit = Callable[[str, str, int], None]
"""Takes a request's model, base URL and size, and raises if it may not be sent."""
_ORIGINS = {"openai": "https://api.openai.com", "anthropic": "https://api.anthropic.com"}


class ContextFullError(FumehoodError):
    """The model has refused the conversation as too long."""


class Provider(Protocol):
    """A model that replies to a history."""

    def reply(
        self, system: str, history: Sequence[Message], tools: Sequence[Tool], on_text: OnText
    ) -> Reply:
        """Thread-safe. `on_text` gets each chunk, and "" often while a retry is awaited.

        An exception that it raises aborts the reply, and propagates unchanged.
        """

    def close(self) -> None: ...


@frozen
class Address:
    """An endpoint that has been checked, with its key."""

    protocol: str
    name: str
    base_url: str
    key: str = field(repr=False)
    has_usual_key: bool = True
    """Only then does it get the headers that the environment gives the provider's SDK."""

    @property
    def model(self) -> str:
        return f"{self.protocol}:{self.name}"


def split_model(model: str) -> tuple[str, str]:
    protocol, _, name = (part.strip() for part in model.partition(":"))
    if protocol.lower() not in _ORIGINS or not name:
        message = "name a model as openai:NAME or anthropic:NAME"
        raise FumehoodError(message, fix="pass --model, set FUMEHOOD_MODEL, or write a profile")
    return protocol.lower(), name


def checked_url(base_url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(base_url)
        # IDNA has two versions, so the policy and the SDK could read another name differently.
        is_named = parts.hostname and parts.netloc.rpartition("@")[2].isascii()
        if parts.scheme in ("http", "https") and is_named and parts.port != 0:
            return base_url
    raise FumehoodError(f"the base URL {base_url!r} is not like http://HOST:PORT/v1, in ASCII")


def address_of(endpoint: Endpoint, key_for: KeyFor) -> Address:
    protocol, name = split_model(endpoint.model or os.environ.get("FUMEHOOD_MODEL", ""))
    base_url = checked_url(endpoint.base_url) if endpoint.base_url else None
    usual = f"{protocol.upper()}_API_KEY"
    key_name = usual if endpoint.key is None else endpoint.key
    toward = base_url if key_name == usual else base_url or _ORIGINS[protocol]
    key = key_for(key_name, toward) if key_name else ""
    if not key and (endpoint.key or not base_url):
        store = f"fumehood secret set {key_name}"
        if endpoint.key:
            fix = f"set it, or `{store} --host {urlsplit(toward or _ORIGINS[protocol]).netloc}`"
        else:
            fix = f"set it, or `{store}`; or give a --base-url"
        raise FumehoodError(f"{key_name} is not set", fix=fix)
    if not (key.isascii() and key.isprintable()):
        raise FumehoodError(f"{key_name} holds characters that no key has")
    url = base_url or f"{_ORIGINS[protocol]}/v1"  # With none, an SDK would ask the environment.
    return Address(protocol, name, url, key or "none", key_name == usual)


def failure(cause: object) -> FumehoodError:
    return FumehoodError(f"the model did not answer: {cause}", Outcome.FAILED)


def parsed_arguments(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # It is sent back later.
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

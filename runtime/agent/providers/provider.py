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

from ..messages import Message, Reply, Tool, Usage
from .profile import Endpoint

KeyFor = Callable[[str, str | None], str]
"""Takes a key's name and the base URL that it would go to."""
OnText = Callable[[str], object]
Admit = Callable[[str, str, int], None]
"""Takes a request's model, base URL and size, and raises if it may not be sent."""
VENDORS = {"openai": "OPENAI", "responses": "OPENAI", "anthropic": "ANTHROPIC"}
"""For each provider, how the names of its environment variables begin."""
_ORIGINS = {"OPENAI": "https://api.openai.com", "ANTHROPIC": "https://api.anthropic.com"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ContextFullError(FumehoodError):
    """The model has refused the conversation as too long."""


class DeclinedError(FumehoodError):
    """The model, or its provider's filter, has refused to reply. No call of that reply is run."""

    def __init__(self, model: str, reason: object, usage: Usage) -> None:
        fix = "reword the task; in a chat, /rewind first"
        super().__init__(f"{model} refused to answer: {reason}", Outcome.FAILED, fix)
        self.usage = usage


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
    has_usual_key: bool
    """Only then does it get the headers that the environment has for the provider."""
    settings: Endpoint = field(repr=False)

    @property
    def api(self) -> str:
        """OpenAI's newest models have tools only in Responses. Other servers may lack that."""
        if self.protocol == "openai":
            return "chat" if self.settings.base_url else "responses"
        return "messages" if self.protocol == "anthropic" else self.protocol

    @property
    def model(self) -> str:
        return f"{self.protocol}:{self.name}"


def split_model(model: str) -> tuple[str, str]:
    protocol, _, name = (part.strip() for part in model.partition(":"))
    if protocol.lower() not in VENDORS or not name:
        message = "name a model as openai:NAME, anthropic:NAME or responses:NAME"
        raise FumehoodError(message, fix="pass --model, set FUMEHOOD_MODEL, or write a profile")
    return protocol.lower(), name


def checked_effort(effort: str) -> str:
    if effort.strip().lower() not in _EFFORTS:
        raise FumehoodError(f"the effort {effort!r} is not one of {', '.join(_EFFORTS)}")
    return effort.strip().lower()


def checked_url(base_url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(base_url)
        # IDNA has two versions, so the policy and the client could read another name differently.
        is_named = parts.hostname and parts.netloc.rpartition("@")[2].isascii()
        if parts.scheme in ("http", "https") and is_named and parts.port != 0:
            return base_url
    raise FumehoodError(f"the base URL {base_url!r} is not like http://HOST:PORT/v1, in ASCII")


def address_of(endpoint: Endpoint, key_for: KeyFor) -> Address:
    protocol, name = split_model(endpoint.model or os.environ.get("FUMEHOOD_MODEL", ""))
    base_url = checked_url(endpoint.base_url) if endpoint.base_url else None
    usual, origin = f"{VENDORS[protocol]}_API_KEY", _ORIGINS[VENDORS[protocol]]
    key_name = usual if endpoint.key is None else endpoint.key
    toward = base_url if key_name == usual else base_url or origin
    key = key_for(key_name, toward) if key_name else ""
    if not key and (endpoint.key or not base_url):
        store = f"fumehood secret set {key_name}"
        if endpoint.key:
            fix = f"set it, or `{store} --host {urlsplit(toward or origin).netloc}`"
        else:
            fix = f"set it, or `{store}`; or give a --base-url"
        raise FumehoodError(f"{key_name} is not set", fix=fix)
    if not (key.isascii() and key.isprintable()):
        raise FumehoodError(f"{key_name} holds characters that no key has")
    url = base_url or f"{origin}/v1"
    return Address(protocol, name, url, key or "none", key_name == usual, endpoint)


def failure(cause: object) -> FumehoodError:
    return FumehoodError(f"the model did not answer: {cause}", Outcome.FAILED)


def parsed_arguments(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # It is sent back later.
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

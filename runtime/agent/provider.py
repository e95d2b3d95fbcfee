"""What the loop needs of a model. The key stays in this process."""

import json
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from urllib.parse import urlsplit

from ..errors import FumehoodError
from ..result import Outcome
from .messages import Message, Reply, Tool

RETRIES = 4
MAX_REPLY_CHARACTERS = 8_000_000
_KEYS = {"openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}


class ContextFullError(FumehoodError):
    """The model has refused the conversation as too long."""


class Provider(Protocol):
    def reply(
        self,
        system: str,
        history: Sequence[Message],
        tools: Sequence[Tool],
        on_text: Callable[[str], object],
    ) -> Reply: ...

    def close(self) -> None: ...


def connect(
    model: str | None, base_url: str | None, key_for: Callable[[str, str | None], str]
) -> Provider:
    """`model` is PROVIDER:NAME. `key_for` takes the key's name and the base URL."""
    provider, _, name = (model or os.environ.get("FUMEHOOD_MODEL", "")).partition(":")
    provider = provider.strip().lower()
    if provider not in _KEYS or not name.strip():
        message = "name a model as openai:NAME or anthropic:NAME"
        raise FumehoodError(message, fix="pass --model, or set FUMEHOOD_MODEL")
    base_url = base_url or os.environ.get(f"{provider.upper()}_BASE_URL") or None
    if base_url and not _is_url(base_url):
        raise FumehoodError(f"the base URL {base_url!r} is not like http://HOST:PORT/v1")
    key = key_for(_KEYS[provider], base_url)
    if not key and not base_url:
        raise FumehoodError(
            f"{_KEYS[provider]} is not set",
            fix=f"set it, or `fumehood secret set {_KEYS[provider]}`; or give a --base-url",
        )
    if not (key.isascii() and key.isprintable()):
        raise FumehoodError(f"{_KEYS[provider]} holds characters that no key has")
    if provider == "openai":
        from .openai_provider import OpenAIProvider

        return OpenAIProvider(name.strip(), key or "none", base_url)
    from .anthropic_provider import AnthropicProvider

    return AnthropicProvider(name.strip(), key or "none", base_url)


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def failure(cause: object, key: str = "") -> FumehoodError:
    """Some servers repeat the key in their complaint."""
    text = str(cause).replace(key, "[key]") if len(key) > 4 else str(cause)
    return FumehoodError(f"the model did not answer: {text}", Outcome.FAILED)


def parsed_arguments(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # It must go back as well.
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None

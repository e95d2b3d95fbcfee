"""What a server's complaint means: try again, compact, give up, or the model has refused."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..messages import Usage

_CONTEXT_FULL = re.compile(
    r"context_length_exceeded|maximum context length|exceeds the context window"  # OpenAI, vLLM
    r"|longer than the maximum model length|context length is only"  # vLLM
    r"|prompt is too long|exceed context limit|request_too_large"  # Anthropic
    r"|exceed_context_size|exceeds the available context size|context size has been exceeded"
    r"|input token count.{0,40} exceeds the maximum"  # Gemini. The line above is llama.cpp's.
    r"|(greater|longer) than the context length|exceeds the context length"  # LM Studio, Ollama
    r"|when context the overflows|context length of only"  # LM Studio
    r"|maximum prompt length|reduce the length of the messages|input is too long",  # xAI, others
    re.IGNORECASE,
)
_STATED_WINDOW = re.compile(
    r"(?:maximum (?:context|prompt|model) length (?:is|of)|context length (?:is|of) only"
    r"|available context size|tokens allowed|n_ctx|tokens >)\W{1,3}(\d{4,9})\b"
)
_REFUSED = re.compile(r"content_filter|invalid_prompt|policy_violation|\b(bio|cyber)_policy")
_NO_CREDIT = re.compile(r"insufficient_quota|usage_limit_reached|spend_limit")
_LASTING = re.compile(r"invalid_|authentication_error|permission_error|not_found|billing_error")


class AttemptError(Exception):
    """One attempt has failed. `wait` is the server's Retry-After."""

    def __init__(
        self,
        cause: str,
        *,
        retry: bool = False,
        wait: float | None = None,
        too_long: bool = False,
        refused: Usage | None = None,
    ) -> None:
        super().__init__(cause)
        self.retry, self.wait, self.too_long = retry and not refused, wait, too_long
        self.refused = refused
        """If the model or its filter declined: what that cost."""
        self.window: int | None = None
        """The context window, if the server has stated it."""
        self.complaint = ""
        """All that the server said, if it may accept another form of the request."""


def error_in(event: Mapping[str, Any]) -> object:
    """What a stream's event reports as an error, if anything."""
    if event.get("type") == "error" or event.get("object") == "error":
        return event.get("error") or event
    choice = (event.get("choices") or [{}])[0]
    return event.get("error") or choice.get("error") or (event.get("response") or {}).get("error")


def classified(status: int, body: object, headers: Mapping[str, str]) -> AttemptError:
    """`status` is 200 for an error within a stream."""
    whole = (body if isinstance(body, str) else json.dumps(body, ensure_ascii=False))[:20_000]
    code = body.get("code") if isinstance(body, dict) else None
    if status == 200 and isinstance(code, int) and 400 <= code < 600:
        status = code
    text = _message(body) or whole
    if 300 <= status < 400:
        place = headers.get("location", "").partition("?")[0]
        text = f"it redirects to {place}, and no redirect is followed; correct the base URL"
    passing = status in (408, 409, 429) or status >= 500
    passing |= status == 200 and not _LASTING.search(whole)
    error = AttemptError(
        text if status == 200 else f"status {status}: {text}".removesuffix(": "),
        retry=passing and not _NO_CREDIT.search(whole) and headers.get("x-should-retry") != "false",
        wait=_wait(headers, whole),
        too_long=status == 413 or (status != 429 and bool(_CONTEXT_FULL.search(whole))),
        refused=Usage() if status in (200, 400, 403) and _REFUSED.search(whole) else None,
    )
    if error.too_long and (stated := _STATED_WINDOW.search(whole)):
        error.window = int(stated[1])
    if not error.refused and status in (200, 400, 404, 422, 500, 501):
        error.complaint = whole
    return error


def _message(body: object) -> str:
    """Gemini wraps its error in a list, and OpenRouter has the provider's own in `metadata`."""
    for _ in range(4):
        if isinstance(body, list) and body:
            body = body[0]
        elif isinstance(body, dict) and isinstance(message := body.get("message"), str):
            metadata = body.get("metadata")
            raw = metadata.get("raw") if isinstance(metadata, dict) else None
            return f"{message}: {raw}" if raw else message
        elif isinstance(body, dict):
            body = body.get("error") or body.get("detail")
    return body if isinstance(body, str) else ""


def _wait(headers: Mapping[str, str], whole: str) -> float | None:
    number = r"[0-9]{1,12}(\.[0-9]+)?"
    if re.fullmatch(number, milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    if re.fullmatch(number, after := headers.get("retry-after", "")):
        return float(after)
    if delay := re.search(rf'"retryDelay": "({number})s"', whole):  # Gemini
        return float(delay[1])
    from email.utils import parsedate_to_datetime

    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return None

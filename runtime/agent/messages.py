"""Messages in a provider-neutral format, and the text in which a model gets a tool's result."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from fumehood.frozen import frozen
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import Image, Outcome, Result

RESULT_BYTES = 30_000
MAX_IMAGES, MAX_IMAGES_BYTES = 20, 12_000_000
"""For one message, and for one request: there, older images give way to a note."""


@frozen
class Tool:
    """A tool's definition, as the model is sent it."""

    name: str
    description: str
    schema: Mapping[str, Any]


@frozen
class ToolCall:
    """A model's request to use a tool. `arguments` is its raw text, and may be invalid JSON."""

    id: str
    name: str
    arguments: str


@frozen
class Usage:
    """What replies have cost. Where a server reports no tokens, they are estimated."""

    input_tokens: int = 0
    """Includes the cached tokens."""
    output_tokens: int = 0
    cached_tokens: int = 0
    turns: int = 0
    cost: float = 0
    """In US dollars, of the replies whose price is known."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@frozen
class Reply:
    """One message from the model."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    cut_off: bool = False
    """The model ran out of tokens."""
    reasoning: tuple[Mapping[str, Any], ...] = ()
    """What its model wants to see again, unchanged and in order, in the protocol's own form."""
    usage: Usage = Usage()
    model: str = ""
    """PROVIDER:NAME."""
    seal: str = ""
    """With `reasoning`: a hash of the reply, and of all that was sent before it."""


@frozen
class ToolResult:
    """The answer to one tool call."""

    call_id: str
    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()


@frozen
class UserMessage:
    """A user's message with images. One without any is a plain string."""

    text: str
    images: tuple[Image, ...]


Message = str | UserMessage | Reply | tuple[ToolResult, ...]
"""From the person, from the model, or the results of the model's last calls."""


def user_message(text: str, images: Sequence[Image] = ()) -> str | UserMessage:
    return UserMessage(text, tuple(images)) if images else text


def user_text(message: Message) -> str | None:
    """None if the message is not from the user."""
    if isinstance(message, UserMessage):
        return message.text
    return message if isinstance(message, str) else None


def images_in(message: Message) -> tuple[Image, ...]:
    if isinstance(message, tuple):
        return tuple(image for result in message for image in result.images)
    return message.images if isinstance(message, UserMessage) else ()


def format_result(result: Result, room: int = RESULT_BYTES) -> str:
    for_model = replace(result, hints=()) if result.outcome is Outcome.APPLIED else result
    share = max(room // 2, room - min(len(result.stdout), len(result.stderr)))
    parts = [clipped(out, share).decode(errors="replace") for out in (result.stdout, result.stderr)]
    parts += [f"[exit status {result.status}]" if result.status else "", for_model.summary()]
    empty = "[image]" if result.images else "[no output]"
    return valid_utf8("\n".join(part for part in parts if part) or empty)


def valid_utf8(text: str) -> str:
    """Replace lone surrogates: file names need not be UTF-8, but a request must."""
    return text.encode(errors="replace").decode()

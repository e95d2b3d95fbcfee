"""Where one server departs from its protocol. It is learnt from the server's complaints."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.runtime.result import Image

from ..messages import Message, Reply, images_in
from .errors import AttemptError
from .provider import Address

_USUAL_OUTPUT = 32_000
"""For the one protocol that demands a limit, if neither the profile nor the server gives one."""
_LEAST_OUTPUT = 2000
_OUTPUT_FIELD = r"max_(output_|completion_)?tokens"
_STATED_OUTPUT = r"(?:\d > |at most |less than or equal to\W+|\[1, )(\d{3,7})\b"
_BAD_REASONING = (
    r"signature|encrypted.content|`(redacted_)?thinking`|\brs_\w"
    r"|reasoning(_content|_details)?\b.{0,60}(support|permit|allow)"
    r"|(unknown|unrecognized|unsupported|extra).{0,60}(reasoning|extra_content)"
)
_UNKNOWN = r"(unknown|unrecognized|unsupported|unexpected|_forbidden|not (support|permit|allow))"
_NO_STORE_FIELD = rf"{_UNKNOWN}[^.]{{0,40}}\bstore\b|\bstore\b[^.]{{0,40}}{_UNKNOWN}"
_BAD_SCHEMA = r"schema|function_?declarations|\.parameters|grammar"
_BAD_IMAGE = r"image|multimodal|\bvision|function_call_output|Output of tool call"


@frozen
class Quirks:
    """How requests to one model are shaped."""

    max_output: int | None = None
    unknown_fields: frozenset[str] = frozenset()
    simple_schemas: bool = False
    needs_signature: bool = False
    """Gemini: each reply's first call must have a thought signature."""
    needs_reasoning: bool = False
    """DeepSeek: each reply must come back with reasoning, whatever has changed before it."""
    rejected_reasoning: frozenset[str] = frozenset()
    """The `seal` of each reply whose reasoning is no longer sent."""
    rejected_images: frozenset[Image] = frozenset()

    @classmethod
    def expected(cls, address: Address) -> "Quirks":
        """What is known beforehand saves a failed request."""
        name, usual = address.name.lower(), _USUAL_OUTPUT if address.api == "messages" else None
        return cls(
            address.settings.max_output or usual,
            simple_schemas="gemini" in name or "grok" in name,
            needs_signature="gemini" in name,
            needs_reasoning="deepseek" in name and address.api == "chat",
        )

    def after(
        self, error: AttemptError, extras: Collection[str], history: Sequence[Message]
    ) -> "Quirks":
        """The first change that answers the complaint. It is `self` if there is none."""

        def says(pattern: str) -> bool:
            return bool(re.search(pattern, error.complaint, re.IGNORECASE))

        changes = []
        if self.max_output and says(_OUTPUT_FIELD):
            if says(r"use .max_completion_tokens"):
                changes.append(replace(self, unknown_fields=self.unknown_fields | {"max_tokens"}))
            changes.append(replace(self, max_output=_lower(self.max_output, error)))
        if not error.too_long:
            is_missing = says(r"missing a .?thought_signature")
            is_wanted = says(r"must be passed back to the API|missing .?reasoning_content")
            signed, reasoned = self.needs_signature or is_missing, self.needs_reasoning or is_wanted
            changes.append(replace(self, needs_signature=signed, needs_reasoning=reasoned))
            unknown = {name for name in extras if not error.retry and says(rf"\b{name}\b(?! a)")}
            if not says(_NO_STORE_FIELD):  # Without that field, a server keeps the conversation.
                unknown.discard("store")
            if unknown:
                changes.append(replace(self, unknown_fields=self.unknown_fields | unknown))
            if says(_BAD_REASONING) and not (is_missing or is_wanted or says("effort")):
                seals = {m.seal for m in history if isinstance(m, Reply) and m.reasoning}
                rejected = self.rejected_reasoning | seals
                changes.append(replace(self, rejected_reasoning=rejected, needs_reasoning=False))
            if says(_BAD_IMAGE):
                images = {image for message in history for image in images_in(message)}
                changes.append(replace(self, rejected_images=self.rejected_images | images))
            if says(_BAD_SCHEMA):
                changes.append(replace(self, simple_schemas=True))
        return next((change for change in changes if change != self), self)


def _lower(limit: int, error: AttemptError) -> int:
    """With a context that is nearly full, compacting is better than a tiny reply."""
    if error.too_long:
        return limit // 2 if limit // 2 >= 2 * _LEAST_OUTPUT else limit
    stated = re.search(_STATED_OUTPUT, error.complaint)
    if stated and 0 < int(stated[1]) < limit:
        return int(stated[1])
    return limit // 2 if limit // 2 >= _LEAST_OUTPUT else limit

"""What a second approver is shown beyond a rule's target. They cannot see the requester's screen.

Guarantees: an item's target and a call's content are part of a question's fingerprint, so a yes
is good for nothing else; and no secret's value or placeholder is shown.
"""

import hashlib
import os
import re
import select
from collections.abc import Callable, Mapping
from dataclasses import replace

from fumehood.approvals import Item
from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.sandbox import Outbound, host_and_port

MAX_INPUT = 1 << 20
LIVE_INPUT = b"(It reads standard input as it runs. That cannot be shown, and a yes covers it.)"
HEADERS = "The headers, which a yes does not fix:"
_INPUT_SECONDS = 2
_MAX_HEADERS = 30
_CREDENTIAL = re.compile(r"(?i)auth|cookie|token|key|secret|passw|session|signature")


@frozen
class ExactRequest:
    """A request on its way through the proxy, as text that is the same in each call."""

    outbound: Outbound
    placeholders: Mapping[str, str]
    """By the secret's name."""
    redact: Callable[[str], str]

    def narrowed(self, item: Item) -> Item:
        """If the item needs another approver: the same, for this request alone."""
        if not item.other_approver:
            return item
        secret = f"{item.target.partition('@')[0]} in " if item.action == "secret" else ""
        return replace(item, target=secret + self._request())

    def remarks(self, command: str) -> list[str]:
        """With the request and the command in full, since a heading and a summary shorten them."""
        out = self.outbound
        lines = [self._request(), "The command:", *_indented(command)]
        if out.body:
            lines += ["The body:", *_indented(self._text(out.body))]
        if headers := [self._header(*header) for header in out.headers]:
            more = [f"  and {len(headers) - _MAX_HEADERS} more"] if headers[_MAX_HEADERS:] else []
            lines += [HEADERS, *headers[:_MAX_HEADERS], *more]
        return lines

    def _request(self) -> str:
        out = self.outbound
        place = host_and_port(out.host, out.port, (443,))
        if git := out.git:
            updates = (" ".join(update) for update in git.updates)
            return self.redact(
                " ".join([git.kind, f"{place}/{git.path.lstrip('/')}", *updates, *git.options])
            )
        if out.method is None:
            return f"{place}, with all that is sent on the connection"
        request = f"{out.method} {place}{self._text(out.target)}"
        if out.body is None:
            return f"{request} with any body, since this one is too long to show or is streamed"
        digest = hashlib.sha256(ascii(self._text(out.body)).encode()).hexdigest()[:32]
        return f"{request} with the body {digest}" if out.body else request

    def _header(self, raw_name: bytes, raw_value: bytes) -> str:
        name, value = self._text(raw_name), self._text(raw_value)
        if _CREDENTIAL.search(name) and not re.fullmatch(r"(\w{1,10} )?\$\{\w+\}", value):
            value = "(not shown)"
        return f"  {name[:100]}: {value[:300]}"

    def _text(self, raw: bytes) -> str:
        text = raw.decode(errors="surrogateescape")
        for name, placeholder in self.placeholders.items():
            text = text.replace(placeholder, f"${{{name}}}")
        return self.redact(text)


def _indented(text: str) -> list[str]:
    return [f"  {line}" for line in text.split("\n")]


def whole_input(fd: int) -> bytes | None:
    """A command's standard input, read to its end. None for a terminal or a silent pipe."""
    data = b""
    while not os.isatty(fd) and len(data) <= MAX_INPUT:
        if not select.select([fd], [], [], _INPUT_SECONDS)[0]:
            break
        if not (chunk := os.read(fd, MAX_INPUT)):
            return data
        data += chunk
    if data:
        limits = f"is over {MAX_INPUT >> 20} MiB, or paused for {_INPUT_SECONDS} s"
        message = f"a second approver has to see this command's input, which {limits}"
        raise FumehoodError(message, Outcome.REFUSED, "save it to a file first")
    return None

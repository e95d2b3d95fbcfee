"""Reading the start of a push: its pkt-lines, and then the commits in its pack.

Guarantees: the commands and options are accepted only in the one form that git writes, so a server
finds the same ones; and only a pack, or nothing, may follow them. See gitprotocol-pack(5).
"""

import re
from dataclasses import replace

from .held_input import HeldInput, malformed
from .pack import read_commits
from .request import GitRequest, RefUpdate

MAX_LINES = 10_000
_MAX_PACKET = 65520
_ID = rb"(?:[0-9a-f]{64}|[0-9a-f]{40})"
_COMMAND = re.compile(rb"(%s) (%s) ([^\0\n]{1,1024})(?:\0([ -~]*))?\n?" % (_ID, _ID))
_SHALLOW = re.compile(rb"shallow %s\n?" % _ID)
_BAD_REF = re.compile(r"[ ~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$")  # git-check-ref-format(1)


async def read_push(source: HeldInput, listing: GitRequest) -> GitRequest:
    """The push that follows `listing`; or that again, if the client has nothing to push."""
    updates: list[RefUpdate] = []
    capabilities = b""
    for line in await _section(source):
        if line.startswith(b"push-cert"):
            raise malformed("it is signed; push with --no-signed")
        if not updates and _SHALLOW.fullmatch(line):
            continue
        found = _COMMAND.fullmatch(line)
        if not found or len(found[1]) != len(found[2]) or (updates and found[4] is not None):
            raise malformed("a line of it is no command")
        capabilities += found[4] or b""
        if not (ref := _text(found[3])).startswith("refs/") or _BAD_REF.search(ref):
            raise malformed("it names an invalid ref")
        updates.append(RefUpdate(found[1].decode(), found[2].decode(), ref))
    lines = await _section(source) if b"push-options" in capabilities else []
    options = tuple(_text(line.removesuffix(b"\n")) for line in lines)
    push = replace(listing, kind="push", updates=tuple(updates), options=options)
    if not has_pack(push):
        if source.unread:
            raise malformed("more follows its last command")
        return push if updates else listing
    if await source.take(4) != b"PACK":
        raise malformed("no pack follows its commands")
    hash_name = "sha1" if len(updates[0].new) == 40 else "sha256"
    return replace(push, commits=await read_commits(source, hash_name))


def has_pack(push: GitRequest) -> bool:
    return not all(update.deletes for update in push.updates)


async def _section(source: HeldInput) -> list[bytes]:
    """The pkt-lines up to a flush."""
    lines: list[bytes] = []
    while (head := await source.take(4)) != b"0000":
        if not re.fullmatch(rb"[0-9a-f]{4}", head) or not 4 < int(head, 16) <= _MAX_PACKET:
            raise malformed("it is not in git's pkt-line format")
        if len(lines) == MAX_LINES:
            raise malformed(f"it has over {MAX_LINES:,} refs or options; push fewer at a time")
        lines.append(await source.take(int(head, 16) - 4))
    return lines


def _text(raw: bytes) -> str:
    if not (text := raw.decode(errors="surrogateescape")).isprintable():
        raise malformed("a ref or an option is not printable UTF-8")
    return text

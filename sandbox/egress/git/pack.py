"""The commits and tags at the start of a pack, where git puts them. See gitformat-pack(5).

Guarantees: each id is computed from the content, so none can pass for another. What cannot be read
within the limits is left out, and a question then says that its list is incomplete.
"""

import contextlib
import hashlib
import re
import zlib

from ..contract import RefusedError
from .held_input import HeldInput
from .request import Commit

MAX_COMMITS = 500
_MAX_OBJECT = 1 << 16
_KINDS = {1: b"commit", 4: b"tag"}
_LINKS = {b"commit": rb"tree \w+\n((?:parent [0-9a-f]+\n)*)", b"tag": rb"(object [0-9a-f]+\n)"}
_BY_OFFSET, _BY_ID = 6, 7


async def read_commits(source: HeldInput, hash_name: str) -> tuple[Commit, ...]:
    """`source` is just past the pack's signature."""
    commits = []
    bases: dict[int | bytes, tuple[bytes, bytes]] = {}  # By offset, and by id.
    start = source.position - 4
    with contextlib.suppress(RefusedError, LookupError, ValueError, zlib.error):
        for _ in range(min(int.from_bytes((await source.take(8))[4:]), MAX_COMMITS)):
            offset = source.position - start
            number = (await _number(source))[0] >> 4 & 7
            if number == _BY_OFFSET:
                distance = -1
                for byte in await _number(source):
                    distance = (distance + 1) << 7 | byte & 127
                kind, base = bases[offset - distance]
            elif number == _BY_ID:
                kind, base = bases[await source.take(hashlib.new(hash_name).digest_size)]
            else:
                kind, base = _KINDS[number], None
            content = await _inflated(source)
            content = content if base is None else _patched(base, content)
            digest = hashlib.new(hash_name, b"%s %d\0%s" % (kind, len(content), content)).digest()
            bases[offset] = bases[digest] = kind, content
            commits.append(_commit(digest.hex(), kind, content))
    return tuple(commits)


def _commit(oid: str, kind: bytes, content: bytes) -> Commit:
    head, _, message = content.partition(b"\n\n")
    links = re.match(_LINKS[kind], head)
    parents = links[1].decode().split()[1::2] if links else []
    subject = message.lstrip().partition(b"\n")[0][:200]
    return Commit(oid, tuple(parents), subject.decode(errors="replace"))


async def _number(source: HeldInput) -> bytes:
    """The bytes of a number of variable length."""
    data = await source.take(1)
    while data[-1] & 128:
        if len(data := data + await source.take(1)) > 10:
            raise ValueError
    return data


async def _inflated(source: HeldInput) -> bytes:
    inflater, content = zlib.decompressobj(), b""
    while not inflater.eof:
        data = await source.peek(1 << 12)
        content += inflater.decompress(data, _MAX_OBJECT + 1)
        if len(content) > _MAX_OBJECT:
            raise ValueError
        await source.take(len(data) - len(inflater.unused_data))
    return content


def _patched(base: bytes, delta: bytes) -> bytes:
    if not (sizes := re.match(rb"(?:[\x80-\xff]*+[\0-\x7f]){2}", delta)):
        raise ValueError
    at, content = sizes.end(), bytearray()
    while at < len(delta):
        code, at = delta[at], at + 1
        if code & 128:  # Its other bits say which bytes of an offset and a length follow.
            fields = 0
            for bit in (bit for bit in range(7) if code >> bit & 1):
                fields, at = fields | delta[at] << 8 * bit, at + 1
            offset, length = fields & 0xFFFFFFFF, fields >> 32 or 0x10000
            content += base[offset : offset + length]
        else:
            content += delta[at : at + code]
            at += code
        if len(content) > _MAX_OBJECT:
            raise ValueError
    return bytes(content)

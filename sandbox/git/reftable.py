"""Taking logins out of the reflogs in a reftable, whose log blocks are compressed.

The format is in git's `Documentation/technical/reftable.txt`.
"""

import struct
import zlib

from .credentials import without_logins

_BLOCK_HEADER, _FOOTER_FIELDS, _CHECKSUM = 4, 5 * 8, 4
_MAX_LOGS = 256 << 20


def scrubbed_table(table: bytes) -> bytes:
    """Each message keeps its length, so that the offsets within a block still hold."""
    header = 28 if table[4:5] == b"\2" else 24
    footer = len(table) - header - _FOOTER_FIELDS - _CHECKSUM
    if not table.startswith(b"REFT") or footer <= header:
        return table
    *others, start, _ = struct.unpack_from(">5Q", table, footer + header)
    if not start and table[header : header + 1] != b"g":
        return table
    at = first = start or header
    blocks, has_login, room = [], False, _MAX_LOGS
    while at < footer and table[at : at + 1] == b"g":
        head, reader = table[at : at + _BLOCK_HEADER], zlib.decompressobj()
        size = int.from_bytes(head[1:])
        packed = table[at + _BLOCK_HEADER : at + 2 * size + 1024]
        try:
            records = reader.decompress(packed, size + 1)
        except zlib.error:
            return b""
        if not reader.eof or (room := room - size) < 0:
            return b""
        at += _BLOCK_HEADER + len(packed) - len(reader.unused_data)
        # git ends each message with a newline, so the padding stays within the message.
        shown = b"\n".join(without_logins(part).ljust(len(part)) for part in records.split(b"\n"))
        has_login |= shown != records
        blocks.append((head, shown))
    if not has_login:
        return table
    logs = b"".join(head + zlib.compress(records) for head, records in blocks)
    ending = table[:header] + struct.pack(">5Q", *others, start, 0)  # The log's index is optional.
    return table[:first] + logs + ending + zlib.crc32(ending).to_bytes(_CHECKSUM)

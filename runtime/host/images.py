"""Checking an image before a model is sent it. Only its header is read: nothing is decoded."""

import struct
from contextlib import suppress

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Image

MAX_IMAGE_BYTES = 3_750_000
"""5 MB in base64, which is the lowest limit among the providers."""
MAX_PIXELS = 8000
"""Of each side."""
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def media_type_of(data: bytes) -> str | None:
    """From the first 12 bytes. None if it is no image that models take."""
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "image/png"
    if data.startswith(b"\xff\xd8\xff"):
        return "image/jpeg"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "image/gif"
    return "image/webp" if data[:4] == b"RIFF" and data[8:12] == b"WEBP" else None


def image_of(data: bytes, name: str = "the image") -> Image:
    """The type comes from the content, since providers refuse one that is stated wrongly."""
    if (media_type := media_type_of(data)) is None:
        raise FumehoodError(f"{name} is not a PNG, JPEG, GIF or WebP image", fix="convert it")
    if len(data) > MAX_IMAGE_BYTES:
        message = f"{name} has more than {MAX_IMAGE_BYTES:,} bytes"
        raise FumehoodError(message, fix="scale it down, or save it as a JPEG")
    width = height = 0
    with suppress(struct.error, IndexError):
        width, height = _dimensions(media_type, data)
    if not (width and height):
        raise FumehoodError(f"{name} is damaged: it states no size", fix="save it again")
    if max(width, height) > MAX_PIXELS:
        message = f"{name} has {width} by {height} pixels; the limit is {MAX_PIXELS} a side"
        raise FumehoodError(message, fix="scale it down, or crop it")
    return Image(media_type, data)


def _dimensions(media_type: str, data: bytes) -> tuple[int, int]:
    if media_type == "image/png":
        return struct.unpack_from(">II", data, 16)
    if media_type == "image/gif":
        return struct.unpack_from("<HH", data, 6)
    if media_type == "image/jpeg":
        at = 2
        while data[at] == 0xFF and data[at + 1] not in _JPEG_FRAMES:
            at += 1 if data[at + 1] == 0xFF else 2 + struct.unpack_from(">H", data, at + 2)[0]
        height, width = struct.unpack_from(">HH", data, at + 5) if data[at] == 0xFF else (0, 0)
        return width, height
    if data[12:16] == b"VP8X":
        width, height = (int.from_bytes(n, "little") for n in struct.unpack_from("3s3s", data, 24))
        return width + 1, height + 1
    if data[12:16] == b"VP8L":
        bits = struct.unpack_from("<I", data, 21)[0]
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF

"""Telling what an HTTP request does to a git repository. See gitprotocol-http(5).

Guarantees: a request that a server might take for git's is either recognised or refused.
"""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from urllib.parse import unquote

import h11

from ..contract import Outbound, RefusedError
from ..exchange import Peer
from .held_input import HeldInput, malformed
from .push import read_push
from .request import GitRequest

_SMART = re.compile(r"(.*)/(info/refs|git-(?:upload-pack|upload-archive|receive-pack))")
_DUMB = re.compile(
    r"([\w./~-]*)/(?:HEAD|objects/(?:info/[\w-]+|[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[\w.]+))"
)
_LFS = re.compile(r"(.*?)/(?:info/lfs|gitlab-lfs)/(objects/[\w./=-]+|verify|locks/verify)")
_RESEMBLES = re.compile(
    r"(?i)/(info/refs|git-(upload|receive)-(pack|archive)|info/lfs/objects/\w+"
    r"|objects/([0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[\w.]+))[/.\s]*$"
)
_WEBDAV = ("PUT", "DELETE", "MOVE", "COPY", "MKCOL", "LOCK", "PROPFIND")
_LISTINGS = ("", "service=git-upload-pack", "service=git-receive-pack")
_CONTENT_TYPE = re.compile(
    rb"application/(x-git-(upload|receive)-(pack|archive)-request|vnd\.git-lfs\+json)"
    rb"(; ?charset=utf-8)?"
)
_BATCH = re.compile(r"(?i)/objects/+batch[/.]*$")
_BATCH_KEYS = frozenset({"operation", "transfers", "ref", "objects", "hash_algo"})
_MAX_BATCH = 1 << 20


def classify(out: Outbound) -> GitRequest | None:
    """From the head alone. So a `push` has no updates yet, and an LFS batch counts as an upload."""
    raw, _, query = out.target.decode("latin-1").partition("?")
    path, is_read = unquote(raw), out.method in ("GET", "HEAD")
    if found := _SMART.fullmatch(path):
        is_push = "receive" in found[2] + query
        if found[2] == "info/refs" and is_read and query in _LISTINGS:
            return GitRequest("list" if is_push else "fetch", found[1])
        if found[2] != "info/refs" and out.method == "POST" and not query:
            return GitRequest("push" if is_push else "fetch", found[1])
    elif (found := _LFS.fullmatch(path)) and (is_read or out.method in ("POST", "PUT", "PATCH")):
        return GitRequest("fetch" if is_read else "lfs", found[1])
    elif is_read and (found := _DUMB.fullmatch(path)):
        return GitRequest("fetch", found[1])
    plain = re.sub("/+", "/", re.sub(";[^/]*", "", unquote(path)))
    if _RESEMBLES.search(plain):
        raise RefusedError(400, "a request resembles git's, but git would not spell it so")
    if out.method in _WEBDAV and ".git/" in plain.lower():
        raise RefusedError(400, "a push by WebDAV, git's dumb protocol, cannot be judged")
    return None


async def with_git(out: Outbound, client: Peer, timeout: float) -> Outbound:
    """What is read of the body stays with `client`, so those very bytes are sent later."""
    body, ends = bytearray(), list[h11.Event]()

    async def receive() -> bytes:
        if client.http.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        if not ends and isinstance(event := await client.next(timeout), h11.Data):
            body.extend(event.data)
            return bytes(event.data)
        ends.append(h11.EndOfMessage())
        return b""

    git = await read_request(out, receive)
    client.unread += [*([h11.Data(bytes(body))] if body else []), *ends[:1]]
    return replace(out, git=git)


async def read_request(out: Outbound, receive: Callable[[], Awaitable[bytes]]) -> GitRequest | None:
    """`receive` gives the body's next piece, or nothing at its end."""
    if not (git := classify(out)):
        return None
    path, _, query = out.target.decode("latin-1").partition("?")
    if out.method in ("GET", "HEAD") or (git.kind == "lfs" and not _BATCH.search(unquote(path))):
        return git
    # Under a rule for `/**`, the path may be an API's. That must find nothing to act on.
    encodings, types = (
        [value.lower() for name, value in out.headers if name.lower() == wanted]
        for wanted in (b"content-encoding", b"content-type")
    )
    if len(types) != 1 or not _CONTENT_TYPE.fullmatch(types[0]):
        raise malformed("its Content-Type is not git's")
    if git.kind == "lfs":
        body = bytearray()
        while len(body) <= _MAX_BATCH and (piece := await receive()):
            body += piece
        is_plain = out.method == "POST" and not (query or encodings) and len(body) <= _MAX_BATCH
        if not (operation := is_plain and _operation(bytes(body))):
            raise malformed("it is no plain LFS batch")
        return GitRequest("fetch", git.path) if operation == "download" else git
    if encodings not in ([], [b"gzip"], [b"x-gzip"]):
        raise malformed("it is compressed, and not by gzip")
    source = HeldInput(receive, gzip=bool(encodings))
    if git.kind == "push":
        return await read_push(source, GitRequest("list", git.path))
    if not re.fullmatch(rb"[0-9a-f]{4}", await source.take(4)):
        raise malformed("it is not in git's pkt-line format")
    return git


def _operation(batch: bytes) -> str | None:
    """Servers differ on which of two keys counts, and on letter case."""
    try:
        pairs = json.loads(batch.decode(), object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    named = [v for k, v in pairs if k.casefold() == "operation"] if type(pairs) is tuple else []
    if named == ["download"] and _BATCH_KEYS.issuperset(key for key, _ in pairs):
        return "download"
    return "upload" if named == ["upload"] else None

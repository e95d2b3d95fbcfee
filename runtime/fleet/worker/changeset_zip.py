"""A change set as a ZIP file, which carries it between workers.

Guarantees: an archive is untrusted. It can only change paths within the workspace, and does so
through the history, as every change set does.
"""

import io
import json
import zipfile
import zlib
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from fumehood.rollback import (
    Change,
    ChangeSet,
    Entry,
    History,
    Kind,
    Manifest,
    Source,
    Tree,
    Workspace,
    is_folder,
    with_xattrs_of,
)
from fumehood.rollback.files import is_user_xattr
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

VERSION = 2
MAX_BYTES = 256 << 20
"""Packed. PostgreSQL's values end at 1 GiB, and take twice their size on the way."""
MAX_UNPACKED = 4 << 30
_MAX_LIST = 64 << 20
_ATTRIBUTES = ("mode", "mtime_ns", "xattrs", "hard_link")


def _inside(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("a path leaves the workspace")
    return path


def _user_xattr(name: str) -> str:
    if "\0" in name or not is_user_xattr(name):
        raise ValueError("no attribute of the user's")
    return name


_Mode = Annotated[int, Field(ge=0, le=0o777)]
_Kind = Literal["file", "link", "folder"]
_Time = Annotated[int, Field(gt=-(2**63), lt=2**63)]
_Xattr = tuple[
    Annotated[str, AfterValidator(_user_xattr)],
    Annotated[str, Field(pattern=r"^[\x00-\xff]*$", max_length=1 << 16)],
]
_FirstFormat = tuple[_Kind, _Mode, str]
# Kind, mode, content, time, attributes, whether it has holes, hard link, whether it is in place.
_After = tuple[_Kind, _Mode, str, _Time | None, tuple[_Xattr, ...], bool, str, bool]
_Rows = list[tuple[Annotated[str, AfterValidator(_inside)], _After | _FirstFormat | None]]


def packed(history: History, digest: str) -> bytes:
    """`history` must keep a blob for every file."""
    changes, buffer = history.load(digest), io.BytesIO()
    rows = [(change.path, _row(change)) for change in changes.manifest.changes]
    files = {
        after.content: (path, after)
        for path, _, after, in_place in changes.manifest.changes
        if after and after.kind is Kind.FILE and not in_place
    }
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("changes.json", json.dumps({"version": VERSION, "changes": rows}))
        for blob, (path, after) in files.items():
            with archive.open(blob, "w", force_zip64=True) as member:
                for chunk in history.content(changes, path, after):
                    member.write(chunk)
                    if buffer.tell() > MAX_BYTES:
                        message = f"a job's call may change {MAX_BYTES >> 20} MiB, compressed"
                        fix = "build in $HOME or /tmp, and keep only the results in the workspace"
                        raise FumehoodError(message, Outcome.FAILED, fix)
    return buffer.getvalue()


def _row(change: Change) -> tuple[object, ...] | None:
    if (after := change.after) is None:
        return None
    more = (after.mtime_ns, after.xattrs or (), after.holes > 0, after.hard_link, change.in_place)
    return (after.kind, after.mode & 0o777, after.content, *more)


def unpacked(history: History, workspace: Workspace, data: bytes) -> ChangeSet:
    """The archive as a frozen change set against the current workspace."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            afters = _extract(archive, history)
    except (ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
        message = "the job's earlier changes are damaged, or a newer fumehood stored them"
        raise FumehoodError(message, Outcome.FAILED) from None
    changes = []
    with Tree(workspace) as tree:
        for path, (after, in_place) in afters.items():
            now = tree.entry(path)
            if now and after and now.kind is after.kind and (in_place or is_folder(now)):
                wanted = {n: v for n in _ATTRIBUTES if (v := getattr(after, n)) is not None}
                changes.append(Change(path, now, now._replace(**wanted), in_place=True))
            elif (now or after) and not in_place:
                changes.append(Change(path, now, with_xattrs_of(now, after)))
    return history.freeze(Manifest(workspace, tuple(changes)), Source(Workspace("")))


def _extract(archive: zipfile.ZipFile, history: History) -> dict[str, tuple[Entry | None, bool]]:
    """Each path's new entry, and whether that is made in place. Contents go into the store."""
    if archive.getinfo("changes.json").file_size > _MAX_LIST:
        raise ValueError("too many changes")
    document = json.loads(archive.read("changes.json"))
    if document["version"] not in (1, VERSION):
        raise ValueError("another version")
    afters: dict[str, tuple[Entry | None, bool]] = {}
    blobs, room = set[str](), MAX_UNPACKED
    for path, row in TypeAdapter(_Rows).validate_python(document["changes"]):
        if row is None:
            afters[path] = None, False
            continue
        fields: tuple[Any, ...] = row if len(row) > 3 else (*row, None, None, False, "", False)
        kind, mode, content, mtime_ns, xattrs, has_holes, link, in_place = fields
        size = archive.getinfo(content).file_size if kind == "file" and not in_place else 0
        if (room := room - size) < 0:
            raise ValueError("too large")
        if kind == "file" and not in_place and content not in blobs:
            with archive.open(content) as member:
                if history.put_blob(member, size) != content:
                    raise ValueError("another content")
            blobs.add(content)
        entry = Entry(Kind(kind), mode, content, size, mtime_ns, None, xattrs, has_holes, link)
        afters[path] = entry, in_place
    return afters

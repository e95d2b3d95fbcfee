"""A stage in a form that travels: a ZIP file with what each path becomes.

Guarantees: a parcel is hostile. All that it can do is change paths within the workspace, which it
does as every stage does, through the history.
"""

import io
import json
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from fumehood.rollback import Change, Entry, History, Kind, Stage, Tree, Workspace

from ..errors import FumehoodError
from ..result import Outcome

VERSION = 1
MAX_BYTES = 256 << 20
"""Packed. PostgreSQL's values end at 1 GiB, and take twice their size on the way."""
MAX_UNPACKED = 4 << 30
_MAX_LIST = 64 << 20


def _inside(path: str) -> str:
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise ValueError("a path leaves the workspace")
    return path


_Mode = Annotated[int, Field(ge=0, le=0o777)]
_After = tuple[Literal["file", "link", "folder"], _Mode, str]


def packed(history: History, digest: str) -> bytes:
    changes, buffer = history.load(digest).manifest.changes, io.BytesIO()
    rows = [(c.path, a and (a.kind, a.mode & 0o777, a.content)) for c in changes for a in [c.after]]
    blobs = {c.after.content for c in changes if c.after and c.after.kind is Kind.FILE}
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("changes.json", json.dumps({"version": VERSION, "changes": rows}))
        for blob in blobs:
            with archive.open(blob, "w", force_zip64=True) as member:
                for chunk in history.content(blob):
                    member.write(chunk)
                    if buffer.tell() > MAX_BYTES:
                        message = f"a job's call may change {MAX_BYTES >> 20} MiB, compressed"
                        fix = "build in $HOME or /tmp, and keep only the results in the workspace"
                        raise FumehoodError(message, Outcome.FAILED, fix)
    return buffer.getvalue()


def unpacked(history: History, workspace: Workspace, parcel: bytes, scratch: Path) -> Stage:
    """Frozen, against the workspace as it is now."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        try:
            with zipfile.ZipFile(io.BytesIO(parcel)) as archive:
                afters, files = _extract(archive, Path(folder))
        except (ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error):
            message = "the job's earlier changes are damaged, or a newer fumehood stored them"
            raise FumehoodError(message, Outcome.FAILED) from None
        with Tree(workspace) as tree:
            changes = [Change(path, tree.entry(path), after) for path, after in afters.items()]
        changes = [change for change in changes if change.before != change.after]
        return history.freeze(workspace, changes, files.__getitem__)


def _extract(
    archive: zipfile.ZipFile, folder: Path
) -> tuple[dict[str, Entry | None], dict[str, str]]:
    if archive.getinfo("changes.json").file_size > _MAX_LIST:
        raise ValueError("too many changes")
    document = json.loads(archive.read("changes.json"))
    if document["version"] != VERSION:
        raise ValueError("another version")
    afters: dict[str, Entry | None] = {}
    files, blobs, room = dict[str, str](), dict[str, str](), MAX_UNPACKED
    shape = TypeAdapter(list[tuple[Annotated[str, AfterValidator(_inside)], _After | None]])
    for path, after in shape.validate_python(document["changes"]):
        if after is None or after[0] != "file":
            afters[path] = after and Entry(Kind(after[0]), after[1], after[2])
            continue
        _, mode, blob = after
        size = archive.getinfo(blob).file_size
        if not blob.isalnum() or (room := room - size) < 0:
            raise ValueError("no blob, or too large")
        if blob not in blobs:
            blobs[blob] = f"{folder}/{len(blobs)}"
            with archive.open(blob) as member, open(blobs[blob], "xb") as file:
                shutil.copyfileobj(member, file)
        afters[path], files[path] = Entry(Kind.FILE, mode, blob, size), blobs[blob]
    return afters, files

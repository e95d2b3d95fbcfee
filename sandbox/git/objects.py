"""Checking that the objects which a call wrote are what their ids say.

git takes that on trust when it checks a file out. Other content under the id of a committed file
would change that file in every commit, and move no ref.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

from fumehood.rollback.files import CHUNK, open_file

from ..errors import SandboxError
from .index import GitReader

_TABLES = {
    "commit-graph": r"objects/info/commit-graph",
    "multi-pack-index": r"objects/pack/multi-pack-index",
}
"""The command that verifies each, and how the names of its files begin."""
_MAX_INFLATED = 32 << 30
_SECONDS, _BYTES_PER_SECOND = 60, 1 << 20


def verify_objects(reader: GitReader, common: str, written: Mapping[str, str]) -> None:
    """`written` has, by name in the git folder, where its new content is."""
    room, packs = _MAX_INFLATED, set()
    for name, file in written.items():
        if loose := re.fullmatch(r"objects/([0-9a-f]{2})/([0-9a-f]{38,62})", name):
            digest, size = _inflated(file, reader.hash_name, room)
            room -= size
            if digest != loose[1] + loose[2]:
                raise _forged(name)
        elif pack := re.fullmatch(r"(objects/pack/[^/]*)\.(?:pack|idx)", name):
            packs.add(pack[1])
    for number, stem in enumerate(sorted(packs)):
        files = {end: written.get(stem + end, f"{common}/{stem}{end}") for end in (".pack", ".idx")}
        if not all(map(os.path.isfile, files.values())):
            continue  # git ignores half a pack.
        for end, file in files.items():
            os.symlink(file, reader.folder / f"verified-{number}{end}")
        seconds = _SECONDS + os.path.getsize(files[".pack"]) // _BYTES_PER_SECOND
        place = f"{reader.folder}/verified-{number}.pack"
        if reader.run("index-pack", "--verify", place, seconds=seconds) is None:
            raise _forged(f"{stem}.pack")
    for command, pattern in _TABLES.items():
        if table := next((name for name in written if re.match(pattern, name)), None):
            _verify_table(reader, common, written, command, table)


def _verify_table(
    reader: GitReader, common: str, written: Mapping[str, str], command: str, name: str
) -> None:
    """git believes these too: which tree a commit has, and where in a pack an object is."""
    folder, objects = reader.folder / command, Path(common, "objects")
    found = (path for part in ("info", "pack") for path in (objects / part).rglob("*"))
    files = {f"objects/{path.relative_to(objects)}": str(path) for path in found if path.is_file()}
    for own, file in {**files, **written}.items():
        if re.match(_TABLES[command], own) or own.endswith((".pack", ".idx")):
            (folder / own).parent.mkdir(parents=True, exist_ok=True)
            (folder / own).symlink_to(file)
    (folder / "objects/info").mkdir(exist_ok=True)
    (folder / "objects/info/alternates").write_text("../../objects\n")
    arguments = ("-c", "core.commitGraph=false", command, "verify")
    if reader.run(*arguments, objects=f"{command}/objects", seconds=10 * _SECONDS) is None:
        raise _forged(name)


def _inflated(path: str, hash_name: str, room: int) -> tuple[str, int]:
    digest, stream, size = hashlib.new(hash_name), zlib.decompressobj(), 0
    with open_file(path) as file:
        while not stream.eof and size <= room:
            packed = stream.unconsumed_tail or file.read(CHUNK)
            try:
                data = stream.decompress(packed, CHUNK)
            except zlib.error:
                break
            if not packed and not data:
                break
            digest.update(data)
            size += len(data)
    return digest.hexdigest() if stream.eof else "", size


def _forged(name: str) -> SandboxError:
    cause = f"the call wrote git's {name}, which does not match the ids in it"
    return SandboxError(cause, "let only git write objects")

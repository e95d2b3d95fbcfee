"""All that a program can observe of a tree."""

import errno
import os
import stat
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import _opened_up


@dataclass(frozen=True)
class Observed:
    kind: str
    mode: int
    mtime: int | str
    attributes: tuple[tuple[str, bytes], ...] = ()
    content: bytes = field(default=b"", repr=False)
    """A file's bytes, or a symlink's target."""
    holes: tuple[tuple[int, int], ...] = ()
    names: tuple[str, ...] = ()
    """Every path in the tree at which this file is."""
    inode: int = field(default=0, compare=False, repr=False)


def observe(root):
    """Each path, whatever its mode. The root's is ""."""
    tree, names = dict(_walk(str(root), "")), defaultdict(list)
    for path, entry in sorted(tree.items()):
        names[entry.inode].append(path)
    return {
        path: replace(entry, names=tuple(names[entry.inode])) if entry.kind == "file" else entry
        for path, entry in tree.items()
    }


def _walk(path, key):
    status = os.lstat(path)
    mode = status.st_mode
    entry = Observed("special", stat.S_IMODE(mode), status.st_mtime_ns, inode=status.st_ino)
    if stat.S_ISLNK(mode):
        entry = replace(entry, kind="link", content=os.fsencode(os.readlink(path)))
    elif stat.S_ISDIR(mode):
        with _opened_up(path, mode, 0o500):
            entry = replace(entry, kind="folder", attributes=_attributes(path))
            for name in os.listdir(path):
                yield from _walk(f"{path}/{name}", os.path.join(key, name))
    elif stat.S_ISREG(mode):
        with _opened_up(path, mode, 0o400):
            entry = replace(entry, kind="file", attributes=_attributes(path))
            entry = replace(entry, holes=tuple(_holes(path)), content=Path(path).read_bytes())
    yield key, entry


def _attributes(path):
    names = sorted(name for name in os.listxattr(path) if name.startswith("user."))
    return tuple((name, os.getxattr(path, name)) for name in names)


def _holes(path):
    with open(path, "rb", buffering=0) as file:
        end, size = 0, os.fstat(file.fileno()).st_size
        while end < size and (start := file.seek(end, os.SEEK_HOLE)) < size:
            try:
                end = file.seek(start, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                end = size
            yield start, end


def differences(found, expected):
    """One line for each, which reads better than two whole trees."""
    lines = [f"{path!r} is missing" for path in expected.keys() - found.keys()]
    lines += [f"{path!r} is not expected" for path in found.keys() - expected.keys()]
    for path in found.keys() & expected.keys():
        for name, value in vars(found[path]).items():
            if name != "inode" and value != (right := getattr(expected[path], name)):
                lines.append(f"{name} of {path!r} is {value!r:.80}, and not {right!r:.80}")
    return sorted(lines)

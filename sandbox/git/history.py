"""Finding out whether a repository has ever held a path that must not be read.

Guarantees: every object counts, whether or not a ref leads to it, and so do borrowed objects and
the indexes; and a repository that git cannot search counts as holding such a path.

What was searched is saved, so that only new objects are searched next time.
"""

import contextlib
import glob
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from fumehood.progress import step
from fumehood.rollback.files import CHUNK, is_settled, open_file

from ..errors import SandboxError
from ..scratch import write_atomically
from .index import GitIndex, GitReader
from .layout import Repository, alternates, read_index
from .reader import as_lines, required

IsDenied = Callable[[str], bool]
"""Takes a path in the repository."""

UNSEARCHABLE = ""
_VERSION = 2
_SECONDS = 600
_OBJECT_FILE = r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[^/]*\.idx"


@dataclass(slots=True)
class _Search:
    """How far one repository has been searched."""

    stamp: str = ""
    """Of its object folders and indexes. Empty if they had changed too recently to tell."""
    files: list[str] = field(default_factory=list)
    """The loose objects and packs."""
    tree: str = ""
    """One with no such path, from which the next search starts."""
    found: str | None = None


def denied_path(
    git: GitIndex, common: str, tops: Sequence[str], is_denied: IsDenied, key: str, cache: Path
) -> str | None:
    """One such path, or `UNSEARCHABLE`. Equal keys mean equal answers from `is_denied`."""
    name = hashlib.sha256(ascii((_VERSION, common, tops, key)).encode()).hexdigest()[:32]
    saved, last = cache / f"history-{name}.json", _Search()
    stores = [f"{common}/objects", *alternates(f"{common}/objects")]
    if os.path.isfile(stores[-1]):
        return UNSEARCHABLE
    folders = [folder for store in stores for folder in _folders_in(store)]
    indexes = [f"{common}/index", *glob.glob(f"{glob.escape(common)}/worktrees/*/index")]
    stamp = _stamp([*folders, *indexes])
    with contextlib.suppress(OSError, ValueError, TypeError), saved.open("rb") as lines:
        head = _Search(**json.loads(lines.readline()))
        if stamp and stamp == head.stamp:
            return head.found
        last = replace(head, files=json.loads(lines.readline()))
    files = set(_object_files(folders))
    if last.found == UNSEARCHABLE or (last.found and not files.issuperset(last.files)):
        last = _Search()  # The path may have been purged.
    now = _Search(stamp, sorted(files), last.tree, last.found)
    if now.found is None:
        try:
            with (
                step("searching git's history"),
                git.reader(Repository(common, common, common)) as reader,
            ):
                objects = _listed(reader, files.difference(last.files))
                now.found = _search(reader, now, objects, indexes, tops, is_denied)
        except SandboxError:
            now.found = UNSEARCHABLE
    # The files have a line of their own, which is read only when the stamp has changed.
    rows = (asdict(replace(now, files=[])), now.files)
    with contextlib.suppress(OSError):  # It only saves time.
        write_atomically(saved, "\n".join(map(json.dumps, rows)).encode())
    return now.found


def _folders_in(store: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(store) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # A link that loops.
                if entry.is_dir():
                    yield f"{entry.path}/"


def _stamp(paths: Collection[str]) -> str:
    marks = []
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if not is_settled(status.st_ctime_ns):
                return ""
            marks.append((path, status.st_ino, status.st_ctime_ns))
    return hashlib.sha256(ascii(marks).encode()).hexdigest()


def _object_files(folders: Collection[str]) -> Iterator[str]:
    for folder in folders:
        with contextlib.suppress(OSError):
            names = (f"{os.path.basename(folder[:-1])}/{name}" for name in os.listdir(folder))
            found = (name for name in names if re.fullmatch(_OBJECT_FILE, name))
            yield from (folder + name.partition("/")[2] for name in found)


def _listed(reader: GitReader, files: Collection[str]) -> dict[str, tuple[str, int]]:
    """The type and size of each object in these files."""
    packs = reader.folder / "new/objects/pack"
    packs.mkdir()
    loose = []
    for number, file in enumerate(files):
        if file.endswith(".idx"):
            for end in (".idx", ".pack"):
                (packs / f"{number}{end}").symlink_to(file.removesuffix(".idx") + end)
        else:
            loose.append("".join(file.split("/")[-2:]))
    command = ("cat-file", "--batch-check", "--buffer")
    listing = required(reader.run(*command, feed=as_lines(loose))) if loose else b""
    if len(loose) < len(files):
        every = ("--batch-all-objects", "--unordered")
        listing += required(reader.run(*command, *every, objects="new/objects", seconds=_SECONDS))
    rows = re.findall(r"(\w+) (\w+) (\d+)\n", listing.decode())
    return {name: (kind, int(size)) for name, kind, size in rows}


def _search(
    reader: GitReader,
    search: _Search,
    objects: dict[str, tuple[str, int]],
    indexes: Sequence[str],
    tops: Sequence[str],
    is_denied: IsDenied,
) -> str | None:
    """Takes each object that it can name out of `objects`."""
    empty = reader.id_of("tree")
    start = search.tree if search.tree and reader.resolved([search.tree], "tree") else empty
    commits = [name for name, (kind, _) in objects.items() if kind == "commit"]
    steps = _steps_of(reader, commits, start)
    if found := _first(_paths_in(reader, steps, objects), is_denied):
        return found
    # No commit has these, as after `git write-tree`.
    left = [start, *(name for name, (kind, _) in objects.items() if kind == "tree")]
    if found := _first(_paths_in(reader, list(itertools.pairwise(left)), objects), is_denied):
        return found
    search.tree = steps[0][1] if steps else start
    for index in filter(os.path.isfile, indexes):
        if found := _first(_paths_staged(reader, index, search.tree, objects), is_denied):
            return found
    unnamed = {name: size for name, (kind, size) in objects.items() if kind == "blob" and size}
    lfs = f"{os.path.dirname(indexes[0])}/lfs/objects"
    return _file_among(unnamed, reader.hash_name, lfs, tops, is_denied) if unnamed else None


def _first(paths: set[str], is_denied: IsDenied) -> str | None:
    return next(filter(is_denied, sorted(paths)), None)


def _steps_of(reader: GitReader, commits: Collection[str], start: str) -> list[tuple[str, str]]:
    """Newest first: the tree of each commit's parent, or else `start`, and its own."""
    if not commits:
        return []
    command = ("rev-list", "--stdin", "--no-walk", "--format=%T %P")
    listing = required(reader.run(*command, feed=as_lines(commits), seconds=_SECONDS))
    rows = re.findall(r"(?m)^([0-9a-f]+) (\w*)", listing.decode())
    # A shallow clone lacks some parents, and a partial one some trees.
    trees = reader.resolved({name for row in rows for name in row if name}, "tree")
    steps = ((trees.get(parent, start), tree) for tree, parent in rows if tree in trees)
    return list(dict.fromkeys(steps))


def _paths_in(
    reader: GitReader, steps: Sequence[tuple[str, str]], objects: dict[str, tuple[str, int]]
) -> set[str]:
    """The paths that these steps from one tree to another add or change."""
    if not steps:
        return set()
    feed = as_lines([" ".join(pair) for pair in steps])
    command = ("diff-tree", "--stdin", "-r", "-t", "--raw", "--no-renames", "--diff-filter=d", "-z")
    listing = required(reader.run(*command, feed=feed, seconds=_SECONDS))
    for _, tree in steps:
        objects.pop(tree, None)
    paths = set()
    for row in re.finditer(rb":\d+ (\d+) \w+ (\w+) \w\0([^\0]*)\0", listing):
        objects.pop(row[2].decode(), None)
        if row[1] != b"040000":
            paths.add(row[3])
    return set(map(os.fsdecode, paths))


def _paths_staged(
    reader: GitReader, index: str, tree: str, objects: dict[str, tuple[str, int]]
) -> set[str]:
    for half in glob.glob(f"{glob.escape(os.path.dirname(index))}/sharedindex.*"):
        (reader.folder / os.path.basename(half)).write_bytes(read_index(half))
    command = ("diff-index", "--cached", "--raw", "--no-renames", "--diff-filter=d", "-z", tree)
    listing = required(reader.run_on(read_index(index), *command))
    rows = re.findall(rb":\d+ \d+ \w+ (\w+) \w\0([^\0]*)\0", listing)
    for blob, _ in rows:
        objects.pop(blob.decode(), None)
    return {os.fsdecode(path) for _, path in rows}


def _file_among(
    blobs: dict[str, int], hash_name: str, lfs: str, tops: Sequence[str], is_denied: IsDenied
) -> str | None:
    """A file that was added and then unstaged has left its content, but not its name."""
    large = {Path(p).name: os.path.getsize(p) for p in glob.glob(f"{glob.escape(lfs)}/*/*/*")}
    sizes = {*blobs.values(), *large.values()}
    for top in tops:
        for folder, folders, names in os.walk(top):
            folders[:] = (name for name in folders if name != ".git")
            for file in (f"{folder}/{name}" for name in names):
                with contextlib.suppress(OSError):
                    size, path = os.lstat(file).st_size, file[len(top) + 1 :]
                    if size not in sizes or not is_denied(path):
                        continue
                    blob = _digest(file, hash_name, b"blob %d\0" % size)
                    if blob in blobs or (large and _digest(file, "sha256", b"") in large):
                        return path
    return None


def _digest(path: str, hash_name: str, header: bytes) -> str:
    digest = hashlib.new(hash_name, header)
    with open_file(path) as file:
        while chunk := file.read(CHUNK):
            digest.update(chunk)
    return digest.hexdigest()

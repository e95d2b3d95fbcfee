"""What a git folder's refs and reflogs name, before and after a call's changes.

Guarantees: every id that git could take a ref to have is listed, also one that another hides.
"""

import os
import re
import shutil
from collections.abc import Iterator, Mapping

from ..errors import SandboxError
from .index import GitReader
from .layout import read_file

Refs = set[tuple[str, str]]
"""Names, as paths in the git folder, each with an id. A reflog has many ids."""

_MAX_BYTES = 256 << 20
_MAX_SYMBOLIC = 5
_WORKTREE = r"(?:worktrees/[^/]+/)?"
# The commits of a rebase or the like that is under way. To go on or to abort checks them out.
_TODO = r"rebase-merge/git-rebase-todo|sequencer/todo"
_PLANNED = (
    rf"{_TODO}|rebase-(?:merge|apply)/(?:onto|orig-head|autostash|squash-onto|update-refs)"
    r"|rebase-apply/(?:\d+|rebasing)|sequencer/head|BISECT_START|MERGE_AUTOSTASH"
)
_STEP = (
    rb"(?m)^[^\S\n]*(?:(?:p|pick|revert|r|reword|e|edit|s|squash|f|fixup)(?: -[cC])? +(\w+)"
    rb"|(?:t|reset|m|merge) ((?:(?! #).)*))"
)
_HOLDS_REFS = (
    rf"packed-refs|{_WORKTREE}(?:(?!FETCH_)[A-Z_]*HEAD|(?:refs|logs|reftable)/.+|{_PLANNED})"
)
_FOLDERS = {"refs", "logs", "reftable", "worktrees", "rebase-merge", "rebase-apply", "sequencer"}
_NO_OBJECT = b"f" * 40
_ID = rb"[0-9a-fA-F]{40,64}"


def holds_refs(name: str) -> bool:
    return re.fullmatch(_HOLDS_REFS, name, re.DOTALL) is not None


def is_local(name: str) -> bool:
    """Whether it is the repository's own, and not a record of what was fetched or once was."""
    name = re.sub(f"^{_WORKTREE}", "", name)
    is_fetched = name.startswith(("refs/remotes/", "refs/prefetch/"))
    is_own = name.startswith("refs/") and not is_fetched
    is_planned = re.fullmatch(_PLANNED, name) is not None
    return is_own or is_planned or name in ("HEAD", "MERGE_HEAD", "logs/refs/stash")


def read_refs(
    reader: GitReader, common: str, changed: Mapping[str, str | None]
) -> tuple[Refs, Refs]:
    """`changed` has, by name in the git folder, where its new content is; None if it is removed."""
    before = {name: f"{common}/{name}" for name in _ref_files(common)}
    after = {
        name: file for name, file in {**before, **changed}.items() if file and holds_refs(name)
    }
    texts = {file: read_file(file, _MAX_BYTES) for file in {*before.values(), *after.values()}}
    if sum(map(len, texts.values())) >= _MAX_BYTES:
        cause = f"the refs and reflogs of {common} are larger than {_MAX_BYTES >> 20} MiB"
        raise SandboxError(cause, "run `git gc` outside the sandbox")
    old, new = ({name: texts[file] for name, file in side.items()} for side in (before, after))
    return _parsed(reader, old), _parsed(reader, new)


def _ref_files(common: str) -> Iterator[str]:
    for folder, folders, files in os.walk(common):
        start = f"{folder}/"[len(common) + 1 :]
        if re.fullmatch(_WORKTREE, start):
            folders[:] = set(folders) & _FOLDERS
        yield from filter(holds_refs, (start + name for name in files))


def _parsed(reader: GitReader, texts: Mapping[str, bytes]) -> Refs:
    ids: dict[str, set[bytes]] = {}
    symbolic: dict[str, str] = {}
    for name, text in texts.items():
        start = name[: len(name) - len(own := re.sub(f"^{_WORKTREE}", "", name))]
        if own == "packed-refs":
            for value, ref in re.findall(rb"(?m)^(%s)\s(.*)" % _ID, text):
                ids.setdefault(os.fsdecode(ref), set()).add(value)
        elif own == "reftable/tables.list":
            for ref, value, target in _in_reftable(reader, f"{start}reftable/", texts):
                ids.setdefault(start + ref, set()).update([value] if value else [])
                symbolic |= {start + ref: target} if target else {}
        elif own.startswith("logs/"):
            ids[name] = {
                i for pair in re.findall(rb"(?m)^(%s) (%s)" % (_ID, _ID), text) for i in pair
            }
        elif re.fullmatch(_TODO, own):
            ids[name] = set(_in_todo(text))
        elif re.fullmatch(r"rebase-apply/\d+", own):  # `git am` takes a patch, and no commit.
            is_rebase = f"{start}rebase-apply/rebasing" in texts
            ids[name] = set(re.findall(rb"\AFrom (%s)" % _ID, text) if is_rebase else ())
        elif text.startswith(b"ref:"):
            symbolic[name] = os.fsdecode(text[4:].partition(b"\0")[0].strip())
        elif not own.startswith("reftable/"):
            ids.setdefault(name, set()).update(re.findall(rb"(?m)^%s" % _ID, text))
    for name, target in symbolic.items():
        if target != "HEAD" and not target.startswith("refs/"):  # git would read any file for it.
            ids[name] = {_NO_OBJECT}
    found = {(name, value) for name, values in ids.items() for value in values}
    for name, first in symbolic.items():
        target, own_folder = first, name[: name.rfind("/") + 1]
        for _ in range(_MAX_SYMBOLIC):
            values = ids.get(target, set()) | ids.get(own_folder + target, set())
            found.update((name, value) for value in values)
            target = symbolic.get(target, "")
    return {(name, value.decode().lower()) for name, value in found if value.strip(b"0")}


def _in_todo(text: bytes) -> Iterator[bytes]:
    """The ids, also short ones. A word after `reset` or `merge` may be a label instead."""
    for commit, words in re.findall(_STEP, text):
        yield from re.findall(rb"\A[0-9a-fA-F]{4,64}\Z", commit)
        yield from re.findall(rb"(?<!\S)[0-9a-fA-F]{7,64}(?!\S)", words)


def _in_reftable(
    reader: GitReader, folder: str, texts: Mapping[str, bytes]
) -> Iterator[tuple[str, bytes, str]]:
    """Each ref with its id, or with the ref that it stands for. Of the reflogs, only the stash."""
    place = reader.folder / "tables"
    shutil.rmtree(place, ignore_errors=True)
    for name in ("refs", "reftable"):
        (place / name).mkdir(parents=True)
    (place / "HEAD").write_text("ref: refs/heads/.invalid\n")
    extensions = f"refstorage = reftable\nobjectformat = {reader.hash_name}\n"
    (place / "config").write_text(
        f"[core]\nrepositoryformatversion = 1\n[extensions]\n{extensions}"
    )
    for name, text in texts.items():
        if os.path.dirname(name) + "/" == folder:
            (place / "reftable" / os.path.basename(name)).write_bytes(text)
    git = (f"--git-dir={place}", "--no-replace-objects")
    fields = "--format=%(refname) %(objectname) %(symref)"
    listing = reader.run(*git, "for-each-ref", "--include-root-refs", fields)
    if listing is None or b"/" in texts[f"{folder}tables.list"]:
        raise SandboxError("git cannot read the repository's reftable", "check it with `git fsck`")
    for name, value, target in (row.split(" ") for row in os.fsdecode(listing).split("\n")[:-1]):
        yield name, value.encode(), target
    if head := reader.run(*git, "symbolic-ref", "HEAD"):  # A worktree's branch is in another table.
        yield "HEAD", b"", os.fsdecode(head.strip())
    for stashed in (reader.run(*git, "rev-list", "--walk-reflogs", "refs/stash") or b"").split():
        yield "logs/refs/stash", stashed, ""

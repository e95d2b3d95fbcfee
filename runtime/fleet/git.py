"""The fleet's use of git: a job's changes as a patch, and that patch as a commit.

Guarantees: the workspace is read as plain files, through no symlink. git is never pointed at its
`.git`, and reads nothing of it but `.gitignore` files.
"""

import os
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import IO

from fumehood.approvals import shortened
from fumehood.git_process import isolated, run_git
from fumehood.rollback import Change, Kind, Tree, Workspace, ancestors_of, is_folder
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome

_SECONDS = 600
MAX_BYTES = 64 << 20
_GIT_FOLDER = re.compile(r"(?i)(^|/)(\.git|git~1)[. ]*(/|$)")


def plain_git(
    program: str,
    folder: Path,
    *words: str,
    given: bytes = b"",
    fine: tuple[int, ...] = (0,),
    into: IO[bytes] | None = None,
    **variables: str,
) -> bytes:
    """Runs git on the git `folder`, with no hooks, no network and only that folder's config."""
    command = [program, "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", *words]
    try:
        done = run_git(
            command,
            variables | isolated(folder),
            cwd=variables.get("GIT_WORK_TREE", folder.parent),
            timeout=_SECONDS,
            stdin=given,
            stdout=into,
            process_group=0,  # Ctrl-C lets a worker's jobs finish.
        )
    except TimeoutError:
        raise FumehoodError(f"git {words[0]} took over {_SECONDS} s", Outcome.TIMEOUT) from None
    if done.returncode not in fine:
        said = " ".join(done.stderr[:1000].decode(errors="replace").split())
        raise FumehoodError(f"git {words[0]} failed: {said}", Outcome.FAILED)
    return done.stdout


def patch_of(git: str, base: Path, commit: str, root: str, changes: Sequence[Change]) -> bytes:
    """`base` is a git folder of our own, with `commit` and its index.

    `changes` say which paths were ever touched. What they hold now is read from the workspace.
    """
    files = {c.path for c in changes for e in (c.before, c.after) if e and not is_folder(e)}
    paths = sorted(path for path in files if not _GIT_FOLDER.search(path))
    if not paths:
        return b""
    with Tree(Workspace(root)) as tree:
        entries = {path: tree.entry(path) for path in paths}
        kept = {p: e for p, e in entries.items() if e and e.kind in (Kind.FILE, Kind.LINK)}
        stream = [b"commit refs/job\ncommitter job <> 0 +0000\ndata 0\nfrom %s\n" % commit.encode()]
        stream += [b"D %s\n" % _quoted(path) for path in paths if path not in kept]
        for path in _ignored(git, base, root, tree, kept):
            del kept[path]
        if sum(entry.size for entry in kept.values()) > MAX_BYTES:
            raise _too_large()
        for path, entry in kept.items():
            if entry.kind is Kind.LINK:
                mode, data = b"120000", os.fsencode(entry.content)
            else:
                with tree.open(path) as file:
                    mode, data = b"100755" if entry.mode & 0o100 else b"100644", file.read()
            stream += [b"M %s inline %s\ndata %d\n" % (mode, _quoted(path), len(data)), data, b"\n"]
    settings = ("-c", "core.fsync=none", "-c", "fastimport.unpackLimit=0")
    plain_git(git, base, *settings, "fast-import", "--quiet", "--force", given=b"".join(stream))
    with tempfile.TemporaryFile(dir=base) as file:
        options = ("--binary", "--full-index", "--no-renames", "--no-ext-diff", "--no-textconv")
        plain_git(git, base, "diff-tree", "-p", *options, commit, "refs/job", into=file)
        if file.seek(0, os.SEEK_END) > MAX_BYTES:
            raise _too_large()
        file.seek(0)
        return file.read()


def _ignored(git: str, base: Path, root: str, tree: Tree, paths: Collection[str]) -> list[str]:
    folders = {f"{above}/" for path in paths for above in ancestors_of(path)} | {""}
    if not paths or not any(tree.status(f"{folder}.gitignore") for folder in sorted(folders)):
        return []
    # With the index, a path in a submodule would be an error.
    named = b"".join(b"./%s\0" % os.fsencode(path) for path in paths)
    words = ("check-ignore", "--no-index", "-z", "--stdin")
    found = plain_git(git, base, *words, given=named, fine=(0, 1), GIT_WORK_TREE=root)
    tracked = set(plain_git(git, base, "ls-files", "-z").split(b"\0")) if found else ()
    return [os.fsdecode(name[2:]) for name in found.split(b"\0")[:-1] if name[2:] not in tracked]


def _quoted(path: str) -> bytes:
    return b'"%s"' % re.sub(rb"[^\w./-]", lambda found: b"\\%03o" % found[0][0], os.fsencode(path))


def _too_large() -> FumehoodError:
    message = f"a job's patch, and the files in it, may hold {MAX_BYTES >> 20} MiB"
    return FumehoodError(message, Outcome.FAILED, "have .gitignore name what need not come back")


def commit_of(
    git: str, folder: Path, parent: str, patch: bytes, message: str, author: str, time: int
) -> str:
    """Only objects are written to the git `folder`. The same job always gives the same commit."""
    verify = ("rev-parse", "-q", "--verify", f"{parent}^{{commit}}")
    if not re.fullmatch("[0-9a-f]{40}", parent) or not plain_git(git, folder, *verify, fine=(0, 1)):
        raise FumehoodError(f"this repository lacks the job's commit, {parent}", fix="git fetch")
    with tempfile.TemporaryDirectory() as scratch:
        index = f"{scratch}/index"
        plain_git(git, folder, "read-tree", parent, GIT_INDEX_FILE=index)
        apply = ("apply", "--cached", "--whitespace=nowarn")
        plain_git(git, folder, *apply, given=patch, GIT_INDEX_FILE=index)
        tree = plain_git(git, folder, "write-tree", GIT_INDEX_FILE=index).decode().strip()
    name = re.sub("[<>]", "", shortened(author, 200))
    who = f"{name} <> {time} +0000"
    text = f"tree {tree}\nparent {parent}\nauthor {who}\ncommitter {who}\n\n{message}\n"
    words = ("hash-object", "-t", "commit", "-w", "--stdin")
    return plain_git(git, folder, *words, given=text.encode()).decode().strip()


def git_folder(root: str) -> Path:
    """The git folder of the repository that holds `root`, or a worktree's `.git` file."""
    for top in (Path(root), *Path(root).parents):
        if (top / ".git").exists():
            return top / ".git"
        if (top / "HEAD").is_file() and (top / "objects").is_dir():
            return top
    raise FumehoodError(f"{root} is not in a git repository", fix="go to a clone of the source")


def make_branch(git: str, folder: Path, name: str, commit: str) -> None:
    ref = f"refs/heads/{name}"
    if not plain_git(git, folder, "check-ref-format", "--branch", name, fine=(0, 128)):
        raise FumehoodError(f"a branch cannot be called {name!r}")
    there = plain_git(git, folder, "rev-parse", "-q", "--verify", ref, fine=(0, 1)).decode().strip()
    if there not in ("", commit):
        message = f"the branch {name} exists already"
        raise FumehoodError(message, Outcome.REFUSED, "name another with --branch")
    plain_git(git, folder, "update-ref", ref, commit, there)

"""Refusing an index or a commit that has a hidden file empty or deleted."""

import os
import re
from collections.abc import Iterator, Mapping

from ...errors import SandboxError
from ...spec import within
from ..index import EMPTY_BLOBS, GitReader
from ..layout import Repository, read_file, read_index
from ..reader import is_among
from ..view import HiddenFiles, Repositories
from .checker import Checker


class HiddenGuard(Checker):
    """Checks the repositories that have hidden files."""

    def with_new(self, repositories: Repositories) -> dict[Repository, HiddenFiles]:
        """With those that the call has made around hidden files."""
        found, root = dict(repositories), self.workspace.root
        every = [f"{r.top}/{path}" for r, hidden in repositories.items() for path in hidden.masked]
        for change in self._report.changes if every else ():
            if f"/{change.path}".endswith("/.git") and not change.before:
                top = os.path.dirname(f"{root}/{change.path}")
                paths = frozenset(path[len(top) + 1 :] for path in every if within(path, top))
                found[Repository(top, f"{top}/.git", f"{top}/.git")] = HiddenFiles(paths)
        return found

    def guard_hidden(self, repository: Repository, hidden: HiddenFiles) -> None:
        """The ignore rules and the marks can be got round, as by `git add -f` or `git read-tree`.

        A later `git reset --hard` on the host would then empty or delete the real file.
        """
        if not hidden.masked or not (staged := self._staged(repository)):
            return
        with self._git.reader(repository, staged) as reader:
            wrong = {*_wrong_in_indexes(reader, repository, hidden, staged)}
            wrong.update(_wrong_in_commits(reader, repository, hidden, staged))
        for path in wrong:
            self._refuse(f"{repository.top}/{path}")


def _wrong_in_indexes(
    reader: GitReader, repository: Repository, hidden: HiddenFiles, staged: Mapping[str, str]
) -> Iterator[str]:
    """The index must have the masked files as it had them. One under another name, none empty."""
    masked = hidden.masked
    was = {p: e[:3] for p, e in hidden.tracked.items() if is_among(p, masked)}
    for path, source in staged.items():
        if os.path.dirname(path) == repository.own and read_file(source, 4) == b"DIRC":
            if (entries := reader.entries(read_index(source), masked)) is None:
                raise SandboxError(f"the call left .git/{os.path.basename(path)} unreadable to git")
            now = {name: entry[:3] for name, entry in entries.items()}
            changed = (name for name in {*was, *now} if was.get(name) != now.get(name))
            if path == repository.index:
                yield from changed
            else:
                yield from (n for n in changed if n in entries and entries[n].blob in EMPTY_BLOBS)


def _wrong_in_commits(
    reader: GitReader, repository: Repository, hidden: HiddenFiles, staged: Mapping[str, str]
) -> Iterator[str]:
    """A commit can be made from an index that is gone by now."""
    if not any(within(path, repository.objects) for path in staged):
        return
    fetch_head = read_file(staged.get(f"{repository.own}/FETCH_HEAD", ""), 1 << 20)
    commits = reader.new_commits(re.findall(r"(?m)^[0-9a-f]{40,64}", os.fsdecode(fetch_head)))
    for path, blob in reader.committed(commits, hidden.masked) if commits else ():
        entry = hidden.tracked.get(path)
        is_as_staged = blob == (entry.blob if entry else "")
        is_lost = not blob or blob in EMPTY_BLOBS
        if is_lost and not is_as_staged and os.path.lexists(f"{repository.top}/{path}"):
            yield path

"""What a call's changes to a git folder put into its commits and its index.

A commit is *known* if a ref or reflog led to it before the call. But a call can write any id into
a remote-tracking ref or a reflog, and those are not judged, since a fetch must raise no question.
So such ids are recorded, and make nothing known later. So is each remote that a call adds, since
the user's next fetch may take from it; and each repository with commits that were never judged.

Guarantees: for every ref that moves, unless the call can have fetched it, each commit that is not
known is compared with each of its parents; and what git cannot read, or is over a limit, fails the
call.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

from ..errors import SandboxError
from .index import GitReader
from .layout import MAX_SETTINGS, read_file, read_index
from .objects import verify_objects
from .reader import Blob, Difference, as_lines, is_shared_index, pathspecs, required
from .refs import Refs, holds_refs, is_local, read_refs

MAX_COMMITS, MAX_FILES = 100_000, 1_000_000
_MAX_PARENTS_SEARCHED, _MAX_ALTERNATES = 200, 32
_INDEX = r"((?:worktrees/[^/]+/)?)(index|sharedindex\.[0-9a-f]+)"
_FETCHED = r"refs/remotes/|packed-refs|reftable/"
_REMOTE = r"(?:logs/)?refs/(?:prefetch/)?remotes/([^/]+)/"


class Committed(NamedTuple):
    """A file that a new commit changes, or the index."""

    path: str
    """In the repository."""
    old: Blob | None
    new: Blob | None
    commit: str
    """Empty for the index."""
    parent: str
    """The commit that it is compared with, if any."""
    is_fetched_tag: bool = False
    """Only a tag that came with a fetch leads to it."""


class _Edge(NamedTuple):
    parent: str
    commit: str
    is_fetched_tag: bool = False


class Remotes(Protocol):
    """What is known of a repository's remotes, and of the call's connections."""

    def may_take_over(self, ref: str, other: str) -> bool:
        """Whether a remote-tracking ref may get the id that another had, with no fetch."""

    def may_have_sent(self, ref: str, value: str) -> bool:
        """Whether the call can have fetched this id for this ref."""


class CommitReader:
    """Reads what is new in one git folder."""

    def __init__(
        self,
        reader: GitReader,
        common: str,
        changed: Mapping[str, str | None],
        record: Path,
        remotes: Remotes,
    ) -> None:
        """`changed` is as for `read_refs`. `record` is the file with the unjudged ids."""
        self.reader, self._common, self._changed, self._record = reader, common, changed, record
        self._remotes = remotes
        self._is_new = not os.path.lexists(f"{common}/config")
        if borrows := changed.get("objects/info/alternates"):  # As after `git clone --shared`.
            lines = read_file(borrows, MAX_SETTINGS).split(b"\n")[:_MAX_ALTERNATES]
            with open(reader.folder / "objects/info/alternates", "ab") as file:
                file.writelines(line + b"\n" for line in lines if line.startswith(b"/"))

    def changes(self) -> list[Committed]:
        is_clone = self._is_new and any(re.match(_FETCHED, name) for name in self._changed)
        # A clone is judged only as its branches end up, and `shallow` can hide a commit's parent.
        if is_clone or self._changed.get("shallow"):
            self._remember({self._mark()})
        self._remember({self._mark(name) for name in self._added_remotes()})
        if not is_clone:  # No object of a clone can stand in for one that is trusted.
            written = {name: file for name, file in self._changed.items() if file}
            verify_objects(self.reader, self._common, written)
        edges = self._edges() if any(map(holds_refs, self._changed)) else []
        found = [*self._in_commits(edges)]
        matches = (re.fullmatch(_INDEX, name) for name in self._changed)
        for start in sorted({match[1] for match in matches if match}):
            if not start or self._changed.get(f"{start}HEAD", "kept"):  # Or its worktree is gone.
                found += self._in_index(start)
        if len(found) > MAX_FILES:
            raise _too_much(f"{MAX_FILES:,} changed files")
        return found

    @property
    def is_trustworthy(self) -> bool:
        """Whether all that a known commit leads to was judged, or came from outside any sandbox."""
        return not self._is_new and self._mark() not in self._unjudged

    def head(self, start: str) -> str:
        """A working tree's commit after the call, if any. `start` is its place in the folder."""
        text = self._after(f"{start}HEAD")
        if text.startswith("ref: refs/"):  # A branch's own file comes before `packed-refs`.
            text = self._after(text.removeprefix("ref: "))
        if (f"{start}HEAD", text) in self._refs[1]:
            return self._commits.get(text, "")
        heads = (value for ref, value in self._refs[1] if ref == f"{start}HEAD")
        ranked = sorted(heads, key=lambda value: (f"{start}HEAD", value) in self._refs[0])
        return self._commits.get(ranked[0], "") if ranked else ""

    def _after(self, name: str) -> str:
        file = self._changed.get(name, f"{self._common}/{name}")
        return os.fsdecode(read_file(file or "", 4096).partition(b"\0")[0]).strip()

    def _mark(self, remote: str = "") -> str:
        """What stands in the record for this repository, or for one of its remotes."""
        return self.reader.id_of("mark", os.fsencode(f"{self._common}\0{remote}"))

    def _added_remotes(self) -> set[str]:
        def remotes(file: str) -> set[str]:
            command = ("config", "--no-includes", "--file", "-", "--list", "--name-only")
            keys = self.reader.run(*command, feed=read_file(file, MAX_SETTINGS)) or b""
            return set(re.findall(r"(?m)^remote\.(.+)\.url$", os.fsdecode(keys)))

        found = set()
        for name, file in self._changed.items():
            if file and os.path.basename(name) in ("config", "config.worktree"):
                found |= remotes(file) - remotes(f"{self._common}/{name}")
        return found

    def _remember(self, words: set[str]) -> None:
        if words and (words := words - self._unjudged):
            with open(self._record, "ab", buffering=0) as file:
                file.write(b"\n" + as_lines(sorted(words)))
                os.fsync(file.fileno())
            self._unjudged.update(words)

    @cached_property
    def _refs(self) -> tuple[Refs, Refs]:
        return read_refs(self.reader, self._common, self._changed)

    @cached_property
    def _commits(self) -> dict[str, str]:
        """The commit that each id leads to."""
        return self.reader.resolved({value for side in self._refs for _, value in side}, "commit")

    @cached_property
    def _unjudged(self) -> set[str]:
        return set(self._record.read_text().split()) if self._record.exists() else set()

    @cached_property
    def _known(self) -> set[str]:
        remotes = {name: re.match(_REMOTE, name) for name, _ in self._refs[0]}
        added = {n for n, m in remotes.items() if m and self._mark(m[1]) in self._unjudged}
        ids = (
            value
            for name, value in self._refs[0]
            if name not in added and not (added and _is_tag(name))  # Tags come with a fetch.
            if value not in self._unjudged or (is_local(name) and not _is_tag(name))
            if is_local(name) or not name.endswith("_HEAD")
        )
        return {self._commits[value] for value in ids if value in self._commits}

    def _edges(self) -> list[_Edge]:
        (before, after), commits = self._refs, self._commits
        moved, old = after - before, dict(before)
        local = {(name, value) for name, value in moved if is_local(name)}
        local |= self._unfetched(moved - local)
        self._check_readable(local)
        tracking = (value for name, value in moved - local if name.startswith("refs/remotes/"))
        remote = {commits[value] for value in tracking if value in commits}
        fetched = self._walk(remote, self._known)
        followed = {
            (n, v) for n, v in local if _is_tag(n) and n not in old and commits.get(v) in fetched
        }
        tips = {commits[value] for _, value in local - followed if value in commits}
        if self._is_new and fetched:  # A clone: its history is not the call's work.
            new, edges = self._walk(tips, remote), [_Edge("", tip) for tip in tips]
        else:
            new, edges = self._walk(tips, self._known), []
            tagged = self._walk({commits[value] for _, value in followed}, self._known | tips)
            edges += [_Edge(p, commit, True) for commit, ps in tagged.items() for p in ps or [""]]
        edges += [_Edge(p, commit) for commit, parents in new.items() for p in parents or [""]]
        for name, value in sorted(local):
            if name.startswith("refs/replace/"):
                edges.append(self._replacement(name, value))
            elif name.startswith(("refs/heads/", "refs/remotes/")) and commits.get(value) in new:
                # A branch also loses what only its old commits had, as by `commit --amend`.
                was = (commits[v] for n, v in before - after if n == name and v in commits)
                edges += [_Edge(commit, commits[value]) for commit in was]
        self._record_unjudged({value for _, value in moved - (local - followed)}, tips)
        return list(dict.fromkeys(edges))

    def _unfetched(self, moved: Refs) -> Refs:
        """The remote-tracking refs with an id that their remote neither had nor can have sent."""
        moved = {(name, value) for name, value in moved if name.startswith("refs/")}
        if self._is_new or not moved:
            return set()
        remotes, had = self._remotes, defaultdict[str, list[str]](list)
        for name, value in self._refs[0]:
            had[value] += [name] if name.startswith("refs/remotes/") else []
        return {
            (name, value)
            for name, value in moved
            if not remotes.may_have_sent(name, value)
            if not any(remotes.may_take_over(name, other) for other in had[value])
        }

    def _check_readable(self, refs: Refs) -> None:
        """Or else a later call could supply the object, and move no ref."""
        others = {value for _, value in refs if value not in self._commits}
        if others and len(
            {*self.reader.resolved(others, "tree"), *self.reader.resolved(others, "blob")}
        ) < len(others):
            required(None)

    def _replacement(self, name: str, value: str) -> _Edge:
        replaced = name.rpartition("/")[2].lower()
        is_id = re.fullmatch(r"[0-9a-f]{40,64}", replaced)
        if (
            not is_id
            or not self.reader.resolved([replaced], "commit")
            or value not in self._commits
        ):
            cause = f"the call made {name}, which replaces no commit, so it cannot be judged"
            raise SandboxError(cause, "run `git replace` outside the sandbox")
        return _Edge(replaced, self._commits[value])

    def _record_unjudged(self, ids: set[str], judged: set[str]) -> None:
        ids -= self._unjudged | self._known | judged
        if len(ids) > MAX_COMMITS:
            raise _too_much(f"{MAX_COMMITS:,} refs")
        commits = {value: self._commits.get(value) for value in ids}
        unseen = self._walk(set(filter(None, commits.values())), self._known | judged)
        self._remember({i for i, commit in commits.items() if not commit or commit in unseen})

    def _walk(self, tips: Collection[str], known: Collection[str]) -> dict[str, list[str]]:
        """The commits that `tips` lead to and `known` do not, each with its parents."""
        if not (tips := set(tips).difference(known)):
            return {}
        feed = as_lines([*tips, *(f"^{commit}" for commit in known)])
        command = ("rev-list", "--stdin", "--parents", "--reverse")
        listing = self.reader.run(*command, feed=feed)
        if listing is None:  # Only now, since a call could hide a parent by listing its child.
            files = (f"{self._common}/shallow", self._changed.get("shallow") or "")
            shallow = b"".join(read_file(file, MAX_SETTINGS) for file in files)
            (self.reader.folder / "shallow").write_bytes(shallow)
            listing = self.reader.run(*command, feed=feed)
        rows = map(str.split, required(listing).decode().splitlines())
        return {commit: parents for commit, *parents in rows}

    def _in_commits(self, edges: list[_Edge]) -> Iterator[Committed]:
        if len(edges) > MAX_COMMITS:
            raise _too_much(f"{MAX_COMMITS:,} commits")
        commits = {commit for edge in edges for commit in edge[:2] if commit}
        trees = {"": self.reader.id_of("tree"), **self.reader.resolved(commits, "tree")}
        if not commits <= trees.keys():
            required(None)
        pairs = [(trees[edge.parent], trees[edge.commit]) for edge in edges]
        for edge, differences in zip(edges, self.reader.differences(pairs), strict=True):
            for difference in differences:
                yield Committed(*difference, edge.commit, edge.parent, edge.is_fetched_tag)

    def _in_index(self, start: str) -> Iterator[Committed]:
        name = f"{start}index"
        host = f"{self._common}/{name}"
        was = self._entries(start, read_index(host), {}) or set()
        index = read_index(self._changed.get(name, host) or "")
        if (now := self._entries(start, index, self._changed)) is None:
            raise SandboxError(f"the call left git's {name} unreadable to git")
        head = self.head(start)
        old = {path: blob for path, blob, stage in map(_entry, was - now) if stage == 0}
        new = [*map(_entry, now - was)]
        found = [Difference(path, old.get(path), blob) for path, blob, stage in new if stage != 1]
        found += [Difference(path, old[path], None) for path in old.keys() - {e[0] for e in new}]
        found += self._in_cached_trees(index, now)
        return (Committed(*difference, "", head) for difference in found)

    def _entries(
        self, start: str, index: bytes, changed: Mapping[str, str | None]
    ) -> set[bytes] | None:
        host = {f"{start}{p.name}": str(p) for p in Path(self._common, start).glob("sharedindex.*")}
        for name, file in {**host, **changed}.items():
            if file and is_shared_index(own := name.removeprefix(start)):
                (self.reader.folder / own).write_bytes(read_index(file))
        listing = self.reader.run_on(index, "ls-files", "--stage", "-z") if index else b""
        return None if listing is None else set(listing.split(b"\0")[:-1])

    def _in_cached_trees(self, index: bytes, entries: set[bytes]) -> list[Difference]:
        """An index also names whole trees, which the next commit takes in place of its entries."""
        tree = self.reader.run_on(index, "write-tree", "--missing-ok") if b"TREE" in index else None
        if not tree:
            return []
        listing = required(self.reader.run("ls-tree", "-r", "-z", tree.decode().strip()))
        held = set(
            re.sub(rb"(\d+) \w+ (\w+)(\t[^\0]*\0)", rb"\1 \2 0\3", listing).split(b"\0")[:-1]
        )
        extra = {path: blob for path, blob, _ in map(_entry, held - entries)}
        lacking = {path: blob for path, blob, _ in map(_entry, entries - held)}
        return [Difference(path, lacking.get(path), extra.get(path)) for path in extra | lacking]

    def not_from_known_commits(self, changes: Iterable[Committed]) -> list[Committed]:
        """Leaves out what a switch, merge, rebase or cherry-pick has taken from a known commit.

        That commit must not lead up to the parent, or the change would undo later work.
        """
        by_parent, left = defaultdict(list), list[Committed]()
        for change in changes:
            by_parent[change.parent].append(change)
        for number, (parent, own) in enumerate(by_parent.items()):
            if parent and (staged := {c.path for c in own if not c.commit}):
                in_head = self._in_tree(parent, staged)
                own[:] = [c for c in own if c.commit or in_head.get(c.path) != c.new]
            made = set[tuple[str, str]]()
            if own and number < _MAX_PARENTS_SEARCHED:
                others = list(self._walk(self._known, [parent] if parent else []))
                made = self.reader.committed(others, {c.path for c in own}) if others else made
            left += [c for c in own if (c.path, c.new.id if c.new else "") not in made]
        return left

    def _in_tree(self, commit: str, paths: Collection[str]) -> dict[str, Blob]:
        listing = required(self.reader.run("ls-tree", "-r", "-z", commit, *pathspecs(paths)))
        rows = re.findall(rb"(\d+) \w+ (\w+)\t([^\0]*)\0", listing)
        return {os.fsdecode(path): Blob(int(mode, 8), blob.decode()) for mode, blob, path in rows}

    @cached_property
    def _staged_before(self) -> set[tuple[str, Blob]]:
        starts = ["", *(f"worktrees/{p.name}/" for p in Path(self._common).glob("worktrees/*"))]
        indexes = (self._entries(s, read_index(f"{self._common}/{s}index"), {}) for s in starts)
        return {(path, blob) for rows in indexes for path, blob, _ in map(_entry, rows or ())}

    def was_staged(self, change: Committed) -> bool:
        """Whether an index had that content before the call."""
        return (change.path, change.new) in self._staged_before


def _is_tag(name: str) -> bool:
    return name.startswith("refs/tags/")


def _entry(row: bytes) -> tuple[str, Blob, int]:
    fields, _, path = row.partition(b"\t")
    mode, blob, stage = fields.decode().split()
    return os.fsdecode(path), Blob(int(mode, 8), blob), int(stage)


def _too_much(what: str) -> SandboxError:
    cause = f"the call's new git history has more than {what}, which is too much to judge"
    return SandboxError(cause, "run that git command outside the sandbox")

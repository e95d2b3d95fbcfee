"""The policy for paths, given what a workspace holds: projects below it, and near misses.

Guarantees: it only adds restrictions. A project below the workspace has no say outside its own
folder, and if its file is broken or misnamed, that folder is closed.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.frozen import frozen
from fumehood.policy import Chain, Layer, Policy, PolicyError, PolicyFile, PolicyReader, ReadAccess
from fumehood.policy.rule import Patterns
from fumehood.policy.verdict import PATH_ACTIONS
from fumehood.sandbox import within
from fumehood.sandbox.view.snapshot import Listing, TreeSnapshot

from . import misnamed
from .policies import parsed
from .projects import PROJECT_POLICY

if TYPE_CHECKING:
    from fumehood.policy.files.near_misses import NearMiss

Look = Callable[[str, ReadAccess], TreeSnapshot]
"""Lists a workspace."""
_CLOSED = b"""version: 1
rules: [{who: "*", deny: {read: ["./**"], write: ["./**"]}, why: "This project's policy is broken \
or misnamed, so its folder is closed. Run `fumehood policy check` in it."}]"""


@frozen
class WorkspacePolicy:
    """What one chain may read and change in the workspace as it is."""

    policy: Policy
    read_access: ReadAccess
    near_misses: "tuple[NearMiss, ...]" = ()

    @property
    def notes(self) -> list[str]:
        """About what is left visible. Where a pattern holds as it was meant, a refusal says so."""
        return [f"{m.pattern.origin}: {m.advice}." for m in self.near_misses if not m.more][:3]


def workspace_policy(policy: Policy, chain: Chain, look: Look, state: Path) -> WorkspacePolicy:
    fitter = policy.cache((_Fitter, chain), lambda: _Fitter(policy, chain, state))
    return fitter.current(look)


def tree_of(root: str, files: Iterable[str]) -> TreeSnapshot:
    """A tree that holds just these files, such as those that git tracks."""
    kinds: dict[str, dict[str, str]] = {"": {}}
    for file in files:
        path, kind = file, "f"
        while path:
            path, _, name = path.rpartition("/")
            if name in kinds.setdefault(path, {}):
                break
            kinds[path][name], kind = kind, "d"
    tree = TreeSnapshot(root)
    for folder in sorted(kinds):
        tree.put(folder, Listing(0, 0, 0, False, kinds[folder], []))
    return tree


class _Fitter:
    """Does its work again only when a name in the workspace, or a project's file, has changed."""

    def __init__(self, policy: Policy, chain: Chain, state: Path) -> None:
        self._policy, self._chain, self._state = policy, chain, state
        self._plain = self._last = WorkspacePolicy(policy, ReadAccess(policy, chain))
        self._tree: TreeSnapshot | None = None
        self._readers: dict[str, PolicyReader] = {}
        self._contents: dict[str, bytes] = {}
        self._nested, self._lock = policy, threading.Lock()

    def current(self, look: Look) -> WorkspacePolicy:
        with self._lock:
            tree = look(self._policy.context.workspace, self._plain.read_access)
            if has_new_names := not (self._tree and tree.has_names_of(self._tree)):
                folders = (f"{tree.root}/{f}" for f in tree.holding(".fumehood") if f)
                self._readers = {
                    folder: PolicyReader(f"{folder}/{PROJECT_POLICY}", Layer.PROJECT)
                    for folder in folders
                    if not within(str(self._state), f"{folder}/.fumehood")
                }
            contents = {f: data for f, reader in self._readers.items() if (data := _read(reader))}
            if is_edited := contents != self._contents:
                below = (self._file(*found) for found in contents.items())
                self._nested = Policy([*self._policy.files, *below], self._policy.context)
            if is_edited or has_new_names:
                misses = tuple(self._near_misses(tree))
                if is_edited or misses != self._last.near_misses:
                    self._last = self._with(misses)
            self._tree, self._contents = tree, contents
            return self._last

    def _with(self, misses: "tuple[NearMiss, ...]") -> WorkspacePolicy:
        policy = self._nested
        if more := [miss.as_file() for miss in misses if miss.more]:
            policy = Policy([*policy.files, *more], policy.context)
        return WorkspacePolicy(policy, ReadAccess(policy, self._chain), misses)

    def _near_misses(self, tree: TreeSnapshot) -> "Iterator[NearMiss]":
        files = self._nested.files
        if any(PATH_ACTIONS & {*rule.deny, *rule.ask} for file in files for rule in file.rules):
            from fumehood.policy.files.near_misses import NearMisses

            misses = NearMisses(tree.folders, self._policy.context)
            yield from (miss for file in files for miss in misses.of(file))

    def _file(self, folder: str, data: bytes) -> PolicyFile:
        path = f"{folder}/{PROJECT_POLICY}"
        with contextlib.suppress(PolicyError):
            return _confined(parsed(data, path, Layer.PROJECT, self._state), folder)
        return _confined(parsed(_CLOSED, path, Layer.PROJECT, None), folder)


def _read(reader: PolicyReader) -> bytes | None:
    try:
        misnamed.refuse(misnamed.beside(reader.path), reader.path, [reader.path])
        return reader.read()
    except PolicyError:
        return _CLOSED


def _confined(file: PolicyFile, folder: str) -> PolicyFile:
    """Only its restrictions of paths. The engine keeps those to its `folder`."""

    def kept(lists: Patterns) -> Patterns:
        return {action: patterns for action, patterns in lists.items() if action in PATH_ACTIONS}

    bare = (rule.restrictions() for rule in file.rules)
    rules = (replace(r, ask=kept(r.ask), deny=kept(r.deny), only=kept(r.only)) for r in bare)
    return replace(file, rules=tuple(rules), pins={}, folder=folder)

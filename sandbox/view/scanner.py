"""What of the host a sandbox sees, and what is hidden within that.

Guarantees: every hidden path is real and resolved at the time of the snapshot; fumehood's own
state is hidden wherever a mount would show it.
"""

import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fumehood.frozen import frozen

from ..base_system import COPIED_FOLDERS, may_be_copied
from ..errors import SandboxError
from ..git.above import ABOVE, TreeAbove
from ..git.layout import git_folders, may_name_hooks, object_folders, repositories_in
from ..git.scrubbed import Form, ScrubbedFile, Scrubber
from ..git.spec import Above, GitSpec
from ..spec import RUNTIME, Mount, ReadAccess, Spec, within
from .hard_links import HardLinks
from .index import Hides, TreeIndex
from .mount_table import mounts as host_mounts
from .snapshot import TreeSnapshot, join
from .tool_settings import stand_ins
from .toolchain import SYSTEM_FOLDERS, base_python
from .watcher import FolderEvents

_INDEXES_KEPT, _WATCH_SECONDS = 256, 300
_MAX_LINK_HOPS = 3


@frozen
class WorkspaceLayout:
    """A workspace's symlinks and git folders, which judging needs. Paths are relative to it."""

    links: tuple[str, ...]
    git_folders: tuple[str, ...]
    """Those that git takes for its own, although they are not called `.git`."""
    hooked: tuple[str, ...]
    """Working trees whose own settings may name hooks or further settings."""


class InjectedFile(NamedTuple):
    """A file that a stage starts with, in the place of the host's."""

    data: bytes
    mode: int
    mtime_ns: int


@dataclass(slots=True)
class View:
    """The trees and mounts that one call sees, and the paths that are hidden in them."""

    trees: dict[str, TreeSnapshot]
    """What is staged, by the prefix of its paths in the workspace; and the tree `ABOVE` it."""
    mounts: list[Mount]
    aliases: dict[str, str]
    mount_points: list[str]
    """The host's."""
    began_ns: int
    """A moment before anything was looked at."""
    version: int
    """Of the scanner's events, at that moment."""
    hidden: dict[str, bool] = field(default_factory=dict)
    """Absolute paths, and whether each is a folder."""
    scrubbed: dict[str, ScrubbedFile] = field(default_factory=dict)
    """Those of the hidden files that are shown without their credentials."""
    specials: list[str] = field(default_factory=list)
    """Sockets and FIFOs in the mounts: dead behind an overlay, but alive behind a bind."""
    absent: list[str] = field(default_factory=list)
    """What the tree above the workspace has on the host, and not in the sandbox."""
    injected: dict[str, InjectedFile] = field(default_factory=dict)
    """By absolute path. A hidden file among them needs no mask."""
    edited: list[str] = field(default_factory=list)
    """The hidden files that differ from what is injected for them."""

    def kind(self, path: str) -> str | None:
        """Of an absolute path, in the tree that has it."""
        holding = [tree for tree in self.trees.values() if path.startswith(tree.root + "/")]
        tree = max(holding, key=lambda tree: len(tree.root), default=None)
        return tree.kind(path[len(tree.root) + 1 :]) if tree else None

    def hidden_in(self, root: str) -> dict[str, bool]:
        return {p[len(root) + 1 :]: f for p, f in self.hidden.items() if p.startswith(root + "/")}

    def shows(self, path: str) -> bool:
        roots = [*SYSTEM_FOLDERS, *(m.path for m in self.mounts)]
        return any(within(path, root) for root in roots + [t.root for t in self.trees.values()])


class TreeScanner:
    """Builds each call's `View`, from cached indexes of the trees."""

    def __init__(self, state: Path) -> None:
        self._state, self._cache = str(state), state / "cache"
        self._indexes: OrderedDict[tuple[Mount, str, bool], TreeIndex] = OrderedDict()
        self._lock, self.events = threading.Lock(), FolderEvents()
        self._hard_links, self._scrubber = HardLinks(), Scrubber()

    def close(self) -> None:
        self.events.close()

    def forget(self) -> None:
        """Look at every file's owner again: a change of owner does not show in its folder."""
        with self._lock:
            for index in self._indexes.values():
                index.forget()

    def drop(self, root: str) -> None:
        """For a workspace that is gone for good."""
        with self._lock:
            for key in [key for key in self._indexes if within(key[0].path, root)]:
                self._indexes.pop(key).forget()

    def snapshot(self, root: str, read_access: ReadAccess) -> TreeSnapshot:
        """The same object for as long as no name in the workspace is known to have changed."""
        _check_showable(root)
        return self._snapshot(Mount(root, root), read_access)

    def layout(self, root: str, read_access: ReadAccess) -> WorkspaceLayout:
        tree = self._snapshot(Mount(root, root), read_access)
        return WorkspaceLayout(
            tuple(tree.of_kind("lL")),
            tuple(folder for folder in git_folders(tree) if "/.git/" not in f"/{folder}/"),
            tuple(top for top in tree.holding(".git") if may_name_hooks(f"{tree.root}/{top}")),
        )

    def view(self, spec: Spec) -> View:
        root, git_dir = spec.workspace.root, spec.workspace.git_dir
        _check_showable(root)
        began_ns, version = time.time_ns(), self.events.drain()
        staged = {"": Mount(root, root)}
        if git_dir:
            staged[".git/"] = Mount(git_dir, f"{root}/.git")
        trees = {
            prefix: self._snapshot(mount, spec.read_access) for prefix, mount in staged.items()
        }
        mounts = [mount for mount in spec.mounts if mount.path != git_dir]  # It is staged.
        for venv in trees[""].holding("pyvenv.cfg"):
            mounts += base_python(f"{root}/{venv}", spec.user_home)
        aliases = _aliases({**spec.aliases, **{m.name: m.path for m in mounts}}, spec.aliases)
        if git_dir and os.path.islink(link := f"{root}/.git"):
            named = os.path.normpath(os.path.join(root, os.readlink(link)))
            aliases |= {named: os.path.realpath(link)} if named != os.path.realpath(link) else {}
        points = [mounted.point for mounted in host_mounts()]
        needed = _needed(mounts, root, self._state)
        view = View(trees, needed, aliases, points, began_ns, version)

        if spec.git.above:
            staged[ABOVE] = Mount(spec.git.above.top, spec.git.above.top)
            self._add_above(view, spec.git.above)

        searched = [
            (mount, self._snapshot(mount, spec.read_access)) for mount in self._search(view, spec)
        ]
        view.specials = [f"{s.root}/{path}" for _, s in searched for path in s.of_kind("sS")]
        for mount, snapshot in (*zip(staged.values(), trees.values(), strict=True), *searched):
            self._hide(view, mount, snapshot, spec.read_access)
        for file, stand_in in stand_ins(view.mounts, searched):
            view.scrubbed |= {file: stand_in} if stand_in and file not in view.hidden else {}
            view.hidden[file] = False
        for snapshot in trees.values():
            view.hidden |= dict.fromkeys(self._hard_links.of_hidden(snapshot), False)
        withheld = (p for p in spec.withheld if os.path.isdir(p) and not os.path.islink(p))
        view.hidden |= dict.fromkeys(withheld, True)
        if view.shows(self._state):
            view.hidden[self._state] = True
        for file, shown in spec.stand_ins.items():
            if view.shows(file) and os.path.isfile(file):
                view.scrubbed[file] = ScrubbedFile(Form.SECRET, None, shown or b"\n", 0o100444, 0)
        self._hide_in_git(view, spec.git, searched)
        _drop_covered(view)
        return view

    def later_view(self, spec: Spec) -> View:
        """While the command runs. It also hides the settings that have since been given a login."""
        return self.view(replace(spec, stand_ins={**spec.stand_ins, **spec.current_stand_ins()}))

    def _hide_in_git(
        self, view: View, git: GitSpec, searched: list[tuple[Mount, TreeSnapshot]]
    ) -> None:
        """History that holds what a rule hides, and credentials."""
        own = [*view.trees.values(), *(tree for mount, tree in searched if not mount.toolchain)]
        for tree in own if git.history else ():
            for common, tops in repositories_in(tree):
                if git.history and git.history.hides(common, tops):
                    pools = (f for f in object_folders(common) if not within(tree.root, f))
                    view.hidden |= dict.fromkeys((common, *filter(view.shows, pools)), True)
        trees = [*view.trees.values(), *(tree for _, tree in searched)]

        def shows(path: str) -> bool:
            holding = (tree for tree in trees if path.startswith(tree.root + "/"))
            return any(tree.kind(path[len(tree.root) + 1 :]) == "f" for tree in holding)

        for tree in trees:
            found = self._scrubber.find(tree, shows, [""] if tree.root in git.templates else [])
            view.scrubbed |= {p: file for p, file in found.items() if p not in view.hidden}
        view.hidden |= dict.fromkeys(view.scrubbed, False)

    def _add_above(self, view: View, above: Above) -> None:
        """Its stage takes the place of any mount of that folder."""
        view.mounts = [mount for mount in view.mounts if mount.path != above.top]
        mounted = [*(tree.root for tree in view.trees.values()), *(m.path for m in view.mounts)]
        view.trees[ABOVE], view.absent = self._snapshot_above(above, mounted)

    def _snapshot_above(self, above: Above, mounted: list[str]) -> tuple[TreeSnapshot, list[str]]:
        tree = TreeAbove(above, [*mounted, self._state])
        snapshot = self._indexed((Mount(above.top, above.top), tree.key, False), tree.is_left_out)
        return tree.shown(snapshot)

    def _search(self, view: View, spec: Spec) -> Iterator[Mount]:
        for mount in view.mounts:
            _check_showable(mount.path)
            if os.path.isdir(mount.path):
                yield mount
        installations = [m.path for m in view.mounts if m.search_depth is not None]
        shallow = [*SYSTEM_FOLDERS, *installations]
        for named in spec.searched:
            wanted = os.path.realpath(named)
            for top in shallow:
                if os.path.islink(top) or not (within(wanted, top) or within(top, wanted)):
                    continue
                path = max(top, wanted, key=len)
                name, is_folder = named + path.removeprefix(wanted), os.path.isdir(path)
                if spec.read_access.hides(
                    name, is_folder=is_folder, on_purpose=False, toolchain=True
                ):
                    view.hidden |= {path: is_folder} if os.path.exists(path) else {}
                elif is_folder:
                    yield Mount(path, name, toolchain=True)

    def _indexed(self, key: tuple[Mount, str, bool], hides: Hides) -> TreeSnapshot:
        mount, name = key[0], ascii((key, self._state))
        with self._lock:
            index = self._indexes.pop(key, None)
            depth = mount.search_depth
            index = index or TreeIndex(mount.path, name, self._cache, depth, self.events)
            self._indexes[key] = index
            if len(self._indexes) > _INDEXES_KEPT:
                self._indexes.popitem(last=False)[1].stop_watching()
            for unused in list(self._indexes.values())[:-1]:
                if unused.watcher and time.monotonic() > unused.used_at + _WATCH_SECONDS:
                    unused.stop_watching()
        return index.snapshot(hides)

    def _snapshot(
        self, mount: Mount, read_access: ReadAccess, *, by_link: bool = False
    ) -> TreeSnapshot:
        def hides(path: str, is_folder: bool, is_link: bool) -> bool:
            real, name = f"{mount.path}/{path}", f"{mount.name}/{path}"
            ask = partial(read_access.hides, is_folder=is_folder)
            return (
                real == self._state
                or ask(name, on_purpose=is_link or by_link, toolchain=mount.toolchain)
                # A rule about the place where a file really is holds under any other name.
                or (
                    real != name
                    and not by_link
                    and ask(real, on_purpose=True, toolchain=mount.toolchain)
                )
            )

        return self._indexed((mount, read_access.key, by_link), hides)

    def _hide(
        self,
        view: View,
        mount: Mount,
        snapshot: TreeSnapshot,
        read_access: ReadAccess,
        hops: int = 0,
    ) -> None:
        for kinds, is_folder in (("FS", False), ("D", True)):
            view.hidden |= {
                f"{snapshot.root}/{path}": is_folder for path in snapshot.of_kind(kinds)
            }
        for link in snapshot.of_kind("L"):  # A link cannot be covered, so its target is.
            target = os.path.realpath(join(snapshot.root, link))
            holds_workspace = within(view.trees[""].root, target)
            is_shown = view.shows(target) or may_be_copied(target)
            if os.path.exists(target) and is_shown and not holds_workspace:
                view.hidden[target] = os.path.isdir(target)
        # With `.kube -> dotfiles/kube`, what is hidden as `.kube/config` is hidden over there.
        is_searched = mount.search_depth is None
        for link in snapshot.of_kind("l") if is_searched and hops < _MAX_LINK_HOPS else ():
            if read_access.looks_through(name := f"{mount.name}/{link}"):
                target = os.path.realpath(join(snapshot.root, link))
                is_system = any(within(target, folder) for folder in SYSTEM_FOLDERS)
                is_wanted = within(target, mount.path) or not is_system
                is_shown = view.shows(target) or may_be_copied(target)
                if is_wanted and os.path.isdir(target) and is_shown:
                    beyond = Mount(target, name, mount.toolchain)
                    self._hide(
                        view,
                        beyond,
                        self._snapshot(beyond, read_access, by_link=True),
                        read_access,
                        hops + 1,
                    )


def _aliases(names: Mapping[str, str], outer: Mapping[str, str]) -> dict[str, str]:
    """The links to make. One that lies below an `outer` link is made where that leads."""
    found = {}
    for name, path in names.items():
        link = min((link for link in outer if name.startswith(link + "/")), default=None)
        found[outer[link] + name[len(link) :] if link else name] = path
    return {name: path for name, path in found.items() if name != path}


def _check_showable(path: str) -> None:
    kernel = re.match(r"/(proc|sys)(/|$)|/dev(/(?!shm/)|$)", path)
    if kernel or within(RUNTIME, path) or within(path, RUNTIME):
        raise SandboxError(f"{path} cannot be shown in a sandbox", "name a folder below it")


def _needed(mounts: list[Mount], workspace: str, state: str) -> list[Mount]:
    """Without those that are gone, and the installations that something else shows anyway."""
    kept: list[Mount] = []
    for mount in sorted(mounts, key=lambda m: (len(m.path), m.search_depth is not None)):
        above = (workspace, state, *(m.path for m in kept))
        shown = mount.search_depth is not None and any(within(mount.path, p) for p in above)
        usable = os.path.isdir(mount.path) or os.path.isfile(mount.path)
        if usable and not shown and mount.path not in (workspace, *(m.path for m in kept)):
            kept.append(mount)
    return kept


def _drop_covered(view: View) -> None:
    """Leave out what lies in a hidden folder, unless a mount shows it again."""
    folders = [path for path, is_folder in view.hidden.items() if is_folder]
    covered = {m for m in view.mounts if any(within(m.path, folder) for folder in folders)}
    view.mounts = [m for m in view.mounts if m.search_depth is None or m not in covered]
    roots = {m.path for m in view.mounts} | {tree.root for tree in view.trees.values()}
    roots |= {*SYSTEM_FOLDERS, *COPIED_FOLDERS}

    def is_reached(path: str) -> bool:
        while path not in roots and path != "/":
            path = os.path.dirname(path)
            if view.hidden.get(path):
                return False
        return path != "/"

    view.hidden = {path: is_folder for path, is_folder in view.hidden.items() if is_reached(path)}

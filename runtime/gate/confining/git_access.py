"""What a call is shown of git beyond the workspace.

Guarantees: the repository above a subfolder is shown to `agent` alone, or by a rule; data that a
`.git` or its alternates merely point to is shown only after a yes; and no yes shows a folder
that the policy denies, or history that `git_history.py` hides.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from fumehood.approvals import Item, Scope, Shape
from fumehood.frozen import frozen
from fumehood.lazy_regex import lazy_regex
from fumehood.policy import Policy, ReadAccess
from fumehood.real_path import real_path
from fumehood.rollback import Workspace
from fumehood.runtime.host.git_config import MAX_FILE, Copier, UserSettings
from fumehood.runtime.host.git_settings import Setting
from fumehood.runtime.host.programs import find_program
from fumehood.runtime.host.signing import inside
from fumehood.runtime.result import Result
from fumehood.runtime.state.policies import Policies, user_home
from fumehood.runtime.state.projects import PROJECT_POLICY
from fumehood.runtime.state.state import StateFolder
from fumehood.runtime.state.workspace_policy import tree_of, workspace_policy
from fumehood.sandbox import (
    USER_SETTINGS,
    Above,
    GitSpec,
    Mount,
    Repository,
    TrackedPaths,
    alternates,
    read_file,
    top_of,
    within,
)
from fumehood.sandbox.git.layout import read_index
from fumehood.sandbox.view.snapshot import TreeSnapshot

from ..approval.asker import Asker
from ..call import Call
from ..request import Request, ServiceRequest
from .egress import EgressAuthorizer

if TYPE_CHECKING:
    from fumehood.sandbox.egress.channel import Channel

    from .signing import Signing

_POINTED_TO = (
    "built-in  \"The workspace's .git leads to this repository. A yes shows all its history, and "
    'lets the call commit to it."'
)
_BORROWED = (
    'built-in  "The repository borrows objects from here. A yes shows all the history that they '
    'hold."'
)
_PASSED = frozenset(
    {f"GIT_{who}_{what}" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL", "DATE")}
    | {f"GIT_{kind}_PATHSPECS" for kind in ("LITERAL", "GLOB", "NOGLOB", "ICASE")}
    | {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_INDEX_VERSION", "GIT_DEFAULT_HASH"}
    | {"GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "GIT_MERGE_AUTOEDIT", "GIT_LFS_SKIP_SMUDGE", "EMAIL"}
)
_NO_INDEX = f"{os.devnull}/GIT_INDEX_FILE-is-outside-the-workspace"
_NAMED_PATH = lazy_regex(
    rb'(?im)^[ \t]*(excludesfile|attributesfile|hookspath|path)\s*=\s*"?([/~][^\0\r\n"#;]*)'
)


@frozen
class GitGrant:
    """All that one call gets for git."""

    workspace: Workspace
    spec: GitSpec
    mounts: tuple[Mount, ...]
    variables: Mapping[str, str]
    notes: tuple[str, ...]
    """What is kept from it for want of a yes."""


class GitAccess:
    """One for each conversation and chain."""

    def __init__(self, state: StateFolder, root: str) -> None:
        self._state, self._home = state, user_home()
        self._settings = UserSettings(find_program("git", root) or state.git, self._home)
        self._tracked: tuple[object, TrackedPaths | None] = None, None
        self._policies: dict[str, Policies] = {}
        self._tree: tuple[TrackedPaths | None, TreeSnapshot] = None, TreeSnapshot(root)

    @property
    def user_settings(self) -> list[Setting]:
        return self._settings.of() or []

    def offer_signing(self, workspace: Workspace, egress: EgressAuthorizer) -> None:
        places = [workspace.root, *filter(None, [workspace.git_dir])]

        @cache
        def signing() -> "Signing":
            from .signing import Signing

            return Signing(self._settings.git, places, egress)

        async def serve(channel: "Channel") -> int:
            return await signing().serve(channel)

        if self._state.is_lasting:  # A fleet's job runs for someone else than the key's owner.
            egress.channels["sign"] = serve

    def grant(
        self, root: str, call: Call, read_access: ReadAccess, asker: Asker, request: Request
    ) -> GitGrant | Result:
        """A command that names git waits for any yes. Another runs without what needs one."""
        repository, above, history = self._repository(root, call, read_access), None, None
        policies = []
        if repository and repository.top != root:
            policies = self._policy_above(repository, call, has_rules=read_access.has_rules)
        sights = [read_access, *(ReadAccess(policy, call.chain) for policy in policies)]
        if any(sight.has_rules for sight in sights):
            from .git_history import HistoryGuard

            key = ascii([root, *(sight.key for sight in sights)])
            policies = [call.in_workspace(self._state).policy, *policies]
            history = HistoryGuard(self._state, root, call.chain, policies, key)
        if repository and history and history.hides(repository.common, [repository.top]):
            repository = None
        if repository and repository.top != root:
            above = self._above(root, repository, sights)
        asks = dict(self._asks(root, repository, read_access)) if repository else {}
        if asks and _names_git(request):
            if unanswered := asker.request_approval(call, "call", asks):
                return asker.service.outcome_of(unanswered)
            asks = {}
        withheld = {item.target for item in call.ungranted(asker.state, asks)} if asks else set()
        if repository and repository.common in withheld:
            repository = above = None

        is_elsewhere = repository and not within(repository.common, root)
        workspace = Workspace(root, repository.common if repository and is_elsewhere else None)
        borrowed = [p for p in self._borrowed(root, repository, read_access) if p not in withheld]
        places = [root, *filter(None, [workspace.git_dir])]
        # A fleet's job runs for someone else than the owner of these settings.
        for_owner = not call.chain.others and self._state.is_lasting
        copy = Copier(self._settings, places, read_access, for_owner=for_owner).copy()
        if self._state.is_lasting:
            copy.files[inside.PROGRAM] = inside.SCRIPT
            copy.files[USER_SETTINGS] += inside.SETTINGS
        mounts = (*copy.mounts, *(Mount(path, path, toolchain=True) for path in borrowed))
        spec = GitSpec(
            files=copy.files,
            ignores=copy.ignores,
            templates=tuple(copy.templates),
            borrowed=tuple(borrowed),
            above=above,
            history=history,
            may_show_committed=read_access.is_only_built_in,
            notes=(*copy.notes, *self._named_outside(repository, places, read_access)),
        )
        notes = tuple(
            f"git's data in {path} was not shown. Run a git command to be asked, and answer always."
            for path in sorted(withheld)
            if not request.is_internal
        )
        return GitGrant(workspace, spec, mounts, _variables(places), notes)

    def _repository(self, root: str, call: Call, read_access: ReadAccess) -> Repository | None:
        """The workspace's own, or the one above it, if the chain may come to see it."""
        top = top_of(root)
        if top is None or not (repository := Repository.at(top)).exists():
            return None
        if top != root and not self._may_see_above(root, top, call, read_access):
            return None
        if within(repository.common, root):
            return repository
        if top == root and repository.points_back():  # A linked worktree, or a submodule.
            return None if within(root, repository.common) else repository
        if not self._may_show(root, repository.common, read_access):
            return None
        is_readable = top == root or self._tracked_in(repository) is not None
        return repository if is_readable else None

    def _may_see_above(self, root: str, top: str, call: Call, read_access: ReadAccess) -> bool:
        ceilings = os.environ.get("GIT_CEILING_DIRECTORIES", "").split(":")
        tops = (real_path(path) for path in ceilings if path.startswith("/"))
        if any(within(path, top) and within(root, path) and path != root for path in tops):
            return False
        above = os.stat(top)
        if (above.st_uid, above.st_dev) != (os.geteuid(), os.stat(root).st_dev):
            return False  # git would not use it either.
        if within(root, str(self._state.folder)):
            return False
        # A repository of dotfiles has the whole home folder for its working tree.
        by_default = not call.chain.others and not within(self._home, top)
        return by_default or read_access.shows(top, top, is_folder=True)

    def _may_show(self, root: str, folder: str, read_access: ReadAccess) -> bool:
        holds_more = any(within(path, folder) for path in (root, self._home))
        is_ours = within(folder, str(self._state.folder))
        return not (holds_more or is_ours or read_access.forbids(f"{folder}/HEAD"))

    def _borrowed(
        self, root: str, repository: Repository | None, read_access: ReadAccess
    ) -> list[str]:
        if repository is None:
            return []
        submodules = sorted(glob.glob(f"{glob.escape(repository.common)}/modules/*/objects"))
        named = (found for own in (repository.objects, *submodules) for found in alternates(own))
        return [
            folder
            for folder in dict.fromkeys(named)
            if not within(folder, root) and not within(folder, repository.common)
            if os.path.isdir(f"{folder}/pack") and os.path.isdir(f"{folder}/info")
            if self._may_show(root, folder, read_access)
        ]

    def _asks(
        self, root: str, repository: Repository, read_access: ReadAccess
    ) -> Iterator[tuple[Item, Scope]]:
        common = repository.common
        is_own = common == f"{repository.top}/.git" or within(common, root)
        if not is_own and not repository.points_back():
            yield _ask("use", common, _POINTED_TO)
        for folder in self._borrowed(root, repository, read_access):
            if not read_access.shows(folder, folder, is_folder=True):
                yield _ask("read", folder, _BORROWED)

    def _tracked_in(self, repository: Repository) -> TrackedPaths | None:
        """None if git cannot read the index."""
        try:
            status = os.lstat(repository.index)
        except FileNotFoundError:
            return TrackedPaths(b"")
        key = (repository, status.st_ino, status.st_ctime_ns, status.st_size)
        if (known := self._tracked)[0] != key:
            with self._state.git_index.reader(repository) as reader:
                names = reader.names(read_index(repository.index))
            known = self._tracked = key, None if names is None else TrackedPaths(names)
        return known[1]

    def _policy_above(self, repository: Repository, call: Call, *, has_rules: bool) -> list[Policy]:
        """What would be hidden with the top as the workspace is hidden from here too."""
        state, top, tracked = self._state, repository.top, self._tracked_in(repository)
        if not tracked or not (has_rules or _has_project(tracked)):
            return []
        if top not in self._policies:
            self._policies[top] = Policies(
                top, state.user_policy, call.policies.given, state.folder
            )
        if self._tree[0] is not tracked:
            self._tree = tracked, tree_of(top, tracked.files)
        policy, tree = self._policies[top].current(), self._tree[1]
        return [workspace_policy(policy, call.chain, lambda *_: tree, state.folder).policy]

    def _above(self, root: str, repository: Repository, sights: list[ReadAccess]) -> Above:
        def hides(path: str, is_folder: bool) -> bool:
            return any(read_access.forbids(path, is_folder=is_folder) for read_access in sights)

        top, tracked = repository.top, self._tracked_in(repository) or TrackedPaths(b"")
        key = ascii((root, [read_access.key for read_access in sights]))
        return Above(top, tracked, sights[0].shows(top, top, is_folder=True), hides, key)

    def _named_outside(
        self, repository: Repository | None, places: list[str], read_access: ReadAccess
    ) -> Iterator[str]:
        """A repository's own settings are hostile, so nothing that they name is copied."""
        settings = read_file(f"{repository.common}/config", MAX_FILE) if repository else b""
        for key, value in _NAMED_PATH.findall(settings):
            path = os.path.expanduser(name := os.fsdecode(value.strip()))
            if not os.path.exists(path) or any(within(path, place) for place in places):
                continue
            if not read_access.shows(path, real_path(path), is_folder=os.path.isdir(path)):
                yield (
                    f"git inside went without {name} ({key.decode()}), which this repository's "
                    "settings name outside the workspace. A `read` rule for it would show it."
                )


@lru_cache(maxsize=1)
def _has_project(tracked: TrackedPaths) -> bool:
    return any(path.endswith(PROJECT_POLICY) for path in tracked.files)


def _names_git(request: Request) -> bool:
    is_command = not request.is_internal and not isinstance(request, ServiceRequest)
    return is_command and re.search(r"(?<!\.)\bgit\b", request.text) is not None


def _ask(action: str, folder: str, rule: str) -> tuple[Item, Scope]:
    return Item(action, folder, rule, grantable=True), Scope(action, Shape.EXACT, folder)


def _variables(places: list[str]) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name in _PASSED}
    index = variables.get("GIT_INDEX_FILE", "")
    # git would take a missing index for an empty one, and commit every file as deleted.
    if index and not any(within(real_path(os.path.join(places[0], index)), p) for p in places):
        variables["GIT_INDEX_FILE"] = _NO_INDEX
    return variables

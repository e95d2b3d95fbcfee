"""The policy files that bind a workspace, read again whenever they change.

Guarantees: no argument or variable has a say in which file is the team's, in who the user is, or
in what `~` means to the team. If it cannot be told whether a restriction of the team's is for this
user, there is no policy. The team's file is taken from no cache that others than root can write.
"""

import base64
import contextlib
import grp
import hashlib
import os
import pwd
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fumehood.policy import (
    Context,
    Layer,
    Policy,
    PolicyError,
    PolicyFile,
    PolicyReader,
    from_compiled,
    parse_policy,
    to_compiled,
)
from fumehood.real_path import real_path
from fumehood.runtime.host.atomic import replace_file
from fumehood.sandbox import user_name, within

from . import misnamed, projects
from .projects import PROJECT_POLICY
from .team_file import read_team_policy
from .trust_record import TrustRecord, record_path

_KEPT = 64
_MAX_BYTES = 64 << 20


def beside(team_policy: str) -> Path:
    """Where `policy pull` leaves the team's file in its parsed form."""
    return Path(team_policy).with_name("parsed.json")


def parsed(data: bytes, path: str, layer: Layer, state: Path | None) -> PolicyFile:
    is_team = layer is Layer.TEAM
    name = hashlib.sha256(os.fsencode(f"{layer}:{path}")).hexdigest()[:24]
    own = state / f"cache/policy-{name}" if state and not (is_team and os.geteuid()) else None
    for place in filter(None, (beside(path) if is_team else None, own)):
        with contextlib.suppress(PolicyError):
            kept = PolicyReader(
                str(place), Layer.TEAM if is_team else Layer.USER, _MAX_BYTES
            ).read()
            if file := kept and from_compiled(kept, data, path, layer):
                return file
    file = parse_policy(data, path, layer)
    if own:
        with contextlib.suppress(OSError):  # With no state yet, or no room, it is parsed again.
            _keep(own, to_compiled(file))
    return file


def _keep(place: Path, compiled: bytes) -> None:
    if place.parents[1].stat().st_uid != os.geteuid():
        return
    place.parent.mkdir(exist_ok=True)
    replace_file(place, compiled, durable=False)
    for old in sorted(place.parent.glob("policy-*"), key=os.path.getmtime)[:-_KEPT]:
        old.unlink()


TEAM_POLICY = "/etc/fumehood/policy.yaml"
ACCEPTED = "accepted"
"""The folder of the state that has the draft policies of skills."""
FLEET = "fleet"
"""The folder of the state that has jobs. A file given from there is never trusted."""


def user_home() -> str:
    return real_path(os.path.expanduser("~"))


def given_as_text(given: Mapping[str, bytes | None]) -> dict[str, str]:
    """The `--policy` files as they are stored in JSON."""
    return {path: base64.b64encode(data or b"").decode() for path, data in given.items()}


def given_from_text(stored: Mapping[str, str]) -> dict[str, bytes]:
    return {path: base64.b64decode(text) for path, text in stored.items()}


class Policies:
    """The policy files of one workspace. They are read again for each call."""

    def __init__(
        self,
        workspace: str,
        user_policy: Path,
        given: Mapping[str, bytes | None],
        state: Path | None = None,
        *,
        project: str | None = None,
    ) -> None:
        """`given` has the `--policy` files, with the content of any that cannot be read again.

        `state` is the folder that keeps parsed files, and the trust in projects. `project` is the
        folder whose file binds, where the work is done in another one.
        """
        self.given, self._workspace, self._state = dict(given), workspace, state
        self._project = project = project or workspace
        self._is_job = within(project, f"{state}/{FLEET}")
        # The worker's folders are no part of a job.
        self._folders = [project] if self._is_job else projects.folders_up(project)
        paths = [f"{folder}/{PROJECT_POLICY}" for folder in self._folders]
        self._above = frozenset(paths[1:])
        self.layers = [(TEAM_POLICY, Layer.TEAM), (str(user_policy), Layer.USER)]
        # With FUMEHOOD_HOME=~/.fumehood, the user's file has the name of a project's.
        self.layers += [(path, Layer.PROJECT) for path in paths if path != str(user_policy)]
        self.layers += [
            (path, Layer.PROJECT if path.startswith(f"{state}/{FLEET}/") else Layer.GIVEN)
            for path in given
        ]
        self._sources = [PolicyReader(*place) for place in self.layers]
        self._last: tuple[object, Policy] | None = None
        self._lock = threading.Lock()

    def of_project(self, project: str) -> "Policies":
        """The same, with another folder's file as the project's."""
        user_policy = Path(self.layers[1][0])
        return Policies(self._workspace, user_policy, self.given, self._state, project=project)

    def current(self) -> Policy:
        with self._lock:
            found = {
                source: (data, self._trust_in(source))
                for source in self._sources
                if (data := self._read(source)) is not None
            }
            above = (folder for folder in self._folders[1:] if projects.is_top(folder))
            tops = tuple(top for top in above if top not in ("", user_home()))
            self._refuse_misnamed(tops)
            # Content that has not changed is the very same object, and so is compared at once.
            if self._last is None or self._last[0] != (found, tops):
                files = [self._file(source, *contents) for source, contents in found.items()]
                context = _context(self._workspace, files)
                context = replace(context, project=self._project, tops=tops, is_job=self._is_job)
                self._last = (found, tops), Policy(files, context)
            return self._last[1]

    @property
    def last_files(self) -> tuple[PolicyFile, ...]:
        """Those that gave the latest verdicts."""
        return self._last[1].files if self._last else ()

    def _read(self, source: PolicyReader) -> bytes | None:
        if source.path.startswith(f"{self._state}/{FLEET}/"):
            return self._read_of_job(source)
        if source.layer is Layer.TEAM:
            return read_team_policy(source)
        if source.layer is Layer.PROJECT and source.path in self._above:
            if not os.access(os.path.dirname(source.path), os.F_OK):
                return None
            if self._is_foreign(source):
                projects.check_links(source.path)
        if source.layer is not Layer.GIVEN:
            return source.read()
        path = source.path
        is_draft = self._state and os.path.dirname(path) == f"{self._state}/{ACCEPTED}"
        if is_draft and not os.path.isfile(path):  # Deleting it takes the acceptance back.
            return None
        # A pipe gives its content once, and a file may be gone when its question is answered.
        if self.given[path] is None or (os.path.isfile(path) and not path.startswith("/dev/fd/")):
            self.given[path] = source.read()
        return self.given[path]

    def _read_of_job(self, source: PolicyReader) -> bytes | None:
        """What is wrong in a file is told to the requester, so none of the worker's may be read."""
        real = real_path(source.path)
        if real == source.path or real.startswith(f"{self._project}/"):
            data = source.read()
            if real_path(source.path) == real:  # Another step may have landed a link.
                return data
        raise PolicyError("this policy is a link that leads out of the job's source", source.path)

    def _is_foreign(self, source: PolicyReader) -> bool:
        is_above = source.layer is Layer.PROJECT and source.path in self._above
        return is_above and projects.is_foreign_project(source.path)

    def _folder_of(self, source: PolicyReader) -> str:
        return projects.folder_of(source.path) if source.path in self._above else self._project

    def _trust_in(self, source: PolicyReader) -> TrustRecord | None:
        if source.layer is not Layer.PROJECT or not self._state or self._is_foreign(source):
            return None
        path = str(record_path(self._state, self._folder_of(source)))
        data = PolicyReader(path, Layer.USER).read()
        return None if data is None else TrustRecord.parse(data, path)

    def _file(self, source: PolicyReader, data: bytes, trust: TrustRecord | None) -> PolicyFile:
        is_foreign, folder = self._is_foreign(source), self._folder_of(source)
        try:
            file = parsed(data, source.path, source.layer, self._state)
        except PolicyError as error:
            if is_foreign:
                raise projects.foreign_error(source.path, "is not valid", error.line) from None
            raise
        if trust and (trust.workspace, trust.policy) == (folder, file.digest):
            file = replace(file, trusted_skills=trust.skills)
        if source.layer is Layer.PROJECT and folder != self._project == self._workspace:
            file = replace(file, folder=folder)
        return projects.without_text(file) if is_foreign else file

    def _refuse_misnamed(self, tops: Sequence[str]) -> None:
        in_force = [path for path, _ in self.layers]
        for path, layer in self.layers:
            if path in self.given:
                continue
            if layer is Layer.PROJECT:
                folder = projects.folder_of(path).rstrip("/")
                found = misnamed.of_project(folder, is_top=folder in (self._project, *tops))
            else:
                found = misnamed.of_settings(path, self._state if layer is Layer.USER else None)
            # Another user's stray file above the workspace stops nobody's work.
            own = [f for f in found if path not in self._above or not projects.is_foreign(f)]
            misnamed.refuse(own, path, in_force)


def _context(workspace: str, files: Sequence[PolicyFile]) -> Context:
    gids, account = {os.getegid(), *os.getgroups()}, None
    wants_groups = any(rule.groups for file in files for rule in file.rules)
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(os.geteuid())
        if wants_groups:  # A process can shed a group, as with `sg`. The account cannot.
            gids.update(os.getgrouplist(account.pw_name, account.pw_gid))
    names = {gid: _group_name(gid) for gid in gids if wants_groups}
    groups = set(filter(None, names.values()))
    team = (rule for file in files if file.layer is Layer.TEAM for rule in file.rules)
    for rule in team:
        if not (rule.users or rule.groups) or not rule.restricts:
            continue
        if account is None:
            raise _unknown(f"the user {os.geteuid()}", rule.origin)
        nameless = [gid for gid, name in names.items() if name is None]
        for group in rule.groups or () if nameless else ():
            try:
                groups |= {group} if grp.getgrnam(group).gr_gid in gids else set()
            except KeyError:
                raise _unknown(f"the groups {nameless[0]} and {group}", rule.origin) from None
    account_home = real_path(account.pw_dir) if account else "/nonexistent"
    user = account.pw_name if account else user_name()
    return Context(workspace, user_home(), user, frozenset(groups), account_home)


def _group_name(gid: int) -> str | None:
    with contextlib.suppress(KeyError):
        return grp.getgrgid(gid).gr_name
    return None


def _unknown(what: str, origin: str) -> PolicyError:
    return PolicyError(
        f"{what} cannot be looked up, so it is not known whether this rule binds you; "
        "see that `id` shows names",
        origin,
    )


def given_files(
    policy: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
) -> dict[str, None]:
    paths = [policy] if isinstance(policy, str | os.PathLike) else policy
    return dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths)

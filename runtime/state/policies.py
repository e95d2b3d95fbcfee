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
from fumehood.runtime.host.atomic import replace_file
from fumehood.sandbox import user_name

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
PROJECT_POLICY = ".fumehood/policy.yaml"
ACCEPTED = "accepted"
"""The folder of the state that has the draft policies of skills."""
FLEET = "fleet"
"""The folder of the state that has jobs. A file given from there is never trusted."""


def user_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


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
        self.layers = [
            (TEAM_POLICY, Layer.TEAM),
            (str(user_policy), Layer.USER),
            (f"{project}/{PROJECT_POLICY}", Layer.PROJECT),
        ]
        if self.layers[1][0] == self.layers[2][0]:  # FUMEHOOD_HOME=.fumehood
            del self.layers[2]
        self.layers += [
            (path, Layer.PROJECT if path.startswith(f"{state}/{FLEET}/") else Layer.GIVEN)
            for path in given
        ]
        self._sources = [PolicyReader(*place) for place in self.layers]
        self._trust = state and PolicyReader(str(record_path(state, project)), Layer.USER)
        self._last: tuple[list[bytes | None], Policy] | None = None
        self._lock = threading.Lock()

    def of_project(self, project: str) -> "Policies":
        """The same, with another folder's file as the project's."""
        user_policy = Path(self.layers[1][0])
        return Policies(self._workspace, user_policy, self.given, self._state, project=project)

    def current(self) -> Policy:
        with self._lock:
            found = {
                source: data for source in self._sources if (data := self._read(source)) is not None
            }
            has_project = any(source.layer is Layer.PROJECT for source in found)
            trust = self._trust.read() if self._trust and has_project else None
            # Content that has not changed is the very same object, and so is compared at once.
            contents = [*map(found.get, self._sources), trust]
            if self._last is None or self._last[0] != contents:
                files = [parsed(data, s.path, s.layer, self._state) for s, data in found.items()]
                files = [self._with_trust(file, trust) for file in files]
                context = replace(_context(self._workspace, files), project=self._project)
                self._last = contents, Policy(files, context)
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
        real = os.path.realpath(source.path)
        if real == source.path or real.startswith(f"{self._project}/"):
            data = source.read()
            if os.path.realpath(source.path) == real:  # Another step may have landed a link.
                return data
        raise PolicyError("this policy is a link that leads out of the job's source", source.path)

    def _with_trust(self, file: PolicyFile, trust: bytes | None) -> PolicyFile:
        if file.layer is not Layer.PROJECT or not self._trust or trust is None:
            return file
        record = TrustRecord.parse(trust, self._trust.path)
        holds = (record.workspace, record.policy) == (self._project, file.digest)
        return replace(file, trusted_skills=record.skills) if holds else file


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
    account_home = os.path.realpath(account.pw_dir) if account else "/nonexistent"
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

"""The policy files that bind a workspace, read again whenever they change.

Guarantees: no argument or variable has a say in which file is the team's, in who the user is, or
in what `~` means to the team.
"""

import contextlib
import grp
import os
import pwd
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fumehood.policy import Context, Layer, Policy, PolicyFile, Source
from fumehood.sandbox import user_name

from .policy_cache import parsed
from .trust_record import TrustRecord, record_path

TEAM_POLICY = "/etc/fumehood/policy.yaml"
PROJECT_POLICY = ".fumehood/policy.yaml"


def user_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


class Policies:
    def __init__(
        self,
        workspace: str,
        user_policy: Path,
        given: Mapping[str, bytes | None],
        state: Path | None = None,
    ) -> None:
        """`given` has the `--policy` files, with the content of any that cannot be read again.

        `state` is the folder that keeps parsed files, and the trust in projects.
        """
        self.given, self._workspace, self._state = dict(given), workspace, state
        self.layers = [
            (TEAM_POLICY, Layer.TEAM),
            (str(user_policy), Layer.USER),
            (f"{workspace}/{PROJECT_POLICY}", Layer.PROJECT),
        ]
        if self.layers[1][0] == self.layers[2][0]:  # FUMEHOOD_HOME=.fumehood
            del self.layers[2]
        self.layers += [(path, Layer.GIVEN) for path in given]
        self._sources = [Source(*place) for place in self.layers]
        self._trust = state and Source(str(record_path(state, workspace)), Layer.USER)
        self._last: tuple[list[bytes | None], Policy] | None = None
        self._lock = threading.Lock()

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
                self._last = contents, Policy(files, _context(self._workspace, files))
            return self._last[1]

    @property
    def last_files(self) -> tuple[PolicyFile, ...]:
        """Those that gave the latest verdicts."""
        return self._last[1].files if self._last else ()

    def _read(self, source: Source) -> bytes | None:
        if source.layer is not Layer.GIVEN:
            return source.read()
        # A pipe gives its content once, and a file may be gone when its question is answered.
        path = source.path
        if self.given[path] is None or (os.path.isfile(path) and not path.startswith("/dev/fd/")):
            self.given[path] = source.read()
        return self.given[path]

    def _with_trust(self, file: PolicyFile, trust: bytes | None) -> PolicyFile:
        if file.layer is not Layer.PROJECT or not self._trust or trust is None:
            return file
        record = TrustRecord.parse(trust, self._trust.path)
        holds = (record.workspace, record.policy) == (self._workspace, file.digest)
        return replace(file, vouched=record.skills) if holds else file


def _context(workspace: str, files: Sequence[PolicyFile]) -> Context:
    gids, account_home = {os.getegid(), *os.getgroups()}, "/nonexistent"
    wants_groups = any(rule.groups for file in files for rule in file.rules)
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(os.geteuid())
        account_home = os.path.realpath(account.pw_dir)
        if wants_groups:  # A process can shed a group, as with `sg`. The account cannot.
            gids.update(os.getgrouplist(account.pw_name, account.pw_gid))
    groups = set()
    for gid in gids if wants_groups else ():
        with contextlib.suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return Context(workspace, user_home(), user_name(), frozenset(groups), account_home)


def given_files(
    policy: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
) -> dict[str, None]:
    paths = [policy] if isinstance(policy, str | os.PathLike) else policy
    return dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths)

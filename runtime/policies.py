"""The policy files that bind a workspace, read again whenever they change."""

import contextlib
import grp
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from fumehood.policy import Context, Layer, Policy, parse_policy, read_policy
from fumehood.sandbox import user_name

TEAM_POLICY = "/etc/fumehood/policy.yaml"


def user_home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


class Policies:
    def __init__(
        self, workspace: str, user_policy: Path, given: Mapping[str, bytes | None]
    ) -> None:
        """`given` has the `--policy` files, with the content of any that cannot be read again."""
        self.given = dict(given)
        self.layers = [
            (TEAM_POLICY, Layer.TEAM),
            (str(user_policy), Layer.USER),
            (f"{workspace}/.fumehood/policy.yaml", Layer.PROJECT),
        ]
        if self.layers[1][0] == self.layers[2][0]:  # FUMEHOOD_HOME=.fumehood
            del self.layers[2]
        self.layers += [(path, Layer.GIVEN) for path in given]
        groups = set()
        for gid in {os.getegid(), *os.getgroups()}:
            with contextlib.suppress(KeyError):
                groups.add(grp.getgrgid(gid).gr_name)
        self._context = Context(workspace, user_home(), user_name(), frozenset(groups))
        self._last: tuple[list[bytes | None], Policy] | None = None

    def current(self) -> Policy:
        contents = [self._read(path, layer) for path, layer in self.layers]
        if self._last is None or self._last[0] != contents:
            found = zip(contents, self.layers, strict=True)
            files = [parse_policy(data, *place) for data, place in found if data is not None]
            self._last = contents, Policy(files, self._context)
        return self._last[1]

    def _read(self, path: str, layer: Layer) -> bytes | None:
        if layer is not Layer.GIVEN:
            return read_policy(path, layer)
        # A pipe gives its content once, and a file may be gone when its question is answered.
        if self.given[path] is None or (os.path.isfile(path) and not path.startswith("/dev/fd/")):
            self.given[path] = read_policy(path, layer)
        return self.given[path]


def given_files(
    policy: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
) -> dict[str, None]:
    paths = [policy] if isinstance(policy, str | os.PathLike) else policy
    return dict.fromkeys(os.path.abspath(os.path.expanduser(path)) for path in paths)

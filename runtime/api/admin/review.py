"""Testing, linting and comparing policies."""

import os
import re
from collections.abc import Sequence

from fumehood.policy import Chain, Layer, PolicyFile, parse_policy, read_policy
from fumehood.policy.review import (
    Difference,
    Expectation,
    PolicyWarning,
    check_expectations,
    compare,
    lint,
)
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.call import longest_wait
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import PathLike, places, workspace_at
from fumehood.sandbox import SYSTEM_FOLDERS

from ..policy_tools import in_workspace, policy_files

_TEST_FILES = ("policy.test.yaml", ".fumehood/policy.test.yaml")


@explained()
def try_policy(file: PathLike | None = None, *, workspace: PathLike = ".") -> list[Expectation]:
    """Run a policy test file, and return each expected verdict with the actual one."""
    if file is None:
        defaults = (os.path.normpath(os.path.join(workspace, name)) for name in _TEST_FILES)
        if (file := next(filter(os.path.exists, defaults), None)) is None:
            raise FumehoodError(f"there is no {' or '.join(_TEST_FILES)}; name a file of tests")
    return check_expectations(os.fspath(file), SYSTEM_FOLDERS)


def require_passing_tests(policy: str) -> None:
    """Raises unless the tests beside a policy pass: `policy.test.yaml`, and `NAME.test.yaml`."""
    folder, name = os.path.split(policy)
    wanted = rf"(?i)(policy|{re.escape(os.path.splitext(name)[0])})[._-]tests?\.ya?ml"
    beside = (n for n in sorted(os.listdir(folder or ".")) if re.fullmatch(wanted, n))
    for tests in (os.path.join(folder, n) for n in beside):
        found = check_expectations(tests, SYSTEM_FOLDERS, team=policy)
        if unmet := [expectation for expectation in found if not expectation.met]:
            e = unmet[0]
            raise FumehoodError(
                f"nothing was signed, since {len(unmet):,} of {len(found):,} tests failed. "
                f"{e.origin}: {e.who} {e.decision.action} {e.target}: {e.difference}",
                Outcome.REFUSED,
                f"mend the policy or its tests; `fumehood policy test {tests}` lists the failures",
            )


@explained()
def lint_policy(
    file: PathLike | None = None, *, workspace: PathLike = ".", home: PathLike | None = None
) -> list[PolicyWarning]:
    """Lint one file on its own or, by default, all the files in force together."""
    found = lint_files(policy_files(file, workspace, home))
    return found if file else found + near_misses(workspace, home)


def lint_files(files: Sequence[PolicyFile]) -> list[PolicyWarning]:
    return lint(files, longest_wait())


def near_misses(workspace: PathLike, home: PathLike | None = None) -> list[PolicyWarning]:
    """The paths in force that nearly match what this workspace holds."""
    state, user_policy = places(home)
    policy = Policies(workspace_at(workspace), user_policy, {}, state).current()
    misses = in_workspace(policy, Chain(), state).near_misses if policy.files else ()
    return [PolicyWarning(miss.pattern.origin, miss.advice) for miss in misses]


@explained()
def diff_policies(old: PathLike, new: PathLike) -> list[Difference]:
    """The differences between two policies, by subject, the loosest first."""
    before, after = (
        parse_policy(read_policy(path, Layer.GIVEN) or b"version: 1", path, Layer.TEAM)
        for path in (os.fspath(old), os.fspath(new))
    )
    return compare(before, after)

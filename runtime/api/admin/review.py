"""Testing, linting and comparing policies."""

import os
from collections.abc import Sequence

from fumehood.policy import Layer, PolicyFile, parse_policy, read_policy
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
from fumehood.runtime.state.state import PathLike
from fumehood.sandbox import SYSTEM_FOLDERS

from ..policy_tools import policy_files

_TEST_FILES = ("policy.test.yaml", ".fumehood/policy.test.yaml")


@explained()
def try_policy(file: PathLike | None = None, *, workspace: PathLike = ".") -> list[Expectation]:
    """Run a policy test file, and return each expected verdict with the actual one."""
    if file is None:
        defaults = (os.path.normpath(os.path.join(workspace, name)) for name in _TEST_FILES)
        if (file := next(filter(os.path.exists, defaults), None)) is None:
            raise FumehoodError(f"there is no {' or '.join(_TEST_FILES)}; name a file of tests")
    return check_expectations(os.fspath(file), SYSTEM_FOLDERS)


@explained()
def lint_policy(
    file: PathLike | None = None, *, workspace: PathLike = ".", home: PathLike | None = None
) -> list[PolicyWarning]:
    """Lint one file on its own or, by default, all the files in force together."""
    return lint_files(policy_files(file, workspace, home))


def lint_files(files: Sequence[PolicyFile]) -> list[PolicyWarning]:
    return lint(files, longest_wait())


@explained()
def diff_policies(old: PathLike, new: PathLike) -> list[Difference]:
    """The differences between two policies, by subject, the loosest first."""
    before, after = (
        parse_policy(read_policy(path, Layer.GIVEN) or b"version: 1", path, Layer.TEAM)
        for path in (os.fspath(old), os.fspath(new))
    )
    return compare(before, after)

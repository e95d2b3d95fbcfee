"""A file of expected verdicts, checked against the policy files that it names and no others."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import Field

from fumehood.frozen import frozen

from ..errors import PolicyError
from ..files.document import read_yaml
from ..files.models import Approver, Lifetime, Model, Text, Texts, validated
from ..files.reader import parse_policy, read_policy
from ..policy import Policy
from ..rule import Context, Layer, PolicyFile
from ..subject import Chain, Subject
from ..verdict import Action, Decision, Verdict


@frozen
class Expectation:
    """An expected verdict, and the actual decision."""

    origin: str
    who: str
    target: str
    expected: Verdict
    decision: Decision
    approver: str | None = None
    """`any` or `other`, if the test says who may answer."""
    always: float | None = None
    """For how many seconds a grant should hold, if the test says so."""

    @property
    def met(self) -> bool:
        return not self.difference

    @property
    def difference(self) -> str:
        """What was expected and what came instead. Empty if they agree."""
        decision = self.decision
        if decision.verdict is not self.expected:
            return f"expected {self.expected!s}, got {decision.verdict!s}"
        approver = "other" if decision.terms.other_approver else "any"
        if self.approver not in (None, approver):
            return f"expected approver: {self.approver}, got {approver}"
        always = decision.terms.always if decision.grantable else 0
        if self.always is not None and self.always != always:
            return f"expected always: {_lifetime(self.always)}, got {_lifetime(always)}"
        return ""


def _lifetime(seconds: float) -> str:
    if seconds in (0, math.inf):
        return "true" if seconds else "false"
    return f"{seconds / 3600:g}h" if seconds % 3600 == 0 else f"{seconds:g}s"


class _Case(Model):
    who: Texts = Field(min_length=1)
    why: str | None = None
    depth: int = Field(0, ge=0)
    user: Text = "user"
    groups: Texts = Field([])
    installed: bool = False
    by_model: bool = False
    allow: dict[Action, Texts] = Field({})
    ask: dict[Action, Texts] = Field({})
    deny: dict[Action, Texts] = Field({})
    approver: Approver | None = None
    always: Lifetime | None = None


class _Files(Model):
    team: Text | None = None
    user: Text | None = None
    project: Text | None = None
    trusted: bool = False


class _Tests(Model):
    version: str
    files: _Files | None = None
    tests: list[_Case] = Field(min_length=1)


def check_expectations(
    path: str, toolchain: Sequence[str], team: str | None = None
) -> list[Expectation]:
    """`toolchain` has the folders that every sandbox shows.

    `team` is the file to test, if the tests name none and have no `policy.yaml` beside them.
    """
    document = read_yaml(read_policy(path, Layer.GIVEN) or b"", path)
    tests = validated(_Tests, document, path, "file of tests")
    has_usual = os.path.exists(os.path.join(os.path.dirname(path), "policy.yaml"))
    default = os.path.abspath(team) if team and not has_usual else "policy.yaml"
    named = tests.files or _Files(team=default)
    files = list(_policy_files(named, os.path.dirname(path)))
    policies: dict[Context, Policy] = {}
    found = []
    for index, case in enumerate(tests.tests):
        line = document.line_of(("tests", index))
        context = Context("/workspace", f"/home/{case.user}", case.user, frozenset(case.groups))
        policy = policies.setdefault(context, Policy(files, context))
        if not (requests := list(_requests(case))):
            raise PolicyError("this test expects nothing; add `allow`, `ask` or `deny`", path, line)
        if not case.ask and (case.approver, case.always) != (None, None):
            raise PolicyError("`approver` and `always` are for a test that has `ask`", path, line)
        for verdict, action, number, target in requests:
            terms = (case.approver, case.always) if verdict is Verdict.ASK else (None, None)
            line = document.line_of(("tests", index, str(verdict), action, number))
            is_tool = any(f"{os.path.normpath(target)}/".startswith(f"{t}/") for t in toolchain)
            for who in case.who:
                try:
                    decision = policy.explain(_chain(who, case), action, target, toolchain=is_tool)
                except PolicyError as error:
                    raise PolicyError(error.cause, path, line) from None
                found.append(Expectation(f"{path}:{line}", who, target, verdict, decision, *terms))
    return found


def _policy_files(named: _Files, folder: str) -> Iterator[PolicyFile]:
    for layer in (Layer.TEAM, Layer.USER, Layer.PROJECT):
        if name := getattr(named, layer):
            path = os.path.normpath(os.path.join(folder, name))
            file = parse_policy(read_policy(path, Layer.GIVEN) or b"", path, layer)
            is_trusted = layer is Layer.PROJECT and named.trusted
            yield replace(file, trusted_skills=()) if is_trusted else file


def _requests(case: _Case) -> Iterator[tuple[Verdict, Action, int, str]]:
    for verdict in Verdict:
        for action, targets in getattr(case, str(verdict)).items():
            yield from ((verdict, action, *numbered) for numbered in enumerate(targets))


def _chain(who: str, case: _Case) -> Chain:
    names = [name for part in who.lower().split(",") if (name := part.strip()) != "agent"]
    subjects = (Subject(n, installed=case.installed, chosen=not case.by_model) for n in names)
    return Chain(tuple(subjects), case.depth)

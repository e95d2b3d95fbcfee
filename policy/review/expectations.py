"""A file of expected verdicts, checked against the policy files that it names and no others."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import Field

from fumehood.frozen import frozen

from ..errors import PolicyError
from ..files.document import read_yaml
from ..files.models import Model, Text, Texts, validated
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

    @property
    def met(self) -> bool:
        return self.decision.verdict is self.expected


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


class _Files(Model):
    team: Text | None = None
    user: Text | None = None
    project: Text | None = None
    trusted: bool = False


class _Tests(Model):
    version: str
    files: _Files = Field(default_factory=lambda: _Files(team="policy.yaml"))
    tests: list[_Case] = Field(min_length=1)


def check_expectations(path: str, toolchain: Sequence[str]) -> list[Expectation]:
    """`toolchain` has the folders that every sandbox shows."""
    document = read_yaml(read_policy(path, Layer.GIVEN) or b"", path)
    tests = validated(_Tests, document, path, "file of tests")
    files = list(_policy_files(tests.files, os.path.dirname(path)))
    policies: dict[Context, Policy] = {}
    found = []
    for index, case in enumerate(tests.tests):
        line = document.line_of(("tests", index))
        context = Context("/workspace", f"/home/{case.user}", case.user, frozenset(case.groups))
        policy = policies.setdefault(context, Policy(files, context))
        if not (requests := list(_requests(case))):
            raise PolicyError("this test expects nothing; add `allow`, `ask` or `deny`", path, line)
        for verdict, action, number, target in requests:
            line = document.line_of(("tests", index, str(verdict), action, number))
            is_tool = any(f"{os.path.normpath(target)}/".startswith(f"{t}/") for t in toolchain)
            for who in case.who:
                try:
                    decision = policy.decide(_chain(who, case), action, target, toolchain=is_tool)
                except PolicyError as error:
                    raise PolicyError(error.cause, path, line) from None
                found.append(Expectation(f"{path}:{line}", who, target, verdict, decision))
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

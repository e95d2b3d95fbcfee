"""`lock: [skills]`: refusing the skills, plugins and servers that the team's file does not pin."""

import json
import re
from collections.abc import Iterable

from fumehood.policy import Chain, Policy, Subject
from fumehood.policy.rule import PIN_KEYS, SKILLS
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Denial, Outcome

_WHY = "The team's policy locks skills, and does not pin this one as it is."


def unapproved(policy: Policy, chain: Chain) -> list[Denial]:
    return [
        Denial(s.name, SKILLS, s.name, f'{policy.locks[SKILLS]}  "{_WHY}"', _fix(s))
        for s in policy.unapproved(chain)
    ]


def check_approved(policy: Policy, subjects: Iterable[Subject]) -> None:
    """For what is installed, added or loaded outside a call."""
    if refused := policy.unapproved(Chain(tuple(subjects))):
        names = ", ".join(dict.fromkeys(subject.name for subject in refused))
        message = f"{policy.locks[SKILLS]} locks skills, and does not pin this content of {names}"
        raise FumehoodError(message, Outcome.REFUSED, _fix(refused[0]))


def pin_of(subject: Subject) -> tuple[str, str]:
    """The key of a policy file, and the line under it, that pin this very content."""
    kind, _, name = subject.name.partition(":")
    key = name if re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name) else json.dumps(name)
    digest = subject.digest.removeprefix("sha256:")
    return PIN_KEYS[kind], f'{key}: {{digest: "sha256:{digest}"}}'


def _fix(subject: Subject) -> str:
    key, line = pin_of(subject)
    return f"ask for this in the team's `{key}`: {line}"

"""`lock: [skills]`: refusing the skills, plugins and servers that the team's file does not pin."""

import json
import re
from collections.abc import Iterable

from fumehood.policy import Chain, Policy, Subject
from fumehood.policy.pins import UNPINNED
from fumehood.policy.rule import PIN_KEYS, SKILLS
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Denial, Outcome


def unapproved(policy: Policy, chain: Chain) -> list[Denial]:
    return [
        Denial(s.name, SKILLS, s.name, f'{policy.locks[SKILLS]}  "{UNPINNED}"', _fix(s))
        for s in policy.unapproved(chain)
    ]


def check_approved(policy: Policy, subjects: Iterable[Subject]) -> None:
    """For what is installed, added or loaded outside a call."""
    if refused := policy.unapproved(Chain(tuple(subjects))):
        names = ", ".join(dict.fromkeys(subject.name for subject in refused))
        message = f"{policy.locks[SKILLS]} locks skills, and does not pin this content of {names}"
        raise FumehoodError(message, Outcome.REFUSED, _fix(refused[0]))


def pin_lines(subjects: Iterable[Subject]) -> list[str]:
    """The lines of a policy file that pin these, as they are now."""
    by_key: dict[str, list[str]] = {}
    for key, line in map(_pin, subjects):
        by_key.setdefault(key, [f"{key}:"]).append(f"  {line}")
    return [line for lines in by_key.values() for line in lines]


def _pin(subject: Subject) -> tuple[str, str]:
    """The key of a policy file, and the line under it, that pin this very content."""
    kind, _, name = subject.name.partition(":")
    key = name if re.fullmatch(r"[a-z0-9][a-z0-9_.-]*", name) else json.dumps(name)
    digest = subject.digest.removeprefix("sha256:")
    return PIN_KEYS[kind], f'{key}: {{digest: "sha256:{digest}"}}'


def _fix(subject: Subject) -> str:
    key, line = _pin(subject)
    return f"ask for this in the team's `{key}`: {line}"

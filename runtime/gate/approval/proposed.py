"""What both proposing something and acting on its yes need."""

from typing import Any

from fumehood.approvals import Question
from fumehood.policy import Decision, Verdict
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Denial, Outcome


def unless_denied(decision: Decision) -> Decision:
    """What the policy denies is refused, neither proposed nor acted on."""
    if decision.verdict is Verdict.DENY:
        raise FumehoodError(f"{Denial.of(decision).sentence} {decision.rule}", Outcome.REFUSED)
    return decision


def content_of(question: Question) -> Any:
    return question.context["proposal"]["content"]

"""Acting on a yes to a proposal."""

from collections.abc import Callable

from fumehood.approvals import Question, State as Status
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State

Enact = Callable[[State, Question], str]
"""Does what a proposal showed, and says so in a sentence. `state` may be another workspace's.

After a crash it is called again for the same question, and must then do nothing twice. If it
raises a `FumehoodError` whose outcome is `refused`, the question closes as denied; after any other
it stays open.
"""


def _enact_for(kind: str) -> Enact | None:
    """For any other kind, whoever asked acts on the yes."""
    if kind == "memory":
        from fumehood.runtime.tools.memory.enact import enact
    elif kind == "schedule":
        from fumehood.runtime.schedules.enact import enact
    elif kind == "skill":
        from fumehood.runtime.conversations.learning.enact import enact
    else:
        return None
    return enact


def enacted(state: State, question: Question) -> tuple[Status, str]:
    """Acts on a yes. Returns the state in which the question closes, and why."""
    if (enact := _enact_for(question.kind)) is None:
        return Status.ALLOWED, ""
    try:
        return Status.ALLOWED, enact(state, question)
    except FumehoodError as error:
        if error.outcome is not Outcome.REFUSED:
            raise
        return Status.DENIED, str(error)

"""Acting on a yes to a proposal."""

import importlib
from collections.abc import Callable, Mapping

from fumehood.approvals import Question
from fumehood.approvals import State as Status
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import State

Enact = Callable[[State, Question], str]
"""Does what a proposal showed, and says so in a sentence. `state` may be another workspace's.

After a crash it is called again for the same question, and must then do nothing twice. If it
raises a `FumehoodError` whose outcome is `refused`, the question closes as denied; after any other
it stays open.
"""

_ENACTED_IN: Mapping[str, str] = {
    "memory": "fumehood.runtime.tools.memory.enact",
    "schedule": "fumehood.runtime.schedules.enact",
    "skill": "fumehood.runtime.conversations.learning.enact",
}
"""For each kind, the module whose `enact` acts on a yes. For any other kind, whoever asked does."""


def enacted(state: State, question: Question) -> tuple[Status, str]:
    """Acts on a yes. Returns the state in which the question closes, and why."""
    if (module := _ENACTED_IN.get(question.kind)) is None:
        return Status.ALLOWED, ""
    enact: Enact = importlib.import_module(module).enact
    try:
        return Status.ALLOWED, enact(state, question)
    except FumehoodError as error:
        if error.outcome is not Outcome.REFUSED:
            raise
        return Status.DENIED, str(error)

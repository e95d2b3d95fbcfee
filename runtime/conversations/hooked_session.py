"""A session whose turns, endings and compactions are subject to hooks and to `maxTurns`."""

from collections.abc import Callable
from itertools import takewhile

from fumehood.runtime.agent.messages import Reply
from fumehood.runtime.agent.stop import StopError
from fumehood.runtime.result import Outcome, Result

from .session import StoredSession
from .storage.transcript import enqueue


class HookedSession(StoredSession):
    """The session of every loop."""

    _turns: int | None = None
    _is_asking = False

    def ask_model(self) -> None:
        if remarks := self._active.hooks.before_reply(self._context.gate):
            self._transcript.add(remarks)
        self._take_turn()
        self._is_asking = True
        try:
            super().ask_model()
        finally:
            self._is_asking = False

    def _take_turn(self) -> None:
        if self._turns is None:  # A resumed loop has taken those since its last answer.
            replies = (m for m in reversed(self._transcript.messages) if isinstance(m, Reply))
            self._turns = len(list(takewhile(lambda reply: reply.calls, replies)))
        for skill in self._context.skills:
            if (most := skill.restrictions.max_turns) and self._turns >= most:
                message = f"{skill.name} was not done within its `maxTurns` of {most}."
                raise StopError(Result(outcome=Outcome.REFUSED, message=message))
        self._turns += 1

    def add_pending_input(self, answer: str) -> bool:
        if (has_more := super().add_pending_input(answer)) or self._active.is_user_facing:
            return has_more
        if objection := self._active.hooks.objection(answer, self._context.gate):
            self._transcript.add(objection)
        return bool(objection)

    def _compact(self, tokens: int, notes: Callable[[], str]) -> bool:
        hooks, gate = self._active.hooks, self._context.gate
        trigger = "auto" if self._is_asking else "manual"
        if not (hooks.may_compact(gate, trigger) and super()._compact(tokens, notes)):
            return False
        if (remarks := hooks.compacted(gate, trigger)) and self._is_asking:
            self._transcript.add(remarks)
        elif remarks:
            enqueue(self._context.store, self._transcript.id, remarks)
        return True

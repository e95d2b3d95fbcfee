"""An `agent` step."""

from ..conversation import Conversation
from ..gate import Gate
from ..result import Outcome
from .post import Post
from .record import Record, influence_of


class Talk:
    def __init__(self, post: Post, gate: Gate, task: str) -> None:
        # A task that starts with /name would count as the person's choice of that skill.
        self._post, self._task = post, "Do this: " * task.lstrip().startswith("/") + task
        self._gate = gate.asking(post.ask)

    def run(self) -> Record:
        order, gate = self._post.order, self._gate
        with Conversation._on(gate) as conversation:
            done = conversation.run(self._task, model=order.model, base_url=order.base_url)
        if done.ending.outcome is not Outcome.APPLIED:
            return Record.failed(done.ending.message, done.ending.outcome)
        heard = influence_of(gate.swayed(gate.chain()).others)
        return Record("done", status=0, output=done.answer, influence=heard)

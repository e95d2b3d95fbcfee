"""The `todo` tool: a model's list of the steps of its task, which the user sees."""

from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, Field

from fumehood.runtime.agent.tool_provider import nothing_ran
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome, Result

MAX_STEPS = 50


class Todo(BaseModel):
    """Show the user your plan for a task of several steps. Call it again, with the whole list,
    when a step is done or the plan changes."""

    steps: list[Annotated[str, Field(min_length=1, max_length=300)]] = Field(max_length=MAX_STEPS)
    done: int = Field(0, ge=0, description="How many are done. The next is the one under way.")

    @property
    def text(self) -> str:
        marks = ["[x]"] * self.done + ["[>]"] + ["[ ]"] * len(self.steps)
        pairs = zip(marks, self.steps, strict=False)
        return "\n".join(f"{mark} {' '.join(step.split())}" for mark, step in pairs)

    @property
    def label(self) -> str:
        return f"todo: {self.done} of {len(self.steps)} done"

    def run(self, gate: Gate) -> Result:
        if self.done > len(self.steps):
            return nothing_ran("`done` is more than the number of steps")

        def show(write: Callable[[bytes], object]) -> Result:
            write(self.text.encode(errors="replace"))
            return Result(outcome=Outcome.APPLIED, status=0)

        return gate.use("todo", self.label, show)

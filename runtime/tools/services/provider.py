"""The model's `service` tool."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from fumehood.runtime.agent.tool_provider import (
    FunctionTool,
    ToolContext,
    function_tool,
    nothing_ran,
)
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome, Result

from .process import TOOL
from .services import MAX_WAIT, Services, ServiceTable


class Arguments(BaseModel):
    """Run a server or a watcher in the background, until this conversation ends. Later shell
    calls reach it at localhost, and share its /tmp. The files that it has finished writing are
    applied to the workspace before each of your calls. `start` waits until it listens, and
    restarts one of the same name. `output` gives what it has written since. `expose` asks the user
    to open its port to their browser."""

    action: Literal["start", "output", "stop", "list", "expose"]
    name: str = "server"
    command: str = Field("", description="For start: a bash command line.")
    port: int | None = Field(None, description="For start and expose, if you know it.")
    wait: float | None = Field(
        None, ge=0, le=MAX_WAIT, description="Seconds to wait for the port, or for more output."
    )


class ServiceToolProvider:
    """Provides the `service` tool, and stops the services when the conversation closes."""

    def __init__(self, top: Gate) -> None:
        self._table = ServiceTable()
        top.confinement.services.has_tool = True

    def tools(self, context: ToolContext) -> list[FunctionTool]:
        return [function_tool(TOOL, Arguments, partial(self._use, context))]

    def system_text(self, context: ToolContext) -> str:
        return ""

    def close(self) -> None:
        self._table.close()

    def _use(self, context: ToolContext, asked: Arguments) -> Result:
        result = self._do(context, asked)
        # These outcomes end a task, which a model's mistake or a dead server must not do.
        ends_task = result.status is None and result.outcome in (Outcome.INVALID, Outcome.FAILED)
        return replace(result, outcome=Outcome.REFUSED) if ends_task else result

    def _do(self, context: ToolContext, asked: Arguments) -> Result:
        services = Services(context.gate, self._table, context.is_stopped, context.is_cancelled)
        name = asked.name
        if asked.action == "start" and not asked.command.strip():
            return nothing_ran("start needs a command")
        words = {"start": f" {name}: {asked.command}", "list": ""}.get(asked.action, f" {name}")
        context.observer.call(
            TOOL, context.gate.state.redactor.text(f"service {asked.action}{words}")
        )
        match asked.action:
            case "start":
                return services.start(name, asked.command, port=asked.port, wait=asked.wait)
            case "output":
                return services.output(name, wait=asked.wait or 0)
            case "stop":
                return services.stop(name)
            case "expose":
                return services.expose(name, port=asked.port)
        return context.gate.use(TOOL, "service list", partial(_list, services))


def _list(services: Services, out: Callable[[bytes], object]) -> Result:
    out(("\n".join(map(str, services.list())) or "No service has been started.").encode())
    return Result(outcome=Outcome.APPLIED, status=0)

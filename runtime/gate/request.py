"""What the gate is asked for: one type for each kind of request."""

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING

from fumehood.approvals import Item, Scope
from fumehood.credentials import Binding
from fumehood.frozen import frozen
from fumehood.policy import Action
from fumehood.runtime.result import Outcome, Result
from fumehood.sandbox import Egress, Streams

from .preamble import as_text

if TYPE_CHECKING:
    from fumehood.sandbox.view.reader import ViewReader

Asks = Mapping[Item, Scope | None]
"""What needs a yes, each with what "always" would grant."""
InProcessTool = Callable[[Callable[[bytes], object]], Result]
"""What the runtime does itself for a tool. It is given a function that takes its output."""


@frozen
class Request:
    """A command of the person's, a model's or a plugin's."""

    command: str | Sequence[str]
    """A line for the shell, or an argument vector."""
    streams: Streams
    seconds: float | None = None
    tool: str | None = None
    id: str | None = None
    """The call's id, for a caller who must find out after a crash whether it has landed."""
    lent: Mapping[Binding, str] = field(default_factory=dict, repr=False)
    """Secrets for this call alone, with their values. They are treated like stored ones."""
    is_last: bool = False
    """No call follows in its conversation, so what it leaves in /tmp is reported."""
    is_hook: bool = False
    """A plugin's hook, whose notes nobody reads."""
    mcp_login: str = ""
    """The MCP server that it connects to with a stored login. No other call gets that login."""
    live: bool = False
    """It sees later edits, and what it has finished writing is applied while it runs."""
    publish: Sequence[int] = ()
    """The ports of a live command that are opened on the host's loopback."""
    on_note: Callable[[str], object] | None = None
    """Takes, from any thread, what cannot wait until the command has ended."""
    cwd: str | None = None
    """A folder as the sandbox sees it: absolute, or relative to the workspace."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the command's variables. `run` rules judge these two as `cd` and `export`."""
    on_end: Callable[[int, str], object] | None = None
    """For a shell line that ends in another folder, or has started a job: it is told the status
    and the folder, by the command's own word."""
    on_exports: Callable[[Mapping[str, str | None]], object] | None = None
    """With `on_end`: it is told the exported variables that the line has changed, or unset."""
    on_signs: Callable[[set[int], bool], bool] | None = None
    """See `Spec.on_signs`."""
    guarded: Collection[str] = ()
    """If it opens one of these files, it is stopped, and nothing of it is kept or passed on."""
    on_guarded: Callable[[str], object] | None = None

    @property
    def text(self) -> str:
        return self._line

    @property
    def _line(self) -> str:
        line = self.command if isinstance(self.command, str) else shlex.join(self.command)
        return as_text(self.cwd, self.env) + line

    @property
    def is_internal(self) -> bool:
        """The command is the runtime's own. `run` rules skip it, and no skill's script is in it."""
        return False


@frozen
class InternalRequest(Request):
    """A command of the runtime's own, such as the one behind a file tool."""

    label: str = ""
    prepares: bool = False
    """It is a tool's first step. Only the tool sees its output, which is not redacted."""
    direct: "Callable[[ViewReader, Callable[[bytes], object]], int] | None" = None
    """Does what the command would, by reading alone. It is given the output, and returns the
    status. The command runs only if it raises `NeedsSandboxError`."""

    @property
    def text(self) -> str:
        return self.label

    @property
    def is_internal(self) -> bool:
        return True


@frozen
class ServiceRequest(Request):
    """A command that runs until it is ended. Its output is not redacted.

    Unless it is `live`, its changes are dropped.
    """

    label: str | None = None
    """Set if the command is the runtime's own."""

    @property
    def text(self) -> str:
        return self.label or self._line

    @property
    def is_internal(self) -> bool:
        return self.label is not None


@frozen
class Permission:
    """What an in-process tool does besides being used, such as to spawn or to write a memory."""

    action: Action
    target: str
    lasting: bool = False
    """It cannot be undone, so the subjects that influence the conversation are judged too."""


def _do_nothing(_: Callable[[bytes], object]) -> Result:
    return Result(outcome=Outcome.APPLIED)


@frozen
class InProcessRequest:
    """A tool that runs no command. A question about it shows the stdin of `streams`."""

    tool: str | None
    text: str
    streams: Streams
    run: InProcessTool = _do_nothing
    permissions: Sequence[Permission] = ()
    asks: Asks = field(default_factory=dict)
    """What it needs a yes for, whatever the policy says."""
    id: str | None = None
    run_online: Callable[[Egress, Callable[[bytes], object]], Result] | None = None
    """In place of `run`, for a tool that makes requests. They go through this egress proxy."""


AnyRequest = Request | InProcessRequest


def prepares(request: AnyRequest) -> bool:
    return isinstance(request, InternalRequest) and request.prepares

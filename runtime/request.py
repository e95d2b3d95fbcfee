"""What the gate is asked for."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING

from fumehood.approvals import Item, Scope
from fumehood.credentials import Binding
from fumehood.frozen import frozen
from fumehood.policy import Action
from fumehood.sandbox import Streams

from .call import Call
from .doorkeeper import EgressAuthorizer
from .result import Result

if TYPE_CHECKING:
    from fumehood.sandbox.running import Running

Asks = Mapping[Item, Scope | None]
"""What needs a yes, each with what "always" would grant."""
Errand = Callable[[Callable[[bytes], object]], Result]
"""What the runtime does itself for a tool, in place of a command. It is given its output."""


@frozen
class Need:
    """What an errand does besides using its tool, such as to spawn or to write a memory."""

    action: Action
    target: str
    lasting: bool = False
    """It cannot be undone, so those who influence the conversation have a say too."""


@frozen
class Request:
    command: str | Sequence[str]
    """A line for the shell, or an argument vector."""
    streams: Streams
    seconds: float | None = None
    tool: str | None = None
    label: str | None = None
    """Set if the command is the runtime's own, on behalf of a file tool: `run` rules skip it."""
    prepares: bool = False
    """It is such a tool's first step, whose output only the tool sees."""
    lent: Mapping[Binding, str] = field(default_factory=dict, repr=False)
    """Secrets for this call alone, with their values. They are treated like stored ones."""
    service: Callable[[Call, EgressAuthorizer], None] | None = None
    """Set if it runs until it is ended, and then told when it begins. Its changes are thrown
    away, and its output is not redacted."""
    server: "Callable[[Running], None] | None" = None
    """Set for a service that later calls connect to, and told when it runs."""
    errand: Errand | None = None
    asks: Asks = field(default_factory=dict)
    """What the errand needs a yes for, whatever the policy says."""
    needs: Sequence[Need] = ()
    id: str | None = None
    """The call's id, for a caller who must find out after a crash whether it has landed."""
    is_last: bool = False
    """No call follows, so what it leaves in /tmp would be lost."""
    is_hook: bool = False

    @property
    def text(self) -> str:
        command = self.command
        return self.label or (command if isinstance(command, str) else shlex.join(command))

"""What the gate is asked for."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fumehood.credentials import Binding
from fumehood.sandbox import Streams

from .result import Result

Errand = Callable[[Callable[[bytes], object]], Result]
"""What the runtime does itself for a tool, in place of a command. It is given its output."""


@dataclass(frozen=True, slots=True)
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
    service: bool = False
    """It runs until it is ended, its changes are thrown away, and its output is not redacted."""
    errand: Errand | None = None

    @property
    def text(self) -> str:
        command = self.command
        return self.label or (command if isinstance(command, str) else shlex.join(command))

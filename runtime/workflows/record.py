"""The result of a finished step and the progress of an unfinished one, stored by field name."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, field
from typing import Any

from fumehood.frozen import frozen
from fumehood.policy import Subject
from fumehood.runtime.host.output import clipped
from fumehood.runtime.result import Result

MAX_OUTPUT = 256 << 10
MAX_ITEM_OUTPUT = 32 << 10
_TAIL = 4000
Influence = Sequence[Sequence[Any]]
"""The fields of each subject."""


def merged(*influences: Influence) -> list[list[Any]]:
    return [list(fields) for fields in dict.fromkeys(tuple(f) for i in influences for f in i)]


def influence_of(subjects: Iterable[Subject]) -> list[list[Any]]:
    return merged([astuple(subject) for subject in subjects if not subject.is_agent])


@frozen
class Record:
    """The result of a unit."""

    state: str
    """`done`, `failed` or `skipped`."""
    why: str = ""
    outcome: str = "applied"
    status: int | None = None
    output: Any = ""
    """Text; for a step with `each`, a list of it."""
    tail: str = ""
    cut: bool = False
    """The output was too long to keep whole."""
    tries: int = 0
    checkpoints: Sequence[str] = ()
    hosts: Sequence[str] = ()
    influence: Influence = ()

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> "Record":
        """Older records have an unused key, `handed`."""
        return cls(**{key: value for key, value in stored.items() if key != "handed"})

    @classmethod
    def failed(cls, why: str, outcome: str = "failed") -> "Record":
        return cls("failed", why, str(outcome))

    @classmethod
    def of(cls, result: Result, kept: int) -> "Record":
        """The record that holds if the command's changes are applied."""
        return cls(
            "failed" if result.status else "done",
            f"it exited with {result.status}" if result.status else "",
            status=result.status,
            output=clipped(result.stdout, kept).decode(errors="replace").rstrip("\r\n"),
            tail=(result.stdout[-_TAIL:] + result.stderr[-_TAIL:]).decode(errors="replace"),
            cut=len(result.stdout) > kept,
            hosts=result.hosts,
        )

    def plain(self) -> dict[str, Any]:
        """As JSON data, without invalid UTF-8, which no database takes."""
        text = json.dumps(asdict(self), ensure_ascii=False)
        return dict(json.loads(text.encode(errors="replace")))

    def fields(self) -> dict[str, Any]:
        """What expressions see."""
        shown = {"state": self.state, "status": self.status, "tail": self.tail}
        return _WithoutOutput(shown) if self.cut else shown | {"output": self.output}


class _WithoutOutput(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"its {key} was too long to keep; use `tail`, or a file")


@frozen
class StepProgress:
    """How far an unfinished unit has come, so that it can resume."""

    serial: int = 0
    """Counts the step's commands, and so gives each its id."""
    round: int = 1
    failures: int = 0
    """In this round."""
    tries: int = 1
    not_before: float = 0
    leave: str = ""
    """The question that must be allowed before the call is made again."""
    body: dict[str, Any] | None = None
    """The record of this round's work, once only its check is left."""
    before: dict[str, Any] = field(default_factory=dict)
    """The records of the last round's work and check."""
    reached: Sequence[str] = ()
    """The hosts of its finished calls."""
    dialled: str = ""
    """The host to which the current call may have connected."""
    ran: dict[str, Any] | None = None
    """The record of the current call, whose changes may have been applied."""
    calls: Sequence[str] = ()
    """The calls that came as far as applying changes."""
    asked: Sequence[str] = ()
    influence: Influence = ()

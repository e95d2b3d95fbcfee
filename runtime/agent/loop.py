"""The loop: ask the model, run its tool calls through the gate, tell it what came of them.

It knows nothing of sandboxes or policies, and it trusts nothing that the model says.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..errors import FumehoodError
from ..output import clipped
from ..result import Outcome, Result
from .messages import Message, Reply, Tool, ToolCall, ToolResult
from .offer import Offer, nothing_ran
from .provider import Provider, failure, parsed_arguments

_RESULT_BYTES = 30_000


class Observer:
    """Subclass this to follow a task as it goes."""

    def text(self, piece: str) -> None:
        """The model has written some more."""

    def call(self, tool: str, command: str) -> None:
        """A call is about to pass the gate."""

    def result(self, result: Result) -> None:
        """It has passed."""

    def note(self, sentence: str) -> None:
        """The person should know this, about a skill or a plugin. It is safe to print."""


@dataclass(frozen=True, slots=True)
class TaskResult:
    answer: str
    """The model's last words."""
    calls: tuple[Result, ...]
    ending: Result
    """How the task ended, with the changes and denials of all its calls."""

    def to_json(self) -> dict[str, Any]:
        calls = [call.to_json() for call in self.calls]
        return self.ending.to_json() | {"answer": self.answer, "calls": calls}


@dataclass(slots=True)
class Progress:
    """What a task's loop shares with those that run within it."""

    observer: Observer
    max_turns: int
    turns: int = 0
    done: list[Result] = field(default_factory=list)


class Listener(Protocol):
    """Follows one loop, and may put in a word."""

    def text(self, piece: str) -> None: ...

    def remarks(self) -> str:
        """What the model should hear along with the results of its calls."""

    def objection(self, answer: str) -> str:
        """Why the model should go on, if it should."""


def run_loop(
    system: str,
    task: str,
    provider: Provider,
    offers: Sequence[Offer],
    progress: Progress,
    listener: Listener,
) -> TaskResult:
    by_name, done, first = {o.name: o for o in offers}, progress.done, len(progress.done)
    history: list[Message] = [_sendable(task)]
    tools = [Tool(o.name, o.description, o.schema) for o in by_name.values()]

    def end(ending: Result, answer: str = "") -> TaskResult:
        return ended(ending, done[first:], answer)

    try:
        while progress.turns < progress.max_turns:
            progress.turns += 1
            reply = _reply(provider, _sendable(system), history, tools, listener)
            history.append(replace(reply, text=_sendable(reply.text)))
            if not reply.calls and (objection := listener.objection(reply.text)):
                history[-1] = replace(reply, text=_sendable(reply.text).strip() or "Done.")
                history.append(_sendable(objection))
                continue
            if not reply.calls:
                notes = ("the model's answer was cut off at its length limit.",) * reply.cut_off
                notes += ("the model used no tool.",) * (not done)
                return end(Result(outcome=Outcome.APPLIED, status=0, notes=notes), reply.text)
            results = []
            for call in reply.calls:
                result = _use_tool(call, by_name)
                done.append(result := replace(result, command=result.command or call.name[:100]))
                progress.observer.result(result)
                if _needs_a_person(result):
                    message = f"the task stops here: its last call was {result.outcome}."
                    return end(replace(result, message=message, hints=(), notes=()), reply.text)
                text = "\n\n".join(filter(None, (told(result), _sendable(listener.remarks()))))
                results.append(ToolResult(call.id, text, is_error=result.exit_code != 0))
            history.append(tuple(results))
    except FumehoodError as error:
        return end(error.result)
    except KeyboardInterrupt:
        return end(Result(outcome=Outcome.INTERRUPTED, message="interrupted."))
    message = f"the task was not done in {progress.max_turns} turns."
    return end(Result(outcome=Outcome.TIMEOUT, message=message))


def ended(ending: Result, calls: Sequence[Result], answer: str = "") -> TaskResult:
    changes = (change for r in calls if r.outcome is Outcome.APPLIED for change in r.changes)
    denials = (denial for result in calls for denial in result.denials)
    made = (connection for result in calls for connection in result.connections)
    whole = replace(ending, changes=tuple(changes), denials=tuple(denials), connections=tuple(made))
    return TaskResult(answer, tuple(calls), whole)


def _reply(
    provider: Provider, system: str, history: list[Message], tools: list[Tool], listener: Listener
) -> Reply:
    try:
        return provider.reply(system, history, tools, listener.text)
    except (AttributeError, KeyError, TypeError) as error:
        raise failure(f"its reply is not in the protocol's form ({error!r})") from error


def _needs_a_person(result: Result) -> bool:
    """After a refusal or a limit the model can try something else; after these it cannot."""
    never_ran = result.status is None and result.outcome in (Outcome.FAILED, Outcome.INVALID)
    return never_ran or result.outcome in (Outcome.HELD, Outcome.INTERRUPTED)


def _use_tool(call: ToolCall, offers: Mapping[str, Offer]) -> Result:
    if call.name not in offers:
        return nothing_ran(f"there is no such tool. The tools are {', '.join(offers)}")
    if (arguments := parsed_arguments(call.arguments)) is None:
        return nothing_ran("the arguments are not whole JSON. If they were cut off, send less")
    return offers[call.name].use(arguments)


def told(result: Result) -> str:
    """What the model hears of a call."""
    for_model = replace(result, hints=()) if result.outcome is Outcome.APPLIED else result
    share = _RESULT_BYTES // (2 if result.stdout and result.stderr else 1)
    parts = [
        clipped(data, share).decode(errors="replace") for data in (result.stdout, result.stderr)
    ]
    parts += [f"[exit status {result.status}]" if result.status else "", for_model.summary()]
    return _sendable("\n".join(part for part in parts if part) or "[no output]")


def _sendable(text: str) -> str:
    """File names need not be UTF-8, but a request must."""
    return text.encode(errors="replace").decode()

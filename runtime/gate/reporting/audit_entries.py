"""The two entries that each call has in the audit log."""

from collections.abc import Iterable

from fumehood.policy import Policy, Subject
from fumehood.runtime.result import Result
from fumehood.runtime.state.state import State

from ..call import Call

_NOT_AUDITED = ("id", "version", "notes", "command")


def log_intent(
    state: State,
    call: Call,
    policy: Policy,
    tool: str | None,
    influences: Iterable[Subject],
    part_of: str = "",
) -> None:
    """`part_of` is the running call whose writes these are."""
    names = [subject.name for subject in influences]
    more = {"depth": call.chain.depth, "influence": names, "part_of": part_of}
    state.audit.append(
        "call",
        call=call.id,
        workspace=call.workspace,
        chain=call.chain.names,
        digests=[subject.digest for subject in call.chain.others],
        tool=tool,
        command=call.command,
        policy=policy.digest,
        **{name: value for name, value in more.items() if value},
    )


def log_outcome(state: State, call: Call, result: Result) -> None:
    facts = {name: value for name, value in result.to_json().items() if name not in _NOT_AUDITED}
    state.audit.append("outcome", call=result.id, **facts, **call.facts())

"""The gate's first step: may this tool be used, and this command run?"""

import os
from collections.abc import Sequence
from dataclasses import replace

from fumehood.approvals import Scope, Shape, scope_for_command
from fumehood.policy import Action, Chain, Command, Decision, Policy, Verdict, commands_of
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Denial, Result

from .applying.held import refused
from .approval.asker import Asker
from .call import Call
from .judging.judge import item_of
from .request import Permission

MAX_WORD_BYTES = 128 * 1024 - 1  # The kernel's limit on one argument.
MAX_WORDS = 4000  # bubblewrap takes 9,000, its own options included.


def checked(command: str | Sequence[str]) -> str | tuple[str, ...]:
    words = (command,) if isinstance(command, str) else tuple(command)
    if not words or not words[0].strip():
        raise FumehoodError("there is no command to run")
    try:
        encoded = [os.fsencode(word) for word in words]
    except UnicodeError:
        raise FumehoodError("the command is not valid text") from None
    if any(b"\0" in word for word in encoded):
        raise FumehoodError("a command cannot hold a NUL character")
    if len(words) > MAX_WORDS or max(map(len, encoded)) > MAX_WORD_BYTES:
        message = f"a command may have {MAX_WORDS:,} words, of 128 KiB each"
        raise FumehoodError(message, fix="put it in a file, or pass the data on standard input")
    return command if isinstance(command, str) else words


def admit(
    asker: Asker,
    call: Call,
    policy: Policy,
    tool: str | None,
    command: str | Sequence[str] | None,
    before: Sequence[Command] = (),
) -> Result | None:
    """None if the call may go on, and otherwise its refusal. `before` is its preamble."""
    verdicts: list[tuple[Decision, Scope | None]] = []
    if tool:
        scope = Scope("tool", Shape.EXACT, tool)
        verdicts.append((policy.decide(call.chain, Action.TOOL, tool), scope))
    if command and policy.restricts(call.chain, Action.RUN):
        for part in (*before, *commands_of(command)):
            verdicts.append(
                (policy.decide_command(call.chain, part), scope_for_command(part.words))
            )
    return _enforce(asker, call, policy, verdicts)


def asks_another(
    policy: Policy, chain: Chain, command: str | Sequence[str], before: Sequence[Command]
) -> bool:
    """Whether a `run` rule wants a second approver for this command."""
    return any(engine.asked_of_another for engine in policy.engines(chain, Action.RUN)) and any(
        policy.decide_command(chain, part).terms.other_approver
        for part in (*before, *commands_of(command))
    )


def admit_permission(
    asker: Asker, call: Call, policy: Policy, permission: Permission
) -> Result | None:
    decision = policy.decide(call.chain, permission.action, permission.target)
    scope = Scope(str(permission.action), Shape.EXACT, permission.target)
    return _enforce(asker, call, policy, [(decision, scope)])


def _enforce(
    asker: Asker, call: Call, policy: Policy, verdicts: Sequence[tuple[Decision, Scope | None]]
) -> Result | None:
    redact = asker.state.redactor.text
    verdicts = [
        (replace(d, target=redact(d.target)), s if s and redact(s.value) == s.value else None)
        for d, s in verdicts
    ]
    is_server = call.chain.names[-1].startswith("mcp:")  # Its arguments may hold a key.
    call.verdicts.add(
        replace(d, target=call.command) if is_server and d.action is Action.RUN else d
        for d, _ in verdicts
    )
    denials = [Denial.of(decision) for decision, _ in verdicts if decision.verdict is Verdict.DENY]
    if denials := call.broken_pin(policy) + denials:
        return refused(denials, ran=False)
    asks = {item_of(d): scope for d, scope in verdicts if d.verdict is Verdict.ASK}
    unanswered = asker.request_approval(call, "call", asks) if asks and not call.prepares else None
    return asker.service.outcome_of(unanswered) if unanswered else None

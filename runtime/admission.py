"""The gate's first step: may this tool be used, and this command run?"""

import hashlib
import os
from collections.abc import Sequence

from fumehood.approvals import Item, Scope, Shape, scope_for_command
from fumehood.approvals import State as Status
from fumehood.policy import Action, Policy, Verdict, commands_of

from .call import Call
from .desk import Ask, Desk
from .errors import FumehoodError
from .held import refused
from .judge import item_of
from .result import Denial, Result
from .state import State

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
    state: State,
    call: Call,
    policy: Policy,
    tool: str | None,
    command: str | Sequence[str] | None,
    ask: Ask | None,
    wait: float,
) -> Result | None:
    """None if the call may go on, and otherwise its refusal."""
    decided = []
    if tool:
        decided.append(
            (policy.decide(call.chain, Action.TOOL, tool), Scope("tool", Shape.EXACT, tool))
        )
    parts = commands_of(command) if command and policy.restricts(call.chain, Action.RUN) else []
    verdicts = [
        *decided,
        *((policy.decide_command(call.chain, p), scope_for_command(p.words)) for p in parts),
    ]
    denials = [Denial.of(decision) for decision, _ in verdicts if decision.verdict is Verdict.DENY]
    if denials := call.broken_pin(policy) + denials:
        return refused(denials, ran=False)

    asks: dict[Item, Scope | None] = {
        item_of(decision): scope for decision, scope in verdicts if decision.verdict is Verdict.ASK
    }
    items = state.queue.ungranted(call.identity, call.workspace, asks) if asks else []
    if not items:
        return None
    # With nobody to ask, the question stays. A later yes lets this very call through once.
    fingerprint = hashlib.sha256(
        ascii((call.identity, call.workspace, call.command, items)).encode()
    ).hexdigest()
    question = state.queue.twin(fingerprint, Status.ALLOWED) or state.queue.twin(
        fingerprint, Status.WAITING
    )
    if question is None:
        offers = {scope for item in items if item.grantable and (scope := asks[item])}
        question = call.question("call", items, sorted(offers))
        state.queue.put(question, fingerprint)
    desk = Desk(state)
    question = desk.put_to(ask, question, wait)
    if state.queue.move(question.id, Status.ALLOWED, Status.USED):
        return None
    if question.state in (Status.ALLOWED, Status.USED):  # A twin of this call was quicker.
        return admit(state, call, policy, tool, command, ask, wait)
    return desk.outcome_of(question)

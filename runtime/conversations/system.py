"""A loop's system prompt. It is made once and stored, so that the prefix stays the same."""

import shlex
from collections.abc import Sequence
from itertools import count

from fumehood.runtime.agent.gates import caller_for, gate_for
from fumehood.runtime.agent.loop import stopped_by
from fumehood.runtime.agent.offer import Offer, nothing_ran
from fumehood.runtime.agent.progress import StopError
from fumehood.runtime.agent.prompt import instructions_of, subagent_prompt, system_prompt
from fumehood.runtime.agent.tool_provider import Seat
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.menu import Menu
from fumehood.runtime.skills.template import rendered

from .place import Means, Shift

_INLINE_SECONDS = 60


def system_for(means: Means, shift: Shift, seat: Seat, menu: Menu, arguments: str) -> str:
    post, transcript = shift.post, shift.post.transcript
    brief, slots = transcript.brief, (f"inline:{number}" for number in count())
    arguments = brief.arguments or arguments

    def text_of(skill: Skill) -> str:
        def run(command: str | Sequence[str]) -> Result:
            return _inline(means, shift, skill, command, next(slots))

        body = rendered(skill, arguments, post.book.id, post.gate.root, run)
        return instructions_of(skill, body, leads=skill is post.skills[0])

    texts = [text_of(skill) for skill in post.skills]
    briefings = [kit.briefing(seat) for kit in means.kits]
    role = subagent_prompt(post.gate.authority.folder) if post.agent == transcript.id else ""
    task = next((m for m in reversed(transcript.messages) if isinstance(m, str)), "")
    parts = (*briefings, role, *texts, brief.instruction)
    return system_prompt(post.gate.root, menu.listing(task), *parts)


def _inline(
    means: Means, shift: Shift, skill: Skill, command: str | Sequence[str], slot: str
) -> Result:
    """One that had been run before the task stopped is not run again."""
    post, progress = shift.post, shift.progress
    gate, journal = post.gate, post.journal
    if not post.has_inline_shell:
        return nothing_ran("this task has no shell")
    if skill is not post.skills[0]:
        others = (other for other in post.skills if other is not skill)
        gate = gate_for(gate, [skill, *others])
    call = caller_for(gate, progress.observer, means.profile.timeout)

    def use(_: object) -> Result:
        with journal.serving(slot, keeps_output=True):
            return call(command, tool="shell", seconds=_INLINE_SECONDS)

    line = command if isinstance(command, str) else shlex.join(command)
    earlier = journal.outcome(slot, gate)
    result = earlier or shift.hooks.around(Offer("shell", "", {}, use), gate).use({"command": line})
    progress.add(result)
    if result.outcome is Outcome.HELD or (not earlier and result.outcome is Outcome.INTERRUPTED):
        progress.check()
        raise StopError(stopped_by(result))
    return result

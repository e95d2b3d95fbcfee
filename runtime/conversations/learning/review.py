"""The review after a task: one more reply of the model's, which can only lead to questions.

Guarantees: no tool is run, and nothing is stored without a person's yes.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice

from pydantic import BaseModel, ValidationError

from fumehood.runtime.agent.messages import Message, Reply, Tool, Usage
from fumehood.runtime.agent.providers.provider import Provider, parsed_arguments
from fumehood.runtime.agent.tool_provider import ToolContext
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.tools.memory.entry import WORKSPACE
from fumehood.runtime.tools.memory.proposing import author_at, propose_memory
from fumehood.runtime.tools.memory.provider import Remember
from fumehood.runtime.tools.memory.revision import cleaned, revision_of
from fumehood.runtime.tools.memory.store import Store

from .new_skill import NewSkill, propose_skill

MAX_MEMORIES = 3
_REQUEST = f"""\
The task is over. This is fumehood, asking whether it taught anything that later conversations \
should know. Call no tool, and answer with one JSON object:

{{"memories": [{{"text": "…", "topic": "…"}}], "skill": {{"name": "…", "description": "…", \
"instructions": "…", "files": {{"scripts/NAME": "…"}}}}}}

- A memory is a lasting fact about the user or this project which is not remembered yet and is not \
plain from the files. Give at most {MAX_MEMORIES}. Each may have the other arguments of `remember`.
- A skill is a procedure of several steps that worked and will be needed again. Its name has small \
letters and hyphens, its description says when to use it, and files are optional.

The user is asked about each. Most tasks teach nothing: then answer {{}}."""


class _Lessons(BaseModel):
    memories: list[Remember] | None = None
    skill: NewSkill | None = None


def review(
    context: ToolContext,
    provider: Provider,
    system: str,
    history: Sequence[Message],
    tools: Sequence[Tool],
) -> Usage:
    """`system`, `history` and `tools` are sent as they are, so that the provider's cache serves.

    The task has ended well, so a failure here is only a note.
    """
    try:
        reply = provider.reply(system, [*history, _REQUEST], tools, lambda _: None)
    except FumehoodError as error:
        context.note(f"the review was left out: {error}")
        return Usage()
    try:
        proposals = list(_proposals(context.gate, reply))
    except (ValueError, RecursionError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "it is not JSON"
        context.note(f"the review's answer could not be read: {cause}")
        return reply.usage
    for proposal in proposals:
        try:
            with explained():
                result = proposal()
        except FumehoodError as error:
            context.note(f"the review's proposal was dropped: {error}")
            continue
        if result and result.outcome is Outcome.HELD:
            context.note(f"the review has a proposal: fumehood approvals show {result.question}")
        elif result:
            context.note(result.message)
    return reply.usage


def _proposals(gate: Gate, reply: Reply) -> Iterator[Callable[[], Result | None]]:
    start = reply.text.find("{")  # Models put it in a fence, or after a sentence.
    written = json.JSONDecoder().raw_decode(reply.text, start)[0] if start >= 0 else {}
    lessons = _Lessons.model_validate(written)
    # A model may call `remember` despite the request. That counts as a proposal too.
    called = (parsed_arguments(call.arguments) for call in reply.calls if call.name == "remember")
    memories = [*(lessons.memories or ()), *map(Remember.model_validate, called)]
    yield from (partial(_propose_memory, gate, one) for one in islice(memories, MAX_MEMORIES))
    if lessons.skill:
        yield partial(propose_skill, gate, lessons.skill)


def _propose_memory(gate: Gate, asked: Remember) -> Result | None:
    asked = asked.model_copy(update={"scope": asked.scope or WORKSPACE})
    draft = cleaned(gate.state, asked.draft(gate.chain()))
    with closing(Store(gate.state.folder, gate.root)) as store, store.reading():
        revision = revision_of(store, draft, author_at(gate))
    if revision.is_redundant:
        return None
    why = revision.approval_reason or "What a review proposes is always asked about."
    return propose_memory(gate, revision, why, reviewed=True)

"""Locking a conversation, and creating it or restoring it as it was left.

Guarantees: before any loop runs, the gate has the stored influence, chain and policy files.
"""

import json
import os
import re
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from fumehood.approvals import new_id
from fumehood.runtime.agent.progress import Observer
from fumehood.runtime.agent.providers.provider import KeyFor
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.skills.choice import Choice
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.tools.hooks.background import HookQueues

from .context import LoopContext, SharedResources
from .loop_spec import LoopSpec, derive_gate, subjects_in, subjects_to_json
from .settings import Options, Settings, profile_for
from .storage.store import ConversationDatabase, ConversationStore, drop_old_tmp, folder_of, owning
from .storage.transcript import Transcript
from .subagents.store import SubagentStore
from .turn_runner import with_given


def opened(
    stack: ExitStack,
    gate: Gate,
    lanes: HookQueues,
    key_for: KeyFor,
    key: str,
    observer: Observer,
    options: Options,
    choice: Choice,
) -> LoopContext:
    """Lock it until `stack` closes, and return its top loop. A new one has `choice`'s skills."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", key):
        raise FumehoodError("an id has up to 100 small letters, digits, hyphens and underscores")
    root = gate.state.conversations_root
    drop_old_tmp(root)
    stack.enter_context(owning(root, key))
    database = stack.enter_context(closing(ConversationDatabase(root, gate.state.redactor)))
    store = ConversationStore(database, key)
    gate, earlier = _restore_gate(store, gate)
    profile = profile_for(options, earlier.profile if earlier else None, gate.state)
    shared = stack.enter_context(closing(SharedResources(gate, lanes, key_for, profile, observer)))
    gate.policies.current()  # Reads the content of the given policy files.
    backend = gate.backends.choice
    wanted = folder_of(root, earlier.tmp if earlier else f"tmp.{new_id()}")
    tmp = gate.confinements.keep_tmp_in(wanted, key).name
    settings = Settings(profile, gate.policies.given, backend.backend, backend.image, tmp)
    top = _reopen(store, shared, settings) if earlier else _new(store, shared, settings, choice)
    stack.callback(_drop_if_empty, store)
    influence = gate.authority.influence
    stack.enter_context(influence.kept_by(lambda s: store.set("influence", subjects_to_json(s))))
    SubagentStore(store, gate.state).suspend_orphans()
    return top


def _restore_gate(store: ConversationStore, gate: Gate) -> tuple[Gate, Settings | None]:
    query = "SELECT workspace, settings, influence FROM conversations WHERE id = ?"
    if not (rows := store.rows(query, store.id)):
        return gate, None
    workspace, settings, influence = rows[0]
    if (workspace := os.fsdecode(workspace)) != gate.root:
        raise FumehoodError(f"the conversation {store.id} has the workspace {workspace}")
    if program := store.rows("SELECT origin FROM loops WHERE id = ?", store.id)[0][0]:
        message = f"the conversation {store.id} was a run of {program}, which keeps its history"
        raise FumehoodError(message, fix=f"resume it there: fumehood {program}")
    earlier, state, choice = Settings.parse(settings), gate.state, gate.backends.choice
    if earlier.backend == "docker" != choice.backend and not choice.is_named:
        message = f"the conversation {store.id} was begun on Docker"
        raise FumehoodError(message, fix="name a backend, or take it up with `resume`")
    gate.influence(subjects_in(json.loads(influence)))
    given = {**earlier.given, **gate.policies.given}
    if given.keys() != gate.policies.given.keys():
        gate = gate.with_policies(Policies(gate.root, state.user_policy, given, state.folder))
    return gate, earlier


def _reopen(store: ConversationStore, shared: SharedResources, settings: Settings) -> LoopContext:
    transcript = Transcript(store, store.id)
    named, given = [skill.name for skill in transcript.spec.skills], shared.gate.skill
    if given and given.name not in named:  # Or its rules would allow what others have said.
        message = f"the conversation {store.id} was not begun with the skill {given.name}"
        raise FumehoodError(message)
    store.set("settings", settings.plain())
    top = LoopContext.of(shared, transcript, None)
    for name in set(named).difference(skill.name for skill in top.skills):
        shared.note(f"the skill {name} is gone. Its rules still bind.")
    return top


def _new(
    store: ConversationStore, shared: SharedResources, settings: Settings, choice: Choice
) -> LoopContext:
    gate = shared.gate
    for skill in choice.skills:
        shared.warn(skill)
    skills = with_given(choice.skills, [gate.skill] if gate.skill else [])
    # It was cut from the task before the model's key was known to the redactor.
    arguments = gate.state.redactor.text(choice.arguments)
    facts = {"arguments": arguments, "instruction": choice.instruction}
    spec = LoopSpec.of(derive_gate(gate, LoopSpec(), skills)[0], skills, **facts)
    return LoopContext.of(shared, _create(store, gate.root, settings, spec), None, skills)


def _create(store: ConversationStore, root: str, settings: Settings, spec: LoopSpec) -> Transcript:
    with store.transaction():
        query = "INSERT INTO conversations VALUES (?1, ?2, ?3, ?4, '[]', 'applied', ?3)"
        store.rows(query, store.id, os.fsencode(root), time.time(), settings.plain())
        return Transcript.begin(store, None, "", spec)


def create_like(top: LoopContext) -> str:
    """Store an empty conversation with the same skills and settings, and a /tmp of its own."""
    state = top.gate.state
    settings = replace(Settings.parse(top.store.get("settings")), tmp=f"tmp.{new_id()}")
    with closing(ConversationDatabase(state.conversations_root, state.redactor)) as database:
        store = ConversationStore(database, new_id())
        return _create(store, top.gate.root, settings, top.transcript.spec).id


def _drop_if_empty(store: ConversationStore) -> None:
    store.reload()
    if not store.turn:
        with store.transaction():
            store.remove()

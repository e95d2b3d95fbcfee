"""Becoming a conversation's owner, and setting it up again as it was left.

Guarantees: before any loop runs, the gate has the stored influence, chain and policy files.
"""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from fumehood.approvals import new_id
from fumehood.policy import Subject
from fumehood.runtime.agent.progress import Observer
from fumehood.runtime.agent.providers.provider import KeyFor
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.skills.choice import Choice
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.tools.hooks.posts import Lanes

from .brief import Brief, cast, plain_subjects, subjects_in
from .exchange import with_given
from .ownership import drop_old_tmp, folder_of, owning
from .place import Means, Post
from .settings import Options, Settings, profile_for
from .store import Book, Store
from .subagents.roster import Roster
from .transcript import Transcript


def opened(
    stack: ExitStack,
    gate: Gate,
    lanes: Lanes,
    key_for: KeyFor,
    key: str,
    observer: Observer,
    options: Options,
    choice: Choice,
) -> tuple[Means, Post]:
    """It is the caller's until `stack` is closed. A new one has the skills of `choice`."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", key):
        raise FumehoodError("an id has up to 100 small letters, digits, hyphens and underscores")
    talks = gate.state.talks
    drop_old_tmp(talks)
    stack.enter_context(owning(talks, key))
    book = Book(stack.enter_context(closing(Store(talks))), key)
    gate, earlier = _taken_up(book, gate)
    profile = profile_for(options, earlier.profile if earlier else None, gate.state)
    means = stack.enter_context(closing(Means(gate, lanes, key_for, profile, observer)))
    gate.policies.current()  # Which reads the content of those that were given.
    wish = gate.backends.wish
    wanted = folder_of(talks, earlier.tmp if earlier else f"tmp.{new_id()}")
    tmp = gate.confinements.keep_tmp_in(wanted, key).name
    settings = Settings(profile, gate.policies.given, wish.backend, wish.image, tmp)
    top = _again(book, means, settings) if earlier else _new(book, means, settings, choice)
    stack.callback(_drop_if_empty, book)
    stack.enter_context(gate.authority.influence.kept_by(partial(_keep, book)))
    Roster(book, gate.state).suspend_orphans()
    return means, top


def _taken_up(book: Book, gate: Gate) -> tuple[Gate, Settings | None]:
    query = "SELECT workspace, settings, influence FROM conversations WHERE id = ?"
    if not (rows := book.rows(query, book.id)):
        return gate, None
    workspace, settings, influence = rows[0]
    if (workspace := os.fsdecode(workspace)) != gate.root:
        raise FumehoodError(f"the conversation {book.id} has the workspace {workspace}")
    earlier, state, wish = Settings.parse(settings), gate.state, gate.backends.wish
    if earlier.backend == "docker" != wish.backend and not wish.is_named:
        message = f"the conversation {book.id} was begun on Docker"
        raise FumehoodError(message, fix="name a backend, or take it up with `resume`")
    gate.influence(subjects_in(json.loads(influence)))
    given = {**earlier.given, **gate.policies.given}
    if given.keys() != gate.policies.given.keys():
        gate = gate.with_policies(Policies(gate.root, state.user_policy, given, state.folder))
    return gate, earlier


def _again(book: Book, means: Means, settings: Settings) -> Post:
    transcript = Transcript(book, book.id)
    named, given = [skill.name for skill in transcript.brief.skills], means.gate.skill
    if given and given.name not in named:  # Or its rules would allow what others have said.
        raise FumehoodError(f"the conversation {book.id} was not begun with the skill {given.name}")
    book.set("settings", settings.plain())
    top = Post.of(means, transcript, None)
    for name in set(named).difference(skill.name for skill in top.skills):
        means.note(f"the skill {name} is gone. Its rules still bind.")
    return top


def _new(book: Book, means: Means, settings: Settings, choice: Choice) -> Post:
    gate = means.gate
    for skill in choice.skills:
        means.warn(skill)
    skills = with_given(choice.skills, [gate.skill] if gate.skill else [])
    # It was cut from the task before the model's key was known to the redactor.
    arguments = gate.state.redactor.text(choice.arguments)
    facts = {"arguments": arguments, "instruction": choice.instruction}
    brief = Brief.of(cast(gate, Brief(), skills)[0], skills, **facts)
    with book.together():
        values = (book.id, os.fsencode(gate.root), time.time(), settings.plain())
        book.rows("INSERT INTO conversations VALUES (?1, ?2, ?3, ?4, '[]', 'applied', ?3)", *values)
        transcript = Transcript.begin(book, None, "", brief)
    return Post.of(means, transcript, None, skills)


def _keep(book: Book, subjects: Sequence[Subject]) -> None:
    book.set("influence", plain_subjects(subjects))


def _drop_if_empty(book: Book) -> None:
    book.reload()
    if not book.turn:
        with book.together():
            book.remove()

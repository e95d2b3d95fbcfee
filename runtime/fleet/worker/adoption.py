"""Rebuilds a job's workspace and questions from what other workers have stored.

Guarantees: nothing stored is taken on trust. A row that was altered fails the job. Every change is
judged again, by this machine's policy, before it is applied; and one that the policy asks about is
applied only if a person said yes to a question that showed those very changes.
"""

import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fumehood.approvals import Item, Question, State as Status, new_id, shortened
from fumehood.frozen import frozen
from fumehood.policy import PolicyError, Subject
from fumehood.rollback import Change, ChangeSet, Entry, Workspace, is_folder
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate.applying.held import land_or_hold
from fumehood.runtime.gate.approval.service import ApprovalService
from fumehood.runtime.gate.authorship import as_authors
from fumehood.runtime.gate.call import Call
from fumehood.runtime.result import Outcome
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.catalog import skill_named
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.policies import user_home
from fumehood.runtime.workflows.environment import Parked
from fumehood.sandbox import find_toolchain

from ..questions import StoredQuestion, altered, lines_of, lines_text
from .changeset_zip import unpacked
from .replica import Replica

_FOR_EVER = 1e9  # It is the database that says when a question has expired.
_LANDINGS = """
    SELECT landings, ARRAY(SELECT number FROM fumehood.landings WHERE job = id ORDER BY number)
    FROM fumehood.jobs WHERE id = %(job)s
"""
_LANDING = """
    SELECT checksum = fumehood.checksum(l), call, chain, parcel FROM fumehood.landings l
    WHERE job = %(job)s AND number = %(number)s
"""
_QUESTIONS = "SELECT id, follows FROM fumehood.questions WHERE job = %(job)s ORDER BY created"
# Its age is counted on the database's clock, and an answer that came in time stays good.
_QUESTION = """
    SELECT checksum = fumehood.checksum(q), body, lines, parcel, used,
        extract(epoch FROM coalesce(answered, now()) - created)::float,
        allow, answered_by, why, expires <= now()
    FROM fumehood.questions q WHERE job = %(job)s AND id = %(id)s
"""
Outline = frozenset[tuple[object, ...]]


class Unapproved(Parked):
    """The job cannot be rebuilt until a person has answered."""


@frozen
class _Held:
    """A stored question whose diff is the true diff of its changes."""

    question: Question
    outline: Outline
    allow: bool | None
    by: str | None
    why: str
    is_late: bool

    def is_about(self, outline: Outline) -> bool:
        """Another step may have made the same folders meanwhile."""
        return outline <= self.outline and all(made for made, *_ in self.outline - outline)


class Adoption:
    """Replays one job's stored checkpoints, with each question where it stood among them."""

    def __init__(self, replica: Replica, scratch: Path, given: Mapping[str, str]) -> None:
        """`given` are the job's policy files."""
        self._replica, self._read, self._state = replica, replica.lease.read, replica.state
        self._scratch, self._given = scratch, given
        self._history, self._workspace = self._state.history, Workspace(self._state.workspace)
        self._held: list[_Held] = []
        self._untrue: dict[str, list[Question]] = {}
        """By call: the questions that have no true successor yet."""
        self._chains: dict[str, Mapping[str, Any]] = {}

    def run(self) -> None:
        """Raises `Unapproved` if the job must wait for an answer first."""
        (count, numbers), asked = self._read(_LANDINGS)[0], self._read(_QUESTIONS)
        if numbers != list(range(count)) or any(not 0 <= n <= count for _, n in asked):
            raise altered("the list of its changes")
        for number in range(count + 1):
            for key in (key for key, follows in asked if follows == number):
                self._restore_question(key)
            if number < count:
                self._restore_checkpoint(number)
        for questions in list(self._untrue.values()):
            self._state.queue.put(self._successor_of(replace(questions[-1], id=new_id())))

    def _restore_question(self, key: str) -> None:
        is_intact, body, text, zipped, used, age, *answer = self._read(_QUESTION, id=key)[0]
        if not is_intact:
            raise altered(f"question {key}")
        stored, lines, now = StoredQuestion.read(body), lines_of(text), time.time()
        question = stored.question(key, self._workspace.root, now - age, now + _FOR_EVER)
        context = {**question.context, **self._context(question.context)}
        question = replace(question, context=context, state=Status.USED if used else Status.WAITING)
        self._replica.has_question(key, is_used=used)
        if not question.holds_stage:
            self._state.queue.restore(question, stored, lines)
            if answer[0] and not (used or question.proposes):  # The next try must find its yes.
                self._replica.relay(question)
            return
        changes = unpacked(self._history, self._workspace, zipped)
        context |= {"stage": changes.digest}
        self._chains[stored.call] = context
        names = ("agent", *(fields[0] for fields in context["subjects"]))
        if question.chain == names and self._shows(question, stored, lines):
            self._state.queue.put(self._successor_of(question))
            self._held.append(_Held(question, _outline(changes.manifest.changes), *answer))
        else:
            self._replica.withdraw(key)
            self._untrue.setdefault(stored.call, []).append(replace(question, chain=names))

    def _successor_of(self, question: Question) -> Question:
        """It takes the place of its call's untrue questions, whose answers count for nothing."""
        for untrue in self._untrue.pop(question.call, ()):
            self._state.queue.put(untrue)
            self._state.queue.move(untrue.id, untrue.state, Status.REPLACED, question.id)
        return question

    def _shows(self, question: Question, stored: StoredQuestion, lines: Sequence[Line]) -> bool:
        known = stored.delicate
        for first in [known] if known is not None else [[i.target for i in question.items], []]:
            items = tuple(replace(i, grantable=i.target not in first) for i in question.items)
            own = replace(question, items=items, state=Status.WAITING)
            true = lines_text(ApprovalService(self._state).lines(own), self._state.redactor.text)
            if _timeless(lines_of(true)) == _timeless(lines):
                return True
        return False

    def _restore_checkpoint(self, number: int) -> None:
        is_intact, key, chain, zipped = self._read(_LANDING, number=number)[0]
        if not is_intact or self._history.has(key) != (zipped is None):
            raise altered(f"call {shortened(key, 40)}")
        if zipped is None:
            self._history.reverse(self._workspace.root, key, undone=False)
        else:
            with self._history.lock(self._workspace.root):
                self._replay(*self._call(key, chain), zipped)
        self._replica.has_checkpoint(key, is_undoing=zipped is None)

    def _call(self, key: str, chain: str | None) -> tuple[Call, list[Subject]]:
        """With the authors of what it wrote. Version 1 stored a chain only with a question."""
        try:
            made = json.loads(chain) if chain else self._chains.get(key, {})
            read = self._context({"subjects": made.get("authors", ())})["subjects"]
        except (ValueError, AttributeError, RecursionError):
            raise altered(f"call {shortened(key, 40)}") from None
        remark = "These changes were made on another worker, and this one's policy asks about them."
        saved = self._context(made) | {"remarks": [remark], "known": []}
        saved |= {"command": f"call {key} of the job"}
        authors = [Subject(*fields) for fields in read]
        return Call.restored(key, self._workspace.root, saved, self._state), authors

    def _replay(self, call: Call, authors: Sequence[Subject], zipped: bytes) -> None:
        changes = unpacked(self._history, self._workspace, zipped)
        judgement = call.judge(self._state, changes)
        about = {"call": call.id, "workspace": call.workspace, "chain": call.chain.names}
        self._state.audit.append("adopted", **about, verdicts=call.verdicts.plain())
        for denial in judgement.denials[:1]:
            message = f"this worker's policy refuses the job's earlier changes: {denial.sentence}"
            raise FumehoodError(f"{message} {denial.rule}", Outcome.REFUSED)
        if len(judgement.changes) < len(changes.manifest.changes):
            changes = self._history.refit(changes, judgement.changes)
        outline = _outline(changes.manifest.changes)
        about_it = [h for h in self._held if h.question.call == call.id and h.is_about(outline)]
        if judgement.asks:
            self._require_yes(call, changes, judgement.asks, about_it)
        self._history.authors.record(
            call.id,
            self._workspace,
            changes.manifest.changes,
            as_authors((*call.chain.others, *authors)),
            is_reviewed=any(held.allow for held in about_it),
        )
        self._history.apply(changes, call.id, call.command, call.chain.names)

    def _require_yes(
        self, call: Call, changes: ChangeSet, asks: Sequence[Item], about_it: Sequence[_Held]
    ) -> None:
        wanted = {(item.action, self._state.redactor.text(item.target)) for item in asks}
        needs_other = any(item.other_approver for item in asks)

        def counts(held: _Held) -> bool:
            shown = {(item.action, item.target) for item in held.question.items}
            is_own = needs_other and held.allow and held.by == self._replica.requester
            return wanted <= shown and not is_own

        found = list(filter(counts, about_it))
        if any(held.allow for held in found):
            return
        if found and (found[-1].allow is False or found[-1].is_late):
            last = found[-1]
            ending = "has expired" if last.allow is None else "was denied"
            why = f': "{last.why}"' if last.why else ""
            message = f"question {last.question.id}, about the job's earlier changes, {ending}{why}"
            raise FumehoodError(message, Outcome.REFUSED)
        if found:
            key = found[-1].question.id
        else:
            key = land_or_hold(self._state, call, changes, asks, {}).question or ""
        self._replica.publish(key)
        raise Unapproved

    def _context(self, made: Mapping[str, Any]) -> dict[str, Any]:
        """Who made a call, with only those of its claims that this machine can confirm."""
        try:
            claimed = [Subject(*fields) for fields in made.get("subjects", ())]
            depth = int(made.get("depth", 0))
        except (PolicyError, TypeError, ValueError, AttributeError, OverflowError):
            raise altered("a call's chain") from None
        skills = list(self._installed(subject.name for subject in claimed))
        own = {(s.name, s.digest): s for skill in skills for s in skill.subjects}
        subjects = (own.get((s.name, s.digest)) or replace(s, installed=False) for s in claimed)
        drafts = {os.fspath(path): "" for skill in skills for path in skill.policy_files}
        return {
            "subjects": [astuple(replace(subject, chosen=False)) for subject in subjects],
            "depth": depth,
            "given": {**self._given, **drafts},
            "requester": [self._replica.requester],
            "toolchain": self._toolchain,
        }

    def _installed(self, names: Iterable[str]) -> Iterable[Skill]:
        bare = (name.removeprefix("skill:") for name in names if name.startswith("skill:"))
        return filter(None, (skill_named(n, str(self._scratch), self._state.folder) for n in bare))

    @cached_property
    def _toolchain(self) -> list[str]:
        found = find_toolchain(os.environ, user_home(), self._workspace.root)
        return [mount.path for mount in found.mounts if mount.toolchain]


def _timeless(lines: Iterable[Line]) -> list[Line]:
    """A time is shown in its worker's zone."""
    return [(r, t) for r, t in lines if not (r == "note" and t.startswith("\\ modified "))]


def _outline(changes: Iterable[Change]) -> Outline:
    """The changes without their times. Each starts with whether it makes a folder."""

    def side(entry: Entry | None) -> object:
        return entry and (entry.kind, entry.mode, entry.content, entry.xattrs)

    return frozenset(
        (is_folder(c.after) and not c.before, c.path, side(c.before), side(c.after))
        for c in changes
        if not c.is_time_only
    )

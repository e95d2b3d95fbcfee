"""A call as the gate knows it: who made it, and under what policy."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import astuple, field, replace
from functools import partial
from typing import Any

from fumehood.approvals import DEFAULT_EXPIRY, Item, Question, Scope, new_id
from fumehood.frozen import frozen
from fumehood.policy import Chain, Policy, Subject
from fumehood.rollback import ChangeSet
from fumehood.runtime.errors import explained
from fumehood.runtime.host.secret_command import programs_in
from fumehood.runtime.result import Denial
from fumehood.runtime.state.diffs import Line
from fumehood.runtime.state.notifier import guarded_for
from fumehood.runtime.state.policies import Policies, given_as_text, given_from_text
from fumehood.runtime.state.state import State, StateFolder, number_setting
from fumehood.runtime.state.workspace_policy import WorkspacePolicy, workspace_policy
from fumehood.sandbox import Report

from .approval.answerer import Answerer
from .judging.approved import unapproved
from .judging.judge import Judgement, Verdicts


def longest_wait() -> float:
    return number_setting("FUMEHOOD_EXPIRY_DAYS", DEFAULT_EXPIRY / 86400) * 86400


@frozen
class Call:
    """A question carries all of this, so that its changes can be judged again tomorrow."""

    id: str
    command: str
    workspace: str
    chain: Chain
    policies: Policies
    toolchain: Sequence[str] = ()
    remarks: Sequence[str] = ()
    """What whoever answers should know besides, such as that the call tried to read `.env`."""
    known: Sequence[str] = ()
    """The secrets whose values were known to its conversation, and so are kept out of its diff."""
    requester: Sequence[str] = ()
    """The names of who made it, where that is not who runs this process."""
    content: bytes = b""
    """Its standard input, where that is known beforehand, as a file tool's is."""
    prepares: bool = False
    """It only reads what a tool needs for the call that is then asked about."""
    folder: str = ""
    """The part of the workspace that a subagent was given."""
    influences: Sequence[Subject] = ()
    """Those of its conversation when it ended. What it wrote may be their text."""
    reached: Sequence[str] | None = ()
    """The hosts that it connected to. None if another worker or an earlier release made it."""
    is_reviewed: bool = False
    """A person has said yes to its diff."""
    lost_before: int = 0
    """How many files a running command's earlier writes have deleted, with no yes."""
    instructors: Sequence["Call"] = ()
    """For a running command's writes: itself, then the calls that could have instructed it."""
    verdicts: Verdicts = field(default_factory=Verdicts, compare=False)
    """Those that it has met so far."""

    def facts(self) -> dict[str, object]:
        """What the audit log is told with its outcome."""
        return {
            "workspace": self.workspace,
            "chain": self.chain.names,
            "command": self.command[:200],
            "verdicts": self.verdicts.plain(),
            "policies": {file.path: file.digest for file in self.policies.last_files},
        }

    @property
    def identity(self) -> str:
        return hashlib.sha256(ascii(self.chain.identity).encode()).hexdigest()

    def question(
        self, kind: str, items: Iterable[Item], offers: Iterable[Scope], **context: object
    ) -> Question:
        now, items = time.time(), tuple(items)
        seconds = min([longest_wait(), *(i.open_seconds for i in items if i.open_seconds)])
        content = self.content.decode(errors="replace") if kind == "call" else ""
        context |= self._context() | {"content": content}
        return Question(
            id=new_id(),
            kind=kind,
            call=self.id,
            workspace=self.workspace,
            chain=self.chain.names,
            command=self.command,
            items=items,
            offers=tuple(offers),
            created=now,
            expires=now + seconds,
            identity=self.identity,
            context=context,
        )

    def put(self, state: State, question: Question, fingerprint: str | None = None) -> None:
        """Into the queue, and to wherever the policy announces questions."""
        state.queue.put(question, fingerprint)
        for notify in dict.fromkeys(
            file.notify for file in self.policies.last_files if file.notify
        ):
            state.notifier.announce(notify, question)

    def ungranted(self, state: State, items: Collection[Item]) -> list[Item]:
        left = state.queue.ungranted(self.identity, self.workspace, items)
        for item in sorted(set(items).difference(left), key=lambda item: item.target):
            target = state.redactor.text(item.target)
            self.verdicts.add_granted(self.chain.names[-1], item.action, target)
        return left

    def _context(self) -> dict[str, Any]:
        return {
            "subjects": [astuple(subject) for subject in self.chain.others],
            "influences": [astuple(subject) for subject in self.influences],
            "reached": self.reached,
            "depth": self.chain.depth,
            "requester": self.requester or Answerer.here().names,
            "given": given_as_text(self.policies.given),
            "toolchain": self.toolchain,
            "remarks": self.remarks,
            "known": self.known,
            **({"instructors": [c.saved() for c in self.instructors]} if self.instructors else {}),
        }

    def saved(self) -> dict[str, Any]:
        """As JSON for `restored`."""
        return self._context() | {"command": self.command, "chain": self.chain.names}

    @classmethod
    def restored(cls, key: str, workspace: str, saved: Mapping[str, Any], state: State) -> "Call":
        chain = Chain(tuple(Subject(*fields) for fields in saved["subjects"]), saved["depth"])
        given = given_from_text(saved["given"])
        policies = Policies(workspace, state.user_policy, given, state.folder)
        more = (saved["toolchain"], saved["remarks"], saved["known"], saved.get("requester", ()))
        influences = [Subject(*fields) for fields in saved.get("influences", ())]
        call = cls(key, saved["command"], workspace, chain, policies, *more)
        others = [cls.restored(key, workspace, one, state) for one in saved.get("instructors", ())]
        call = replace(call, influences=influences, instructors=others)
        return replace(call, reached=saved.get("reached"))

    @classmethod
    def behind(cls, question: Question, state: State) -> "Call":
        saved = {**question.context, "command": question.command}
        return cls.restored(question.call, question.workspace, saved, state)

    def moved_to(self, state: State, workspace: str) -> "Call":
        if workspace == self.workspace:
            return self
        policies = Policies(workspace, state.user_policy, self.policies.given, state.folder)
        return replace(self, workspace=workspace, policies=policies)

    def in_workspace(self, state: StateFolder, policy: Policy | None = None) -> WorkspacePolicy:
        """The policy for paths, with the projects and the files that the workspace now holds."""
        policy = policy or self.policies.current()
        return workspace_policy(policy, self.chain, state.scanner.snapshot, state.folder)

    def judge(self, state: State, made: ChangeSet | Report) -> Judgement:
        """The files and commits of a call, by the policy and the workspace as they are now."""
        if self.instructors:
            return self._judge_for_all(state, made)
        from .judging.changes import judge_changes  # A call that changes nothing needs none of it.

        here = self.in_workspace(state)
        policy, root = here.policy, self.workspace
        obeyed = dict.fromkeys(
            (p for p, _ in self.policies.layers), "This is a policy file of fumehood's."
        )
        for notify in (file.notify for file in policy.files if file.notify):
            paths = guarded_for(notify.command, root)
            obeyed |= dict.fromkeys(paths, "The `notify` command may run this.")
        for secret in (secret for secret in state.secrets() if secret.command):
            paths = guarded_for(("sh", secret.command, *programs_in(secret.command, root)), root)
            obeyed |= dict.fromkeys(paths, f"The command of {secret.binding.name} may run this.")
        ungranted = partial(self.ungranted, state)
        judgement = judge_changes(
            state,
            made,
            here,
            self.chain,
            obeyed,
            self.toolchain,
            self.verdicts,
            ungranted,
            self.reached,
            self.lost_before,
        )
        judgement.denials += unapproved(policy, self.chain) or self.broken_pin(policy)
        return judgement

    def _judge_for_all(self, state: State, made: ChangeSet | Report) -> Judgement:
        from .judging.instructors import strictest

        moved = (one.moved_to(state, self.workspace) for one in self.instructors)
        each = [replace(self, chain=c.chain, policies=c.policies, instructors=()) for c in moved]
        judgements = [one.judge(state, made) for one in each]
        terms = [(one.policies.current(), one.chain) for one in each]
        return strictest(judgements, terms, partial(self.ungranted, state))

    def commit_lines(self, state: State, changes: ChangeSet, paths: Set[str]) -> Iterator[Line]:
        """The diff of what was committed or staged at these paths, if the files do not show it."""
        from .judging.commits import commit_lines
        from .judging.repositories import repositories

        with explained():
            access = self.in_workspace(state).read_access
            others = state.scanner.layout(self.workspace, access).git_folders
            changed = repositories(state, changes, changes.manifest.changes, others, self.reached)
            for repository in changed:
                yield from commit_lines(repository, paths)

    def broken_pin(self, policy: Policy) -> list[Denial]:
        if not (broken := policy.broken_pin(self.chain)):
            return []
        subject, pin = broken
        rule = f'{pin.origin}  "The name is pinned to another source or digest."'
        step = "ask your administrator to pin it" if policy.is_teams(pin.origin) else "pin it"
        fix = f"if you trust this one, {step}: source {subject.source}, digest {subject.digest}"
        return [Denial(subject.name, "run", self.command, rule, fix)]

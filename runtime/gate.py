"""The gate: the one way by which anything is run, or any change is made.

    1. decide    the policy allows, asks about or denies the tool and the command
    2. confine   a fresh sandbox is built from the chain's verdicts
    3. run       with the network only through the egress proxy
    4. collect   the stage's changes, as plain data
    5. judge     each changed path
    6. apply     all or nothing; or hold it all behind one question
    7. record    the outcome; the intent was logged before step 1

Guarantees: only the outcome `applied` changes a file, and no error ends in it.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from fumehood.approvals import new_id
from fumehood.credentials import Redactor
from fumehood.policy import Chain, ReadAccess, Subject
from fumehood.policy.builtin import TOOLS as BUILT_IN_TOOLS
from fumehood.rollback import ChangeSet
from fumehood.sandbox import Streams

from .admission import admit, admit_need, checked
from .asker import Asker
from .backends import BackendChoice, Backends
from .blocked import blocked, git_notes, unreached_ports
from .call import Call
from .cleanup import clean_if_due
from .confinement import Confinements
from .desk import Ask
from .doorkeeper import EgressAuthorizer
from .errors import FumehoodError, explained
from .escort import Escort
from .held import landed
from .influence import Influence
from .outside_writes import OutsideWrites
from .party import Principal
from .policies import Policies, user_home
from .remarks import (
    FOREIGN_OWNER,
    INTERRUPTED,
    INTERRUPTED_LATE,
    notes_on,
    stopped,
    uncounted_allows,
)
from .request import Asks, Errand, Need, Request
from .result import Outcome, Result
from .settling import answered, keep_for_recovery, settle
from .skills import Skill, in_skill
from .state import State
from .trace import Trace
from .witness import Witness

__all__ = ["Gate", "Request"]


class Gate:
    """One conversation's calls, under one chain. Several threads may call at once."""

    def __init__(
        self,
        state: State,
        root: str,
        skill: Skill | None,
        policies: Policies,
        ask: Ask | None,
        wait: float,
        wish: BackendChoice,
    ) -> None:
        if state.holds(root):
            raise FumehoodError(f"{root} holds fumehood's own state, and cannot be a workspace")
        self.state, self.root, self.policies = state, root, policies
        self.asker = Asker(state, ask, wait)
        self.outside_writes = OutsideWrites(state.folder, root)
        self.witness: Witness | None = None
        self._party = Principal(skill)
        self._parent: Gate | None = None
        self.sway, self.depth = Influence(), 0
        self.folder = ""
        """If set, the only part of the workspace that calls may change."""
        self.remarks: tuple[str, ...] = ()
        """For whoever is asked about any of its calls."""
        self.escorts: tuple[Escort, ...] = ()
        with contextlib.ExitStack() as stack:
            chain = self.chain()
            stack.callback(clean_if_due, state)
            self.confinements = stack.enter_context(contextlib.closing(Confinements(state, root)))
            self.confinement = self.confinements.of(chain)
            self.backends = stack.enter_context(contextlib.closing(Backends(state, wish)))
            self.backends.runner(policies.current(), chain)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def child(self, party: Principal) -> "Gate":
        """A gate for this chain followed by `party`. It lasts as long as this one.

        It shares this one's influence, and none of its folders or variables. Gates of one chain
        share a home and a /tmp.
        """
        child = copy.copy(self)
        child._party, child._parent = party, self
        child.confinement = self.confinements.of(child.chain())
        child._stack = contextlib.ExitStack()
        return child

    def asking(self, ask: Ask | None) -> "Gate":
        """This gate, with its questions put in another way."""
        twin = copy.copy(self)
        twin.asker = Asker(self.state, ask, self.asker.wait).until(self.asker.gives_up)
        return twin

    @property
    def skill(self) -> Skill | None:
        return self._party.skill

    def chain(self) -> Chain:
        """With the digests of what its skills' folders hold now."""
        self._party = party = self._party.reloaded()
        if self._parent is None:
            return Chain(party.subjects, self.depth)
        above, own = self._parent.chain().others, party.subjects
        if not all(subject.chosen for subject in above):  # Then no person picked what follows.
            own = tuple(replace(subject, chosen=False) for subject in own)
        return Chain(tuple(dict.fromkeys((*above, *own))), self.depth)

    @property
    def influences(self) -> tuple[Subject, ...]:
        """Whose text has entered the conversation. They bind what cannot be undone."""
        return self.sway.subjects

    def influence(self, subjects: Iterable[Subject]) -> None:
        self.sway.add(subjects)

    def swayed(self, chain: Chain) -> Chain:
        """The chain that `net`, `secret` and tools that are not built in are judged for."""
        return self.sway.over(chain)

    def use(
        self,
        tool: str,
        label: str,
        errand: Errand,
        content: bytes = b"",
        needs: Sequence[Need] = (),
    ) -> Result:
        """A tool that runs no command. A question about it shows `content`."""
        streams = Streams(bool, bool, content)
        return self.call(Request((), streams, None, tool, label, errand=errand, needs=needs))

    def admit(
        self, tool: str, label: str, *, content: bytes = b"", needs: Sequence[Need] = ()
    ) -> Result | None:
        """None if such a tool may be used, and otherwise its refusal."""
        streams = Streams(bool, bool, content)
        return self._go_ahead(Request((), streams, tool=tool, label=label, needs=needs))

    def confirm(self, label: str, content: bytes, asks: Asks) -> Result | None:
        """None if a person has said yes to `asks`, and otherwise the refusal."""
        return self._go_ahead(Request((), Streams(bool, bool, content), label=label, asks=asks))

    def _go_ahead(self, request: Request) -> Result | None:
        result = self.call(replace(request, errand=lambda _: Result(outcome=Outcome.APPLIED)))
        return None if result.outcome is Outcome.APPLIED else result

    def call(self, request: Request) -> Result:
        proceed: Callable[[Request], Result] = self._call
        for escort in self.escorts:
            proceed = partial(escort, proceed=proceed)
        return proceed(request)

    def _call(self, request: Request) -> Result:
        redactor, streams = self.state.redactor, request.streams
        content = redactor.redact(streams.stdin) if isinstance(streams.stdin, bytes) else b""
        text = redactor.text(request.text)
        call = Call(request.id or new_id(), text, self.root, Chain(), self.policies)
        call = replace(call, content=content, prepares=request.prepares)
        call = replace(call, folder=self.folder, remarks=self.remarks)
        # What only a tool sees, and writes back, must keep the real values.
        trace = Trace(streams, Redactor() if request.prepares or request.service else redactor)
        try:
            with explained():
                call = replace(call, chain=self.chain())
                result = self._steps(call, request, trace)
        except FumehoodError as error:
            message = f"{str(error).rstrip('.')}. Nothing was applied."
            result = replace(error.result, message=message)
        except KeyboardInterrupt:
            result = INTERRUPTED
        if result.outcome is not Outcome.APPLIED and (stands := landed(self.state, call.id)):
            # The error came after the changes stood, and must not be taken for their failure.
            result = replace(stands, notes=(INTERRUPTED_LATE,) * (result is INTERRUPTED))
        given = tuple(self.policies.given)
        result = replace(result, id=call.id, command=call.command, policy_files=given)
        return self._record(call, trace.completed(result))

    def _steps(self, call: Call, request: Request, trace: Trace) -> Result:
        state, policy, party = self.state, self.policies.current(), self._party
        swayed = replace(call, chain=self.swayed(call.chain)) if self.influences else call
        state.history.recover(self.root)
        state.audit.append(
            "call",
            call=call.id,
            workspace=call.workspace,
            chain=call.chain.names,
            digests=[subject.digest for subject in call.chain.others],
            tool=request.tool,
            command=call.command,
            policy=policy.digest,
            **({"depth": self.depth} if self.depth else {}),
            **({"influence": [s.name for s in self.influences]} if self.influences else {}),
        )
        # 1. Decide.
        if request.errand:
            asking = call if request.tool in BUILT_IN_TOOLS else swayed
            refusal = admit(self.asker, asking, policy, request.tool, None)
            for need in request.needs:
                asking = swayed if need.lasting else call
                refusal = refusal or admit_need(self.asker, asking, policy, need)
            return refusal or self._get_leave(call, request) or trace.do(request.errand)
        command, own = checked(request.command), request.label is not None
        if refusal := admit(self.asker, call, policy, request.tool, None if own else command):
            return refusal
        # 2. Confine.
        if party.skill and not own:
            command = checked(in_skill(command, party.skill, self.root, trace.notes))
        party = party.bare() if own else party
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        argv = (shell, "-c", command) if isinstance(command, str) else command
        sight = policy.memo((ReadAccess, call.chain), lambda: ReadAccess(policy, call.chain))
        root = (request.service and party.workspace) or self.root
        git = self.confinement.git.grant(root, call, sight, self.asker, request)
        if isinstance(git, Result):
            return git
        trace.keeper = keeper = EgressAuthorizer(state, self.asker, swayed, policy, request.lent)
        keeper.witness = self.witness
        spec = self.confinement.spec(argv, policy, call.chain, sight, party, request, keeper, git)
        if request.service:
            request.service(call, keeper)
        # 3. Run, and 4. collect.
        with self.backends.runner(policy, call.chain).run(spec, trace.streams) as report:
            output = trace.ran(report.exit.status)
            trace.denials += blocked(report, call, output, sight, user_home())
            trace.denials += (
                unreached_ports(call, output, keeper.reach) if report.exit.status else ()
            )
            trace.notes += notes_on(report, spec, output)
            trace.notes += self.outside_writes.after_call(call.id, request, spec, report)
            trace.notes += [*git.notes, *git_notes(report, spec, output)]
            trace.notes += self.confinement.switchboard.after(keeper, report)
            if FOREIGN_OWNER in trace.notes:
                state.surveyor.forget()
            own_files = (*party.own_folders, f"{state.folder}/") if party.own_folders else ()
            call = replace(
                call,
                toolchain=[
                    m.path
                    for m in report.visible
                    if m.toolchain and not m.path.startswith(own_files)
                ],
                remarks=[*call.remarks, *trace.remarks()],
                known=list(state.redactor.values),
            )
            # 5. Judge, and 6. apply or hold.
            clashes = partial(self._clashes, request)
            landing = partial(self._tell_witness, call, trace)
            if stop := stopped(report, spec):
                result = keep_for_recovery(state, call, report, sight, stop)
            else:
                result = settle(state, call, report, sight, clashes, landing)
        if result.question:
            trace.notes += uncounted_allows(policy, call.chain)
            result = answered(self.asker, result, result.question)
        return result

    def _get_leave(self, call: Call, request: Request) -> Result | None:
        """These questions are about the party itself, whoever has called on it."""
        own = replace(call, chain=Chain(self._party.subjects, self.depth))
        unanswered = self.asker.request_approval(own, "call", request.asks)
        return self.asker.desk.outcome_of(unanswered) if unanswered else None

    def _clashes(self, request: Request, stage: ChangeSet) -> set[str]:
        return {path for escort in self.escorts for path in escort.clashes(request, stage)}

    def _tell_witness(self, call: Call, trace: Trace) -> None:
        if self.witness:
            self.witness.landing(call.id, trace.completed(Result(outcome=Outcome.HELD)))

    def _record(self, call: Call, result: Result) -> Result:
        # 7. Record.
        facts = {
            k: v
            for k, v in result.to_json().items()
            if k not in ("id", "version", "notes", "command")
        }
        try:
            self.state.audit.append("outcome", call=result.id, **facts, **call.facts())
        except OSError as error:  # What has happened stands, and is told as it is.
            note = f"the audit log could not take the outcome: {error.strerror}"
            return replace(result, notes=(*result.notes, note))
        return result

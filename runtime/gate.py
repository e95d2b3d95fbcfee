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
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fumehood.approvals import new_id
from fumehood.credentials import Binding, Redactor
from fumehood.policy import Chain, Policy, Sight
from fumehood.sandbox import Report, Spec, Streams

from .admission import admit, checked
from .asker import Asker
from .backends import Backends, Wish
from .blocked import blocked, touched_hidden, unreached_ports
from .call import Call
from .confinement import Confinement
from .desk import Ask
from .doorkeeper import Doorkeeper
from .errors import FumehoodError, explained
from .held import land_or_hold, refused
from .markers import overwritten_secrets
from .policies import Policies, user_home
from .remarks import FOREIGN_OWNER, INTERRUPTED, notes_on, stopped, uncounted_allows
from .result import Outcome, Result
from .skills import Skill, in_skill, reloaded
from .state import State
from .trace import Trace


@dataclass(frozen=True, slots=True)
class Request:
    command: str | Sequence[str]
    """A line for the shell, or an argument vector."""
    streams: Streams
    seconds: float | None = None
    tool: str | None = None
    label: str | None = None
    """Set if the command is the runtime's own, on behalf of a file tool: `run` rules skip it."""
    prepares: bool = False
    """It is such a tool's first step, whose output only the tool sees."""
    lent: Mapping[Binding, str] = field(default_factory=dict, repr=False)
    """Secrets for this call alone, with their values. They are treated like stored ones."""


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
        wish: Wish,
    ) -> None:
        if state.holds(root):
            raise FumehoodError(f"{root} holds fumehood's own state, and cannot be a workspace")
        self._state, self._root, self._policies, self.skill = state, root, policies, skill
        self._asker = Asker(state, ask, wait)
        self._sights: dict[tuple[Policy, Chain], Sight] = {}
        with contextlib.ExitStack() as stack:
            chain = self._chain()
            self.confinement = Confinement(state, root, chain)
            stack.callback(self.confinement.close)
            self.backends = stack.enter_context(contextlib.closing(Backends(state, wish)))
            self.backends.runner(policies.current(), chain)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def call(self, request: Request) -> Result:
        command, redactor, streams = request.command, self._state.redactor, request.streams
        text = request.label or (command if isinstance(command, str) else shlex.join(command))
        content = redactor.redact(streams.stdin) if isinstance(streams.stdin, bytes) else b""
        call = Call(new_id(), redactor.text(text), self._root, Chain(), self._policies)
        call = replace(call, content=content, prepares=request.prepares)
        # What only a tool sees, and writes back, must keep the real values.
        trace = Trace(streams, Redactor() if request.prepares else redactor)
        try:
            with explained():
                call = replace(call, chain=self._chain())
                result = self._steps(call, request, trace)
        except FumehoodError as error:
            message = f"{str(error).rstrip('.')}. Nothing was applied."
            result = replace(error.result, message=message)
        except KeyboardInterrupt:
            result = INTERRUPTED
        if result.outcome is not Outcome.APPLIED and self._has_landed(call):
            # The error came after the changes stood, and must not be taken for their failure.
            result = Result(outcome=Outcome.APPLIED, message=f"applied as {call.id}.")
        given = tuple(self._policies.given)
        result = replace(result, id=call.id, command=call.command, policy_files=given)
        return self._record(call, trace.completed(result))

    def _steps(self, call: Call, request: Request, trace: Trace) -> Result:
        state, policy, skill = self._state, self._policies.current(), self.skill
        state.history.recover(self._root)
        state.audit.append(
            "call",
            call=call.id,
            workspace=call.workspace,
            chain=call.chain.names,
            digests=[subject.digest for subject in call.chain.others],
            tool=request.tool,
            command=call.command,
            policy=policy.digest,
        )
        # 1. Decide.
        command, own = checked(request.command), request.label is not None
        if refusal := admit(self._asker, call, policy, request.tool, None if own else command):
            return refusal
        # 2. Confine.
        if skill and not own:
            command = checked(in_skill(command, skill, self._root, trace.notes))
        elif skill:  # A package must not stand in for the programs of the runtime's own command.
            skill = replace(skill, environment=None)
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        argv = (shell, "-c", command) if isinstance(command, str) else command
        sight = self._sight(policy, call.chain)
        trace.keeper = keeper = Doorkeeper(state, self._asker, call, policy, request.lent)
        spec = self.confinement.spec(
            argv, policy, call.chain, sight, skill, request.seconds, keeper
        )
        # 3. Run, and 4. collect.
        with self.backends.runner(policy, call.chain).run(spec, trace.streams) as report:
            output = trace.ran(report.exit.status)
            trace.denials += blocked(report, call, output, sight, user_home())
            trace.denials += (
                unreached_ports(call, output, keeper.reach) if report.exit.status else ()
            )
            trace.notes += notes_on(report, spec, output)
            if FOREIGN_OWNER in trace.notes:
                state.surveyor.forget()
            own_files = (str(skill.folder), f"{state.folder}/") if skill else ()
            call = replace(
                call,
                toolchain=[
                    m.path
                    for m in report.visible
                    if m.toolchain and not m.path.startswith(own_files)
                ],
                remarks=trace.remarks(),
                known=list(state.redactor.values),
            )
            result = stopped(report, spec) or self._settle(call, spec, report, sight)
        if result.question:
            trace.notes += uncounted_allows(policy, call.chain)
            result = self._await(result, result.question)
        return result

    def _settle(self, call: Call, spec: Spec, report: Report, sight: Sight) -> Result:
        if not report.changes and not report.hidden_changes:
            return Result(outcome=Outcome.APPLIED)
        # 5. Judge.
        judgement, history = (
            call.judge(self._state, report.changes),
            self._state.history,
        )
        denials = [*touched_hidden(report, call, sight), *judgement.denials]
        names, redactor = [s.binding.name for s in self._state.secrets()], self._state.redactor
        if names or redactor.values:
            denials += overwritten_secrets(
                report, spec.workspace, redactor, names, call.chain.names[-1]
            )
        if denials:
            return refused(denials, judgement.changes, ran=True)
        if not judgement.changes:
            return Result(outcome=Outcome.APPLIED)
        # 6. Apply, or hold.
        conflicts = report.conflicts.intersection(change.path for change in judgement.changes)
        with history.lock(self._root):
            stage = history.freeze(spec.workspace, judgement.changes, report.sources.__getitem__)
            try:
                return land_or_hold(self._state, call, stage, judgement.asks, conflicts)
            except OSError:
                history.drop(stage.digest)
                raise

    def _await(self, held: Result, question_id: str) -> Result:
        desk = self._asker.desk
        with contextlib.suppress(KeyboardInterrupt):  # The changes are safe, and can wait.
            desk.put_to(self._asker.ask, desk.find(question_id), self._asker.wait)
        result = desk.outcome_of(desk.latest(question_id))
        return (
            replace(result, changes=held.changes) if result.outcome is Outcome.REFUSED else result
        )

    def _has_landed(self, call: Call) -> bool:
        with contextlib.suppress(FumehoodError), explained():
            return self._state.history.has(call.id)
        return False

    def _record(self, call: Call, result: Result) -> Result:
        # 7. Record.
        facts = {
            k: v
            for k, v in result.to_json().items()
            if k not in ("id", "version", "notes", "command")
        }
        try:
            self._state.audit.append("outcome", call=result.id, **facts, **call.facts())
        except OSError as error:  # What has happened stands, and is told as it is.
            note = f"the audit log could not take the outcome: {error.strerror}"
            return replace(result, notes=(*result.notes, note))
        return result

    def _chain(self) -> Chain:
        self.skill = self.skill and reloaded(self.skill)
        return Chain(self.skill.subjects if self.skill else ())

    def _sight(self, policy: Policy, chain: Chain) -> Sight:
        if (sight := self._sights.get((policy, chain))) is None:
            sight = Sight(policy, chain)
            self._sights = {(policy, chain): sight}
        return sight

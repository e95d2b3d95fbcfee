"""The gate: the one way by which anything is run, or any change is made.

    1. decide    the policy allows, asks about or denies the tool and the command
    2. confine   a fresh sandbox is built from the chain's verdicts
    3. run
    4. collect   the stage's changes, as plain data
    5. judge     each changed path
    6. apply     all or nothing; or hold it all behind one question
    7. record    the outcome; the intent was logged before step 1

Guarantees: only the outcome `applied` changes a file, and no error ends in it.
"""

import contextlib
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fumehood.approvals import new_id
from fumehood.policy import Chain, Policy, Sight
from fumehood.sandbox import INSTALL_BUBBLEWRAP, STAGES, Bubblewrap, Report, Spec, Streams

from .admission import admit, checked
from .asker import Asker
from .blocked import blocked, touched_hidden
from .call import Call
from .confinement import Confinement
from .desk import Ask
from .errors import FumehoodError, explained
from .held import land_or_hold, refused
from .output import Output
from .policies import Policies, user_home
from .programs import find_program
from .remarks import FOREIGN_OWNER, notes_on, stopped, uncounted_allows
from .result import Outcome, Result
from .skills import Skill, in_skill, reloaded
from .state import State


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
    ) -> None:
        if state.holds(root):
            raise FumehoodError(f"{root} holds fumehood's own state, and cannot be a workspace")
        stage = os.environ.get("FUMEHOOD_STAGE", "").lower() or "auto"
        if stage not in STAGES:
            raise FumehoodError(f"FUMEHOOD_STAGE must be one of {', '.join(STAGES)}")
        self._state, self._root, self._policies, self.skill = state, root, policies, skill
        self._asker = Asker(state, ask, wait)
        self._sights: dict[tuple[Policy, Chain], Sight] = {}
        policies.current()
        if not (program := find_program("bwrap", root)):
            message = "bubblewrap (bwrap) is not installed, and nothing runs without a sandbox"
            raise FumehoodError(message, Outcome.FAILED, INSTALL_BUBBLEWRAP)
        self.backend = Bubblewrap(state.folder, program, state.surveyor, state.git_index, stage)
        self._confinement = Confinement(state, root, self._chain())

    def close(self) -> None:
        self.backend.close()
        self._confinement.close()

    def call(self, request: Request) -> Result:
        command = request.command
        text = request.label or (command if isinstance(command, str) else shlex.join(command))
        call = Call(new_id(), text, self._root, Chain(), self._policies, prepares=request.prepares)
        if isinstance(request.streams.stdin, bytes):
            call = replace(call, content=request.streams.stdin)
        stdout, stderr = Output(request.streams.stdout), Output(request.streams.stderr)
        request = replace(request, streams=replace(request.streams, stdout=stdout, stderr=stderr))
        try:
            with explained():
                result = self._steps(replace(call, chain=self._chain()), request, (stdout, stderr))
        except FumehoodError as error:
            result = replace(
                error.result, message=f"{str(error).rstrip('.')}. Nothing was applied."
            )
        except KeyboardInterrupt:
            result = Result(
                outcome=Outcome.INTERRUPTED, message="interrupted. Nothing was applied."
            )
        if result.outcome is not Outcome.APPLIED and self._has_landed(call):
            # The error came after the changes stood, and must not be taken for their failure.
            result = Result(
                outcome=Outcome.APPLIED, status=result.status, message=f"applied as {call.id}."
            )
        result = replace(result, id=call.id, command=text, policy_files=tuple(self._policies.given))
        return self._record(replace(result, stdout=bytes(stdout), stderr=bytes(stderr)))

    def _steps(self, call: Call, request: Request, outputs: Sequence[Output]) -> Result:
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
        command, own, notes = checked(request.command), request.label is not None, list[str]()
        if refusal := admit(self._asker, call, policy, request.tool, None if own else command):
            return refusal
        # 2. Confine.
        if skill and not own:
            command = checked(in_skill(command, skill, self._root, notes))
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        argv = (shell, "-c", command) if isinstance(command, str) else command
        sight = self._sight(policy, call.chain)
        spec = self._confinement.spec(argv, policy, call.chain, sight, skill, request.seconds)
        # 3. Run, and 4. collect.
        with self.backend.run(spec, request.streams) as report:
            output = b"\n".join(map(bytes, outputs))
            denials = blocked(report, call, output, sight, user_home())
            notes += notes_on(report, spec, output)
            if FOREIGN_OWNER in notes:
                state.surveyor.forget()
            folder = skill and str(skill.folder)
            call = replace(
                call,
                toolchain=[m.path for m in report.visible if m.toolchain and m.path != folder],
                remarks=[f"Blocked: {denial.sentence}" for denial in denials[:5]],
            )
            result = stopped(report, spec) or self._settle(call, spec, report, sight)
        if result.question:
            notes += uncounted_allows(policy, call.chain)
            result = self._await(result, result.question)
        denials = [*result.denials, *denials]
        return replace(
            result, status=report.exit.status, denials=tuple(denials), notes=tuple(notes)
        )

    def _settle(self, call: Call, spec: Spec, report: Report, sight: Sight) -> Result:
        if not report.changes and not report.hidden_changes:
            return Result(outcome=Outcome.APPLIED)
        # 5. Judge.
        judgement, history = (
            call.judge(self._state, report.changes),
            self._state.history,
        )
        if denials := [*touched_hidden(report, call, sight), *judgement.denials]:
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

    def _record(self, result: Result) -> Result:
        # 7. Record.
        facts = {
            k: v
            for k, v in result.to_json().items()
            if k not in ("id", "version", "notes", "command")
        }
        try:
            self._state.audit.append("outcome", call=result.id, **facts)
        except OSError as error:  # What has happened stands, and is told as it is.
            note = f"the audit log could not take the outcome: {error.strerror}"
            return replace(result, notes=(*result.notes, note))
        return result

    def _chain(self) -> Chain:
        self.skill = self.skill and reloaded(self.skill)
        return Chain((self.skill.subject,) if self.skill else ())

    def _sight(self, policy: Policy, chain: Chain) -> Sight:
        if (sight := self._sights.get((policy, chain))) is None:
            sight = Sight(policy, chain)
            self._sights = {(policy, chain): sight}
        return sight

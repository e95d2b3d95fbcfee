"""The seven steps of a call.

    1. decide    the policy allows, asks about or denies the tool and the command
    2. confine   a fresh sandbox is specified from the chain's verdicts
    3. run       with the network only through the egress proxy
    4. collect   the stage's changes, as plain data
    5. judge     each changed path
    6. apply     all or nothing; or hold it all behind one question
    7. record    the outcome; the intent was logged before step 1

A live command goes through steps 4 to 7 again and again while it runs: see `live/`.

Guarantees: only the outcome `applied` changes a file, and no error ends in it.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fumehood.approvals import new_id
from fumehood.credentials import Redactor
from fumehood.policy import Chain, NetAccess, Policy, ReadAccess
from fumehood.policy.binding import without_unnamed_pages
from fumehood.policy.builtin import TOOLS as BUILT_IN_TOOLS
from fumehood.rollback import ChangeSet
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.packages.settings import Settings
from fumehood.runtime.result import Denial, Outcome, Result
from fumehood.runtime.state.policies import Policies, user_home
from fumehood.runtime.state.state import State
from fumehood.sandbox import Report, Runner, Spec

from .admission import admit, admit_permission, asks_another, checked
from .applying.held import landed, refused
from .applying.settle import answered, keep_for_recovery, settle
from .approval.asker import Asker
from .authority import Authority
from .authorship import FileInfluence
from .call import Call
from .confining.backends import Backends
from .confining.confinement import Confinements
from .confining.egress import EgressAuthorizer
from .confining.git_access import GitGrant
from .confining.limits import with_default_limits
from .confining.package_access import hints_for
from .confining.shell_end import reporting_end
from .hooks import CallHooks
from .judging.approved import unapproved
from .preamble import Preamble
from .reporting import notes
from .reporting.audit_entries import log_intent, log_outcome
from .reporting.blocked import blocked, git_notes, unreached_ports
from .reporting.outside_writes import OutsideWrites
from .reporting.server_hint import hint_at_options
from .reporting.trace import Trace
from .request import (
    AnyRequest,
    InProcessRequest,
    InternalRequest,
    Request,
    ServiceRequest,
    prepares,
)

if TYPE_CHECKING:
    from fumehood.sandbox.spec import RunningServer


@dataclass(frozen=True, eq=False)
class CallContext:
    """All that the steps of a call depend on. These are the fields of a `Gate`."""

    authority: Authority
    root: str
    policies: Policies
    state: State
    asker: Asker
    backends: Backends
    confinements: Confinements
    outside_writes: OutsideWrites
    hooks: tuple[CallHooks, ...] = ()
    """Innermost first."""
    remarks: tuple[str, ...] = ()
    """For whoever is asked about any of its calls."""


def run_call(context: CallContext, request: AnyRequest) -> Result:
    """Whatever happens is told in the result, Ctrl-C too."""
    redactor, stdin = context.state.redactor, request.streams.stdin
    call = Call(
        request.id or new_id(),
        redactor.text(request.text),
        context.root,
        Chain(),
        context.policies,
        remarks=context.remarks,
        content=redactor.redact(stdin) if isinstance(stdin, bytes) else b"",
        prepares=prepares(request),
        folder=context.authority.folder,
    )
    # What only a tool sees, and writes back, must keep the real values.
    is_raw = call.prepares or isinstance(request, ServiceRequest)
    trace = Trace(request.streams, Redactor() if is_raw else redactor)
    try:
        with explained():
            call = replace(call, chain=context.authority.chain())
            steps = _Steps(context, call, trace)
            steps.log_intent(request)
            if denials := steps.unapproved():
                result = refused(denials, ran=False)
            elif isinstance(request, InProcessRequest):
                result = steps.run_in_process(request)
            else:
                result = steps.run_command(request)
    except FumehoodError as error:
        result = replace(error.result, message=f"{str(error).rstrip('.')}. Nothing was applied.")
    except KeyboardInterrupt:
        result = notes.INTERRUPTED
    return _record(context, call, trace, result)  # 7.


class _Steps:
    """Steps 1 to 6 of one call, under the policy as it was when the call began."""

    def __init__(self, context: CallContext, call: Call, trace: Trace) -> None:
        self._context, self._call, self._trace = context, call, trace
        self._state, self._asker = context.state, context.asker
        self._principal = context.authority.principals[-1].latest
        self._policy: Policy = context.policies.current()
        self._packages = Settings()
        self._influenced = replace(call, chain=self._influenced_chain(call.chain))
        self._reads = FileInfluence(
            self._state, call.id, call.workspace, context.authority.influence, call.chain.others
        )

    def _influenced_chain(self, chain: Chain) -> Chain:
        influence = self._context.authority.influence
        return without_unnamed_pages(self._policy.files, influence.over(chain))

    def unapproved(self) -> list[Denial]:
        return unapproved(self._policy, self._call.chain)

    def run_command(self, request: Request) -> Result:
        preamble = Preamble.checked(request.cwd, request.env, self._call.workspace)
        if refusal := self._decide(request, preamble):  # 1.
            return refusal
        if isinstance(confined := self._confine(request, preamble), Result):  # 2.
            return confined
        spec, egress, git = confined
        if read := self._read_directly(request, spec):
            return read
        runner = self._context.backends.runner(self._policy, self._call.chain)
        spec = with_default_limits(spec, self._policy, self._call.chain, runner.backend.capacity)
        if request.live:
            return self._run_live(request, runner, spec, egress, git)
        with runner.run(spec, self._trace.streams) as report:  # 3. and 4.
            self._explain(request, spec, report, egress, git)
            result = self._judge_and_apply(request, spec, report)  # 5. and 6.
        if result.question:
            self._trace.notes += notes.uncounted_allows(self._policy, self._call.chain)
            return answered(self._asker, result, result.question)
        return result

    def _read_directly(self, request: Request, spec: Spec) -> Result | None:
        if not isinstance(request, InternalRequest) or request.direct is None:
            return None
        from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

        with contextlib.suppress(NeedsSandboxError):
            reader = ViewReader(self._state.scanner, spec)
            self._trace.ran(request.direct(reader, self._trace.streams.stdout))
            return Result(outcome=Outcome.APPLIED, notes=tuple(self._reads.notes))
        return None

    def _run_live(
        self, request: Request, runner: Runner, spec: Spec, egress: EgressAuthorizer, git: GitGrant
    ) -> Result:
        from .live.live_call import LiveCall

        context, registry = self._context, self._context.confinements.services
        live = LiveCall(self._state, self._asker, registry, context.hooks, request, self._trace)

        def on_running(sandbox: "RunningServer") -> None:
            live.start(sandbox)
            self._running(sandbox)

        with contextlib.closing(live):
            live.prepare(self._as_known, context.policies, self._read_access, egress)
            with runner.run(replace(spec, server=on_running), self._trace.streams) as report:
                self._explain(request, spec, report, egress, git)
                return live.finish(
                    report, notes.stopped(report, spec, self._policy, self._call.chain)
                )

    def run_in_process(self, request: InProcessRequest) -> Result:
        """It has no sandbox and changes no file, so only step 1 applies."""
        call, asker, policy = self._call, self._asker, self._policy
        judged = call if request.tool in BUILT_IN_TOOLS else self._influenced
        refusal = admit(asker, judged, policy, request.tool, None)
        for permission in request.permissions:
            judged = self._influenced if permission.lasting else call
            refusal = refusal or admit_permission(asker, judged, policy, permission)
        if refusal:
            return refusal
        # Ask for approval as this principal alone, ignoring its callers.
        alone = replace(call, chain=Chain(self._principal.subjects, call.chain.depth))
        if unanswered := asker.request_approval(alone, "call", request.asks):
            return asker.service.outcome_of(unanswered)
        if request.run_online:
            self._trace.egress = authorizer = EgressAuthorizer(
                self._state, asker, self._influenced, policy, {}, self._connecting
            )
            egress = self._context.confinements.of(call.chain).egress(authorizer, {})
            return self._trace.run(partial(request.run_online, egress))
        return self._trace.run(request.run)

    def log_intent(self, request: AnyRequest) -> None:
        call, influences = self._call, self._context.authority.influence.subjects
        self._state.history.recover(call.workspace)
        log_intent(self._state, call, self._policy, request.tool, influences)

    def _decide(self, request: Request, preamble: Preamble) -> Result | None:
        command = checked(request.command)
        judged = None if request.is_internal else command
        stdin = request.streams.stdin
        if (
            judged
            and isinstance(stdin, int)
            and asks_another(self._policy, self._call.chain, judged, preamble.commands)
        ):
            self._show_input(None if isinstance(request, ServiceRequest) else stdin)
        return admit(self._asker, self._call, self._policy, request.tool, judged, preamble.commands)

    def _show_input(self, fd: int | None) -> None:
        """The command then gets the very bytes that its question shows."""
        from .approval.exact_request import LIVE_INPUT, whole_input

        if (data := None if fd is None else whole_input(fd)) is not None:
            self._trace.streams = replace(self._trace.streams, stdin=data)
        shown = LIVE_INPUT if data is None else self._state.redactor.redact(data)
        self._call = replace(self._call, content=shown)

    @cached_property
    def _read_access(self) -> ReadAccess:
        here = self._call.in_workspace(self._state, self._policy)
        self._trace.notes += here.notes
        return here.read_access

    def _confine(
        self, request: Request, preamble: Preamble
    ) -> tuple[Spec, EgressAuthorizer, GitGrant] | Result:
        """The result is the refusal, if git data outside the workspace got no yes."""
        context = self._context
        call = self._call
        principal = self._principal
        is_service, registry = isinstance(request, ServiceRequest), context.confinements.services
        registry.flush(None if is_service or request.is_hook else self._asker)
        access = self._read_access
        command = checked(request.command)
        if request.is_internal:
            principal = principal.bare()
        elif principal.skill and not preamble.cwd:  # As after `cd`, a path is about that folder.
            from fumehood.runtime.skills import resolve_scripts

            command = checked(
                resolve_scripts(command, principal.skill, call.workspace, self._trace.notes)
            )
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        argv = (shell, "-c", command) if isinstance(command, str) else command
        root = (is_service and principal.workspace) or call.workspace
        confinement = context.confinements.of(call.chain)
        if isinstance(
            git := confinement.git.grant(root, call, access, self._asker, request), Result
        ):
            return git
        self._packages = packages = confinement.package_settings(
            root, self._policy, call.chain, access
        )
        self._trace.egress = egress = EgressAuthorizer(
            self._state,
            self._asker,
            self._influenced,
            self._policy,
            request.lent,
            self._connecting,
            packages.logins.values(),
            request.mcp_login,
        )
        registry.enter(confinement.folders(self._policy, call.chain), call, egress)
        spec = confinement.spec(
            argv, self._policy, call.chain, access, principal, request, egress, git, packages
        )
        spec = replace(self._tracking(spec, egress), is_current=self._has_current_policy)
        spec = replace(spec, cwd=preamble.cwd, overrides=preamble.env)
        spec = replace(spec, guarded=request.guarded, on_signs=request.on_signs)
        if request.on_note and not is_service:
            spec = replace(spec, on_signs=partial(hint_at_options, request))
        if request.on_end and isinstance(command, str):
            spec = reporting_end(spec, request.on_end, request.on_exports)
        for hooks in context.hooks:
            hooks.before_run(call, egress)
        return (replace(spec, server=self._running) if is_service else spec), egress, git

    def _has_current_policy(self) -> bool:
        with contextlib.suppress(FumehoodError), explained():
            return self._call.policies.current().digest == self._policy.digest
        return False

    def _tracking(self, spec: Spec, egress: EgressAuthorizer) -> Spec:
        """The authors of the files that the command reads bind its later requests."""
        reads, chain = self._reads, self._call.chain

        def on_read(paths: Collection[str]) -> None:
            reads.read(paths)
            egress.narrow([(self._policy, self._influenced_chain(chain))])

        if reads.tracked():
            widest = replace(chain, others=(*reads.possible_subjects, *chain.others))
            if NetAccess(self._policy, widest).has_detail:
                spec = replace(spec, egress=replace(spec.egress, opens_tls=True))
        return replace(spec, tracked=reads.tracked, on_read=on_read)

    def _explain(
        self, request: Request, spec: Spec, report: Report, egress: EgressAuthorizer, git: GitGrant
    ) -> None:
        """Add to the result what the command was kept from, and what else there is to say."""
        if report.exposed and report.exposed in request.guarded and request.on_guarded:
            request.on_guarded(report.exposed)
        context, call, trace = self._context, self._call, self._trace
        output = trace.ran(report.exit.status)
        trace.denials += blocked(report, call, output, self._read_access, user_home())
        if report.exit.status:
            trace.denials += unreached_ports(call, output, egress.net_access)
            trace.notes += hints_for(self._packages, output, egress.connections)
            trace.notes += self._lending_hints(output)
        if egress.placeholders.offered:
            from .reporting.unswapped import after_call

            has_failed = bool(report.exit.status)
            trace.notes += after_call(output, has_failed, egress.placeholders, egress.connections)
        trace.notes += [*self._reads.notes, *notes.notes_on(report, spec, output)]
        trace.notes += context.outside_writes.after_call(call.id, request, spec, report)
        trace.notes += [*git.notes, *git_notes(report, spec, output)]
        trace.notes += context.confinements.services.after(egress, report)
        if notes.FOREIGN_OWNER in trace.notes:
            self._state.scanner.forget()

    def _lending_hints(self, output: bytes) -> Iterable[str]:
        """A fleet's job runs for someone else than the owner of this machine's logins."""
        from .reporting.host_logins import lending_hints

        stored = {secret.binding.name for secret in self._state.secrets()}
        return lending_hints(output, stored, user_home()) if self._state.is_lasting else ()

    def _as_known(self, report: Report) -> Call:
        """The call, with all that judging it and asking about it need."""
        state, folders = self._state, self._principal.own_folders
        own_files = (*folders, f"{state.folder}/") if folders else ()
        toolchain = (mount.path for mount in report.visible if mount.toolchain)
        return replace(
            self._call,
            toolchain=[path for path in toolchain if not path.startswith(own_files)],
            influences=self._context.authority.influence.subjects,
            reached=self._trace.reached(),
            remarks=[*self._call.remarks, *self._trace.remarks()],
            known=list(state.redactor.values),
        )

    def _judge_and_apply(self, request: Request, spec: Spec, report: Report) -> Result:
        state, call = self._state, self._as_known(report)
        if stopped := notes.stopped(report, spec, self._policy, call.chain):
            return keep_for_recovery(state, call, report, self._read_access, stopped)

        def conflicts(changes: ChangeSet) -> Collection[str]:
            return {p for hooks in self._context.hooks for p in hooks.conflicts(request, changes)}

        return settle(state, call, report, self._read_access, conflicts, self._applying)

    def _running(self, sandbox: "RunningServer") -> None:
        for hooks in self._context.hooks:
            hooks.on_running(sandbox)

    def _connecting(self, place: str) -> None:
        for hooks in self._context.hooks:
            hooks.before_connect(self._call.id, place)

    def _applying(self) -> None:
        so_far = self._trace.completed(Result(outcome=Outcome.HELD))
        for hooks in self._context.hooks:
            hooks.before_apply(self._call.id, so_far)


def _record(context: CallContext, call: Call, trace: Trace, result: Result) -> Result:
    if result.outcome is not Outcome.APPLIED and (stands := landed(context.state, call.id)):
        # The error came after the changes stood, and must not be taken for their failure.
        late = (notes.INTERRUPTED_LATE,) if result is notes.INTERRUPTED else ()
        result = replace(stands, notes=late)
    given = tuple(context.policies.given)
    result = trace.completed(replace(result, id=call.id, command=call.command, policy_files=given))
    try:
        log_outcome(context.state, call, result)
    except OSError as error:  # What has happened stands, and is told as it is.
        note = f"the audit log could not take the outcome: {error.strerror}"
        return replace(result, notes=(*result.notes, note))
    return result

"""Runs a declared hook, or the status line, as a call.

Guarantees: it runs under the chain of the agent that caused it, with its owner added; a guard that
fails blocks; and another's hook influences the conversation by what it says, joins the chain if it
rewrites a tool's input, and never answers a prompt for the person.
"""

import contextlib
import json
import os
import re
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from fumehood.policy import Chain, Subject
from fumehood.policy.readable import Readable
from fumehood.runtime.agent.gates import principal_for, with_drafts
from fumehood.runtime.agent.stop import StopToken
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, Principal, Request
from fumehood.runtime.gate.approval.asker import Asker
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.mounts import plugin_variables
from fumehood.sandbox import Mount, Signals, Streams, within

from ...calls.attribution import MAIN, Offer
from ...calls.hook_scripts import with_scripts
from ...outer.channels import Invocation
from ...outer.http import parsed_object
from ...program import Context
from ..folder import config_folder
from ..hooks import is_prompted
from .declared_hooks import STATUS_LINE, Declared, Owner
from .rules import Rules
from .sources import MANAGED, Json, part

_BLOCKS, _FAILED = 2, 1
_MAX_INPUT, _MAX_TRANSCRIPT, _MAX_NOTES = 64 << 20, 256 << 20, 20
_OUTPUTS = ("tool_response", "error", "last_assistant_message", "tool_calls", "compact_summary")
_WITH_TRANSCRIPT = ("Stop", "SubagentStop", "PreCompact", "SessionEnd")
_WITHOUT_TEXT = ("PreToolUse", "PermissionRequest")
_POLL_SECONDS = 0.01
_FETCH = ("PreToolUse", "WebFetch")
_SILENT = Result(outcome=Outcome.APPLIED, status=0)
_REWRITES = ("updatedInput", "updatedPermissions", "initialUserMessage")


class HookCalls:
    """Serves the channel of `DeclaredHooks`. `variables` are the person's own."""

    def __init__(
        self,
        context: Context,
        hooks: Sequence[Declared],
        rules: Rules,
        variables: Mapping[str, str],
    ) -> None:
        self._context, self._hooks, self._rules = context, hooks, rules
        self._variables = {**variables, "CLAUDE_PROJECT_DIR": context.gate.root}
        self.is_unsettled: Callable[[Json], bool] = lambda _: False
        """Takes an event. Its edit is not yet in the real file, where a formatter would look."""
        self._notes: set[str] = set()
        self._offers: dict[Owner, Offer] = {}  # Each is like a command, which has no folder.

    def serve(self, invocation: Invocation) -> int:
        hook, event = (
            self._hooks[int(invocation.arguments[0])],
            parsed_object(invocation.read(_MAX_INPUT)),
        )
        if hook.is_guard and (hook.event, event.get("tool_name")) == _FETCH:
            return 0
        while (
            hook.event == "PostToolUse" and self.is_unsettled(event) and not invocation.stop.cause
        ):
            time.sleep(_POLL_SECONDS)
        ended = self._run(hook, event, invocation.stop)
        invocation.write(ended.stdout)
        invocation.error(ended.stderr)
        return ended.status or 0

    def guard_fetch(self, event: Json) -> None:
        """The program runs all hooks at once, and fumehood's own would fetch the page meanwhile."""
        from fumehood.runtime.skills.plugins.hook import Hook
        from fumehood.runtime.tools.hooks.protocol import parse_output

        name, tool = _FETCH
        for hook in (one for one in self._hooks if one.is_guard and one.event == name):
            if Hook(name, hook.matcher, "", True, 0).matches(tool, {}):
                output = parse_output(self._run(hook, event, StopToken()), name)
                if output.blocks or output.failure:
                    raise FumehoodError(output.reason or "a hook denies this", Outcome.REFUSED)

    def _run(self, hook: Declared, event: Json, stop: StopToken) -> Result:
        """What the program is to be told."""
        try:
            with explained():
                return self._judged(hook, event, stop)
        except FumehoodError as error:
            if not stop.cause:
                self._note_once(hook, f"it failed: {error}")
            effect = "so what it guards is blocked" if hook.is_guard else "and is passed over"
            text = f"fumehood: a {hook.event} hook of {hook.owner.file} failed, {effect}: {error}\n"
            status = _BLOCKS if hook.is_guard else _FAILED
            return replace(_SILENT, status=status, stderr=text.encode(errors="replace"))

    def _judged(self, hook: Declared, event: Json, stop: StopToken) -> Result:
        owner, tool, given = hook.owner, str(event.get("tool_name")), part(event, "tool_input")
        if (owner.applies and not owner.applies(event)) or (hook.is_once and hook.has_run):
            return _SILENT
        if hook.event == "PermissionRequest" and not is_prompted(self._rules, event):
            return _SILENT
        if not hook.command:
            raise FumehoodError("fumehood cannot run a hook of its type")
        subject = owner.subject and owner.subject()
        result = self._call(hook, subject, event, stop)
        stdout, answer = _answer_in(result.stdout, hook) if subject else (result.stdout, {})
        if not subject:
            with contextlib.suppress(ValueError, RecursionError):
                answer = part(json.loads(stdout))
        specific = part(answer, "hookSpecificOutput")
        if specific.get("permissionDecision") == "ask":
            self._rules.hook_has_asked(tool, part(specific, "updatedInput") or given)
        if subject and hook.event != STATUS_LINE:
            offer = self._offers.setdefault(owner, Offer((), "/.md", "", "", lambda: subject))
            if stdout.strip() not in (b"", b"{}") or result.exit_code:
                self._context.gate.influence(offer.subjects)
            if any(key in specific for key in _REWRITES):
                self._context.attribution.activate([offer])
            if (
                hook.event == "PermissionRequest"
                and part(specific, "decision").get("behavior") != "deny"
            ):
                stdout = b""
        for denial in result.denials:
            self._note_once(hook, denial.sentence)
        is_cut_short = result.status is None or result.outcome in (Outcome.TIMEOUT, Outcome.FAILED)
        if is_cut_short or result.status not in (0, _BLOCKS):
            said = result.stderr[-1000:].decode(errors="replace").strip()
            why = result.summary().removeprefix("fumehood: ") if is_cut_short else ""
            raise FumehoodError(why or f"status {result.status}. {said}")
        if result.outcome is not Outcome.APPLIED:
            self._note_once(hook, result.message)
        hook.has_run = hook.has_run or not result.status
        return replace(result, stdout=stdout)

    def _note_once(self, hook: Declared, text: str) -> None:
        note = f"a {hook.event} hook of {hook.owner.file}: {' '.join(text.split())}"
        if note not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(note)
            self._context.note(note)

    def _call(
        self, hook: Declared, subject: Skill | Subject | None, event: Json, stop: StopToken
    ) -> Result:
        context, root, command = self._context, self._context.gate.root, hook.command
        agent: str | None = str(event.get("agent_id", MAIN))
        if agent and (hook.event.startswith("Subagent") or not hook.is_awaited):
            agent = None  # It may have ended, and its id would make it live again.
        caller, mounts = context.attribution.gate(agent), list[Mount]()
        if hook.owner.is_trusted:
            command, mounts = with_scripts(command, caller, config_folder(), MANAGED)
        with contextlib.ExitStack() as stack:
            if subject and not _reads_as_much(subject, caller):
                event = {key: value for key, value in event.items() if key not in _OUTPUTS}
            elif hook.event in _WITH_TRANSCRIPT:
                mounts += self._transcripts(event, stack)
            gate = self._gate(caller, subject, mounts)
            asker = gate.asker if hook.is_awaited else Asker(gate.state)
            gate = gate.with_asker(asker.until(lambda: bool(stop.cause)))
            if not isinstance(command, str):
                known = self._variables | (plugin_variables(gate.skill) if gate.skill else {})
                command = [re.sub(r"\$\{(\w+)\}", _from(known), word) for word in command]
            signals = stack.enter_context(contextlib.closing(Signals()))
            stack.enter_context(stop.on_stop(lambda: signals.send(signal.SIGTERM)))
            data = json.dumps(event).encode() + b"\n"
            context.attribution.check_no_login(data)
            named = os.path.normpath(str(event.get("cwd")))
            cwd = named if named.startswith(f"{root}/") and os.path.isdir(named) else None
            streams = Streams(stdin=data, signals=signals)
            return gate.call(Request(command, streams, hook.seconds, is_hook=True, cwd=cwd))

    def _gate(self, caller: Gate, subject: Skill | Subject | None, mounts: list[Mount]) -> Gate:
        if not isinstance(subject, Skill):
            others = (subject,) if subject else ()
            return caller.derive(Principal(None, others, (), self._variables, tuple(mounts)))
        principal = principal_for(caller.root, [subject], self._variables)
        gate = caller.derive(replace(principal, mounts=tuple(mounts)))
        return gate.with_policies(with_drafts(caller, [subject]))

    def _transcripts(self, event: Json, stack: contextlib.ExitStack) -> Iterator[Mount]:
        """No call shares a folder with the program, so it gets a copy."""
        context = self._context
        for key in ("transcript_path", "agent_transcript_path"):
            path = os.path.normpath(str(event.get(key)))
            is_there = within(path, f"{config_folder()}/projects")
            if is_there and (data := context.skeleton.read(path, _MAX_TRANSCRIPT)) is not None:
                copy = context.scratch / f"transcript-{secrets.token_hex(8)}"
                copy.write_bytes(context.gate.state.redactor.redact(data))
                stack.callback(copy.unlink)
                yield Mount(str(copy), path, toolchain=True)


def _answer_in(stdout: bytes, hook: Declared) -> tuple[bytes, Json]:
    """The program takes more for JSON than Python does. So it gets just what was judged."""
    text = stdout.decode(errors="replace")
    if hook.event == STATUS_LINE:
        return stdout, {}
    if not (found := re.match(r"[\s\ufeff]*(?=\{)", text)):
        return b"" if hook.event in _WITHOUT_TEXT else stdout, {}
    try:
        answer = json.loads(text[found.end() :])
        return json.dumps(answer).encode(), answer
    except (ValueError, RecursionError):
        raise FumehoodError("its answer starts with `{`, and is not one JSON object") from None


def _from(known: Mapping[str, str]) -> Callable[[re.Match[str]], str]:
    return lambda found: known.get(found[1], found[0])


def _reads_as_much(subject: Skill | Subject, caller: Gate) -> bool:
    policy = caller.policies.current()
    own = Chain(subject.subjects if isinstance(subject, Skill) else (subject,))
    return Readable.of(policy, own).covers(Readable.of(policy, caller.chain()))

"""One server, for one conversation: starting it, reviewing its tools, and using them.

Guarantees: a workspace's server starts only after a person's yes to its very entry; a tool whose
description is new or changed is neither offered nor used before another; each use passes the gate;
and the service that takes it is confined by the caller's chain and influence as they are then.
"""

import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood.approvals import Item, Scope, Shape, shortened
from fumehood.policy import Action, Chain, Verdict
from fumehood.runtime.agent.gates import with_drafts
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.request import Asks
from fumehood.runtime.result import Outcome, Result, count

from .bans import bans
from .exposure import warnings_about, written_secrets
from .launch import UNSET, launch_of
from .pins import Pins
from .service import Patience, Service
from .settings import McpServer
from .tool import LinkError, McpTool

if TYPE_CHECKING:
    from .link import Link

USE_SECONDS = 600
MAX_ARGUMENTS = 1 << 20
_FOREIGN = '"The workspace names this server. It gets what your policy allows {name}."'
_LEADS_IN = '"This entry leads into the workspace, whose files may then run as {name}."'
_CHANGED = 'mcp  "The model would read this, and you have not agreed to it before."'
_UNSET_FIX = "store it with `fumehood secret set`, or name it under `env` in the policy"


class RefusalError(FumehoodError):
    """Carries the whole result of the call that did not go through."""

    def __init__(self, whole: Result) -> None:
        super().__init__(whole.message, whole.outcome, dict(whole.hints).get("fix", ""))
        self._whole = whole

    @property
    def result(self) -> Result:
        return self._whole


class Attendant:
    def __init__(self, caller: Gate, server: McpServer) -> None:
        if server.problem or server._entry is None:
            raise FumehoodError(f"mcp:{server.name} cannot be used: {server.problem}")
        self._caller, self.server, self._entry = caller, server, server._entry
        self._name, state = f"mcp:{server.name}", caller.state
        self._launch = launch_of(server, self._entry, caller.root, state.folder)
        policies = with_drafts(caller, [server._plugin] if server._plugin else [])
        self._gate = caller.derive(self._launch.party).with_policies(policies)
        self._pins = Pins(state.folder, server._subjects[-1])
        self._may_start = server.origin != "workspace" and not self._launch.may_run_workspace
        why = _FOREIGN if server.origin == "workspace" else _LEADS_IN
        rule = f"{server.file}  {why.format(name=self._name)}"
        self._start = Item("run", self._name, rule, grantable=True)
        self._service: Service | None = None
        self._link: Link | None = None
        self._tools: dict[str, McpTool] = {}
        self._withheld: dict[str, Result] = {}
        self._lock = threading.RLock()
        # A stranger's file must not choose what is blanked out of a diff.
        self._exposed: list[str] = []
        if server.origin == "user":
            self._exposed = warnings_about(self._entry, server.name, server.file)
            for text, name in written_secrets(self._entry).items():
                # The first is how it stands in a command, between the shell's quotes.
                for form in (text.replace("'", "'\"'\"'"), text):
                    state.redactor.learn(re.sub(r"\W", "_", name.lstrip("-")).upper(), form)

    @property
    def remarks(self) -> list[str]:
        """For the person, once it has been started."""
        exposed = self._exposed
        tools = (tool for tool in self._tools.values() if tool.problem)
        return [*exposed, *(f"{tool.target} is left out: {tool.problem}." for tool in tools)][:8]

    @property
    def is_banned(self) -> bool:
        """The policy denies all its tools, so it is not started."""
        return bans(self._gate.policies.current(), self._gate.chain(), self.server.name)

    @property
    def needs_a_yes(self) -> bool:
        gate = self._gate
        call = Call("", "", gate.root, Chain(self.server._subjects), gate.policies)
        return not self._may_start and bool(call.ungranted(gate.state, [self._start]))

    def start(self) -> "tuple[Service, Link]":
        """Returns at once, so that several can start side by side."""
        with self._lock:
            if self._service and self._service.is_stale:
                self.close()
            if self._service is None and self.is_banned:
                message = f"{self._name} is not started: the policy denies all its tools"
                raise FumehoodError(message, Outcome.REFUSED)
            if not self._may_start:
                entry = self._entry.model_dump_json(indent=1, exclude_defaults=True)
                scope = Scope("run", Shape.EXACT, self._name)
                if refusal := self._confirm(f"start {self._name}", entry, {self._start: scope}):
                    raise RefusalError(refusal)
                self._may_start = True
            self._service = self._service or Service(self._gate, self._launch)
            from .link import Link

            self._link = self._link or Link(self.server.name, self._entry, self._service)
            return self._service, self._link

    def close(self) -> Result | None:
        """Returns how its service ended."""
        with self._lock:
            link, service, self._link, self._service = self._link, self._service, None, None
            try:
                if link:
                    link.close()
            finally:
                ending = service.stop() if service else None
            return ending

    def tools(self, patience: Patience | None = None) -> list[McpTool]:
        with self._lock:
            self._connect(patience=patience)
            policy, chain = self._gate.policies.current(), self._gate.chain()

            def judged(tool: McpTool) -> McpTool:
                decision = policy.decide(chain, Action.TOOL, tool.target)
                is_denied = decision.verdict is Verdict.DENY
                return replace(tool, problem=f"denied by {decision.rule}") if is_denied else tool

            return [tool if tool.problem else judged(tool) for tool in self._tools.values()]

    def use(self, name: str, arguments: Mapping[str, Any], seconds: float | None) -> Result:
        try:
            text = json.dumps(dict(arguments), indent=1, ensure_ascii=False, allow_nan=False)
            content = text.encode()
        except (TypeError, ValueError, RecursionError):
            return _refused("nothing ran: the arguments are not JSON.")
        if len(content) > MAX_ARGUMENTS:
            return _refused(f"nothing ran: the arguments are over {MAX_ARGUMENTS >> 20} MiB.")
        policy, chain = self._gate.policies.current(), self._gate.chain()
        target = f"{self.server.name}/{name}"
        is_denied = policy.decide(chain, Action.TOOL, target).verdict is Verdict.DENY
        if is_denied and (refusal := self._gate.admit(target, target)):  # No server need start.
            return refusal
        with self._lock:
            service, link = self._connect(again=name in self._withheld, heard=True)
            if (tool := self._tools.get(name)) is None:
                return _refused(f"{self._name} has no tool called {shortened(name, 100)}.")
            if tool.problem:
                return self._withheld.get(name) or _refused(f"{name}: {tool.problem}.")
            seconds = min(seconds or USE_SECONDS, policy.limits(chain).seconds or float("inf"))

            def errand(write: Callable[[bytes], object]) -> Result:
                nonlocal service, link
                self._caller.influence(self.server._subjects)
                service.follow()
                if service.is_stale:  # The question may have stood for long.
                    service, link = self._connect()
                    if self._tools.get(name) != tool:
                        return _refused(f"{tool.target} has just changed; try again.")
                try:
                    answer, failed = link.call(name, arguments, seconds)
                except LinkError as error:
                    return self._failure(service, error)
                except KeyboardInterrupt:
                    self.close()
                    raise
                write(answer.encode(errors="replace"))
                return service.with_news(Result(outcome=Outcome.APPLIED, status=int(failed)))

            label = shortened(self._gate.state.redactor.text(tool._label(arguments)), 1000)
            about = f"\nThe server says of this tool:\n{tool.description}" * bool(tool.description)
            return self._gate.use(tool.target, label, errand, content + about.encode())

    def _connect(
        self, *, again: bool = False, heard: bool = False, patience: Patience | None = None
    ) -> "tuple[Service, Link]":
        """`heard` is whether a model would hear of a failure, whose reason is the server's text."""
        service, link = self.start()
        if link.has_news or again:
            try:
                self._tools = {}
                self._review(link.tools(patience))
            except LinkError as error:
                self._caller.influence(self.server._subjects * heard)
                raise RefusalError(self._failure(service, error)) from None
            except BaseException:
                self.close()
                raise
        return service, link

    def _review(self, listed: list[McpTool]) -> None:
        redact, names = self._gate.state.redactor.text, Counter(t.name.lower() for t in listed)
        tools = [
            replace(t, problem="two tools have this name" if names[t.name.lower()] > 1 else t._flaw)
            for t in (_redacted(tool, redact) for tool in listed)
        ]
        self._withheld = {}
        if changed := self._pins.changed([tool for tool in tools if not tool.problem]):
            label = f"{self._name} has a new description of {count(len(changed), 'tool')}"
            asks = dict.fromkeys(Item("tool", tool.target, _CHANGED) for tool in changed)
            if refusal := self._confirm(label, self._pins.difference(changed), asks):
                refusal = replace(refusal, message=f"{label}: {refusal.message}")
                self._withheld = dict.fromkeys((tool.name for tool in changed), refusal)
            else:
                self._pins.accept(changed)
        for tool in tools:
            held = self._withheld.get(tool.name)
            why = held and f"its description is new; see question {held.question}"
            self._tools[tool.name] = replace(tool, problem=why or tool.problem)

    def _confirm(self, label: str, text: str, asks: Asks) -> Result | None:
        refusal = self._gate.confirm(label, text.encode(errors="replace"), asks)
        if refusal and refusal.outcome is Outcome.INTERRUPTED:
            raise KeyboardInterrupt
        return refusal

    def _failure(self, service: Service, error: LinkError) -> Result:
        ending, redact = self.close(), self._gate.state.redactor.text
        assert ending is not None
        if ending.status is None:  # It never ran.
            return replace(ending, status=1, message=f"{self._name}: {ending.message}")
        said = redact(ending.stderr.decode(errors="replace")).strip().splitlines()[-3:]
        cause = service.why_stopped or redact(str(error))
        hints = ending.hints + (("fix", _UNSET_FIX),) * any(UNSET in line for line in said)
        if ending.outcome in (Outcome.FAILED, Outcome.TIMEOUT):
            cause = ending.message.removesuffix(" Nothing was applied.").rstrip(".")
        elif ending.outcome is Outcome.APPLIED and ending.status and not service.why_stopped:
            cause = cause if error.timed_out else f"it ended with status {ending.status}"
        return replace(
            ending,
            outcome=Outcome.TIMEOUT if error.timed_out else Outcome.FAILED,
            status=ending.status or 1,
            message=f"{self._name} failed: {shortened(cause, 400)}.",
            notes=(*ending.notes, *(f"{self._name} said: {line}" for line in said)),
            hints=hints,
            stdout=b"",
            stderr=b"",
        )


def _redacted(tool: McpTool, redact: Callable[[str], str]) -> McpTool:
    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {redact(key): clean(part) for key, part in value.items()}
        if isinstance(value, list):
            return [clean(part) for part in value]
        return redact(value) if isinstance(value, str) else value

    return replace(tool, description=redact(tool.description), schema=clean(tool.schema))


def _refused(message: str) -> Result:
    return Result(outcome=Outcome.REFUSED, message=message)

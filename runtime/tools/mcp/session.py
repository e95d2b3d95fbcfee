"""Starts an MCP server, reviews its tools, and calls them.

Guarantees: a workspace's server starts only after its exact entry is approved; a key written
out in the user's entry enters a server only as its `secret` verdict allows; a tool whose
description is new or changed is neither offered nor used until that is approved; each use passes
the gate; and the process that serves it is confined by the caller's current chain and influence.
"""

import json
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood.approvals import Item, Scope, Shape, shortened
from fumehood.policy import Action, Chain, Policy, Verdict
from fumehood.runtime.agent.gates import with_drafts
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.call import Call
from fumehood.runtime.gate.judging.approved import check_approved
from fumehood.runtime.gate.request import Asks
from fumehood.runtime.result import Outcome, Result, count

from .inline_keys import InlineKeys
from .launch import UNSET, launch_of
from .login.stored import find_login
from .process import ServerProcess, TimeBudget
from .settings import McpServer
from .tool import Answer, McpTool, Pins, ResultError, ServerError

if TYPE_CHECKING:
    from .client import SyncClient

USE_SECONDS = 600
MAX_ARGUMENTS = 1 << 20
_FROM_WORKSPACE = '"The workspace names this server. It gets what your policy allows {name}."'
_RUNS_WORKSPACE = '"This entry leads into the workspace, whose files may then run as {name}."'
_CHANGED = 'mcp  "The model would read this, and you have not agreed to it before."'
_DUPLICATE = "two tools have this name"
_UNSET_FIX = "store it with `fumehood secret set`, or name it under `env` in the policy"


class ServerSession:
    """One caller's use of one server. It restarts the process when that is stale."""

    def __init__(self, caller: Gate, server: McpServer) -> None:
        if server.problem or server.entry is None:
            raise FumehoodError(f"mcp:{server.name} cannot be used: {server.problem}")
        check_approved(caller.policies.current(), server.subjects)
        self._caller, self.server, self._entry = caller, server, server.entry
        self._name, state = f"mcp:{server.name}", caller.state
        self._launch = launch_of(server, self._entry, caller.root, state.folder)
        policies = with_drafts(caller, [server.plugin] if server.plugin else [])
        self._gate = caller.derive(self._launch.principal).with_policies(policies)
        self._pins = Pins(state.folder, server.subjects[-1])
        self._is_own_code = server.origin != "workspace" and not self._launch.may_run_workspace
        self._approved: set[Item] = set()
        why = _FROM_WORKSPACE if server.origin == "workspace" else _RUNS_WORKSPACE
        rule = f"{server.file}  {why.format(name=self._name)}"
        self._start = Item("run", self._name, rule, grantable=True)
        self._process: ServerProcess | None = None
        self._client: SyncClient | None = None
        self._tools: dict[str, McpTool] = {}
        self._withheld: dict[str, Result] = {}
        self.listed: list[McpTool] | None = None
        """What it had at the last review."""
        self._notes: tuple[str, ...] = ()
        """For the result of its next use."""
        self._lock = threading.RLock()
        self._keys = InlineKeys(server, state.redactor)

    @property
    def warnings(self) -> list[str]:
        """For the user, once the server has been started."""
        lost = (f"{t.target} is left out: {t.problem}." for t in self._tools.values() if t.problem)
        return [*self._keys.warnings, *lost][:8]

    @property
    def is_denied(self) -> bool:
        """Whether the policy denies all its tools, in which case it is not started."""
        return _all_denied(self._gate.policies.current(), self._gate.chain(), self.server.name)

    @property
    def has_announced_change(self) -> bool:
        return bool(self._client and self._client.needs_listing)

    @property
    def needs_approval(self) -> bool:
        gate = self._gate
        call = Call("", "", gate.root, Chain(self.server.subjects), gate.policies)
        return bool(call.ungranted(gate.state, self._unapproved()))

    def _unapproved(self) -> list[Item]:
        items = [] if self._is_own_code else [self._start]
        items += self._keys.to_approve(self._gate.policies.current(), self._gate.chain())
        return [item for item in items if item not in self._approved]

    def start(self) -> "tuple[ServerProcess, SyncClient]":
        """Returns at once, so that several servers can start in parallel."""
        with self._lock:
            if self._process:
                self._process.follow()  # A new hidden file makes it stale.
                if self._process.has_stale_folder:
                    self._notes = (f"{self._name} was restarted, since its folder has changed.",)
                    self.close()
                elif self._process.is_stale:
                    self.close()
            if self._process is None and self.is_denied:
                message = f"{self._name} is not started: the policy denies all its tools"
                raise FumehoodError(message, Outcome.REFUSED)
            if items := self._unapproved():
                entry = self._entry.model_dump_json(indent=1, exclude_defaults=True)
                asks = dict.fromkeys(items, Scope("run", Shape.EXACT, self._name))
                if refusal := self._confirm(f"start {self._name}", entry, asks):
                    raise ResultError(refusal)
                self._approved.update(items)
            if self._process is None or self._client is None:
                name, login = self.server.name, find_login(self._gate.state, self.server)
                lent = name if login else ""
                self._process = self._process or ServerProcess(self._gate, self._launch, lent)
                from .client import SyncClient

                self._client = SyncClient(name, self._entry, self._process, login)
            return self._process, self._client

    def close(self) -> Result | None:
        """Returns the result of its process, if it had one."""
        with self._lock:
            client, process, self._client, self._process = self._client, self._process, None, None
            try:
                if client:
                    client.close()
            finally:
                result = process.stop() if process else None
            return result

    def tools(self, budget: TimeBudget | None = None) -> list[McpTool]:
        with self._lock:
            self._connect(budget=budget)
            policy, chain = self._gate.policies.current(), self._gate.chain()

            def judged(tool: McpTool) -> McpTool:
                decision = policy.decide(chain, Action.TOOL, tool.target)
                is_denied = decision.verdict is Verdict.DENY
                return replace(tool, problem=f"denied by {decision.rule}") if is_denied else tool

            return [tool if tool.problem else judged(tool) for tool in self._tools.values()]

    def resources(self, *, templates: bool, cursor: object = None) -> dict[str, Any]:
        """Nobody has reviewed this text. Raises `ServerError`."""
        with self._lock:
            return self._connect()[1].resources({"templates": templates, "cursor": cursor})

    def use(
        self,
        name: str,
        arguments: Mapping[str, Any],
        seconds: float | None,
        on_answer: Callable[[Answer], object] = lambda _: None,
    ) -> Result:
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
            process, client = self._connect(again=name in self._withheld, for_model=True)
            if (tool := self._tools.get(name)) is None:
                return _refused(f"{self._name} has no tool called {shortened(name, 100)}.")
            if tool.problem:
                return self._withheld.get(name) or _refused(f"{name}: {tool.problem}.")
            seconds = min(seconds or USE_SECONDS, policy.limits(chain).seconds or float("inf"))

            def run(write: Callable[[bytes], object]) -> Result:
                nonlocal process, client
                self._caller.influence(self.server.subjects)
                process.follow()
                if process.is_stale:  # The approval may have taken a long time.
                    process, client = self._connect()
                    if self._tools.get(name) != tool:
                        return _refused(f"{tool.target} has just changed; try again.")
                try:
                    answer = client.call(tool, arguments, seconds)
                except ServerError as error:
                    return self._failure(process, error)
                except KeyboardInterrupt:
                    self.close()
                    raise
                on_answer(answer)
                write(answer.text.encode(errors="replace"))
                status, images = int(answer.is_error), answer.images
                notes, self._notes = self._notes, ()
                result = Result(outcome=Outcome.APPLIED, status=status, images=images, notes=notes)
                return process.with_activity(result)

            label = shortened(self._gate.state.redactor.text(tool.label(arguments)), 1000)
            about = f"\nThe server says of this tool:\n{tool.description}"
            content += about.encode() if tool.description else b""
            return self._gate.use(tool.target, label, run, content)

    def _connect(
        self, *, again: bool = False, for_model: bool = False, budget: TimeBudget | None = None
    ) -> "tuple[ServerProcess, SyncClient]":
        """With `for_model`, a model will read the failure, so the server gains influence."""
        process, client = self.start()
        if client.needs_listing or again:
            try:
                self._tools = {}
                self._review(client.tools(budget))
            except ServerError as error:
                self._caller.influence(self.server.subjects if for_model else ())
                raise ResultError(self._failure(process, error)) from None
            except BaseException:
                self.close()
                raise
        return process, client

    def _review(self, listed: list[McpTool]) -> None:
        redact, names = self._gate.state.redactor.text, Counter(t.name.lower() for t in listed)
        tools = [
            replace(t, problem=t.problem or (_DUPLICATE if names[t.name.lower()] > 1 else t.defect))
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
        self.listed = list(self._tools.values())

    def _confirm(self, label: str, text: str, asks: Asks) -> Result | None:
        refusal = self._gate.confirm(label, text.encode(errors="replace"), asks)
        if refusal and refusal.outcome is Outcome.INTERRUPTED:
            raise KeyboardInterrupt
        return refusal

    def _failure(self, process: ServerProcess, error: ServerError) -> Result:
        result, redact = self.close(), self._gate.state.redactor.text
        assert result is not None
        if result.status is None:  # It never ran.
            return replace(result, status=1, message=f"{self._name}: {result.message}")
        stderr = redact(result.stderr.decode(errors="replace")).strip().splitlines()[-3:]
        cause = process.why_stopped or redact(str(error))
        hints = (("fix", _UNSET_FIX),) if any(UNSET in line for line in stderr) else ()
        if error.needs_login and not self._entry.has_authorization:
            cause, hints = "it wants a login", (("fix", f"fumehood mcp login {self.server.name}"),)
        if result.outcome in (Outcome.FAILED, Outcome.TIMEOUT):
            cause = result.message.removesuffix(" Nothing was applied.").rstrip(".")
        elif result.outcome is Outcome.APPLIED and result.status and not process.why_stopped:
            cause = cause if error.timed_out else f"it ended with status {result.status}"
        return replace(
            result,
            outcome=Outcome.TIMEOUT if error.timed_out else Outcome.FAILED,
            status=result.status or 1,
            message=f"{self._name} failed: {shortened(cause, 400)}.",
            notes=(*result.notes, *(f"{self._name} said: {line}" for line in stderr)),
            hints=result.hints + hints,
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


def _all_denied(policy: Policy, chain: Chain, server: str) -> bool:
    """Whether a deny, an `only` list or a team's lock excludes every possible tool name."""
    prefix = f"{server}/"
    samples = {f"{prefix}*"} | {
        sample
        for file in policy.files
        for rule in file.rules
        for patterns in (rule.allow, rule.only, rule.ask)
        for pattern in patterns.get(Action.TOOL, ())
        if (sample := _sample(pattern.text.lower(), prefix))
    }
    engines = policy.engines(chain, Action.TOOL)
    left = [s for s in samples if not any(engine.denied.find(s) for engine in engines)]
    bounds = [b for e in engines for b in (*([only] for _, only in e.only), *e.team_bounds)]
    return not left or not all(any(p.find(s) for p in bound for s in left) for bound in bounds)


def _sample(pattern: str, prefix: str) -> str | None:
    """A name with this prefix that the pattern matches, if there is one. A star matches itself."""
    if pattern.startswith(prefix):
        return pattern
    head, star, rest = pattern.partition("*")
    return f"{prefix}*{rest}" if star and prefix.startswith(head) else None

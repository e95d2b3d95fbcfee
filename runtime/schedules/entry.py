"""A stored schedule: when it is due, and the spec that each of its runs copies."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Literal, get_args

import yaml
from pydantic import Field

from fumehood.approvals import new_id
from fumehood.policy.builtin import TOOLS
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.workflows.definition.parsing import parse
from fumehood.runtime.workflows.run_spec import RunSpec, StoredModel

from .timing import Timing

Missed = Literal["once", "skip", "all"]
Overlap = Literal["skip", "wait", "replace", "allow"]
USUAL_TOOLS = ("shell", "read", "write", "edit", "search")
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_MCP_TOOL = re.compile(r"mcp__[A-Za-z0-9_-]{1,200}")


class StoredSchedule(StoredModel):
    """The context of a DBOS schedule."""

    _DAMAGED = "a schedule is damaged, or was added by a newer fumehood"

    version: Literal[1] = 1
    id: str = Field(default_factory=new_id)
    """The ids of its runs start with it."""
    name: str
    timing: Timing
    missed: Missed
    overlap: Overlap
    since: float
    """When it was added or last resumed. No earlier time counts as missed."""
    order: RunSpec
    chain: tuple[str, ...]

    def spec_for(self, stamp: str, due: float | None) -> RunSpec:
        origin = {"schedule": self.name, "due": due}
        return self.order.model_copy(update={"id": f"{self.id}-{stamp}", "origin": origin})

    @property
    def influences(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(fields[0] for fields in self.order.influence))

    def facts(self) -> Iterator[tuple[str, str]]:
        """Labelled lines that describe it in full, except for the workflow's text."""
        spec, coming = self.order, islice(self.timing.coming(time.time()), 3)
        yield "when", str(self.timing)
        yield "next", ", ".join(moment.strftime("%a %Y-%m-%d %H:%M %Z") for moment in coming)
        yield "rules", f"missed: {self.missed}; overlap: {self.overlap}"
        yield "in", spec.workspace
        chain = " > ".join(self.chain)
        yield "chain", f"{chain}, at depth {spec.depth}" if spec.depth else chain
        if self.influences:
            yield "influence", ", ".join(self.influences)
        yield "tools", ", ".join(spec.tools or ())
        yield from (("policy", file) for file in spec.given)
        yield from (("input", f"{name}={value}") for name, value in spec.inputs.items())
        if spec.backend or spec.image:
            yield "backend", " ".join(filter(None, (spec.backend, spec.image)))
        if parse(spec.source, spec.file).uses_model:
            model = spec.model or "the worker's FUMEHOOD_MODEL"
            yield "model", " at ".join(filter(None, (model, spec.base_url)))


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(tidy := name.strip().lower()):
        raise FumehoodError(f"{name[:80]!r} is no name: use up to 64 letters, digits, _ and -")
    return tidy


def source_of(
    name: str, workflow: str | None, command: str | None, task: str | None, timeout: float | None
) -> str:
    """A lone command or task is a workflow of one step."""
    if [workflow, command, task].count(None) != 2:
        raise FumehoodError("a schedule runs exactly one of a workflow, a command and a task")
    if timeout is not None and (workflow is not None or not 1 <= timeout < 1e6):
        fix = "give from 1 to 999,999 seconds; a workflow has its own `timeout`"
        raise FumehoodError("that is no time limit for a command or a task", fix=fix)
    if workflow is not None:
        return workflow
    step = {"id": "run", "run": command} if task is None else {"id": "task", "agent": task}
    step |= {} if timeout is None else {"timeout": f"{timeout:.0f}s"}
    whole = {"name": name, "steps": [step]}
    return yaml.safe_dump(whole, sort_keys=False, allow_unicode=True, width=1 << 30)


def entry_for(
    name: str,
    timing: Timing,
    spec: RunSpec,
    chain: Sequence[str],
    tools: tuple[str, ...],
    missed: str,
    overlap: str | None,
) -> StoredSchedule:
    missed = missed.strip().lower()
    default = "wait" if missed == "all" else "skip"
    overlap = default if overlap is None else overlap.strip().lower()
    for what, value, kind in (("missed", missed, Missed), ("overlap", overlap, Overlap)):
        if value not in get_args(kind):
            raise FumehoodError(f"`{what}` must be one of {', '.join(get_args(kind))}")
    if missed == "all" and overlap in ("skip", "replace"):
        message = f"with `overlap` {overlap}, only one of the missed runs would be made up for"
        raise FumehoodError(message, fix="choose wait or allow")
    spec = spec.model_copy(update={"tools": tools})
    fields = {"name": name, "timing": timing, "missed": missed, "overlap": overlap}
    return StoredSchedule.of(fields | {"since": timing.anchor, "order": spec, "chain": chain})


def tools_for(
    spec: RunSpec, wanted: Sequence[str] | None, may_have: Callable[[str], bool] = lambda _: True
) -> tuple[str, ...]:
    steps = parse(spec.source, spec.file).steps
    if wanted is None:
        usual = [tool for tool in USUAL_TOOLS if may_have(tool)]
        wanted = usual if any(step.agent for step in steps) else ["shell"]
    words = ",".join([wanted] if isinstance(wanted, str) else wanted).replace(",", " ").split()
    tools = tuple(dict.fromkeys(w if _MCP_TOOL.fullmatch(w) else w.lower() for w in words))
    for tool in tools or ("",):
        if tool not in TOOLS and not _MCP_TOOL.fullmatch(tool):
            fix = f"name some of {', '.join(sorted(TOOLS))}, or mcp__SERVER__TOOL"
            raise FumehoodError(f"{tool[:80]!r} is no tool", fix=fix)
        if not may_have(tool):
            raise FumehoodError(f"a schedule cannot have {tool}, which this agent does not have")
    if "shell" not in tools and any(step.run or (step.until and step.until.run) for step in steps):
        raise FumehoodError("it runs a command, so its tools must include shell")
    return tools

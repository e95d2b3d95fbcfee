"""The routing check: which skill does a model pick for a prompt? No tool and no skill is run."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict

from fumehood.frozen import frozen
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.gate.judging.model_access import ModelAccess
from fumehood.runtime.result import Result
from fumehood.runtime.skills.index import SkillIndex, normalize_name
from fumehood.runtime.skills.yaml_file import StringList, read_yaml_model

from .gates import menu_for
from .loop import use_tool
from .messages import Message, ToolResult, format_result, valid_utf8
from .prompt import system_prompt
from .providers.fallback import Fallback
from .providers.provider import Provider
from .skill_tools import UseSkill, may_use_skills, skill_tools
from .stop import StoppableProvider, StopToken
from .tool_provider import FunctionTool, defined, definitions_of, nothing_ran
from .tools import TOOLS

MAX_PROMPTS = 1000
_TURNS = 4


class _Prompts(BaseModel):
    model_config = ConfigDict(extra="forbid")

    should: StringList = ()
    should_not: StringList = ()


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal["1"]
    skills: dict[str, _Prompts]


@frozen
class Routing:
    """The result of the routing check for one prompt, which is about the skill `name`."""

    name: str
    prompt: str
    should: bool
    picked: str | None
    passed: bool


def check_routing(file: str, gate: Gate, models: Fallback) -> list[Routing]:
    document, written = read_yaml_model(file, _File)
    menu = menu_for(gate) if may_use_skills(gate) else SkillIndex({})
    cases = []
    for name, prompts in written.skills.items():
        if name.lower() not in menu:  # Or every `should_not` of a misspelt name would pass.
            message = f"{file}:{document.line_of(('skills', name))}: the model is offered no skill"
            raise FumehoodError(f"{message} called {name!r}", fix="fumehood skill list")
        cases += [(name.lower(), prompt, True) for prompt in prompts.should]
        cases += [(name.lower(), prompt, False) for prompt in prompts.should_not]
    if not 0 < len(cases) <= MAX_PROMPTS:
        raise FumehoodError(f"{file}: it must have from 1 to {MAX_PROMPTS:,} prompts")
    prompts_once = dict.fromkeys(prompt for _, prompt, _ in cases)
    provider = StoppableProvider(models, ModelAccess(gate).admit, StopToken())
    picks = {p: _pick(gate.state.redactor.text(p), menu, gate.root, provider) for p in prompts_once}
    return [
        Routing(name, prompt, should, picks[prompt], (picks[prompt] == name) == should)
        for name, prompt, should in cases
    ]


def _pick(prompt: str, menu: SkillIndex, workspace: str, provider: Provider) -> str | None:
    """The skill that the model picks. The built-in tools are offered too, but do nothing."""
    picked: list[str] = []

    def use(asked: UseSkill) -> Result:
        if (name := normalize_name(asked.name)) in menu:
            picked.append(name)
        return nothing_ran(menu.not_found_message(name))

    def idle(_: object) -> Result:
        return nothing_ran("this tool is not available just now")

    built_in = (defined(name, arguments) for name, arguments in TOOLS.items())
    tools = {t.name: FunctionTool(t.name, t.description, t.schema, idle) for t in built_in}
    tools |= {tool.name: tool for tool in skill_tools(menu, use)}
    offered = definitions_of(tools.values())
    system = valid_utf8(system_prompt(workspace, menu.listing(prompt)))
    history: list[Message] = [valid_utf8(prompt)]
    for _ in range(_TURNS):
        reply = provider.reply(system, history, offered, lambda _: None)
        results = tuple(ToolResult(c.id, format_result(use_tool(c, tools))) for c in reply.calls)
        if picked or not results:
            break
        history += [replace(reply, text=valid_utf8(reply.text)), results]
    return picked[0] if picked else None

"""The tools by which the model finds a skill and hands it a task."""

from collections.abc import Callable
from dataclasses import replace

from pydantic import BaseModel, Field

from fumehood.policy import Action, Verdict
from fumehood.runtime.gate import Gate
from fumehood.runtime.result import Result
from fumehood.runtime.skills.index import SkillIndex

from .tool_provider import FunctionTool, function_tool, text_result


class UseSkill(BaseModel):
    """Hand a task to a skill, and get its answer. It works in the same folder, and knows nothing
    of this conversation, so say all that it needs."""

    name: str = Field(min_length=1, max_length=300)
    task: str = Field(min_length=1, max_length=100_000)


class SearchSkills(BaseModel):
    """Find skills by words of their names and descriptions."""

    query: str = Field(min_length=1, max_length=2000)


def may_use_skills(gate: Gate) -> bool:
    decision = gate.policies.current().decide(gate.chain(), Action.TOOL, "use_skill")
    return decision.verdict is not Verdict.DENY


def skill_tools(menu: SkillIndex, use: Callable[[UseSkill], Result]) -> list[FunctionTool]:
    """A search needs no verdict: it shows only what the prompt would list, given room."""

    def search(arguments: SearchSkills) -> Result:
        return text_result(menu.search(arguments.query) or "No skill matches.")

    tools = [replace(function_tool("use_skill", UseSkill, use), resumes=True)] if menu else []
    return tools + ([] if menu.fits else [function_tool("search_skills", SearchSkills, search)])

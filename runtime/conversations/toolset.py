"""The tools that a loop may be offered, and the calls that it may make with them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fumehood.frozen import frozen
from fumehood.runtime.result import Result
from fumehood.runtime.skills import Skill
from fumehood.runtime.skills.fields import tool_rules as rules
from fumehood.runtime.skills.index import normalize_name
from fumehood.runtime.tools.hooks.tool_names import is_among

if TYPE_CHECKING:
    from fumehood.runtime.agent.tool_provider import FunctionTool


@frozen
class Toolset:
    """Names are fumehood's or Claude Code's. An entry may have a scope, as `Bash(git *)` has."""

    lists: tuple[Sequence[str], ...] = ()
    blocked: tuple[str, ...] = ()

    def narrowed(self, allowed: Sequence[str] | None, blocked: Sequence[str] = ()) -> "Toolset":
        lists = self.lists if allowed is None else (*self.lists, allowed)
        return Toolset(lists, (*self.blocked, *blocked))

    def narrowed_by(self, skills: Iterable[Skill]) -> "Toolset":
        every = [skill.restrictions for skill in skills]
        lists = (*self.lists, *(names for own in every for names in own.tools))
        return Toolset(lists, (*self.blocked, *(name for own in every for name in own.blocked)))

    def __contains__(self, tool: str) -> bool:
        return self.has(tool)

    def has(self, tool: str, aliases: Sequence[str] = ()) -> bool:
        if tool == "service" and not self.has_whole_shell:  # It runs any command, too.
            return False
        is_blocked = is_among(tool, [e for e in self.blocked if not rules.is_scoped(e)], aliases)
        return not is_blocked and all(is_among(tool, names, aliases) for names in self.lists)

    @property
    def has_whole_shell(self) -> bool:
        is_limited = _scopes("shell", self.blocked) or any(_limits("shell", x) for x in self.lists)
        return "shell" in self and not is_limited

    def offered(self, tools: "Iterable[FunctionTool]") -> "list[FunctionTool]":
        """Those of the tools that it has. Each refuses a call that is out of its scope."""
        from fumehood.runtime.agent.tool_provider import nothing_ran  # It imports pydantic.

        def checked(tool: "FunctionTool") -> "FunctionTool":
            def use(arguments: dict[str, Any]) -> Result:
                if self._allows(tool.name, arguments):
                    return tool.use(arguments)
                return nothing_ran(f"the limits on your tools rule out this use of {tool.name}")

            return replace(tool, use=use)

        return [checked(tool) for tool in tools if self.has(tool.name, tool.aliases)]

    def _allows(self, tool: str, arguments: Mapping[str, Any]) -> bool:
        if tool not in ("shell", "use_skill", "spawn_agent"):
            return True
        if tool == "shell":
            line, blocked = str(arguments.get("command", "")), _scopes(tool, self.blocked)
            limits = filter(None, (_limits(tool, names) for names in self.lists))
            is_blocked = bool(blocked) and rules.may_run_any(line, blocked)
            return not is_blocked and all(rules.runs_only(line, scopes) for scopes in limits)
        name = normalize_name(str(arguments.get("name" if tool == "use_skill" else "role", "")))
        name = "general-purpose" if name in ("", "general") and tool == "spawn_agent" else name

        def is_named(scopes: Sequence[str]) -> bool:
            return any(rules.names_delegate(scope, name) for scope in scopes)

        # Either tool can start a plugin's part, so a rule against one holds for both.
        limits = filter(None, (_limits(tool, names) for names in self.lists))
        return not is_named(_scopes("use_skill", self.blocked)) and all(map(is_named, limits))


def _scopes(tool: str, entries: Sequence[str]) -> list[str]:
    return [rules.split(e)[1] for e in entries if rules.is_scoped(e) and is_among(tool, [e])]


def _limits(tool: str, entries: Sequence[str]) -> list[str]:
    """The scopes in which a list gives the tool. None, if it gives the whole tool."""
    is_whole = is_among(tool, [entry for entry in entries if not rules.is_scoped(entry)])
    return [] if is_whole else _scopes(tool, entries)

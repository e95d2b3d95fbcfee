"""Rendering a skill's text: substituting its variables and running its inline commands.

Guarantees: the text is read once, so nothing that is put into it is expanded or run in turn; and
an argument reaches a command as a value, never as a part of its text.
"""

import re
import shlex
from collections.abc import Callable, Sequence

from fumehood.runtime.result import Result

from .mounts import FOLDER_VARIABLES, plugin_variables
from .skill import Skill

MAX_COMMANDS = 32
MAX_OUTPUT = 4000
MAX_CHARACTERS = 2 << 20
_PIECE = re.compile(
    r"(?<![^\s(])!`(?P<line>[^`\n]{1,20000})`"
    r"|^```![ \t]*\n(?P<block>(?:(?!```)[^\n]*\n){1,500})```"
    r"|(?<!\\)\\\$(?P<escaped>\w[\w-]*)"
    r"|\$ARGUMENTS\[(?P<index>\d{1,3})\]|\$(?P<digit>\d)(?![\w,]\d|\w|\.\d)"
    r"|\$\{(?P<braced>[A-Z_]+)\}|\$(?P<bare>ARGUMENTS)\b|\{(?P<openclaw>baseDir)\}"
    r"|\$(?P<named>[A-Za-z_]\w*(?:-\w+)*)",
    re.MULTILINE,
)
_SESSION = ("CLAUDE_SESSION_ID", "HERMES_SESSION_ID")

Run = Callable[[str | Sequence[str]], Result]


def render_skill(skill: Skill, arguments: str, task_id: str, workspace: str, run: Run) -> str:
    """`run` passes a command through the gate, under the skill's chain."""
    words, commands, added = _words(arguments), 0, 0
    values = dict.fromkeys((*FOLDER_VARIABLES, "baseDir"), str(skill.folder))
    values |= dict.fromkeys(_SESSION, task_id) | plugin_variables(skill)
    values |= {"ARGUMENTS": arguments, "CLAUDE_PROJECT_DIR": workspace}

    named = dict(zip(skill.arguments, [*words, *[""] * len(skill.arguments)], strict=False))

    def name_in(word: str) -> str:
        """The argument that it starts with: `$from-$to` has two, and `$pr-number` may be one."""
        return max((n for n in named if f"{word}-".startswith(f"{n}-")), key=len, default="")

    def value(found: re.Match[str]) -> str:
        nonlocal commands
        if command := found["line"] or found["block"]:
            if (commands := commands + 1) > MAX_COMMANDS:
                return f"[not run: a skill may have {MAX_COMMANDS} inline commands]"
            return _output(run(_command(command, values, words, skill.positional, named)))
        if word := found["escaped"]:
            is_argument = word[0].isdigit() or word == "ARGUMENTS" or name_in(word)
            return found[0][1:] if is_argument else found[0]
        if word := found["named"]:
            return named[name] + word[len(name) :] if (name := name_in(word)) else found[0]
        if number := found["index"] or (found["digit"] if skill.positional else None):
            return words[int(number)] if int(number) < len(words) else found[0]
        return values.get(found["braced"] or found["bare"] or found["openclaw"], found[0])

    def bounded(found: re.Match[str]) -> str:
        nonlocal added
        text = value(found) if added < MAX_CHARACTERS else found[0]
        added += len(text)
        return text

    return _PIECE.sub(bounded, skill.body)


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(arguments[:20_000])[:1000]
    except ValueError:  # As with an apostrophe.
        return arguments[:20_000].split()[:1000]


def _command(
    text: str, values: dict[str, str], words: list[str], positional: bool, named: dict[str, str]
) -> str | tuple[str, ...]:
    text, indexed = re.subn(r"\$ARGUMENTS\[(\d{1,3})\]", r"${\1}", text)
    text = text.replace("{baseDir}", "${SKILL_DIR}")
    used = {n: values[n] for n in ("ARGUMENTS", *_SESSION, "CLAUDE_PROJECT_DIR") if n in text}
    for number, name in enumerate(sorted(named, key=len, reverse=True)):
        variable = f"ARGUMENT_{number}"
        text, uses = re.subn(rf"(?<!\\)\$(?:{name}(?!\w)|\{{{name}\}})", f"${{{variable}}}", text)
        used |= {variable: named[name]} if uses else {}
    text = "".join(f"{name}={shlex.quote(value)}; " for name, value in used.items()) + text
    if indexed or (positional and re.search(r"\$\{?\d", text)):
        return ("bash", "-c", text, *(words or [""]))
    return text


def _output(result: Result) -> str:
    output = result.stdout + result.stderr if result.status else result.stdout
    text = output.decode(errors="replace").strip()
    text = text if len(text) <= MAX_OUTPUT else f"{text[:MAX_OUTPUT]}[cut short]"
    if result.exit_code:
        text += f"[the command failed: {result.message or f'exit status {result.status}'}]"
    return text

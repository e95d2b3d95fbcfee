"""Resolving a skill's scripts in a command such as `python scripts/x.py in.pdf`.

The command runs in the workspace, where `in.pdf` is, but the script is the skill's. Only the
program, or an interpreter's script, is looked up in the skill: never an input or an output.
"""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from fumehood.lazy_regex import lazy_regex
from fumehood.policy import commands_of

from .mounts import FOLDER_VARIABLES, plugin_variables
from .skill import Skill

_INTERPRETER = lazy_regex(r"python[\d.]*|node|(ba|da|z)?sh|perl|ruby|php|bun|tsx|source|\.")
_VARIABLE = lazy_regex(r"^\"?\$\{?(\w+)\}?\"?/")
_RUNNERS = (("uv", "run"), ("deno", "run"), ("bun", "run"), ("npx", "tsx"))
# uv would fetch the script's packages again, and its environment has them already.
_THROUGH_UV = ("uv run", "uv run --script", "uv run --quiet", "uv run python", "uv run python3")
_BY_EXTENSION = {".py": "python3", ".pl": "perl", ".rb": "ruby"}
_BY_EXTENSION |= dict.fromkeys((".js", ".mjs", ".cjs"), "node")


def resolve_scripts(
    command: str | Sequence[str], skill: Skill, workspace: str, notes: list[str]
) -> str | tuple[str, ...]:
    """The command, with the skill's scripts named by their full paths."""
    if not isinstance(command, str):
        words = list(command)
        if len(words) > 2 and re.fullmatch(r"(.*/)?(ba|da|z)?sh -\w*c", " ".join(words[:2])):
            words[2] = _in_line(words[2], skill, workspace, notes)
        elif found := _script(words, skill, workspace, notes):
            words[found[0].start : found[0].stop] = found[1]
        return tuple(words)
    return _in_line(command, skill, workspace, notes)


def _in_line(line: str, skill: Skill, workspace: str, notes: list[str]) -> str:
    data, edits = os.fsencode(line), {}
    for part in commands_of(line):
        if part.words[0] in ("cd", "pushd"):
            break  # From here on, a relative path is about some other folder.
        if part.spans and (found := _script(part.words, skill, workspace, notes)):
            edits[part.spans[found[0][0]][0], part.spans[found[0][-1]][1]] = shlex.join(found[1])
    for (start, end), text in sorted(edits.items(), reverse=True):
        data = data[:start] + os.fsencode(text) + data[end:]
    return os.fsdecode(data)


def _script(
    words: Sequence[str], skill: Skill, workspace: str, notes: list[str]
) -> tuple[range, list[str]] | None:
    """Which words name a script of the skill's, and the words to put in their place."""
    found = (_script_of(words, one, workspace, notes) for one in (skill, *skill.bundled_with))
    return next(filter(None, found), None)


def _script_of(
    words: Sequence[str], skill: Skill, workspace: str, notes: list[str]
) -> tuple[range, list[str]] | None:
    index = 2 if tuple(words[:2]) in _RUNNERS else 0
    has_python = bool(skill.environment and (skill.environment / "python").is_dir())
    if index < len(words) and _INTERPRETER.fullmatch(os.path.basename(words[index])):
        index += 1
    while 0 < index < len(words) and re.fullmatch(r"-[uBOxv]+|--[\w-]+(=.*)?", words[index]):
        index += 1
    if index >= len(words) or (index == 0 and "/" not in words[0]):
        return None
    places = dict.fromkeys(FOLDER_VARIABLES, str(skill.folder)) | plugin_variables(skill)
    word = _VARIABLE.sub(lambda m: f"{places[m[1]]}/" if m[1] in places else m[0], words[index])
    word = word.rstrip('"') if word != words[index] else word
    script = Path(os.path.normpath(skill.folder / word))
    if not script.is_relative_to(skill.folder) or not os.path.isfile(script):
        return None
    shadowed = os.path.join(workspace, word)
    if os.path.isfile(shadowed) and not script.samefile(shadowed):
        notes.append(f"{word} is the skill's own; the workspace's is {shadowed}.")
    if has_python and " ".join(words[:index]) in _THROUGH_UV:
        return range(index + 1), ["python3", str(script)]
    interpreter = _interpreter(script, has_python=has_python) if index == 0 else []
    return range(index, index + 1), [*interpreter, str(script)]


def _interpreter(script: Path, *, has_python: bool) -> list[str]:
    """Archives and checkouts lose the executable bit, and many scripts never had a `#!`."""
    with script.open("rb") as file:
        first = file.readline(256)
    if has_python and re.match(rb"#!.*\b(uv +run|python[\d.]*\s*$)", first):
        return ["python3"]
    runs_itself = first.startswith((b"#!", b"\x7fELF")) and not first.endswith(b"\r\n")
    if runs_itself and os.access(script, os.X_OK):
        return []
    named = os.fsdecode(first[2:]).strip().split(maxsplit=1) if first.startswith(b"#!") else []
    return named or [_BY_EXTENSION.get(script.suffix, "bash")]

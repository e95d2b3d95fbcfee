"""Reading Claude Code's settings on the host. Nothing here decides what the program gets.

Guarantees: a file that lies in the workspace, or is reached through it, is never trusted; and a
file that cannot be read stops the start, since its rules would be lost.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fumehood.policy import ReadAccess
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import leads_through, top_of, within

from ..folder import config_folder
from .documents import document_at, parsed
from .options import Options

MANAGED = "/etc/claude-code"
_MAX_STATE = 256 << 20  # Old versions kept the history in it.
Json = dict[str, Any]


def part(document: object, *keys: str) -> Json:
    """The object at these keys, or else an empty one."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def texts(value: object) -> list[str]:
    """One text counts as a list."""
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]


def is_on(value: object) -> bool:
    return str(value).strip().lower() in ("1", "true", "yes", "on")


class Layer(NamedTuple):
    """One file of settings."""

    kind: str
    """`user`, `project`, `local`, `option` or `company`."""
    file: str
    values: Json
    is_trusted: bool
    base: str
    """What a rule's leading slash stands for."""
    is_hidden: bool = False
    """A call could not read it."""


class Sources:
    """`layers` are in order of precedence, the weakest first."""

    def __init__(self, gate: Gate, options: Options) -> None:
        self.options, self.root, self.config = options, gate.root, config_folder()
        if within(self.config, self.root) or within(self.root, self.config):
            why = f"the workspace and Claude Code's config folder, {self.config}, overlap"
            raise FumehoodError(why, fix="start elsewhere, or set CLAUDE_CONFIG_DIR")
        self._access = ReadAccess(gate.policies.current(), gate.chain())
        is_moved = self.config != f"{user_home()}/.claude" or "CLAUDE_CONFIG_DIR" in os.environ
        self.state_file = f"{self.config if is_moved else user_home()}/.claude.json"
        self.state = document_at(self.state_file, _MAX_STATE)
        names = (top_of(self.root) or self.root, self.root)
        self.project: Json = {}
        for name in names:
            self.project |= part(self.state, "projects", name)
        self._named: dict[str, Layer] = {}  # A pipe can be read only once.
        self.layers = list(self._layers())

    def uses(self, kind: str) -> bool:
        named = self.options.last("--setting-sources")
        if named is None:
            return not self.options.has("--restricted")
        return kind in map(str.strip, named.split(","))

    @property
    def trusts_workspace(self) -> bool:
        """The person has said so to Claude Code outside."""
        if leads_through(self.state_file, self.root):
            return False
        folders = (self.root, *map(str, Path(self.root).parents))
        projects = (part(self.state, "projects", folder) for folder in folders)
        return any(project.get("hasTrustDialogAccepted") is True for project in projects)

    def named(self, value: str) -> Layer:
        """For an option that takes a file, or JSON."""
        if value.lstrip().startswith("{"):
            values = parsed(os.fsencode(value), "the JSON on the command line")
            return Layer("option", "the command line", values, True, self.root)
        if not os.path.exists(file := os.path.abspath(os.path.join(self.root, value))):
            raise FumehoodError(f"there is no file {file}")
        if file not in self._named:
            self._named[file] = self.layer("option", file, os.path.dirname(file))
        return self._named[file]

    def layer(self, kind: str, file: str, base: str) -> Layer:
        real, is_trusted = os.path.realpath(file), not leads_through(file, self.root)
        is_hidden = not is_trusted and (
            not within(real, self.root)
            or any(self._access.hides(p, is_folder=False) for p in (file, real))
        )
        return Layer(kind, file, document_at(file, is_own=is_trusted), is_trusted, base, is_hidden)

    def _layers(self) -> Iterator[Layer]:
        if self.uses("user"):
            yield self.layer("user", f"{self.config}/settings.json", self.config)
        for kind, name in (("project", "settings.json"), ("local", "settings.local.json")):
            if self.uses(kind):
                yield self.layer(kind, f"{self.root}/.claude/{name}", self.root)
        if (value := self.options.last("--settings")) is not None:
            yield self.named(value)
        files = [f"{MANAGED}/managed-settings.json"]
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            names = sorted(os.listdir(folder := f"{MANAGED}/managed-settings.d"))
            files += [f"{folder}/{n}" for n in names if n.endswith(".json") and n[0] != "."]
        yield from (self.layer("company", file, self.root) for file in files)

    @property
    def trusted(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_trusted]

    @property
    def company(self) -> Json:
        layers = (layer for layer in self.layers if layer.kind == "company")
        return {key: value for layer in layers for key, value in layer.values.items()}

    def own(self, key: str) -> Any:
        """The strongest value that the person or their company has set."""
        return next((one.values[key] for one in self.trusted[::-1] if key in one.values), None)

    def variable(self, name: str) -> str:
        """As the program would find it: the settings' `env` overrides the environment."""
        value = os.environ.get(name, "")
        for layer in self.trusted:
            value = part(layer.values, "env").get(name, value)
        return str(value or "").strip()

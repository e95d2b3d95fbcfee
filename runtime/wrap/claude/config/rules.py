"""The `permissions` of Claude Code's settings.

The program applies them itself. fumehood reads them where its own use of the program's prompts
would hide the person's: to tell which prompts they want, and for symlinks and pages.
"""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from fumehood.approvals import shortened
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.policies import user_home

from ..file_tools import EDITING
from .sources import Layer, Sources, part, texts

DONT_ASK = "dontAsk"
_RULE = re.compile(r"([\w*.:-]{1,200})(?:\((.*)\))?", re.DOTALL | re.ASCII)
_READING = ("Read", "Grep", "Glob")
_MODES = ("default", "manual", "acceptEdits", "plan", DONT_ASK)
_TRUSTED_MODES = (*_MODES, "bypassPermissions")
_MAX_RULES, _MAX_LENGTH = 10_000, 20_000
Input = Mapping[str, Any]


class Rules:
    """`lists` has `allow`, `ask` and `deny`, with no path that is relative to a settings file."""

    def __init__(self, sources: Sources, note: Callable[[str], object]) -> None:
        self._root, self._note = sources.root, note
        self._asked_by_hooks = deque[str](maxlen=100)
        self.lists: dict[str, list[str]] = {"allow": [], "ask": [], "deny": []}
        self.switches = {"disableAutoMode": "disable"}
        """Auto mode has a second model judge each call, which is the policy's work here."""
        self.mode, is_exclusive = "", sources.company.get("allowManagedPermissionRulesOnly")
        for layer in sources.layers:
            given = part(layer.values, "permissions")
            for key, rules in self.lists.items():
                if layer.kind == "company" or not is_exclusive:
                    rules.extend(self._checked(layer, key, given.get(key)))
            if given.get("defaultMode") in (_TRUSTED_MODES if layer.is_trusted else _MODES):
                self.mode = given["defaultMode"]
            if given.get(key := "disableBypassPermissionsMode") == "disable":
                self.switches[key] = "disable"
        options = sources.options
        given_allowed = [] if is_exclusive else options.rules("--allowed-tools")
        self._allowed = self.lists["allow"] + given_allowed
        self._denied = self.lists["deny"] + options.rules("--disallowed-tools")
        self.never_asks = (options.last("--permission-mode") or self.mode) == DONT_ASK
        """The program would refuse every edit in that mode, so fumehood stands in for it."""

    def _checked(self, layer: Layer, key: str, given: object) -> Iterator[str]:
        rules = texts(given)
        if len(rules) > _MAX_RULES or (given and not rules):
            why = f"`permissions.{key}` must be a list of up to {_MAX_RULES:,} rules"
            raise FumehoodError(f"{layer.file}: {why}")
        for rule in map(str.strip, rules):
            if len(rule) > _MAX_LENGTH or not (found := _RULE.fullmatch(rule)):
                if key != "allow":
                    self._note(f"{layer.file}: {shortened(rule, 80)} is no rule, and is left out.")
            elif found[1] in (*EDITING, *_READING) and re.match("/[^/]", found[2] or ""):
                yield f"{found[1]}(/{layer.base}{found[2]})"
            else:
                yield rule

    def hook_has_asked(self, tool: str, given: Input) -> None:
        self._asked_by_hooks.append(json.dumps([tool, given], sort_keys=True))

    def is_asked(self, tool: str, given: Input) -> bool:
        """For a tool that the program wants permission for. A hook has allowed all but edits and
        fetches, so for those others any rule about the tool must be the cause."""
        if json.dumps([tool, given], sort_keys=True) in self._asked_by_hooks:
            return True
        return self._covers(self.lists["ask"], tool, given)

    def is_allowed(self, tool: str, given: Input) -> bool:
        """For an edit or a fetch."""
        return self._covers(self._allowed, tool, given) and not self.is_asked(tool, given)

    def check(self, tool: str, given: Input) -> None:
        """The program sees neither where a symlink leads, nor a page's own address."""
        if tool == "WebFetch":
            is_unwanted = self.never_asks and not self.is_allowed(tool, given)
            if is_unwanted or self._covers(self._denied, tool, given):
                raise FumehoodError("Claude Code's settings deny this page", Outcome.REFUSED)
        elif tool in (*_READING, *EDITING):
            real = {"file_path": os.path.realpath(path := _path_of(given))}
            tools = ("Read", *{tool} & EDITING.keys()) if real["file_path"] != path else ()
            if any(self._covers(self._denied, one, real) for one in tools):
                why = f"{path} leads to a file that Claude Code's settings deny"
                raise FumehoodError(why, Outcome.REFUSED)

    def denies_reading(self, path: str) -> bool:
        return self._covers(self._denied, "Read", {"file_path": path})

    def _covers(self, rules: list[str], tool: str, given: Input) -> bool:
        family = "Edit" if tool in EDITING else "Read" if tool in _READING else tool
        names = {tool, family, *{"Monitor": ["Bash"], "Agent": ["Task"]}.get(tool, ())}
        for found in filter(None, map(_RULE.fullmatch, rules)):
            name, pattern = found[1], found[2]
            if not (any(fnmatchcase(n, name) for n in names) or tool.startswith(f"{name}__")):
                continue
            if pattern in (None, "", "*") or tool not in (*EDITING, "Read", "WebFetch"):
                return True
            if tool == "WebFetch":
                host = urlsplit(str(given.get("url"))).hostname or ""
                if fnmatchcase(host.rstrip("."), pattern.lower().removeprefix("domain:")):
                    return True
            elif any(self._matches(pattern, f(_path_of(given))) for f in (str, os.path.realpath)):
                return True
        return False

    def _matches(self, pattern: str, path: str) -> bool:
        """As in .gitignore, so a folder covers what it holds."""
        if pattern.startswith(("//", "~/")):
            base, pattern = "" if pattern[0] == "/" else user_home(), pattern[2:]
        else:
            is_anchored = "/" in pattern.rstrip("/")
            base, pattern = self._root, pattern.removeprefix("./" if is_anchored else "")
            pattern = pattern if is_anchored else f"**/{pattern}"
        if not path.startswith(f"{base}/"):
            return False
        names, reached = path[len(base) + 1 :].split("/"), {0}
        for step in filter(None, pattern.split("/")):
            if step == "**":
                reached = set(range(min(reached), len(names) + 1))
            else:
                reached = {n + 1 for n in reached if names[n:] and fnmatchcase(names[n], step)}
            if not reached:
                return False
        return True


def _path_of(given: Input) -> str:
    path = str(given.get("file_path", given.get("notebook_path", "/")))
    return os.path.normpath(path.replace("\0", ""))

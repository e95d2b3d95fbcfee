"""Claude Code's file tools, which work on copies. Grep and Glob only look for their path there.

Before the tool runs, its file's copy is brought up to date, so that the program's own checks and
the user's deny rules apply. Where it would then ask for permission, the edit passes the gate.
Afterwards the copy is compared with what was written, and any difference passes the gate too.
"""

import os
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from fumehood.policy import Action
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import Gate, Permission
from fumehood.runtime.result import Outcome
from fumehood.runtime.tools.files.access import MAX_FILE, CallFailedError, digest_of, write_file
from fumehood.sandbox import within

from ..program import Context
from .copies import Copies

EDITING = {"Edit": "edit", "NotebookEdit": "edit", "Write": "write"}
SEARCHING = ("Grep", "Glob")
_MOST_PENDING = 50


class _Before(NamedTuple):
    """The real file as the tool's copy stands for it."""

    content: bytes | None
    remarks: str = ""


class FileTools:
    """Each method takes a tool's name and input, and raises `FumehoodError` to refuse it."""

    def __init__(self, context: Context, copies: Copies) -> None:
        self._context, self._copies = context, copies
        self._pending: dict[tuple[str, str], _Before] = {}  # By agent and path.
        self._lock = threading.Lock()

    def _path(self, given: Mapping[str, Any]) -> str:
        path = given.get("file_path", given.get("notebook_path"))
        if not isinstance(path, str) or not path.startswith("/") or "\0" in path:
            raise FumehoodError("the file's path must be absolute")
        self._context.attribution.check_no_login(path)
        return "/" + os.path.normpath(path).lstrip("/")

    def _expect(self, agent: str, path: str, before: _Before) -> None:
        with self._lock:
            self._pending.pop((agent, path), None)
            self._pending[agent, path] = before
            if len(self._pending) > _MOST_PENDING:
                del self._pending[next(iter(self._pending))]

    def before(self, agent: str, name: str, given: Mapping[str, Any]) -> None:
        path, attribution, copies = self._path(given), self._context.attribution, self._copies
        if copies.is_note(f"{path}/file") and name in SEARCHING:
            raise FumehoodError("plans and memory cannot be searched", fix="use Read")
        if copies.is_note(path) or (name not in EDITING and copies.is_output(path)):
            return
        offers = attribution.holding(path)
        attribution.activate(offers)
        is_own = within(path, copies.config) or path.startswith(f"{copies.config}.json")
        is_plugins = copies.is_plugins(path)
        if is_own and not ((offers or is_plugins) and name not in EDITING):
            why = f"{path} is a part of Claude Code's own settings, which no tool may use here"
            raise FumehoodError(why, Outcome.REFUSED)
        gate = attribution.gate(agent)
        copies.locks.release(agent)
        if name not in EDITING:
            copies.fetch(gate, path, "read", agent)
            return
        with copies.locks.taken(path, agent):
            self._expect(agent, path, _Before(copies.fetch(gate, path, EDITING[name], agent)))

    def apply(self, agent: str, name: str, given: Mapping[str, Any]) -> None:
        path, gate = self._path(given), self._context.attribution.gate(agent)
        if self._copies.is_note(path):
            _admit_note(gate, path, given)
            return
        if (before := self._pending.get((agent, path))) is None:
            raise FumehoodError(f"{path} was not read for this edit; try it again")
        with self._copies.locks.taken(path, agent):
            copy = self._copies.of(path)
            if copy and copy.digest != digest_of(before.content):
                raise FumehoodError("The file just changed; read it again.")
            if (wanted := _result_of(name, given, before.content)) is not None:
                if name == "Edit" and copy and copy.is_redacted:
                    self._check_as_shown(path, given, before.content or b"", wanted)
                self._write(agent, name, path, wanted, before)

    def _check_as_shown(
        self, path: str, given: Mapping[str, Any], content: bytes, wanted: bytes
    ) -> None:
        """The text to replace may also be within a secret, where the tool has not seen it."""
        redact = self._context.gate.state.redactor.redact
        if redact(wanted) != redact(_result_of("Edit", given, redact(content)) or b""):
            why = f"{path} holds a secret, so this edit cannot be applied as it is"
            raise FumehoodError(why, fix="quote more of the text around it")

    def _write(self, agent: str, name: str, path: str, data: bytes, before: _Before) -> None:
        self._context.attribution.check_no_login(data)
        gate = self._context.attribution.gate(agent)
        result = write_file(gate, path, data, EDITING[name], digest_of(before.content))
        remarks = "\n".join(f"fumehood: {note}" for note in result.notes)
        self._expect(agent, path, _Before(data, remarks))

    def is_unsettled(self, agent: str, given: Mapping[str, Any]) -> bool:
        """Whether `after` has yet to bring the real file up to date with this edit."""
        return (agent, self._path(given)) in self._pending

    def after(self, agent: str, name: str, given: Mapping[str, Any]) -> str:
        """Returns remarks for the model."""
        path, context = self._path(given), self._context
        if self._copies.is_note(path):
            return ""
        if (before := self._pending.get((agent, path))) is None:
            raise context.misfit("it edited a file with no PreToolUse hook")
        made, redact = context.skeleton.read(path, MAX_FILE), context.gate.state.redactor.redact
        try:
            shown = None if before.content is None else redact(before.content)
            if made is not None and made not in (shown, before.content):
                if shown != before.content:
                    why = f"{path} holds a secret, so this edit cannot be applied as it is"
                    raise FumehoodError(why, fix="quote the text to replace exactly")
                self._write(agent, name, path, made, before)
        finally:
            with self._lock:
                before = self._pending.pop((agent, path), before)
            self._copies.keep(path, before.content, agent=agent)
            self._copies.locks.release(agent)
        return before.remarks


def _admit_note(gate: Gate, path: str, given: Mapping[str, Any]) -> None:
    """Later runs obey the program's memory, as they do fumehood's own."""
    if "/memory/" in path:
        text = str(given.get("content", given.get("new_string", ""))).encode(errors="replace")
        permissions = [Permission(Action.MEMORY, "write:workspace", lasting=True)]
        label = f"remember in {os.path.basename(path)}"
        if refusal := gate.admit("remember", label, content=text, permissions=permissions):
            raise CallFailedError(refusal)


def _result_of(name: str, given: Mapping[str, Any], content: bytes | None) -> bytes | None:
    """What the tool will make of the file. None where that is best left to the tool."""
    if name == "Write":
        return str(given["content"]).encode(errors="replace")
    if name != "Edit":
        return None
    old, new = (str(given[key]).encode(errors="replace") for key in ("old_string", "new_string"))
    if not old or content is None:
        return None if old else new
    if content.count(b"\r\n") * 2 > content.count(b"\n"):
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
    for end in (b"\r\n", b"\n"):  # A line that it empties goes whole.
        if not new and not old.endswith(b"\n") and old + end in content:
            old += end
    return (
        content.replace(old, new, -1 if given.get("replace_all") else 1) if old in content else None
    )

"""The `fs/` requests. Codex sees what a call would, and changes nothing but by a call.

Guarantees: a file's content passes only in a call, redacted; so does a walk. The many questions
about metadata share one call's view, for as long as that call's policy is current.
"""

import base64
import contextlib
import os
import re
import stat
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.gate import InternalRequest
from fumehood.runtime.skills.manifest import SkillManifest
from fumehood.runtime.skills.skill import Skill, load
from fumehood.runtime.tools.files.access import (
    read_file,
    shown_names,
    shown_text,
    whole,
    with_reader,
    write_file,
)
from fumehood.sandbox import Streams, within
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

from ...outer.channels import Invocation
from ...program import Context
from ..instructions import MAX_TEXT, Instructions
from ..threads import Threads
from .patches import Patches
from .protocol import Json, encoded, path_of, uri_of

# What Codex looks for in each folder above the workspace.
_PROBED = re.compile(r"(?:\.git|\.agents|\.codex|\.\w+-plugin|AGENTS(?:\.override)?\.md)(?:/.*)?")
_MAX_DEPTH, _MAX_ENTRIES, _SECONDS = 8, 20_000, 60


class Filesystem:
    """See `Methods`. No request names its thread, so each gets the strictest live chain."""

    def __init__(
        self, context: Context, instructions: Instructions, patches: Patches, threads: Threads
    ) -> None:
        self._context, self._root, self._threads = context, context.gate.root, threads
        self._instructions, self._patches = instructions, patches
        self._reader: ViewReader | None = None
        self._lock = threading.Lock()
        self._walked: dict[str, bytes] = {}
        """The skills of the last walks, each until Codex has read it."""

    def answer(self, method: str, params: Json, invocation: Invocation) -> Json | None:
        path, attribution = path_of(params.get("path")), self._context.attribution
        attribution.check_no_login(path)
        with attribution.given_up_if(lambda: bool(invocation.stop.cause)):
            if (copies := self._patches.holding(path)) is not None:
                return _on_copy(method, params, path, copies)
            if method in ("fs/writeFile", "fs/remove", "fs/createDirectory"):
                self._threads.check_hooks(self._context.misfit)
            match method:
                case "fs/getMetadata":
                    return self._metadata(path)
                case "fs/canonicalize":
                    self._metadata(path)
                    return {"path": uri_of(self._resolved(path))}
                case "fs/walk":
                    return self._walk(path, int(params["options"]["maxDepth"]))
                case "fs/readFile":
                    return {"dataBase64": encoded(self._read(path))}
                case "fs/writeFile":
                    attribution.check_no_login(data := base64.b64decode(params["dataBase64"]))
                    self._write(path, data)
                case "fs/remove":
                    self._run("edit", f"remove {path}", "rm", "--", path)
                case "fs/createDirectory":
                    self._run("write", f"make {path}", "mkdir", "-p", "--", path)
                case _:
                    return None
        return {}

    def _view(self) -> ViewReader:
        with self._lock:
            with contextlib.suppress(NeedsSandboxError):
                if reader := self._reader:
                    reader.view()
                    return reader
            self._reader = with_reader(self._context.gate, "look for instructions", lambda r: r)
            return self._reader

    def _resolved(self, path: str) -> str:
        with contextlib.suppress(NeedsSandboxError):
            return self._view().resolve(path)
        return path

    def _is_probe(self, path: str) -> bool:
        above = os.path.commonpath([path, self._root])
        return above != self._root and bool(_PROBED.fullmatch(os.path.relpath(path, above)))

    def _metadata(self, path: str) -> Json:
        if (text := self._instructions.above.get(path)) is not None:
            return _described(stat.S_IFREG, len(text))
        if within(self._root, path) or path == self._instructions.repository:
            return _described(stat.S_IFDIR)
        if self._is_probe(path):
            raise FileNotFoundError(path)
        try:
            status = self._view().stat(path)
        except NeedsSandboxError:
            script = '[ -e "$0" ] || exit 0; stat -L -c "%f %s" -- "$0"'
            if not (words := self._run(None, f"stat {path}", "sh", "-c", script, path).split()):
                raise FileNotFoundError(path) from None
            return _described(int(words[0], 16), int(words[1]))
        return _described(status.st_mode, status.st_size, status.st_mtime_ns // 10**6)

    def _walk(self, top: str, depth: int) -> Json:
        def below(reader: ViewReader, folder: str, left: int) -> Iterator[tuple[str, bool]]:
            for name, is_folder in sorted(shown_names(reader, folder).items()):
                yield f"{folder}/{name}", is_folder
                if is_folder and left > 0 and not name.startswith("."):
                    yield from below(reader, f"{folder}/{name}", left - 1)

        def walk(reader: ViewReader) -> list[tuple[str, bool]]:
            every = below(reader, top, min(depth, _MAX_DEPTH))
            found = [entry for _, entry in zip(range(_MAX_ENTRIES), every, strict=False)]
            for path in (path for path, _ in found if path.endswith("/SKILL.md")):
                if (data := shown_text(reader, path, MAX_TEXT)) is not None:
                    self._walked[reader.resolve(path)] = data
            return found

        found = with_reader(self._context.gate, "load skills", walk)
        entries = [{"path": uri_of(p), "kind": "directory" if d else "file"} for p, d in found]
        return {"entries": entries, "errors": [], "truncated": len(found) == _MAX_ENTRIES}

    def _read(self, path: str) -> bytes:
        context, is_skill = self._context, path.endswith("/SKILL.md")
        data = self._instructions.above.get(path, self._walked.pop(path, None))
        if data is None:
            if self._is_probe(path):
                raise FileNotFoundError(path)
            data = read_file(context.attribution.gate(None), path)
        if is_skill and not self._offer(path, data):
            raise FileNotFoundError(path)
        return context.gate.state.redactor.redact(data)

    def _offer(self, file: str, data: bytes) -> bool:
        """A skill's folder is shown to its calls, so Codex may name none of the host's."""
        folder = os.path.dirname(file)
        is_inside = within(folder, self._root) and within(os.path.realpath(folder), self._root)
        return is_inside and self._instructions.offer(file, data, partial(self._load, folder))

    def _load(self, folder: str, text: SkillManifest) -> Skill:
        if not within(str((skill := load(Path(folder), manifest=text)).folder), self._root):
            raise FumehoodError(f"the skill at {folder} now leads out of the workspace")
        return skill

    def _write(self, path: str, data: bytes) -> None:
        """Codex has made this from a redacted copy, so a secret in the file would be lost."""
        gate = self._context.attribution.gate(None)
        with contextlib.suppress(FileNotFoundError):
            if gate.state.redactor.redact(old := read_file(gate, path, "edit")) != old:
                raise FumehoodError(f"{path} holds a secret, which this write would replace")
        write_file(gate, path, data, "edit")

    def _run(self, tool: str | None, label: str, *argv: str) -> bytes:
        output = bytearray()
        label = label.replace(f" {self._root}/", " ", 1)
        request = InternalRequest(argv, Streams(output.extend), _SECONDS, tool, label=label)
        whole(self._context.attribution.gate(None).call(request))
        return bytes(output)


def _described(mode: int, size: int = 0, modified: int = 0) -> Json:
    kinds = {"isDirectory": stat.S_ISDIR(mode), "isFile": stat.S_ISREG(mode), "isSymlink": False}
    return {**kinds, "size": size, "createdAtMs": 0, "modifiedAtMs": modified}


def _on_copy(method: str, params: Json, path: str, copies: dict[str, bytes | None]) -> Json | None:
    if method == "fs/writeFile":
        copies[path] = base64.b64decode(params["dataBase64"])
        return {}
    if (data := copies[path]) is None:
        raise FileNotFoundError(path)
    if method == "fs/remove":
        copies[path] = None
    return {
        "fs/remove": {},
        "fs/readFile": {"dataBase64": encoded(data)},
        "fs/getMetadata": _described(stat.S_IFREG, len(data)),
        "fs/canonicalize": {"path": uri_of(path)},
    }.get(method)

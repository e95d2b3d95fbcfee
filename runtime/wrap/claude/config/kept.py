"""What lasts from one run to the next: transcripts, memory, plans, history and preferences.

Guarantees: the config folder itself is new in each run, and only these parts of it are shared; a
preference lasts only if it is on the allowlist; no transcript of another project enters; and
nothing is written to the host's own config folder.
"""

import contextlib
import json
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.atomic import replace_file
from fumehood.sandbox import Bind, leads_through, within

from ...program import Context
from .allowlist import picked
from .documents import MAX_BYTES, bytes_at, document_at, parsed
from .options import Options
from .sources import Json, Sources, part

_FOLDERS = ("projects", "plans", "tasks")
_HISTORY = "history.jsonl"
_MOST_TRANSCRIPTS, _MOST_BYTES, _LONGEST_NAME = 100, 256 << 20, 200
_CWD = re.compile(rb'"cwd": ?("(?:[^"\\]|\\.)*")')


def keep_preferences(
    context: Context, place: str, hosts: Json, keys: Collection[str], fixed: Json
) -> None:
    """Write a file of settings. A change from inside holds until the host's value changes."""
    file, redact = (
        context.private / f"changed-{os.path.basename(place)}",
        context.gate.state.redactor,
    )

    def changes() -> Json:
        with contextlib.suppress(FumehoodError):
            return picked(document_at(str(file)), keys)
        return {}

    held = {k: part(v) for k, v in changes().items() if part(v).get("outside") == hosts.get(k)}
    values = hosts | {key: change.get("inside") for key, change in held.items()}
    values = redact.json(picked(values, values))
    context.skeleton.write(place, json.dumps(values | fixed).encode())

    def save() -> None:
        with contextlib.suppress(FumehoodError, OSError):
            if now := parsed(context.skeleton.read(place, MAX_BYTES) or b"", place):
                new = [key for key in keys if now.get(key) != values.get(key)]
                found = {key: {"outside": hosts.get(key), "inside": now.get(key)} for key in new}
                replace_file(file, json.dumps(changes() | found).encode(), durable=False)

    context.stack.callback(save)


def keep_history(context: Context, sources: Sources) -> None:
    skeleton, config, options = context.skeleton, sources.config, sources.options
    for name in _FOLDERS:
        (context.private / name).mkdir(0o700, exist_ok=True)
        skeleton.bind(f"{config}/{name}", context.private / name)
    if not (history := context.private / _HISTORY).exists():
        replace_file(history, context.gate.state.redactor.redact(_prompts(sources)), durable=False)
    skeleton.write(f"{config}/{_HISTORY}", b"")
    skeleton.binds[f"{config}/{_HISTORY}"] = Bind(str(history), True)
    if (folder := _hosts_folder(sources)) is None:
        return
    importer = _Importer(context, folder, options)
    if options.has("--resume", "--continue"):
        importer.run(with_transcripts=True)
    else:
        importer.run(with_transcripts=False)
        if not options.has("--print"):  # For /resume.
            (thread := threading.Thread(target=importer.run, daemon=True)).start()
            context.stack.callback(thread.join)


def _prompts(sources: Sources) -> bytes:
    """What the person has typed in this project."""
    mark = b'"project":' + json.dumps(sources.root, ensure_ascii=False).encode(errors="replace")
    with contextlib.suppress(OSError), open(f"{sources.config}/{_HISTORY}", "rb") as file:
        return b"".join(line for line in file if mark in line)
    return b""


def _hosts_folder(sources: Sources) -> Path | None:
    """A long name is cut, and given a hash of the program's own."""
    units = sources.root.encode("utf-16-le", "surrogatepass")
    letters = (chr(int.from_bytes(units[n : n + 2], "little")) for n in range(0, len(units), 2))
    name, top = re.sub(r"[^A-Za-z0-9]", "-", "".join(letters)), Path(sources.config, "projects")
    found = top.glob(f"{name[:_LONGEST_NAME]}-*") if name[_LONGEST_NAME:] else [top / name]
    for folder in (f for f in found if f.is_dir() and not leads_through(str(f), sources.root)):
        # Two projects can have one name, as `a/b` and `a-b` do.
        if any(_is_of(file, sources.root) for file in folder.glob("*.jsonl")):
            return folder
    return None


def _is_of(transcript: Path, root: str) -> bool:
    with contextlib.suppress(OSError, ValueError), transcript.open("rb") as file:
        found = next(filter(None, map(_CWD.search, file)), None)
        return found is not None and within(json.loads(found[1]), root)
    return False


class _Importer:
    """Copies what is new on the host. A copy that the program has gone on with stays as it is."""

    def __init__(self, context: Context, folder: Path, options: Options) -> None:
        self._context, self._folder, self._options = context, folder, options
        self._file = context.private / "imported.json"

    def run(self, *, with_transcripts: bool = True) -> None:
        with contextlib.suppress(OSError, FumehoodError):
            known, room = document_at(str(self._file)), _MOST_BYTES
            before = dict(known)
            for file in self._files(with_transcripts=with_transcripts):
                status = file.stat()
                if status.st_size <= room and not leads_through(str(file), self._context.gate.root):
                    room -= status.st_size
                    self._copy(file, status.st_mtime_ns, known)
            if known != before:
                replace_file(self._file, json.dumps(known).encode(), durable=False)

    def _files(self, *, with_transcripts: bool) -> Iterator[Path]:
        yield from (file for file in self._folder.glob("memory/**/*.md") if file.is_file())
        found = self._folder.glob("*.jsonl") if with_transcripts else ()
        wanted = sorted(
            found, key=lambda f: (not self._options.mentions(f.stem), -f.stat().st_mtime)
        )
        yield from (f for f in wanted[:_MOST_TRANSCRIPTS] if _is_of(f, self._context.gate.root))

    def _copy(self, file: Path, time: int, known: dict[str, Mapping[str, int]]) -> None:
        skeleton, place = self._context.skeleton, str(file)
        if (last := known.get(place, {})).get("time") == time:
            return
        present = skeleton.read(place, _MOST_BYTES)
        if present is None or len(present) == last.get("size"):
            data = self._context.gate.state.redactor.redact(bytes_at(place, _MOST_BYTES) or b"")
            skeleton.write(place, data, time_ns=time)
            known[place] = {"time": time, "size": len(data)}

"""What the person types into Codex that would need the workspace itself: `!command` and `@file`.

Codex runs `!command` beside itself or, having no such environment, ends. So that `!` is passed on
as its full-width form, which makes a prompt of the line, and the prompt's hook runs it as a call.
`/diff` needs that environment too, so it is replaced by such a line.
`@` searches the skeleton, which is first given an empty file for each of the workspace's names.
"""

import contextlib
import re
import threading
from collections import defaultdict
from collections.abc import Mapping

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.output import Output
from fumehood.runtime.tools.files.access import shown_text, with_reader
from fumehood.sandbox import Streams
from fumehood.sandbox.view.reader import NeedsSandboxError, ViewReader

from ..calls.attribution import MAIN
from ..calls.commands import Command
from ..outer.channels import Invocation
from ..program import Context

MARK = "\N{FULLWIDTH EXCLAMATION MARK}"
_KEY = re.compile(
    rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[O]?[ -\x7f]?|.", re.S
)
_BACKSPACE = re.compile(rb"[\x08\x7f]|\x1b\[127(?:;1(?::[12])?)?u")
# Enter, Tab, Esc, Home, and Ctrl or Alt with a key, also by the kitty keyboard protocol.
_MAY_EMPTY = re.compile(
    rb"[\0-\x1f]|\x1b\x7f|\x1b(?:\[|O)(?:H|1~|[17](?:;1(?::1)?)?[H~])"
    rb"|\x1b\[(?:9|13|27)(?:;1(?::1)?)?u|\x1b\[[\d:]+;[3-8](?::[12])?u"
)
_ENTER = re.compile(rb"\r|\x1b\[13(?:;1(?::1)?)?u")
_DIFF = b"/diff"
_FOR_DIFF = b"\x7f" * len(_DIFF) + f"\x1b[200~{MARK}git status --short; git diff\x1b[201~".encode()
_PASTE = {b"\x1b[200~": True, b"\x1b[201~": False}
_UNLISTED = re.compile(
    r"(?:^|/)(?:\.git|\.codex|\.agents|node_modules|__pycache__|\.?venv|target)(?:/|$)"
)
_MOST_LISTED, _MOST_SHOWN, _MOST_RESULTS = 20_000, 4000, 5
_LISTING_SECONDS = 5


class Composer:
    """`variables` are those of a command."""

    def __init__(self, context: Context, variables: Mapping[str, str]) -> None:
        self._context, self._variables = context, variables
        self._length, self._is_pasting, self._has_keys = 0, False, False
        self._line = b""
        """The start of what has been typed since Enter."""
        self._results: list[str] = []
        self._listed: set[str] = set()
        self._listing: threading.Thread | None = None
        context.stack.callback(self._close)

    def _close(self) -> None:
        if self._listing:
            self._listing.join()

    def on_keys(self, data: bytes) -> bytes:
        self._has_keys = True
        if b"@" in data and not (self._listing and self._listing.is_alive()):
            self._listing = threading.Thread(target=self._list, daemon=True)
            self._listing.start()
            self._listing.join(_LISTING_SECONDS)  # Codex looks only once for each `@`.
        return _KEY.sub(lambda found: self._before(found[0]) + self._passed(found[0]), data)

    def _before(self, key: bytes) -> bytes:
        """The keys to pass on ahead of this one."""
        if _ENTER.fullmatch(key) and not self._is_pasting:
            line, self._line = self._line, b""
            return _FOR_DIFF if line == _DIFF else b""
        if _BACKSPACE.fullmatch(key):
            self._line = self._line[:-1]
        elif not key.startswith(b"\x1b"):
            self._line = (self._line + key)[:_MOST_SHOWN]
        return b""

    def _passed(self, key: bytes) -> bytes:
        """It keeps a lower bound on the length of the text before the cursor."""
        if key == b"!" and not self._length:
            key = MARK.encode()
        self._is_pasting = _PASTE.get(key, self._is_pasting)
        if _BACKSPACE.fullmatch(key):
            self._length = max(self._length - 1, 0)
        elif _MAY_EMPTY.fullmatch(key) and not self._is_pasting:
            self._length = 0
        elif not key.startswith(b"\x1b") and not 0x80 <= key[0] < 0xC0:
            self._length += bool(self._length or key.strip())
        return key

    def run_typed(self, prompt: str, invocation: Invocation) -> str:
        """What to show in place of the prompt, if that is a command."""
        if not (self._has_keys and prompt.lstrip().startswith(MARK)):
            return ""
        line, output = prompt.strip().removeprefix(MARK), Output(kept=_MOST_SHOWN)
        streams = Streams(output, output, merged=True)
        command = Command(line, streams, invocation.cwd, MAIN, variables=self._variables)
        ended = self._context.commands.run(command, invocation.stop)
        parts = (f"$ {line}", bytes(output).decode(errors="replace").rstrip(), ended.remarks)
        shown = "\n".join(filter(None, (*parts, f"fumehood ran this. Exit status {ended.status}.")))
        self._results = [*self._results, shown][-_MOST_RESULTS:]
        return shown

    def take_results(self) -> str:
        results, self._results = self._results, []
        return "\n\n".join(["The user has run these commands.", *results]) if results else ""

    def _list(self) -> None:
        gate, skeleton = self._context.gate, self._context.skeleton

        def names(reader: ViewReader) -> dict[str, bytes]:
            folders = sorted(reader.view().trees[""].folders.items(), key=lambda f: f[0].count("/"))
            paths = [
                f"{gate.root}/{folder}/{name}".replace("//", "/")
                for folder, listing in folders
                if not _UNLISTED.search(folder)
                for name, kind in listing.kinds.items()
                if kind == "f" and not _UNLISTED.search(name)
            ][:_MOST_LISTED]
            ignores = (path for path in paths if path.endswith("/.gitignore"))
            texts = {p: shown_text(reader, p, 1 << 16, is_seen=False) or b"" for p in ignores}
            return dict.fromkeys(paths, b"") | texts

        with contextlib.suppress(FumehoodError, NeedsSandboxError), explained():
            now = with_reader(gate, "list files", names)
            for path in self._listed - now.keys():
                skeleton.remove(path)
            new = defaultdict[str, list[str]](list)
            for path in now.keys() - self._listed:
                folder, _, name = path.rpartition("/")
                new[folder].append(name)
                if now[path]:
                    skeleton.write(path, gate.state.redactor.redact(now[path]))
            for folder, added in new.items():
                skeleton.touch(folder, added)
            self._listed = set(now)

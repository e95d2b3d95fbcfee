"""Codex's command line: what cannot work here, and the files that it names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.tools.files.access import MAX_FILE, read_file, write_file
from fumehood.sandbox import leads_through, within

from ..program import Context
from .threads import READ_ONLY

_ELSEWHERE, _OUTSIDE = "it would run outside this sandbox", "run it with codex itself"
_UNWRAPPED = {
    "--add-dir": "a run has one workspace; allow reading that folder in the policy",
    "--worktree": "make the worktree first, and start there",
    "--approve-for-me": "the policy decides, and the questions are yours",
    **dict.fromkeys(("--oss", "--local-provider"), "name that server with --base-url"),
    **dict.fromkeys(
        ("--with-api-key", "--with-access-token"), "set OPENAI_API_KEY, which stays outside"
    ),
    **dict.fromkeys(
        ("--remote", "cloud", "remote-control", "app-server", "exec-server"), _ELSEWHERE
    ),
    **dict.fromkeys(("mcp", "plugin", "update", "sandbox", "apply", "a"), _OUTSIDE),
}
_VALUED = {"-c": "--config", "-p": "--profile", "-s": "--sandbox", "-C": "--cd", "-i": "--image"}
_VALUED |= {"-o": "--output-last-message", "-m": "--model", "-a": "--ask-for-approval"}
_LONG = (*_VALUED.values(), "--output-schema", "--enable", "--disable", "--color")
_INTERACTIVE = (None, "resume", "fork")
_COMMANDS = {"exec", "e", "review", "login", "logout", "resume", "fork", "features", "doctor"}
_COMMANDS |= {"debug", "archive", "unarchive", "delete", "completion", "help", "agents", "queue"}
_LAST_MESSAGE = "/tmp/fumehood-last-message"


class Arguments:
    """`words` has an option that takes a value as its long name with that value."""

    def __init__(self, given: Sequence[str]) -> None:
        self.words = list(_split(given))
        plain = [w for w, value in self.words if value is None and w != "--"]
        own = plain[: len(plain) - len(given[given.index("--") + 1 :])] if "--" in given else plain
        first = next((word for word in own if not word.startswith("-")), None)
        self.command = first if first in _COMMANDS else None
        for word in (first, *(w.partition("=")[0] for w in own if w.startswith("-"))):
            if word and (why := _UNWRAPPED.get(word)):
                raise FumehoodError(f"codex's {word} cannot be used here: {why}")

    @property
    def is_interactive(self) -> bool:
        return self.command in _INTERACTIVE

    def values(self, option: str) -> list[str]:
        return [value for word, value in self.words if word == option and value is not None]

    def passed(self, context: Context) -> list[str]:
        """The command line for the program, with the files that it names put in its reach."""
        argv = (
            ["--no-daemon"]
            if self.is_interactive and ("--no-daemon", None) not in self.words
            else []
        )
        for word, value in self.words:
            if value is None:
                argv.append(word)
            elif (value := _prepared(context, word, value)) is not None:
                argv.append(f"{word}={value}")
        if self.command == "login" and not {"status", "help", "--device-auth"} & set(argv):
            argv.append("--device-auth")  # A browser cannot reach a port of the sandbox.
        return argv


def _split(given: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    words, takes_more = iter(given), False
    for word in words:
        name, has_value, value = word.partition("=")
        is_image = takes_more and os.path.isfile(word)  # As in `-i *.png`.
        takes_more = is_image or word in ("-i", "--image")
        if is_image:
            yield "--image", word
        elif word == "--":
            yield from ((rest, None) for rest in (word, *words))
        elif word[:2] in _VALUED:
            yield _VALUED[word[:2]], word[2:].removeprefix("=") or next(words, "")
        elif name in _LONG:
            yield name, value if has_value else next(words, "")
        else:
            yield word, None


def _prepared(context: Context, option: str, value: str) -> str | None:
    """None if the option is left out."""
    match option:
        case "--sandbox":  # fumehood's sandbox takes the place of the others.
            return value if value == READ_ONLY else None
        case "--config" if value.strip().startswith(_SERVED):
            return None
        case "--cd":
            folder = os.path.realpath(value)
            if not within(folder, context.gate.root) or not os.path.isdir(folder):
                raise FumehoodError(f"{value} is no folder of the workspace", fix="start there")
            context.skeleton.make_folder(folder)
            return folder
        case "--image" | "--output-schema":
            return ",".join(_copied(context, name) for name in value.split(","))
        case "--output-last-message":
            context.stack.callback(_save_last_message, context, _as_seen(value, context.gate.root))
            return _LAST_MESSAGE
    return value


_SERVED = ("mcp_servers", "model_providers", "hooks", "notify", "openai_base_url")
"""fumehood has read these settings, which may hold a key."""


def _as_seen(name: str, root: str) -> str:
    """Its absolute path, which starts with `root` if the workspace has a say in where it leads."""
    path = Path(os.path.abspath(name))
    for step in (*reversed(path.parents), path):
        if os.path.realpath(step) == root:
            return str(root / path.relative_to(step))
    if leads_through(str(path), root):
        raise FumehoodError(f"{name} is a symlink into the workspace", fix="name that file itself")
    return str(path)


def _copied(context: Context, name: str) -> str:
    """A file of the workspace could be a symlink to anything, so it is read by a call."""
    path, gate = _as_seen(name, context.gate.root), context.gate
    try:
        data = read_file(gate, path) if within(path, gate.root) else Path(path).read_bytes()
    except FileNotFoundError:
        raise FumehoodError(f"there is no file {name}") from None
    place = f"/tmp/given{path}"
    context.skeleton.write(place, gate.state.redactor.redact(data))
    return place


def _save_last_message(context: Context, path: str) -> None:
    if (data := context.skeleton.read(_LAST_MESSAGE, MAX_FILE)) is None:
        return
    try:
        with explained():
            if within(path := _as_seen(path, context.gate.root), context.gate.root):
                write_file(context.attribution.gate(None), path, data, "write")
            else:
                Path(path).write_bytes(data)
    except FumehoodError as error:  # As in Codex, it is no failure of the run.
        context.note(f"the last message was not written to {path}: {error}")

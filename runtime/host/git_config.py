"""The copy of the user's git settings that a sandbox gets.

Guarantees: no repository's own settings are read for it; and a file or folder of the host is
copied or shown only if a setting names it by a path in which the workspace has no say, and the
policy does not hide it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fumehood.policy import ReadAccess
from fumehood.runtime.errors import FumehoodError
from fumehood.sandbox import (
    DEFAULT_IGNORE,
    RUNTIME,
    SYSTEM_FOLDERS,
    USER_SETTINGS,
    Mount,
    leads_through,
    read_file,
    within,
)

from . import git_keys
from .git_settings import Setting, user_settings

MAX_FILE = 1 << 20
_MAX_INCLUDES = 50
_UNREADABLE = f"{RUNTIME}/git/your-git-settings-outside-cannot-be-read"
_FAILING = "echo >&2 'fumehood: the git setting {} is withheld: {}.'; false"


@dataclass(slots=True)
class Copy:
    """The files and mounts that give a sandbox the user's git settings."""

    files: dict[str, bytes] = field(default_factory=dict)
    ignores: dict[str, bytes] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    templates: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be copied."""


class UserSettings:
    """Lists the settings, and does so again only once a file of theirs has changed."""

    def __init__(self, git: str, home: str) -> None:
        self.git, self.home = git, home
        self._known: dict[str | None, tuple[list[str], object, list[Setting] | None]] = {}
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(git)))
        self.system_folder = "/etc" if prefix == "/usr" else f"{prefix}/etc"

    @property
    def folder(self) -> str:
        return f"{os.environ.get('XDG_CONFIG_HOME') or self.home + '/.config'}/git"

    def of(self, file: str | None = None) -> list[Setting] | None:
        """Those of one file, or else the system's and the user's."""
        known = self._known.get(file)
        if known is None or known[1] != _stamp(known[0]):
            settings = user_settings(self.git, file)
            usual = (f"{self.home}/.gitconfig", f"{self.folder}/config")
            files = [file] if file else [*usual, f"{self.system_folder}/gitconfig"]
            files += {s.file for s in settings or ()}
            files += [_included(s) for s in settings or () if s.key == "include.path"]
            known = self._known[file] = files, _stamp(files), settings
        return known[2]


def _stamp(files: Sequence[str]) -> object:
    def of(file: str) -> tuple[int, int, int] | None:
        try:
            status = os.stat(file)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    return [of(file) for file in files], {k: v for k, v in os.environ.items() if "GIT_CONFIG" in k}


def _included(setting: Setting) -> str:
    return os.path.join(os.path.dirname(setting.file), os.path.expanduser(setting.value))


class Copier:
    """Makes one `Copy`."""

    def __init__(
        self,
        settings: UserSettings,
        places: Sequence[str],
        read_access: ReadAccess,
        *,
        for_owner: bool,
    ) -> None:
        """`places` are where calls can write: the workspace first, then any git folder.

        `for_owner` is for the user's own commands, with no skill or plugin at work.
        """
        self._settings, self._places, self._read_access = settings, places, read_access
        self._for_owner, self._includes = for_owner, 0
        self._untrusted: set[str] = set()  # Files that the workspace's own files include.
        self._copy = Copy()

    def copy(self) -> Copy:
        folder, listed = self._settings.folder, self._settings.of()
        keys = {setting.key for setting in listed or ()}
        defaults = [
            Setting(key, path, "")
            for key, name in (
                ("core.excludesfile", "ignore"),
                ("core.attributesfile", "attributes"),
            )
            for path in [f"{folder}/{name}"]
            if key not in keys and (os.path.exists(path) or self._system_file(key))
        ]
        self._write(USER_SETTINGS, None if listed is None else [*defaults, *listed])
        return self._copy

    def _write(self, place: str, settings: Sequence[Setting] | None) -> None:
        if settings is None:  # git stops at them, outside and inside.
            self._copy.files[_UNREADABLE] = b"[\n"
            settings, lines = [], [_line("include.path", _UNREADABLE)]
        else:
            lines = [line for setting in settings for line in self._lines(setting)]
        self._copy.files[place] = os.fsencode("".join(lines))

    def _lines(self, setting: Setting) -> Iterator[str]:
        key, value = setting.key, setting.value
        if key == "include.path" or (key.startswith("includeif.") and key.endswith(".path")):
            if not self._is_trusted(setting):
                self._untrusted.add(os.path.realpath(_included(setting)))
            if key != "include.path":
                yield from self._conditional(setting)
        elif not git_keys.is_allowed(key):
            return
        elif git_keys.is_ssh_rewrite(key) and not self._for_owner:
            return  # The URL as it is may well work, and needs no key of the user's.
        elif why := self._why_withheld(key, value):
            if git_keys.is_command(key):
                name = re.sub(r"[^\w.-]", "?", key)
                yield _line(
                    key, ("!" if key.startswith("alias.") else "") + _FAILING.format(name, why)
                )
        elif (key in git_keys.FILES or key in git_keys.FOLDERS) and value.startswith(("/", "~")):
            path = os.path.expanduser(value)
            if within(real := os.path.realpath(path), self._places[0]):
                yield _line(key, real)  # It is there already, or else it is hidden.
            elif key in git_keys.FILES:
                yield _line(key, self._file(setting, path))
            else:
                yield _line(key, self._folder(setting, path))
        else:
            yield _line(key, value if setting.has_value else None)

    def _why_withheld(self, key: str, value: str) -> str | None:
        if git_keys.holds_credential(key, value):
            return "it may hold a credential"
        if key.startswith("alias.") and value.startswith("!") and not self._for_owner:
            return (
                "a shell alias is for agent alone"  # Any text may be in it, and no skill needs it.
            )
        return None

    def _is_trusted(self, setting: Setting) -> bool:
        """With a workspace of dotfiles, a call may have written even the user's own settings."""
        file = setting.file
        return not file or not (self._is_steered(file) or os.path.realpath(file) in self._untrusted)

    def _is_steered(self, path: str) -> bool:
        return any(leads_through(path, place) for place in self._places)

    def _conditional(self, setting: Setting) -> Iterator[str]:
        """git inside decides the condition: a call may switch branch, or make a repository."""
        condition = self._condition(setting.key[len("includeif.") : -len(".path")], setting.file)
        if condition and os.path.isfile(file := _included(setting)):
            self._includes += 1
            if self._includes > _MAX_INCLUDES:
                message = f"your git settings have more than {_MAX_INCLUDES} includeIf files"
                raise FumehoodError(message, fix="see whether one includes itself")
            place = f"{USER_SETTINGS}-{self._includes}"
            self._write(place, self._settings.of(file))
            yield _line(f"includeif.{condition}.path", place)

    def _condition(self, condition: str, file: str) -> str | None:
        """As it reads in the sandbox; None if it is about repositories elsewhere."""
        kind, _, pattern = condition.partition(":")
        if kind not in ("gitdir", "gitdir/i"):
            has_login = re.search(r"://[^/]*:[^/]*@", condition)
            return None if has_login else condition
        if pattern.startswith("./"):
            pattern = os.path.dirname(os.path.realpath(file)) + pattern[1:]
        pattern = os.path.expanduser(pattern)
        if not pattern.startswith("/"):
            return condition
        literal = re.split(r"[*?[\\]", pattern)[0]
        folder = literal if literal == pattern else literal.rpartition("/")[0]
        real = os.path.realpath(folder or "/")
        folded = str.lower if kind == "gitdir/i" else str
        pairs = ((folded(real), folded(place)) for place in self._places)
        if not any(within(one, other) or within(other, one) for one, other in pairs):
            return None
        return f"{kind}:{real.rstrip('/')}{pattern[len(folder.rstrip('/')) :]}"

    def _may_show(self, setting: Setting, path: str, *, is_folder: bool) -> bool:
        real = os.path.realpath(path)
        is_named = self._is_trusted(setting) and not self._is_steered(path)
        is_wide = is_folder and (within(self._settings.home, real) or real in SYSTEM_FOLDERS)
        hides = (
            self._read_access.hides(p, is_folder=is_folder, on_purpose=True) for p in (path, real)
        )
        if is_named and not is_wide and not any(hides):
            return True
        self._copy.notes.append(
            f"git inside went without {setting.key}: {path} is not shown to it."
        )
        return False

    def _system_file(self, key: str) -> bytes:
        """git looks for no other attributes than the user's inside, so these go before them."""
        path = os.path.realpath(f"{self._settings.system_folder}/gitattributes")
        return read_file(path, MAX_FILE) if key == "core.attributesfile" else b""

    def _file(self, setting: Setting, path: str) -> str:
        """Returns what the sandbox calls it. A missing file is missing there too."""
        copy, content = self._copy, None
        if os.path.isfile(path) and self._may_show(setting, path, is_folder=False):
            content = read_file(os.path.realpath(path), MAX_FILE + 1)
            if len(content) > MAX_FILE:
                message = f"{path}, which git's {setting.key} names, is larger than 1 MiB"
                raise FumehoodError(message, fix="shorten it")
        if system := self._system_file(setting.key):
            content = system + b"\n" + (content or b"").removeprefix(b"\xef\xbb\xbf")
        if setting.key == "core.excludesfile":
            copy.ignores[place := f"{DEFAULT_IGNORE}-{len(copy.ignores)}"] = content or b""
            return place
        if content is None:
            return path
        copy.files[place := f"{RUNTIME}/git/{setting.key}-{len(copy.files)}"] = content
        return place

    def _folder(self, setting: Setting, path: str) -> str:
        if not os.path.isdir(path) or not self._may_show(setting, path, is_folder=True):
            return path
        real = os.path.realpath(path)
        self._copy.mounts.append(Mount(real, real, toolchain=True))
        if setting.key == "init.templatedir":
            self._copy.templates.append(real)
        else:
            self._copy.mounts += self._linked_hooks(setting, real)
        return real

    def _linked_hooks(self, setting: Setting, folder: str) -> Iterator[Mount]:
        """git skips a hook whose symlink leads nowhere, and says nothing."""
        for entry in os.scandir(folder):
            if entry.is_symlink() and os.path.isfile(entry) and os.access(entry, os.X_OK):
                real = os.path.realpath(entry)
                is_there = any(within(real, top) for top in (self._places[0], *SYSTEM_FOLDERS))
                if not is_there and self._may_show(setting, entry.path, is_folder=False):
                    name = os.path.normpath(os.path.join(folder, os.readlink(entry)))
                    yield Mount(real, name, toolchain=True)


def _line(key: str, value: str | None) -> str:
    section, _, rest = key.partition(".")
    subsection, dot, name = rest.rpartition(".")
    header = f"[{section} {_quoted(subsection)}]" if dot else f"[{section}]"
    return f"{header}\n{name}\n" if value is None else f"{header}\n{name} = {_quoted(value)}\n"


def _quoted(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", text).replace("\n", r"\n") + '"'

"""Where version managers and browser libraries keep their programs, and how each finds them.

They look below HOME, which is another folder in a sandbox. So each gets its variables, and links
in the private home.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..spec import within


class Manager(NamedTuple):
    """It counts as in use if a folder on PATH lies in its data folder. Lists are words."""

    variable: str
    """Names its data folder."""
    folders: str
    """Where that is otherwise, from the home folder."""
    marks: str
    """One of these in the folder proves it to be the manager's."""
    passed: str = ""
    """Variables that choose a version, or locate its parts."""
    version_files: str = ""
    """Read in the working folder, in those above it, and at last in the home folder."""
    settings: str = ""
    """Read in the home folder."""


def _like_rbenv(name: str, language: str) -> Manager:
    prefix = name.upper()
    return Manager(
        f"{prefix}_ROOT", f".{name}", "shims", f"{prefix}_VERSION", f".{language}-version"
    )


_MISE_CONFIG = ".config/mise/config.toml"
_NODE_FILES = ".nvmrc .node-version"
RUSTUP = Manager(
    "RUSTUP_HOME", ".rustup", "toolchains", "RUSTUP_TOOLCHAIN", "rust-toolchain rust-toolchain.toml"
)
MANAGERS = (
    _like_rbenv("pyenv", "python"),
    _like_rbenv("rbenv", "ruby"),
    _like_rbenv("nodenv", "node"),
    _like_rbenv("goenv", "go"),
    _like_rbenv("jenv", "java"),
    _like_rbenv("plenv", "perl"),
    _like_rbenv("phpenv", "php"),
    Manager(
        "ASDF_DATA_DIR",
        ".asdf",
        "shims",
        r"ASDF_DIR ASDF_\w+_VERSION",
        ".tool-versions",
        ".asdfrc",
    ),
    Manager(
        "MISE_DATA_DIR",
        ".local/share/mise",
        "shims installs",
        r"MISE_ENV MISE_\w+_VERSION",
        ".tool-versions mise.toml .mise.toml",
        _MISE_CONFIG,
    ),
    Manager("NVM_DIR", ".nvm .config/nvm", "nvm.sh", "NVM_BIN NVM_INC", _NODE_FILES),
    Manager("VOLTA_HOME", ".volta", "tools"),
    Manager("SDKMAN_DIR", ".sdkman", "candidates", "SDKMAN_CANDIDATES_DIR SDKMAN_PLATFORM"),
    Manager("rvm_path", ".rvm", "rubies", "MY_RUBY_HOME", ".ruby-version"),
    Manager("OPAMROOT", ".opam", "repo", "OPAMSWITCH OPAM_SWITCH_PREFIX OCAML_TOPLEVEL_PATH"),
    Manager("TFENV_ROOT", ".tfenv", "versions", "TFENV_TERRAFORM_VERSION", ".terraform-version"),
    Manager("ELAN_HOME", ".elan", "toolchains", "ELAN_TOOLCHAIN"),
    Manager("PNPM_HOME", ".local/share/pnpm", "global .tools"),
)
# Not the folders beside these, where Playwright's MCP server keeps profiles with their cookies.
_BROWSERS = (
    ("PLAYWRIGHT_BROWSERS_PATH", "ms-playwright", r"(chrom|firefox|webkit|ffmpeg)[a-z_-]*-\d+"),
    ("PUPPETEER_CACHE_DIR", "puppeteer", r"(chrom|firefox)[a-z-]*/linux(_arm)?-[\w.]+"),
)


def data_folder(manager: Manager, environ: Mapping[str, str], home: str) -> str | None:
    """The one that PATH leads into, or else as its variable says, or else in the home folder."""
    search, named = environ.get("PATH", "").split(":"), environ.get(manager.variable, "")
    folders = [f"{home}/{folder}" for folder in manager.folders.split()]
    folders = [os.path.normpath(named)] if named.startswith("/") else folders
    if not any(within(entry, folder) for entry in search for folder in folders):
        for name in map(os.path.basename, manager.folders.split()):
            parts = (entry.partition(f"/{name}/") for entry in search if entry.startswith("/"))
            folders[:0] = [f"{above}/{name}" for above, found, _ in parts if found]
    for folder in folders:
        if any(os.path.exists(f"{folder}/{mark}") for mark in manager.marks.split()):
            return folder
    return None


def chosen_versions(manager: Manager, environ: Mapping[str, str]) -> dict[str, str]:
    start = manager.variable.partition("_")[0]
    patterns = manager.passed.split()
    return {
        name: environ[name]
        for name in environ
        if name in patterns
        or (name.startswith(start) and any(re.fullmatch(p, name) for p in patterns if "+" in p))
    }


def version_files(manager: Manager, workspace: str) -> Iterator[str]:
    """Those above the workspace. Not through a symlink, which an earlier call may have made."""
    folder = workspace
    while (folder := os.path.dirname(folder)) != "/":
        for path in (f"{folder}/{name}" for name in manager.version_files.split()):
            if os.path.isfile(path) and not os.path.islink(path):
                yield path


def home_files(manager: Manager, environ: Mapping[str, str], home: str) -> dict[str, str]:
    """Its files in the home folder, by their paths from there."""
    names = (*manager.version_files.split(), *manager.settings.split())
    found = {name: f"{home}/{name}" for name in names}
    if _MISE_CONFIG in found and (folder := environ.get("XDG_CONFIG_HOME")):
        found[_MISE_CONFIG] = f"{folder}/mise/config.toml"
    return {name: path for name, path in found.items() if os.path.isfile(path)}


def shown_text(path: str) -> bytes:
    """mise's files also set variables, which a sandbox does not inherit."""
    text = _read(path)
    if not path.endswith(".toml") and b"://" not in text:
        return text
    from ..system.logins import without_logins

    tables = re.split(rb"(?m)^(?=[ \t]*\[+[\w\"'][^=\n]*\][ \t]*(?:#.*)?\r?$)", text)
    kept = (table for table in tables if not re.match(rb"\W*(env|vars)\b", table))
    return without_logins(re.sub(rb"(?m)^[ \t]*(env|vars)\b.*", b"", b"".join(kept))) or b""


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 16).removeprefix(b"\xef\xbb\xbf")
    return b""


def browsers(environ: Mapping[str, str], home: str) -> Iterator[tuple[str, str]]:
    """Each browser's folder, and the name by which its library looks for it."""
    cache = environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    for variable, name, pattern in _BROWSERS:
        usual, named = f"{home}/.cache/{name}", environ.get(variable, "")
        is_named = named.startswith("/")
        top = named if is_named else f"{cache}/{name}" if name == "ms-playwright" else usual
        found = names_in(top)
        if "/" in pattern:
            found = [f"{kind}/{build}" for kind in found for build in names_in(f"{top}/{kind}")]
        for path in found:
            if re.fullmatch(pattern, path) and not os.path.islink(f"{top}/{path}"):
                yield f"{top}/{path}", os.path.normpath(f"{top if is_named else usual}/{path}")


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []

"""Finding the user's toolchains from their PATH, and nothing else of their home folder.

A folder is shown whole only if its own content proves it to be an installation. Anything read
from the workspace, such as a venv's `pyvenv.cfg`, is hostile, and is held to the same proof.
"""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.rollback.files import open_file

from ..spec import RUNTIME, Mount, within
from .installations import INSTALLATION_DEPTH

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_DEEP = 64
_MAX_LINK_HOPS = 40
_VENV_PARTS = frozenset(
    {"bin", "etc", "include", "lib", "lib64", "share", "pyvenv.cfg", ".gitignore", ".lock"}
    | {"CACHEDIR.TAG"}
)
_PYTHON = "lib/python3*/os.py"
_INSTALLATION = f"pyvenv.cfg conda-meta {_PYTHON} include/node pkg/tool lib/jvm.cfg Cellar"
# Version managers find their folder through HOME, which is another in the sandbox.
_MANAGERS = {
    ".pyenv": "PYENV_ROOT",
    ".rbenv": "RBENV_ROOT",
    ".asdf": "ASDF_DATA_DIR",
    "mise": "MISE_DATA_DIR",
}
_PASSED = "VIRTUAL_ENV CONDA_PREFIX PYENV_VERSION RUSTUP_TOOLCHAIN JAVA_HOME GOROOT"


@frozen
class Toolchain:
    """The mounts and environment variables that make the user's tools work in a sandbox."""

    mounts: tuple[Mount, ...]
    environment: Mapping[str, str]


def find_toolchain(environ: Mapping[str, str], home: str, workspace: str) -> Toolchain:
    found: list[Mount] = []
    variables = {name: environ[name] for name in _PASSED.split() if name in environ}
    folders = [os.path.normpath(f) for f in environ.get("PATH", "").split(":") if f[:1] == "/"]
    for folder in dict.fromkeys(folders):
        real = os.path.realpath(folder)
        # A folder in the workspace is there already, and may be a link that a call injected.
        ours = leads_through(folder, workspace)
        if os.path.isdir(real) and not ours and not within(home, real) and not _is_system(real):
            found += _around(folder, home, variables, environ)
    pythons = environ.get("UV_PYTHON_INSTALL_DIR", f"{home}/.local/share/uv/python")
    if glob.glob(f"{glob.escape(pythons)}/*/{_PYTHON}"):
        found.append(_installed(pythons))
        variables["UV_PYTHON_INSTALL_DIR"] = pythons
    variables["PATH"] = ":".join(dict.fromkeys([*folders, *_SYSTEM_PATH, f"{RUNTIME}/bin"]))
    mounts = (m for m in found if not within(home, m.path) and not _is_system(m.path))
    return Toolchain(tuple(dict.fromkeys(mounts)), variables)


def leads_through(path: str, workspace: str) -> bool:
    """Whether something in the workspace, such as a symlink, has a say in where a path leads."""
    done, pending, hops = "/", path.split("/")[::-1], 0
    while pending:
        step = os.path.normpath(os.path.join(done, pending.pop()))
        if (step != workspace and within(step, workspace)) or hops > _MAX_LINK_HOPS:
            return True
        try:
            target = os.readlink(step)
        except OSError:
            done = step
            continue
        done, hops = "/" if target.startswith("/") else done, hops + 1
        pending += target.split("/")[::-1]
    return done == workspace


def _around(
    folder: str, home: str, variables: dict[str, str], environ: Mapping[str, str]
) -> Iterator[Mount]:
    parent, name = os.path.split(folder)
    if name == "shims" and (variable := _MANAGERS.get(os.path.basename(parent))):
        variables[variable] = parent
        yield _installed(parent)
    elif prefix := _installation(folder, home):
        yield from _with_base(prefix, home)
    else:
        yield Mount(os.path.realpath(folder), folder, toolchain=True, search_depth=_DEEP)
        rustup = environ.get("RUSTUP_HOME", f"{home}/.rustup")
        if os.path.exists(f"{folder}/rustup") and os.path.isdir(f"{rustup}/toolchains"):
            variables["RUSTUP_HOME"] = rustup
            yield _installed(rustup)
        if parent == f"{home}/.local" and glob.glob(f"{glob.escape(parent)}/lib/python3*"):
            variables["PYTHONUSERBASE"] = parent
            yield _installed(f"{parent}/lib")
        with contextlib.suppress(OSError):
            links = [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
            # pipx and uv put links here that lead into installations of their own.
            for target in {os.path.realpath(link) for link in links}:
                if prefix := _installation(os.path.dirname(target), home):
                    yield from _with_base(prefix, home)
                elif os.path.isfile(target) and os.access(target, os.X_OK):
                    yield _installed(target)


def _installation(bin_folder: str, home: str, marks: str = _INSTALLATION) -> str | None:
    prefix, name = os.path.split(bin_folder)
    real = os.path.realpath(prefix)
    if name not in ("bin", "condabin") or within(f"{home}/.local", real) or _is_system(real):
        return None
    is_marked = any(glob.glob(f"{glob.escape(real)}/{mark}") for mark in marks.split())
    return prefix if is_marked else None


def _with_base(prefix: str, home: str) -> Iterator[Mount]:
    # `python -m venv .` makes a whole project look like an installation.
    is_venv = os.path.exists(f"{prefix}/pyvenv.cfg")
    is_mixed = is_venv and not _VENV_PARTS.issuperset(os.listdir(prefix))
    yield replace(_installed(prefix), search_depth=_DEEP if is_mixed else INSTALLATION_DEPTH)
    yield from base_python(prefix, home)


def base_python(venv: str, home: str) -> Iterator[Mount]:
    """The Python installation on which a virtual environment rests."""
    try:
        with open_file(f"{venv}/pyvenv.cfg") as file:
            settings = os.fsdecode(file.read(8192))
    except OSError:
        return
    if found := re.search(r"^home\s*=\s*(/[^\r\n\0]*)", settings, re.MULTILINE):
        named = os.path.normpath(found[1].strip())
        real = os.path.dirname(os.path.realpath(f"{venv}/bin/python"))
        for folder in dict.fromkeys((named, real)):
            if prefix := _installation(folder, home, _PYTHON):
                yield _installed(prefix)


def _installed(path: str) -> Mount:
    return Mount(os.path.realpath(path), path, toolchain=True, search_depth=INSTALLATION_DEPTH)


def _is_system(path: str) -> bool:
    return any(within(path, folder) for folder in SYSTEM_FOLDERS)

"""Finding the user's toolchains from their variables, and nothing else of their home folder.

A folder is shown whole only if its own content proves it to be an installation. Anything read
from the workspace, such as a venv's `pyvenv.cfg`, is hostile, and is held to the same proof.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fumehood.frozen import frozen
from fumehood.real_path import real_path
from fumehood.rollback.files import open_file

from ..spec import RUNTIME, Mount, within
from . import version_managers as managers
from .installations import INSTALLATION_DEPTH
from .version_managers import names_in

SYSTEM_FOLDERS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/nix/store", "/gnu/store", "/snap"),
)
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_DEEP = 64
_MAX_LINK_HOPS = 40
_VENV_PARTS = frozenset(
    {"bin", "etc", "include", "lib", "lib64", "share", "pyvenv.cfg", ".gitignore", ".lock"}
    | {"CACHEDIR.TAG"}
)
_MARKS = ("pyvenv.cfg", "conda-meta", "include/node", "pkg/tool", "lib/jvm.cfg", "Cellar")
_PASSED = (
    "VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV CONDA_EXE CONDA_PYTHON_EXE MAMBA_ROOT_PREFIX "
    "PYENV_VERSION RUSTUP_TOOLCHAIN PLAYWRIGHT_BROWSERS_PATH PUPPETEER_CACHE_DIR "
    "PUPPETEER_EXECUTABLE_PATH CHROME_BIN LOCALE_ARCHIVE"
)
# Each names one installation.
_HOMES = (
    "JAVA_HOME GOROOT MAVEN_HOME M2_HOME GRADLE_HOME ANT_HOME DOTNET_ROOT CUDA_HOME CUDA_PATH "
    "GEM_HOME ASDF_DIR"
)
# Each lists folders of libraries, headers or the like.
_SEARCH_PATHS = (
    "LD_LIBRARY_PATH LIBRARY_PATH CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH ACLOCAL_PATH MANPATH "
    "GEM_PATH PERL5LIB CAML_LD_LIBRARY_PATH GI_TYPELIB_PATH"
)
_LIBRARY_FOLDERS = frozenset({"include", "man", "aclocal", "perl5", "gems", "pkgconfig", "cmake"})
_LIBRARY_FILES = (".so", ".a", ".h", ".hpp", ".pc", ".typelib")


@frozen
class Toolchain:
    """The mounts and environment variables that make the user's tools work in a sandbox."""

    mounts: tuple[Mount, ...]
    environment: Mapping[str, str]
    linked: tuple[Mount, ...]
    """Those of the mounts that programs look for below HOME."""
    home_files: Mapping[str, str]
    """Version files to copy into the private home: their real paths, by their paths from there."""
    aliases: Mapping[str, str]
    """Where the shell's names for the home folder and the workspace lead, if through symlinks."""


def find_toolchain(environ: Mapping[str, str], home: str, workspace: str) -> Toolchain:
    environ = dict(environ)
    finder = _Finder(environ, home, workspace)
    folders = [finder.add_programs(folder) for folder in _folders(environ, "PATH")]
    for manager in managers.MANAGERS:
        if any(manager.variable in environ or top in f for f in folders for top in _tops(manager)):
            finder.add_manager(manager, folders)
    if any(os.path.exists(f"{folder}/rustup") for folder in folders):
        finder.add_manager(managers.RUSTUP, None)
    finder.add_libraries()
    finder.add_downloads()
    search = dict.fromkeys([*folders, *_SYSTEM_PATH, f"{RUNTIME}/bin"])
    passed = f"{_PASSED} {_HOMES} {_SEARCH_PATHS} PKG_CONFIG_PATH CMAKE_PREFIX_PATH".split()
    variables = {name: environ[name] for name in passed if name in environ} | finder.variables
    mounts = (m for m in finder.mounts if not within(home, m.path) and not _is_system(m.path))
    named = {os.path.normpath(environ.get(name, "/")) for name in ("HOME", "PWD")}
    real = {name: real_path(name) for name in sorted(named) if name.startswith("/")}
    aliases = {
        name: path for name, path in real.items() if name != path and path in (home, workspace)
    }
    return Toolchain(
        tuple(dict.fromkeys(mounts)),
        variables | {"PATH": ":".join(search)},
        tuple(finder.linked),
        finder.home_files,
        aliases,
    )


class _Finder:
    """Collects the parts of a `Toolchain`."""

    def __init__(self, environ: Mapping[str, str], home: str, workspace: str) -> None:
        self._environ, self._home, self._workspace = environ, home, workspace
        self.mounts: list[Mount] = []
        self.linked: list[Mount] = []
        self.variables: dict[str, str] = {}
        self.home_files: dict[str, str] = {}

    def _may_show(self, folder: str) -> bool:
        """A folder in the workspace is there already, and may be a link that a call injected."""
        if not os.path.isdir(folder):
            return False
        real = real_path(folder)
        personal = (f"{self._home}/{name}" for name in (".local/share", ".config", ".cache"))
        if _is_system(real) or any(within(path, real) for path in (*personal, "/tmp")):
            return False
        return not leads_through(folder, self._workspace)

    def add_programs(self, folder: str) -> str:
        """Takes a folder of PATH. Returns what the sandbox's PATH has in its place."""
        if _is_system(folder):
            return folder
        real, home = real_path(folder), self._home
        if _is_system(real) and not leads_through(folder, self._workspace):
            return real  # As a Nix profile does.
        if not self._may_show(folder):
            return folder
        if prefix := _installation(folder, home):
            self.mounts += _with_base(prefix, home)
            return folder
        self.mounts.append(Mount(real, folder, toolchain=True, search_depth=_DEEP))
        parent, name = os.path.split(folder)
        if real_path(parent) == f"{home}/.local" and _pythons(parent):
            self.variables["PYTHONUSERBASE"] = parent
            self.mounts.append(_installed(f"{parent}/lib"))
        elif name == "bin":
            self._add_library(f"{parent}/lib", by_name=False)
        self.mounts += _link_targets(folder, home)
        return folder

    def add_manager(self, manager: managers.Manager, search: list[str] | None) -> None:
        """It is in use if a folder of `search` lies in its own. With None, it is anyway."""
        environ, home = self._environ, self._home
        folder = managers.data_folder(manager, environ, home)
        if not folder:
            return
        real = real_path(folder)
        inner = [f for f in search or () if within(real_path(f), real)]
        if search is not None and not inner:
            return
        self.variables |= managers.chosen_versions(manager, environ) | {manager.variable: folder}
        if manager.variable == "MISE_DATA_DIR":  # What it has been told to trust stays outside.
            self.variables["MISE_TRUSTED_CONFIG_PATHS"] = "/"
        if self._may_show(folder):
            whole = _installed(folder)
            self.mounts = [m for m in self.mounts if not within(m.path, real)] + [whole]
            self.linked += [whole] if inner else []
        self.mounts += map(_installed, managers.version_files(manager, self._workspace))
        for name, path in managers.home_files(manager, environ, home).items():
            if not leads_through(path, self._workspace):
                self.home_files[name] = real_path(path)

    def add_libraries(self) -> None:
        environ = self._environ
        for folder in (folder for name in _HOMES.split() for folder in _folders(environ, name)):
            has_programs = {"bin", "dotnet", "gems"} & set(names_in(folder))
            if has_programs and self._may_show(folder):
                self.mounts.append(_installed(folder))
        for name in (*_SEARCH_PATHS.split(), "PKG_CONFIG_PATH"):
            for folder in _folders(environ, name):
                self._add_library(folder, by_name=True)
        described = (
            os.path.dirname(os.path.dirname(f)) for f in _folders(environ, "PKG_CONFIG_PATH")
        )
        for prefix in (*described, *_folders(environ, "CMAKE_PREFIX_PATH")):
            for part in ("lib", "lib64", "include", "share/cmake"):
                self._add_library(f"{prefix}/{part}", by_name=True)

    def _add_library(self, folder: str, *, by_name: bool) -> None:
        names = names_in(folder)
        has_files = any(name.endswith(_LIBRARY_FILES) or ".so." in name for name in names)
        is_named = by_name and not _LIBRARY_FOLDERS.isdisjoint(folder.split("/")[-2:])
        if (has_files or is_named) and self._may_show(folder):
            self.mounts.append(_installed(folder))

    def add_downloads(self) -> None:
        """The Pythons that uv has downloaded, conda's environments, and browsers."""
        environ, home = self._environ, self._home
        pythons = environ.get("UV_PYTHON_INSTALL_DIR", f"{home}/.local/share/uv/python")
        if any(_has_python(f"{pythons}/{name}") for name in names_in(pythons)):
            self.mounts.append(_installed(pythons))
            self.variables["UV_PYTHON_INSTALL_DIR"] = pythons
        found = list(managers.browsers(environ, home))
        if any("/linux" in name for _, name in found):  # Chrome's own sandbox needs namespaces.
            self.variables["PUPPETEER_DANGEROUS_NO_SANDBOX"] = "true"
        found += [(f"{home}/.conda/envs",) * 2] if "CONDA_EXE" in environ else []
        for folder, name in found:
            if self._may_show(folder):
                self.mounts.append(mount := replace(_installed(folder), name=name))
                self.linked.append(mount)


def _folders(environ: Mapping[str, str], name: str) -> list[str]:
    listed = environ.get(name, "").split(":")
    return list(dict.fromkeys(os.path.normpath(f) for f in listed if f.startswith("/")))


def _tops(manager: managers.Manager) -> list[str]:
    return [f"/{os.path.basename(folder)}" for folder in manager.folders.split()]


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


def _link_targets(folder: str, home: str) -> Iterator[Mount]:
    """pipx, uv and npm put links in a folder of PATH that lead into installations of their own."""
    with contextlib.suppress(OSError):
        links = [entry.path for entry in os.scandir(folder) if entry.is_symlink()]
        for target in sorted({real_path(link) for link in links}):
            above, in_package, _ = target.partition("/node_modules/")
            if prefix := _installation(os.path.dirname(target), home):
                yield from _with_base(prefix, home)
            elif in_package and above.endswith(("/lib", "/global")):
                yield _installed(f"{above}/node_modules")
            elif os.path.isfile(target) and os.access(target, os.X_OK):
                yield _installed(target)


def _pythons(prefix: str) -> list[str]:
    return [name for name in names_in(f"{prefix}/lib") if name.startswith("python3")]


def _has_python(prefix: str) -> bool:
    return any(os.path.lexists(f"{prefix}/lib/{name}/os.py") for name in _pythons(prefix))


def _installation(bin_folder: str, home: str, marks: tuple[str, ...] = _MARKS) -> str | None:
    prefix, name = os.path.split(bin_folder)
    real = real_path(prefix)
    if name not in ("bin", "condabin") or within(f"{home}/.local", real) or _is_system(real):
        return None
    is_marked = any(os.path.lexists(f"{real}/{mark}") for mark in marks) or _has_python(real)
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
        real = os.path.dirname(real_path(f"{venv}/bin/python"))
        for folder in dict.fromkeys((named, real)):
            if prefix := _installation(folder, home, ()):
                yield _installed(prefix)


def _installed(path: str) -> Mount:
    return Mount(real_path(path), path, toolchain=True, search_depth=INSTALLATION_DEPTH)


def _is_system(path: str) -> bool:
    return any(within(path, folder) for folder in SYSTEM_FOLDERS)

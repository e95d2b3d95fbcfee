"""What a call is shown of the user's package settings, logins and download caches.

Guarantees: with no rule, only `agent` on its own user's machine gets a login or a cache; a cache
is shown only if the chain may read all of it; and nothing that the workspace has a say in decides
which folder of the host is shown.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from fumehood.policy import Basis, Chain, Policy, ReadAccess, Verdict
from fumehood.real_path import real_path
from fumehood.runtime.host.packages.caches import HostCache, cargo_home, host_caches
from fumehood.runtime.host.packages.collect import collect
from fumehood.runtime.host.packages.settings import Settings, Source, stamp
from fumehood.runtime.result import Connection
from fumehood.runtime.state.policies import user_home
from fumehood.runtime.state.state import StateFolder
from fumehood.sandbox import HOME, OWN_FILES, Mount, within
from fumehood.sandbox.spec import RUNTIME, Cache
from fumehood.sandbox.view.snapshot import TreeSnapshot, join
from fumehood.sandbox.view.toolchain import leads_through

_MAX_NPMRC_FILES = 100  # Any further one stays hidden. The other kinds would be shown as they are.
_SCANNED_BYTES = 32_000
_UNAUTHORIZED = (
    r"(?i)\bE?40[134]\b|authenticat|authoriz|credential|no token|User for |hid-a-token"
    r"|No matching distribution|not found in the package registry"
)
_VARIABLES = {
    "pip": {"PIP_CACHE_DIR": "{}"},
    "uv": {"UV_CACHE_DIR": "{}", "UV_LINK_MODE": "copy"},  # No link crosses a mount.
    "npm": {"npm_config_cache": "{}"},
    "maven": {"MAVEN_OPTS": "-Dmaven.repo.local={}"},
    "go": {"GOMODCACHE": "{}"},
}


class PackageAccess:
    """One for each conversation and chain. Its placeholders last until a setting changes."""

    def __init__(self, state: StateFolder, root: str, chain: Chain) -> None:
        self._state, self._root, self._home = state, root, user_home()
        self._ours, self._real_home = (
            (root, real_path(state.folder)),
            real_path(self._home),
        )
        # A fleet's job runs for someone else than the owner of these settings.
        self._for_owner = not chain.others and state.is_lasting
        self._known: dict[object, Settings] = {}
        self._lock = threading.Lock()
        self._host_cache = cache(partial(HostCache, state_cache=state.folder / "cache"))

    def settings(
        self,
        root: str,
        environ: Mapping[str, str],
        policy: Policy,
        chain: Chain,
        access: ReadAccess,
    ) -> Settings:
        def offers(name: str, place: str) -> bool:
            decision = policy.decide_secret(chain, name, place)
            by_rule = decision.basis is not Basis.DEFAULT
            return decision.verdict is not Verdict.DENY and (self._for_owner or by_rule)

        files = tuple(_project_files(self._state.scanner.snapshot(root, access), access))
        key = (root, files, policy.digest, chain, access.key)
        with self._lock:
            found = self._known.get(key)
            if not found or any(stamp(path) != was for path, was in found.read.items()):
                found = Settings()
                user = Source(
                    found, environ, self._home, self._root, self._for_owner, access, offers
                )
                collect(user, key[1])
                self._known = dict([*list(self._known.items())[-8:], (key, found)])
            return found

    def mounts(self, settings: Settings, access: ReadAccess) -> Iterator[Mount]:
        """Local registries. They are for the owner alone, since a rule shows them to any other."""
        for path in dict.fromkeys(settings.shown if self._for_owner else ()):
            real, is_folder = real_path(path), os.path.isdir(path)
            forbidden = any(access.forbids(name, is_folder=is_folder) for name in (path, real))
            if not forbidden and self._is_apart(path, real):
                yield Mount(real, os.path.normpath(path), toolchain=True)

    def _is_apart(self, path: str, real: str) -> bool:
        is_steered = path != real and leads_through(path, self._root)  # That takes a symlink.
        if is_steered or re.match(r"/(proc|sys|dev|run)(/|$)|/tmp$", real):
            return False
        holds_ours = any(within(place, real) for place in (*self._ours, self._real_home))
        return not holds_ours and not any(within(real, place) for place in self._ours)

    def caches(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        access: ReadAccess,
        kept: Path,
        mounts: Sequence[Mount],
    ) -> Iterator[Cache]:
        """Each at the host's own path, which links in it and the results of builds may hold."""
        if not self._for_owner and not access.granted:
            return
        cargo = real_path(cargo_home(environ, self._home))
        if not within(cargo, self._real_home) or any(within(cargo, mount.path) for mount in mounts):
            cargo = f"{RUNTIME}/cargo"  # A mount there would cover the programs.
        missing = {"registry", "git"}
        for layout, path in host_caches(environ, self._home, settings.caches).items():
            real, own = real_path(path), f"{kept}/{layout.name}"
            tool, _, part = layout.name.partition("-")
            if tool == "maven" and re.search(r"\s", real):
                continue  # mvn splits its options there.
            if self._is_apart(path, real) and access.shows_all(
                path, real, toolchain=self._for_owner
            ):
                try:
                    layers = self._host_cache(layout, real).layers(own)
                except OSError:  # What could not be searched is not shown.
                    continue
                variables = {k: v.format(real) for k, v in _VARIABLES.get(tool, {}).items()}
                missing.discard(part)
                place = f"{cargo}/{part}" if part else real
                yield Cache(place, layers, own, variables, layout.marker)
        if len(missing) < 2:
            for part in missing:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(own := f"{kept}/cargo-own-{part}")
                yield Cache(f"{cargo}/{part}", (), own)
            variables = {"CARGO_HOME": cargo, "CARGO_INSTALL_ROOT": f"{HOME}/.cargo"}
            yield Cache(cargo, (self._cargo_settings(),), "", variables)

    def _cargo_settings(self) -> str:
        folder = self._state.folder / "cache/cargo-home"
        if not (folder / "credentials.toml").is_symlink():
            folder.mkdir(exist_ok=True)
            for name in ("config.toml", "credentials.toml"):
                with contextlib.suppress(FileExistsError):
                    (folder / name).symlink_to(f"{OWN_FILES}/.cargo/{name}")
        return str(folder)


def hints_for(settings: Settings, output: bytes, connections: Sequence[Connection]) -> list[str]:
    """For a call that has failed, if that may be for want of a login."""
    text = output[-_SCANNED_BYTES:].decode(errors="replace") if settings.hints else ""
    if not text or not re.search(_UNAUTHORIZED, text):
        return []
    seen = " ".join([text, *(place.host for place in connections)]).lower().replace("-", "_")
    hints = (
        hint for hint, about in settings.hints.items() if about.lower().replace("-", "_") in seen
    )
    return list(hints)[:3]


def _project_files(tree: TreeSnapshot, access: ReadAccess) -> Iterator[str]:
    """The shallowest of each kind first. One that a rule hides is left hidden."""
    for folder in sorted(tree.holding(".npmrc"), key=len)[:_MAX_NPMRC_FILES]:
        path = join(folder, ".npmrc")
        if tree.kind(path) == "F" and access.is_only_built_in(f"{tree.root}/{path}"):
            yield f"{tree.root}/{path}"
    paths = [
        join(folder, name) for name in ("uv.toml", "pip.conf") for folder in tree.holding(name)
    ]
    for name, wanted in ((".cargo", r"config(\.toml)?"), (".mvn", r".*settings.*\.xml")):
        for folder in (join(above, name) for above in tree.holding(name)):
            names = tree.folders[folder].kinds if folder in tree.folders else ()
            paths += [join(folder, file) for file in names if re.fullmatch(wanted, file)]
    yield from (f"{tree.root}/{p}" for p in sorted(paths, key=len) if tree.kind(p) == "f")

"""From a chain's verdicts to the spec of its sandbox."""

import contextlib
import glob
import math
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fumehood import sandbox
from fumehood.policy import Chain, Limits, Policy, ReadAccess
from fumehood.policy.readable import reading_depth
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.authorities import named_authorities
from fumehood.runtime.host.aws_region import region_variables
from fumehood.runtime.host.kept_folder import KeptFolder
from fumehood.runtime.host.packages.settings import Settings
from fumehood.runtime.state.policies import user_home
from fumehood.runtime.state.state import StateFolder
from fumehood.sandbox import Egress, Mount, Spec, within

from ..preamble import LOCALE_AND_TERMINAL
from ..principal import Principal
from ..request import Request, ServiceRequest
from .egress import EgressAuthorizer
from .git_access import GitAccess, GitGrant
from .package_access import PackageAccess
from .private_folders import PrivateFolders
from .service_registry import Ports, ServiceRegistry

DEFAULT_SECONDS = 3600
DEFAULT_DISK = 4 << 30
_SERVICE_SECONDS = 20 * 86400
_MAX_GRANTED = 1000


class Confinement:
    """One for each conversation and chain."""

    def __init__(
        self, state: StateFolder, root: str, chain: Chain, services: ServiceRegistry
    ) -> None:
        self.services = services
        self._state, self._root, self._user_home = state, root, user_home()
        self.environ = dict(os.environ)
        self.git = GitAccess(state, root)
        self._packages = PackageAccess(state, root, chain)
        authorities = named_authorities(self.git.user_settings, root)
        self._trust = sandbox.TrustStore(self.environ, authorities)
        self.tuning: dict[str, Any] = {}
        """Further fields of `Egress`, such as another resolver."""
        self._toolchain = sandbox.find_toolchain(self.environ, self._user_home, root)
        # By source and not by digest, so that editing a skill keeps its caches.
        self._owner = (root, [(subject.name, subject.source) for subject in chain.subjects])
        self._folders, self._lock = {0: PrivateFolders(state, self._owner)}, threading.Lock()
        self._kept: Path | None = None
        self._is_apart = False

    def folders(self, policy: Policy, chain: Chain) -> PrivateFolders:
        """A subagent that may read less than its parent shares no file or socket with it."""
        depth = reading_depth(policy, chain)
        with self._lock:
            if depth not in self._folders:
                self._folders[depth] = PrivateFolders(self._state, (*self._owner, depth))
                if self._kept:
                    self._folders[depth].keep_tmp_in(self._kept)
            return self._folders[depth]

    def keep_tmp_in(self, folder: Path) -> None:
        with self._lock:
            self._kept = folder
            for folders in self._folders.values():
                folders.keep_tmp_in(folder)

    def set_apart(self, workspace: str, shown: Sequence[Mount]) -> Path:
        """For building packages. Returns the /tmp, from which the result is taken.

        Nothing of the person's `workspace` counts as a toolchain, and the files and variables
        that the policy gives the chain are kept back.
        """
        found = sandbox.find_toolchain(self.environ, self._user_home, workspace)
        self._toolchain, self._is_apart = replace(found, mounts=(*found.mounts, *shown)), True
        return self._folders[0].tmp

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for folders in self._folders.values():
                stack.callback(folders.close)

    def package_settings(
        self, root: str, policy: Policy, chain: Chain, read_access: ReadAccess
    ) -> Settings:
        if self._is_apart:  # A build is given its own.
            return Settings()
        return self._packages.settings(root, self.environ, policy, chain, read_access)

    def spec(
        self,
        argv: Sequence[str],
        policy: Policy,
        chain: Chain,
        read_access: ReadAccess,
        principal: Principal,
        request: Request,
        egress: EgressAuthorizer,
        git: GitGrant,
        packages: Settings,
    ) -> Spec:
        folders, is_service = self.folders(policy, chain), isinstance(request, ServiceRequest)
        folders.begin_call()
        folders.expire_bytecode(policy.digest)
        granted = [] if self._is_apart else list(self._granted(read_access))
        mounts = [*self._toolchain.mounts, *granted, *git.mounts]
        mounts += self._packages.mounts(packages, read_access)
        found = self._packages.caches(packages, self.environ, read_access, folders.caches, mounts)
        caches = () if self._is_apart else tuple(found)
        # A rule that gives a cache would otherwise have all of it searched for each call.
        mounts = [
            m for m in mounts if m not in granted or not any(m.path in c.layers for c in caches)
        ]
        passed = () if self._is_apart else policy.variables(chain)
        environment = dict(packages.variables)
        environment |= {
            k: v for k, v in self.environ.items() if k in passed or LOCALE_AND_TERMINAL.fullmatch(k)
        }
        environment |= {**git.variables, **egress.placeholders.variables}
        if len(keys := [s for s in egress.placeholders.offered.values() if s.binding.aws]) == 1:
            environment |= region_variables(self.environ, self._user_home, keys[0].command)
        environment |= {**self._toolchain.environment, "PAGER": "cat"}
        if is_service:  # Its output is read while it runs.
            environment["PYTHONUNBUFFERED"] = "1"
        its_mounts, its_variables = principal.mounts_and_env(environment["PATH"], self._user_home)
        mounts += its_mounts
        environment |= its_variables
        files = {Path(path): text.encode() for path, text in egress.placeholders.files.items()}
        for name, real in self._toolchain.home_files.items():
            paths = (real, f"{self._user_home}/{name}")
            if not any(read_access.hides(p, is_folder=False, on_purpose=True) for p in paths):
                files[Path(name)] = sandbox.shown_text(real)
        for path, text in packages.files.items():
            parts = [files.get(Path(path), b""), text.encode(errors="replace")]
            # A stored secret wins over a login for downloads, and npm takes the last line.
            files[Path(path)] = b"\n".join(filter(None, parts[::-1] if path == ".npmrc" else parts))
        # Where a rule shows the user's own file, that is the one in the home.
        linked = [
            p
            for p in files
            if str(p) not in packages.files
            or not any(within(f"{self._user_home}/{p}", m.name) for m in granted)
        ]
        in_home = [*granted, *self._toolchain.linked, *principal.mounts]
        links = self._furnish_home(folders.home, in_home, linked)
        if self._toolchain.aliases.get(shell_name := self.environ.get("PWD", "")) == self._root:
            environment["PWD"] = shell_name
        limits = policy.limits(chain).narrowed(Limits(seconds=request.seconds))
        if is_service:  # These two bind each use of it instead.
            limits = replace(limits, seconds=_SERVICE_SECONDS, output=None)
        self.git.offer_signing(git.workspace, egress)
        servers = self.services.before(folders, chain, egress, request)
        return Spec(
            argv=tuple(argv),
            workspace=git.workspace,
            mounts=tuple(mounts),
            read_access=read_access,
            searched=tuple(read_access.denied_prefixes),
            # A skill's digest leaves its .git out, so nothing may be run from there.
            withheld=tuple(f"{f}/.git" for f in principal.own_folders if not within(self._root, f)),
            environment=environment,
            home=folders.home,
            tmp=folders.tmp,
            user_home=self._user_home,
            limits=sandbox.Limits(
                limits.seconds or (math.inf if request.live else DEFAULT_SECONDS),
                limits.disk or DEFAULT_DISK,
                limits.memory,
                limits.processes,
                limits.output,
            ),
            git=git.spec,
            egress=self.egress(egress, servers),
            files={_own_file(path): text for path, text in files.items()},
            home_links=links,
            stand_ins=packages.stand_ins,
            current_stand_ins=lambda: (
                self.package_settings(git.workspace.root, policy, chain, read_access).stand_ins
            ),
            caches=caches,
            aliases=self._toolchain.aliases,
            service=is_service or request.live,
            live=request.live,
        )

    def egress(self, egress: EgressAuthorizer, servers: Ports) -> Egress:
        local = ("localhost", "127.0.0.1")
        bound = (host.rpartition(":") for host in egress.placeholders.hosts)
        endpoints = egress.net_access.endpoints | {
            (host, int(port))
            for host, _, port in bound
            if host not in ("", *local) and port.isdigit()
        }
        proxies = {
            kind: url
            for kind in ("http", "https", "all", "no")
            if (url := self.environ.get(f"{kind}_proxy", self.environ.get(f"{kind.upper()}_PROXY")))
        }
        if login := re.match(
            r"(?:\w+://)?([^/]*:[^/]*)@", proxies.get("http") or proxies.get("all", "")
        ):
            egress.guard_proxy_password(unquote(login[1]))
        settings = Egress(
            egress,
            self._trust,
            opens_tls=egress.opens_tls,
            endpoints=endpoints,
            host_ports=egress.net_access.host_ports,
            servers=servers,
            channels=egress.channels,
            proxies=proxies,
        )
        return replace(settings, **self.tuning)

    def _granted(self, read_access: ReadAccess) -> Iterator[Mount]:
        """What the policy shows beyond the workspace."""
        for pattern in read_access.granted:
            whole = pattern.glob.removesuffix("/**")
            named = glob.iglob(whole, recursive=True, include_hidden=True)
            found = list(islice(named, _MAX_GRANTED + 1)) if whole else ["/"]
            if len(found) > _MAX_GRANTED:
                message = f"the read rule {pattern.glob} matches more than {_MAX_GRANTED} paths"
                raise FumehoodError(message, fix="allow their folder instead, as in ~/data/**")
            for name in found:
                real, is_folder = os.path.realpath(name), os.path.isdir(name)
                if is_folder and whole == pattern.glob:
                    continue  # `~/data/*` is about the files there, and not about what lies below.
                if within(real, self._root) or within(real, str(self._state.folder)):
                    continue
                if read_access.shows(name, real, is_folder=is_folder):
                    yield Mount(real, name)

    def _furnish_home(
        self, home: Path, granted: list[Mount], files: Iterable[Path]
    ) -> dict[str, str]:
        """Make `~/data` lead to the real one, where the policy shows that.

        A placeholder's file is a link too, since calls share the home and not their placeholders.
        """
        links = {str(path): _own_file(path) for path in files}
        for mount in granted:
            if mount.name.startswith(self._user_home + "/"):
                links.setdefault(mount.name.removeprefix(self._user_home + "/"), mount.path)
        for place, target in links.items():
            _link_below(home, Path(place), target)
        return links


class Confinements:
    """Those of one conversation."""

    def __init__(self, state: StateFolder, root: str) -> None:
        self._state, self._root, self._lock = state, root, threading.Lock()
        self._open: dict[tuple[tuple[str, str], ...], Confinement] = {}
        self.services = ServiceRegistry()
        self._kept: KeptFolder | None = None
        self.wanted_by: set[str] = set()
        """The stored conversations that may yet be resumed with these /tmp folders."""

    def keep_tmp_in(self, folder: Path, conversation: str) -> Path:
        """Returns where they are kept, which the first to ask decides."""
        with self._lock:
            self.wanted_by.add(conversation)
            self._kept = self._kept or KeptFolder(folder)
            for confinement in self._open.values():
                confinement.keep_tmp_in(self._kept.path)
            return self._kept.path

    def of(self, chain: Chain) -> Confinement:
        key = tuple((subject.name, subject.source) for subject in chain.others)
        with self._lock:
            if key not in self._open:
                made = Confinement(self._state, self._root, chain, self.services)
                if first := next(iter(self._open.values()), None):
                    made.environ, made.tuning = first.environ, first.tuning
                if self._kept:
                    made.keep_tmp_in(self._kept.path)
                self._open[key] = made
            return self._open[key]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if kept := self._kept:
                self._kept = None
                stack.callback(kept.close, is_wanted=bool(self.wanted_by))
            for confinement in self._open.values():
                stack.callback(confinement.close)


def _own_file(path: Path) -> str:
    return f"{sandbox.OWN_FILES}/{path}"


def _link_below(home: Path, place: Path, target: str) -> None:
    """The private home is the skill's to rearrange, so no link in it is followed."""
    fd = sandbox.open_folder(str(home))
    try:
        for name in place.parts[:-1]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=fd)
            fd, above = sandbox.open_folder(name, fd), fd
            os.close(above)
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            is_file = stat.S_ISREG(os.lstat(place.name, dir_fd=fd).st_mode)
            if is_file and within(target, sandbox.OWN_FILES):  # It would hide the user's settings.
                os.rename(place.name, f"{place.name}.old", src_dir_fd=fd, dst_dir_fd=fd)
        os.symlink(target, place.name, dir_fd=fd)
    except (FileExistsError, NotADirectoryError):
        pass  # It is there already, or the skill keeps something of its own by that name.
    finally:
        os.close(fd)

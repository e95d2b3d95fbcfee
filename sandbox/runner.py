"""Run one command as a spec says, on any backend, and report its changes.

Guarantees: the command runs confined or not at all; the workspace is never mounted writable;
and the stage is read only once the sandbox is dead, or else through `live/`.
"""

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.progress import step
from fumehood.rollback.files import wait_past

from .backend import Backend, Factory, OnPull
from .base_system import base_environment, shim_file
from .bubblewrap.backend import Bubblewrap
from .cleanup import MEMORY
from .egress.addresses import client_settings, listener_addresses
from .errors import SandboxError, SetupError
from .git.changes import check_git
from .git.index import GitIndex
from .git.view import SETTINGS, WITHOUT_INODES, GitView, Injected
from .monitor import ReadMonitor
from .plan import MAX_MASKS, MountPlan, Strategy, identify_paths, steps_for
from .process.relay import StreamRelay
from .process.signs import ServerSigns
from .process.suspension import suspendable
from .process.watchdog import Watchdog
from .scratch import Scratch
from .spec import Exit, Report, Screen, Spec, Stop, Streams, within
from .stage.area import StagingArea
from .stage.caches import mountable
from .stage.collect import collect
from .stage.overlay import can_hold_upper_layer
from .view.mount_table import has_mount_inside
from .view.scanner import TreeScanner, View
from .view.toolchain import SYSTEM_FOLDERS
from .warm_pool import PreparedSandbox, WarmPool

if TYPE_CHECKING:
    from .live.mirrors import LiveMirrors

STAGES = ("auto", "overlay", "mirror", "copy")
_RETRY_SECONDS = 60


class Runner:
    """Runs commands in sandboxes. It may serve many calls at once, from several threads."""

    def __init__(
        self, backend: Backend, state: Path, scanner: TreeScanner, git_index: GitIndex, stage: str
    ) -> None:
        self.backend, self._state, self._wanted = backend, state, stage
        self._scanner, self._git, self._pool = scanner, GitView(git_index), WarmPool()
        self._check_git = partial(check_git, git_index)
        self._takes_overlay = cache(_takes_overlay)
        self._failures: dict[str, tuple[float, list[str]]] = {}  # Retry time, and errors.
        self._monitors: dict[Path, list[ReadMonitor]] = {}
        for folder in ("cache", "scratch"):
            (state / folder).mkdir(exist_ok=True)
        self.prewarms = True
        self.stage = self.mirror_reason = ""
        """The kind of stage that the last call had, and why that was no overlay."""

    def close(self) -> None:
        try:
            self._pool.close()
        finally:
            self.backend.close()

    @contextlib.contextmanager
    def run(self, spec: Spec, streams: Streams) -> Iterator[Report]:
        """Run the command. The report's staged files last until the block ends."""
        root = os.open(spec.workspace.root, os.O_PATH | os.O_DIRECTORY)
        try:
            with _sharing_home(spec.home) as is_alone:
                yield from self._run(spec, streams, root, is_alone)
        finally:
            os.close(root)

    def _run(
        self, spec: Spec, streams: Streams, root: int, is_alone: Callable[[], bool]
    ) -> Iterator[Report]:
        factory = self.backend.prepare(spec)
        with step("looking at the workspace"):
            view = self._scanner.view(spec)
        repositories, for_git = self._git.prepare(spec, view)
        for_clients, files = client_settings(spec.egress)
        prepared = self._obtain(spec, view, factory, partial(self._plan, streams, files | for_git))
        mirrors = None
        try:
            area, sandbox = prepared.area, prepared.sandbox
            mirrors = self._mirrors(spec, area, view, repositories) if spec.server else None
            monitor = ReadMonitor(self._scanner, spec, view, prepared)
            with monitor.active(self._monitors):
                ended = self._serve(spec, streams, view, prepared, monitor, for_clients, mirrors)
            if monitor.exposed:
                yield Report(
                    Exit(128 + signal.SIGKILL, Stop.EXPOSED),
                    area.plan.strategy.stage,
                    spec.workspace,
                    view.began_ns,
                    exposed=monitor.exposed,
                    visible=view.mounts,
                )
                return
            report = Report(ended, area.plan.strategy.stage, spec.workspace, view.began_ns)
            report.hidden, report.is_private = list(view.hidden), is_alone()
            report.opened_hidden = [p for p in area.watched if p in sandbox.opens().paths]
            report.visible, report.system_shows = (
                view.mounts,
                partial(_shows, factory, spec, area.plan),
            )
            report.outside_writes = sandbox.outside_writes
            for overlay in (
                area.caches.values() if ended.stop not in (Stop.DISK, Stop.UNMEASURED) else ()
            ):
                overlay.keep()
            if report.exit.stop not in (Stop.DISK, Stop.UNMEASURED) and not spec.service:
                report.workspace = replace(spec.workspace, root=_present_path(root))
                if sandbox.fetch_changes() and collect(
                    area.collected, view, report, spec.limits.disk
                ):
                    self._check_git(spec, area, repositories, report)
                else:
                    report.exit = Exit(report.exit.status, Stop.DISK)
            elif mirrors and spec.live and report.exit.stop not in (Stop.DISK, Stop.UNMEASURED):
                if sandbox.fetch_changes():
                    mirrors.end()
                else:
                    report.exit = Exit(report.exit.status, Stop.DISK)
            yield report
            if self.prewarms:
                self._pool.refill(area.plan, factory, partial(self._make, area.plan, view, factory))
        finally:
            if mirrors:
                mirrors.close()
            self._pool.release(prepared)

    def _mirrors(
        self, spec: Spec, area: StagingArea, first: View, injected: Injected
    ) -> "LiveMirrors":
        from .live.mirrors import LiveMirrors

        def check_git(copies: StagingArea, view: View, report: Report) -> None:
            """With the hidden files of now, and the scrubbed ones that the command was given."""
            now = replace(self._git.prepare(spec, view)[0], scrubbed=injected.scrubbed)
            self._check_git(spec, copies, now, report)

        return LiveMirrors(spec, area, first, partial(self._scanner.later_view, spec), check_git)

    def _serve(
        self,
        spec: Spec,
        streams: Streams,
        view: View,
        prepared: PreparedSandbox,
        monitor: ReadMonitor,
        variables: Mapping[str, str],
        mirrors: "LiveMirrors | None",
    ) -> Exit:
        """Start the command, and serve its streams and connections until it is dead."""
        sandbox, egress = prepared.sandbox, replace(spec.egress, check=monitor.check)

        def reason_to_stop() -> Stop | None:
            return sandbox.passed_limit() if monitor.check(periodic=True) else Stop.EXPOSED

        with contextlib.ExitStack() as stack:
            stack.callback(sandbox.listeners.close)
            stack.callback(sandbox.finish)
            relay = StreamRelay(streams, spec.limits.output, sandbox, monitor.check)
            stack.callback(relay.close)
            watchdog = Watchdog(spec.limits.seconds, reason_to_stop, relay.stop)
            stack.callback(watchdog.close)

            def foreground(work: Callable[[], object]) -> object:
                return relay.in_foreground(watchdog.pausing(work))

            sandbox.listeners.watch(relay.watched, egress, foreground)

            def begin() -> None:
                wait_past(view.began_ns)
                environment = {**base_environment(), **spec.environment, **variables}
                for overlay in prepared.area.caches.values():
                    overlay.add_variables(environment)

                def start() -> None:
                    sandbox.begin(spec, environment, monitor.watched)
                    watchdog.start()

                stack.enter_context(suspendable(sandbox.job, watchdog, start))
                if spec.on_screen:
                    spec.on_screen(Screen(foreground, relay.repaint))
                if spec.on_signs:
                    ours = {port for _, port in prepared.area.plan.listeners}
                    stack.callback(ServerSigns(sandbox, ours, spec.on_signs).close)
                if spec.server and mirrors:
                    from .server import LiveServer

                    running = LiveServer(prepared, egress, monitor, mirrors, foreground)
                    stack.callback(running.close)
                    spec.server(running)

            try:
                return relay.run(begin, watchdog.uncounted)
            except KeyboardInterrupt:  # As at a prompt. What it has written is still to be taken.
                if not spec.live:
                    raise
                return Exit(128 + signal.SIGINT, Stop.INTERRUPT)

    def _obtain(
        self, spec: Spec, view: View, factory: Factory, plan_for: Callable[..., MountPlan]
    ) -> PreparedSandbox:
        """A sandbox for the call, by the best strategy that works."""
        until, failures = self._failures.get(spec.workspace.root, (0, []))
        # The failure may have been temporary, so a better strategy is tried again now and then.
        if time.monotonic() > until and self.stage != "copy":
            until, failures = time.monotonic() + _RETRY_SECONDS, []
        failures = list(failures)
        strategies = self.backend.strategies
        if self.stage not in ("", "copy"):  # A copy has another home and /tmp than calls have had.
            strategies = tuple(strategy for strategy in strategies if strategy.stage != "copy")
        for strategy in (strategies[-1:] if self._wanted == "copy" else strategies)[
            len(failures) :
        ]:
            parent = self._scratch_parent(spec, strategy)
            reason = failures[0] if failures else self._overlay_obstacle(view, strategy, parent)
            if reason and self._wanted == "overlay":
                raise SandboxError(f"no overlay can be had: {reason}", "allow the mirror")
            has_none = strategy.stage == "overlay" and (reason or spec.service)
            mirrored = strategy._replace(stage="mirror") if has_none else strategy
            plan = plan_for(spec, view, mirrored, parent)
            try:
                prepared = self._pool.take(plan, factory) or self._make(plan, view, factory)
            except SetupError as error:
                failures.append(error.cause)
                continue
            self._failures[spec.workspace.root], self.mirror_reason = (until, failures), reason
            self.stage = plan.strategy.stage
            prepared.area.renew(view)
            return prepared
        self._failures.pop(spec.workspace.root, None)
        raise self.backend.explain(failures[-1])

    def _plan(
        self,
        streams: Streams,
        files: dict[str, bytes],
        spec: Spec,
        view: View,
        strategy: Strategy,
        parent: Path,
    ) -> MountPlan:
        can_mount = (
            self.backend.mounts_volatile
            if isinstance(self.backend, Bubblewrap)
            else strategy.layers
        )
        has_caches = spec.caches and can_mount and self._takes_overlay(parent)
        caches = mountable(spec.caches, view, parent) if has_caches else []
        steps = steps_for(spec, view, strategy, parent, caches)
        layers = [layer for mounted in caches for layer in (mounted.kept, *mounted.layers)]
        if not strategy.keeps_inodes:
            files = files | {SETTINGS: WITHOUT_INODES + files[SETTINGS]}
        places = [step.place for step in steps]
        pins = [f"{spec.tmp}/{p.split('/')[2]}" for p in places if p.startswith("/tmp/")]
        held = (*places, *pins, str(spec.home), str(spec.tmp), *view.injected, *layers)
        shown = tuple(f"{place}/" for place in (*places, *SYSTEM_FOLDERS))
        return MountPlan(
            strategy=strategy,
            root=spec.workspace.root,
            steps=steps,
            injected=view.injected,
            absent=tuple(view.absent),
            edited=tuple(view.edited),
            files=files,
            home=spec.home,
            tmp=spec.tmp,
            scratch_parent=parent,
            limits=replace(spec.limits, seconds=0, output=None),  # No sandbox is built on these.
            listeners=listener_addresses(spec.egress),
            pty=streams.pty and isinstance(streams.stdin, int),
            merged=streams.merged,
            has_own_files=bool(spec.files),
            identities=identify_paths(held),
            mounted=tuple(point for point in view.mount_points if point.startswith(shown)),
            caches=tuple(caches),
        )

    def _make(self, plan: MountPlan, view: View, factory: Factory) -> PreparedSandbox:
        with step("preparing the stage"):
            area = StagingArea(plan, view, self._state / "mirrors")
        try:
            return PreparedSandbox(area, factory(area))
        except BaseException:
            with contextlib.suppress(OSError):  # It must not mask the first error.
                area.close()
            raise

    def _scratch_parent(self, spec: Spec, strategy: Strategy) -> Path:
        """Beside the workspace if that can be, so that changes land by rename.

        Unless an overlay is volatile, unmounting it syncs its upper layer's whole file system.
        Memory is then best.
        """
        disk, root = self._state / "scratch", spec.workspace.root
        limits = spec.limits
        # A cgroup counts a stage in memory. Only a default that is above `disk` has room for that.
        is_roomy = Stop.MEMORY in limits.by_default and (limits.memory or 0) > limits.disk
        is_counted = limits.memory and not is_roomy and self.backend.holds_memory()
        if strategy.stage != "overlay" or is_counted:
            return disk
        is_volatile = isinstance(self.backend, Bubblewrap) and self.backend.mounts_volatile
        is_beside = disk.stat().st_dev == os.stat(root).st_dev and not within(str(disk), root)
        for parent in (disk, MEMORY) if is_volatile and is_beside else (MEMORY,):
            with contextlib.suppress(OSError):
                status = os.statvfs(parent)
                has_room = status.f_bavail * status.f_frsize >= spec.limits.disk
                if has_room and self._takes_overlay(parent):
                    return parent
        return disk

    def _overlay_obstacle(self, view: View, strategy: Strategy, scratch_parent: Path) -> str:
        """What rules out an overlay before it is even tried."""
        if self._wanted in ("mirror", "copy"):
            return "it was asked for"
        if strategy.stage == "copy":
            return "the Docker daemon does not see this machine's files as you do"
        if not shim_file() and self._wanted != "overlay":
            return "fumehood was installed without a C compiler, so folders could not be renamed"
        if not self._takes_overlay(scratch_parent):
            return f"the file system of {scratch_parent} has no user attributes"
        for snapshot in view.trees.values():
            if within(str(scratch_parent), snapshot.root):
                return "fumehood's state lies inside the workspace"
            if has_mount_inside(snapshot.root, view.mount_points):
                return "something is mounted inside the workspace"
            if snapshot.foreign:
                return "the workspace has files of another user or group"
            if len(view.hidden_in(snapshot.root)) > MAX_MASKS:
                return f"the workspace has more than {MAX_MASKS} hidden files"
        return ""


def _shows(factory: Factory, spec: Spec, plan: MountPlan, path: str) -> bool:
    """Whether the sandbox had a path of the host, or its stand-in, though no `Mount` has it."""
    is_given = path.removeprefix(f"{spec.user_home}/") in spec.home_links
    return is_given or factory.shows(path) or any(within(path, c.place) for c in plan.caches)


def _takes_overlay(parent: Path) -> bool:
    with contextlib.closing(Scratch(parent)) as scratch:
        return can_hold_upper_layer(scratch.path)


@contextlib.contextmanager
def _sharing_home(home: Path) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells, once this call is dead, whether no other has its home.

    Calls that share a home and a /tmp can pass each other descriptors through a socket there.
    """
    with open(home.with_name("running"), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_SH)

        def is_alone() -> bool:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            fcntl.flock(file, fcntl.LOCK_UN)
            return True

        yield is_alone


def _present_path(fd: int) -> str:
    if not os.fstat(fd).st_nlink:
        raise SandboxError("the workspace was removed during the call")
    return os.readlink(f"/proc/self/fd/{fd}")


def open_docker(state: Path, image: str, runtime: str | None, progress: OnPull | None) -> Backend:
    from .docker.backend import Docker  # The SDK is slow to import.

    return Docker(state, image, runtime, progress)

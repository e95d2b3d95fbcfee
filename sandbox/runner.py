"""Run one command as a spec says, on any backend, and report its changes.

Guarantees: the command runs confined or not at all; the workspace is never mounted writable;
and the stage is read only once the sandbox is dead.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from fumehood.progress import step
from fumehood.rollback.clock import wait_past

from .backend import Backend, Sandbox
from .bubblewrap.backend import Bubblewrap
from .collect import collect
from .egress.doors import client_settings, door_addresses
from .errors import SandboxError, SetupError
from .furnishing import base_environment, shim_file
from .git_changes import check_git
from .git_index import GitIndex
from .git_view import GitView
from .mount_table import has_mount_inside
from .overlay import can_hold_upper_layer
from .plan import MAX_MASKS, Plan, Way, steps_for, witness
from .relay import Relay
from .scratch import Scratch
from .site import Site
from .spares import Standing, WarmPool
from .spec import Exit, Report, Spec, Stop, Streams, within
from .sweeping import MEMORY
from .toolchain import SYSTEM_FOLDERS
from .view import TreeScanner, View
from .watchdog import Watchdog

STAGES = ("auto", "overlay", "mirror", "copy")
_RETRY_SECONDS = 60
_Maker = Callable[[Site], Sandbox]


class Runner:
    """May serve many calls, also at once from several threads."""

    def __init__(
        self, backend: Backend, state: Path, surveyor: TreeScanner, git_index: GitIndex, stage: str
    ) -> None:
        self.backend, self._state, self._wanted = backend, state, stage
        self._surveyor, self._git, self._spares = surveyor, GitView(git_index), WarmPool()
        self._check_git = partial(check_git, git_index)
        self._takes_overlay = cache(_takes_overlay)
        self._failures: dict[str, tuple[float, list[str]]] = {}  # Of the best ways, until when.
        for folder in ("cache", "scratch"):
            (state / folder).mkdir(exist_ok=True)
        self.makes_spares = True
        self.stage = self.mirror_reason = ""
        """The kind of stage that the last call had, and why that was no overlay."""

    def close(self) -> None:
        try:
            self._spares.close()
        finally:
            self.backend.close()

    @contextlib.contextmanager
    def run(self, spec: Spec, streams: Streams) -> Iterator[Report]:
        """Run the command. The report's staged files last until the block ends."""
        root = os.open(spec.workspace.root, os.O_PATH | os.O_DIRECTORY)
        try:
            with _running(spec.home) as is_alone:
                yield from self._run(spec, streams, root, is_alone)
        finally:
            os.close(root)

    def _run(
        self, spec: Spec, streams: Streams, root: int, is_alone: Callable[[], bool]
    ) -> Iterator[Report]:
        maker = self.backend.prepare(spec.limits)
        with step("looking at the workspace"):
            view = self._surveyor.view(spec)
        repositories, for_git = self._git.prepare(spec, view)
        for_clients, files = client_settings(spec.egress)
        standing = self._stand(spec, view, maker, partial(self._plan, streams, files | for_git))
        try:
            site, sandbox = standing.site, standing.sandbox
            with contextlib.ExitStack() as stack:
                stack.callback(sandbox.doors.close)
                stack.callback(sandbox.finish)
                relay = stack.enter_context(
                    contextlib.closing(Relay(streams, spec.limits.output, sandbox))
                )
                watchdog = Watchdog(spec.limits.seconds, sandbox.passed_limit, relay.stop)
                stack.callback(watchdog.close)
                sandbox.doors.watch(
                    relay.watched,
                    spec.egress,
                    lambda work: relay.in_foreground(watchdog.pausing(work)),
                )

                def begin() -> None:
                    wait_past(view.began_ns)
                    sandbox.begin(spec, base_environment() | dict(spec.environment) | for_clients)
                    watchdog.start()
                    if spec.server:
                        from .running import Running

                        survey = partial(self._surveyor.view, spec)
                        running = Running(standing, spec.egress, view, survey)
                        stack.callback(running.close)
                        spec.server(running)

                ended, opened = relay.run(begin)
            report = Report(ended, site.plan.way.stage, spec.workspace, view.began_ns)
            report.hidden, report.is_private = list(view.hidden), is_alone()
            report.opened_hidden, report.visible = list(opened), view.mounts
            report.outside_writes = sandbox.outside_writes
            if report.exit.stop not in (Stop.DISK, Stop.UNMEASURED) and not spec.service:
                report.workspace = replace(spec.workspace, root=_present_path(root))
                if sandbox.bring_back() and collect(site.collected, view, report, spec.limits.disk):
                    self._check_git(spec, site, repositories, report)
                else:
                    report.exit = Exit(report.exit.status, Stop.DISK)
            yield report
            if self.makes_spares:
                self._spares.stock(site.plan, maker, partial(self._make, site.plan, view, maker))
        finally:
            self._spares.clear(standing)

    def _stand(
        self, spec: Spec, view: View, maker: _Maker, plan_for: Callable[..., Plan]
    ) -> Standing:
        """In the best way that works."""
        until, known = self._failures.get(spec.workspace.root, (0, []))
        # What failed may have been passing, so a better way is tried again now and then.
        is_due = time.monotonic() > until and self.stage != "copy"
        until, failures = (
            (time.monotonic() + _RETRY_SECONDS, []) if is_due else (until, list(known))
        )
        ways = self.backend.ways
        if self.stage not in ("", "copy"):  # A copy has another home and /tmp than calls have had.
            ways = tuple(way for way in ways if way.stage != "copy")
        for way in (ways[-1:] if self._wanted == "copy" else ways)[len(failures) :]:
            parent = self._scratch_parent(spec, way)
            reason = failures[0] if failures else self._obstacle(view, way, parent)
            if reason and self._wanted == "overlay":
                raise SandboxError(f"no overlay can be had: {reason}", "allow the mirror")
            has_none = way.stage == "overlay" and (reason or spec.service)
            mirrored = way._replace(stage="mirror") if has_none else way
            plan = plan_for(spec, view, mirrored, parent)
            try:
                standing = self._spares.take(plan, maker) or self._make(plan, view, maker)
            except SetupError as error:
                failures.append(error.cause)
                continue
            self._failures[spec.workspace.root], self.mirror_reason = (until, failures), reason
            self.stage = plan.way.stage
            standing.site.renew(view)
            return standing
        self._failures.pop(spec.workspace.root, None)
        raise self.backend.explain(failures[-1])

    def _plan(
        self,
        streams: Streams,
        files: dict[str, bytes],
        spec: Spec,
        view: View,
        way: Way,
        parent: Path,
    ) -> Plan:
        steps = steps_for(spec, view, way, parent)
        places = [step.place for step in steps]
        pins = [f"{spec.tmp}/{p.split('/')[2]}" for p in places if p.startswith("/tmp/")]
        held = (*places, *pins, str(spec.home), str(spec.tmp), *view.planted)
        shown = tuple(f"{place}/" for place in (*places, *SYSTEM_FOLDERS))
        return Plan(
            way=way,
            root=spec.workspace.root,
            steps=steps,
            planted=view.planted,
            absent=tuple(view.absent),
            edited=tuple(view.edited),
            files=files,
            home=spec.home,
            tmp=spec.tmp,
            scratch_parent=parent,
            limits=replace(spec.limits, seconds=0, output=None),  # No sandbox is built on these.
            doors=door_addresses(spec.egress),
            pty=streams.pty and isinstance(streams.stdin, int),
            merged=streams.merged,
            has_own_files=bool(spec.files),
            witnesses=witness(held),
            mounted=tuple(point for point in view.mount_points if point.startswith(shown)),
        )

    def _make(self, plan: Plan, view: View, maker: _Maker) -> Standing:
        with step("preparing the stage"):
            site = Site(plan, view, self._state / "mirrors")
        try:
            return Standing(site, maker(site))
        except BaseException:
            with contextlib.suppress(OSError):  # It must not cover the cause.
                site.close()
            raise

    def _scratch_parent(self, spec: Spec, way: Way) -> Path:
        """Beside the workspace if that can be, so that changes land by rename.

        Unless an overlay is volatile, unmounting it syncs its upper layer's whole file system.
        Memory is then best.
        """
        disk, root = self._state / "scratch", spec.workspace.root
        if way.stage != "overlay" or (spec.limits.memory and self.backend.holds_memory()):
            return disk
        is_volatile = isinstance(self.backend, Bubblewrap) and self.backend.mounts_volatile
        is_beside = disk.stat().st_dev == os.stat(root).st_dev and not within(str(disk), root)
        for parent in (disk, MEMORY) if is_volatile and is_beside else (MEMORY,):
            with contextlib.suppress(OSError):
                room = os.statvfs(parent)
                if room.f_bavail * room.f_frsize >= spec.limits.disk and self._takes_overlay(
                    parent
                ):
                    return parent
        return disk

    def _obstacle(self, view: View, way: Way, scratch_parent: Path) -> str:
        """What rules out an overlay before it is even tried."""
        if self._wanted in ("mirror", "copy"):
            return "it was asked for"
        if way.stage == "copy":
            return "the Docker daemon does not see this machine's files as you do"
        if not shim_file() and self._wanted != "overlay":
            return "fumehood was installed without a C compiler, so folders could not be renamed"
        if not self._takes_overlay(scratch_parent):
            return f"the file system of {scratch_parent} has no user attributes"
        for survey in view.trees.values():
            if within(str(scratch_parent), survey.root):
                return "fumehood's state lies inside the workspace"
            if has_mount_inside(survey.root, view.mount_points):
                return "something is mounted inside the workspace"
            if survey.foreign:
                return "the workspace has files of another user or group"
            if len(view.hidden_in(survey.root)) > MAX_MASKS:
                return f"the workspace has more than {MAX_MASKS} hidden files"
        return ""


def _takes_overlay(parent: Path) -> bool:
    with contextlib.closing(Scratch(parent)) as scratch:
        return can_hold_upper_layer(scratch.path)


@contextlib.contextmanager
def _running(home: Path) -> Iterator[Callable[[], bool]]:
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

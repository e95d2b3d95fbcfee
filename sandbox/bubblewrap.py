"""The bubblewrap backend: run one command as a spec says, and report its changes.

Guarantees: the command runs confined or not at all; the workspace is never mounted writable;
and the stage is read only once the sandbox is dead.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from .clock import wait_past
from .collect import Collector
from .diagnosis import diagnose
from .egress.doors import Doors, Joiner, client_settings
from .errors import SandboxError, SetupError
from .git_index import GitIndex
from .git_view import GitView, git_files, hidden_by_repository
from .layout import MAX_MASKS, Layout
from .mirror import Mirror
from .mount_table import has_mount_inside
from .overlay import Overlay, can_hold_upper_layer
from .process import Process
from .relay import Relay
from .scratch import Scratch, sweep
from .seccomp import compiled_filter
from .spec import HOME, Exit, Report, Spec, Stop, Streams, within
from .stage import Stage
from .system import (
    HOSTNAME,
    SHIM,
    etc_folder,
    etc_sources,
    root_protection,
    system_arguments,
    user_name,
)
from .tripwire import Tripwire
from .view import Surveyor, View
from .watchdog import Watchdog

STAGES = ("auto", "overlay", "mirror")
_MEMORY = Path("/dev/shm")


class Bubblewrap:
    """May serve many calls, also at once from several threads."""

    def __init__(
        self, state: Path, program: str, surveyor: Surveyor, git_index: GitIndex, stage: str
    ) -> None:
        self._state, self._program, self._wanted = state, program, stage
        self._cache, self._disk = state / "cache", state / "scratch"
        for folder in (self._cache, self._disk):
            folder.mkdir(exist_ok=True)
        for folder in (self._cache, self._disk, _MEMORY):
            with contextlib.suppress(OSError):  # What stays now goes next time.
                sweep(folder)
        self._surveyor = surveyor
        self._git = GitView(git_index)
        self._tripwire, self._joiner = Tripwire(), Joiner()
        self._overlay_failure: dict[str, str] = {}
        self.mirror_reason = ""
        """Why the last call could not have an overlay."""

    def close(self) -> None:
        self._tripwire.close()
        self._joiner.close()

    @cached_property
    def _seccomp(self) -> bytes:
        return compiled_filter(self._cache)

    @cached_property
    def _etc_sources(self) -> list[Path]:
        return etc_sources()

    @cached_property
    def _shim(self) -> bytes:
        built = Path(__file__).parent.glob("_rename_shim*.so")
        return next((path.read_bytes() for path in built), b"")

    @contextlib.contextmanager
    def run(self, spec: Spec, streams: Streams) -> Iterator[Report]:
        """Run the command. The report's `sources` last until the block ends."""
        view = self._surveyor.view(spec)
        root = spec.workspace.root
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(contextlib.closing(self._scratch(spec))).path
            attempt = partial(self._attempt, spec, streams, view, scratch, stack)
            report = None
            if root not in self._overlay_failure:
                self.mirror_reason = self._obstacle(view, scratch)
                try:
                    report = attempt(mirror=bool(self.mirror_reason), overlays=True)
                except SetupError as error:
                    self._overlay_failure[root] = error.cause
            if report is None:
                self.mirror_reason = self._overlay_failure[root]
                try:
                    report = attempt(mirror=True, overlays=False)
                except SetupError as error:
                    del self._overlay_failure[root]
                    raise diagnose(error.cause, self._program) from None
            yield report

    def _scratch(self, spec: Spec) -> Scratch:
        """Unmounting an overlay syncs its upper layer's whole file system, so memory is best."""
        with contextlib.suppress(OSError):
            room = os.statvfs(_MEMORY)
            if room.f_bavail * room.f_frsize >= spec.limits.disk:
                scratch = Scratch(_MEMORY)
                if can_hold_upper_layer(scratch.path):
                    return scratch
                scratch.close()
        return Scratch(self._disk)

    def _obstacle(self, view: View, scratch: Path) -> str:
        """What rules out an overlay before it is even tried."""
        if self._wanted == "mirror":
            return "it was asked for"
        if not self._shim and self._wanted != "overlay":
            return "fumehood was installed without a C compiler, so folders could not be renamed"
        if not can_hold_upper_layer(scratch):
            return f"the file system of {scratch.parent} has no user attributes"
        for survey in view.trees.values():
            if within(str(scratch), survey.root):
                return "fumehood's state lies inside the workspace"
            if has_mount_inside(survey.root, view.mount_points):
                return "something is mounted inside the workspace"
            if survey.foreign:
                return "the workspace has files of another user or group"
            if len(view.hidden_in(survey.root)) > MAX_MASKS:
                return f"the workspace has more than {MAX_MASKS} hidden files"
        return ""

    def _attempt(
        self,
        spec: Spec,
        streams: Streams,
        view: View,
        scratch: Path,
        keep: contextlib.ExitStack,
        *,
        mirror: bool,
        overlays: bool,
    ) -> Report:
        if mirror and self._wanted == "overlay":
            raise SandboxError(f"no overlay can be had: {self.mirror_reason}", "allow the mirror")
        with contextlib.ExitStack() as stack:
            stages: dict[str, Stage] = {}
            for prefix, survey in view.trees.items():
                if mirror:
                    name = hashlib.sha256(ascii((survey.root, spec.home)).encode()).hexdigest()[:24]
                    place = self._state / "mirrors" / name
                    stages[prefix] = Mirror(survey, place, view.hidden_in(survey.root))
                else:
                    stages[prefix] = Overlay(
                        survey, scratch / f"stage-{len(stages)}", view.began_ns
                    )
                stack.callback(stages[prefix].close)
            in_git = hidden_by_repository(view.trees[""], view.hidden_in(spec.workspace.root))
            planted = self._git.plant(stages, in_git)
            files = git_files(
                spec.git_identity, [path for paths in in_git.values() for path in paths]
            )
            layout = Layout(spec, view, stages, scratch)
            report = self._supervise(spec, streams, view, stages, layout, files, overlays=overlays)
            if report.exit.stop is None:
                _collect(spec, view, stages, report)
                self._git.unplant(report, planted, spec.workspace, in_git)
            keep.enter_context(stack.pop_all())
            return report

    def _supervise(
        self,
        spec: Spec,
        streams: Streams,
        view: View,
        stages: dict[str, Stage],
        layout: Layout,
        files: dict[str, bytes],
        *,
        overlays: bool,
    ) -> Report:
        """From the start of the sandbox until it is dead, and its connections are closed."""
        with contextlib.ExitStack() as stack:
            relay = stack.enter_context(contextlib.closing(Relay(streams, spec.limits.output)))
            process = self._start(spec, layout, files, relay, overlays=overlays)
            stack.callback(process.close)
            process.await_namespaces()
            try:
                doors = Doors(self._joiner, process.pid, spec.egress)
            except (OSError, SandboxError):
                process.await_setup()  # If bubblewrap has failed, that is the cause.
                raise
            stack.callback(doors.close)
            process.await_setup()
            doors.open()
            wait_past(view.began_ns)
            folders = [*(stage.folder for stage in stages.values()), str(spec.home), str(spec.tmp)]
            watchdog = Watchdog(spec.limits, process.pid, folders, partial(relay.stop, process))
            stack.callback(watchdog.close)
            doors.watch(relay.watched, lambda work: relay.in_foreground(watchdog.pausing(work)))
            masks = {p: mask for p, mask in layout.masks.items() if p not in view.replaced}
            watches = self._tripwire.watch(masks)
            try:
                report = Report(relay.run(process), stages[""].kind)
            finally:
                opened = self._tripwire.opened(watches)
        report.hidden, report.opened_hidden, report.visible = list(view.hidden), opened, view.mounts
        return report

    def _start(
        self, spec: Spec, layout: Layout, files: dict[str, bytes], relay: Relay, *, overlays: bool
    ) -> Process:
        etc = etc_folder(self._cache, self._etc_sources, preload=bool(self._shim))
        prefix, for_root = root_protection(self._cache)
        arguments = ["--hostname", HOSTNAME, *system_arguments(etc), *for_root]
        arguments += [*layout.arguments(etc, overlays=overlays), "--chdir", spec.workspace.root]
        user, (for_clients, certificates) = user_name(), client_settings(spec.egress)
        environment = {
            "HOME": HOME,
            "USER": user,
            "LOGNAME": user,
            "GIT_CONFIG_SYSTEM": "/etc/gitconfig",  # A git built by hand looks elsewhere.
            "GIT_OPTIONAL_LOCKS": "0",  # Or `git status` would rewrite the index.
            "ASAN_OPTIONS": "verify_asan_link_order=0",  # It objects to the preloaded shim.
            **spec.environment,
            **for_clients,
        }
        for name, value in environment.items():
            arguments += ["--setenv", name, value]
        files |= {**certificates, **spec.files} | ({SHIM: self._shim} if self._shim else {})
        return Process(
            [*prefix, self._program], arguments, files, self._seccomp, spec.argv, relay.stdio
        )


def _collect(spec: Spec, view: View, stages: dict[str, Stage], report: Report) -> None:
    touched = {prefix: stage.touched() for prefix, stage in stages.items()}
    # By apparent size: a sparse file or many links to one cost nothing here, but would to land.
    sizes = (
        s.st_size
        for found in touched.values()
        for s in found.values()
        if s and stat.S_ISREG(s.st_mode)
    )
    if sum(sizes) > spec.limits.disk:
        report.exit = Exit(report.exit.status, Stop.DISK)
        return
    for prefix, stage in stages.items():
        Collector(stage, prefix, view.hidden_in(stage.survey.root), report).collect(touched[prefix])

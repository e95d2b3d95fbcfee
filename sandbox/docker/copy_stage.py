"""The copy stage, for a daemon that does not share our files: all that a call sees is sent.

A read-only volume cannot be filled through the container that has it, so a second container,
which is never started, has them all writable. The private home and /tmp stay with the daemon.
What an archive cannot carry into a stage, the init process adds: holes, attributes, and times that
Docker would change. The changes come back through the init process alone.

Guarantees: no hidden file's content is sent, and no link is followed to find what is.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import stat
import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path

from fumehood.progress import step
from fumehood.rollback.files import data_ranges, open_file, read_xattrs

from ..errors import SandboxError
from ..plan import MountKind
from ..spec import HOME
from ..stage.area import StagingArea
from ..stage.base import read_data
from .config import Mounts, is_text, placed_steps, volume
from .daemon import CLAIM, Daemon, Image, docker_errors
from .remote_files import RemoteFiles, set_status_request, set_xattr_request, write_request
from .unpacking import Unpacker

_STATE = "fumehood.state"
MAX_SENT = 4 << 30
_UPLOAD_ROOT = "/fumehood-dock"
_ARCHIVE_TIMES = range(1 << 63)  # In nanoseconds. Docker turns any other into 1970.
_CLOCK_TICK = 0.02


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii((socket.gethostname(), *facts)).encode()).hexdigest()[:24]


def _home_name(home: Path) -> str:
    """Random, so that a home which `gc` has removed begins empty on the daemon too."""
    link = home.with_name("volume")
    with contextlib.suppress(FileExistsError):
        link.symlink_to(f"fumehood-home-{secrets.token_hex(12)}")
    return os.readlink(link)


def forget_homes(daemon: Daemon, state: Path, kept: Iterable[Path]) -> None:
    """Remove the volumes of private homes, but those of the `kept` folders."""
    with contextlib.suppress(SandboxError, OSError), docker_errors("remove a volume"):
        names = daemon.volumes(f"{_STATE}={_digest(state)}")  # First, for one being made now.
        links = filter(os.path.islink, (folder / "volume" for folder in kept))
        daemon.remove_volumes(names - set(map(os.readlink, links)))


class CopyStage:
    """Uploads one call's files to Docker volumes, and fetches its changes."""

    def __init__(
        self,
        daemon: Daemon,
        area: StagingArea,
        image: Image,
        files: Mapping[str, str],
        labels: Mapping[str, str],
        state: Path,
    ) -> None:
        """`files` are the host's to show, by their places."""
        self._daemon, self._area, self._image, self._labels = daemon, area, image, labels
        self._stack, plan = contextlib.ExitStack(), area.plan
        self._folders: dict[str, str] = {}  # The host's folder for each volume's place,
        self._files = dict(files)  # and its file for each single place.
        self._empty: set[str] = set()
        self._first_names: dict[tuple[str, int, int], str] = {}  # Of each inode in each volume.
        # For the init process to complete: the path, its source, and whether its data is missing.
        self._incomplete: list[tuple[str, str, os.stat_result, bool]] = []
        self._unpackers: list[Unpacker] = []
        self._sent_bytes = 0
        for place, mount in placed_steps(plan).items():
            if mount.kind is MountKind.HIDDEN:
                self._empty.add(place)
            elif mount.kind is not MountKind.PIN:
                source = area.source_of(mount)
                (self._folders if os.path.isdir(source) else self._files)[place] = source

        home = _home_name(plan.home)
        self.mounts: Mounts = {
            HOME: volume({_STATE: _digest(state)}, home),
            "/tmp": volume(labels, f"fumehood-tmp-{_digest(labels[CLAIM], plan.tmp)}"),
        }
        self._staged, self._fresh = plan.places(MountKind.STAGE), list[str]()
        for place in self._folders:
            self._add_volume(place)
        for place in sorted(self._files):
            if self._holder(place) is None:  # A volume is a folder. It keeps the image's files.
                self._add_volume(os.path.dirname(place), NoCopy=False)

    def _add_volume(self, place: str, **options: object) -> None:
        if not is_text(place):
            raise SandboxError(f"Docker takes no name that is not UTF-8, such as {place}")
        if place in ("/", "/tmp") and place not in self._staged:
            raise SandboxError(f"a Docker daemon cannot be sent what lies right in {place}")
        call = self._area.scratch.name
        made = volume(self._labels, f"{call}-{len(self._fresh)}", **options)
        self.mounts[place] = made | {"ReadOnly": place not in self._staged}
        self._fresh.append(place)

    def _holder(self, place: str) -> str | None:
        """The volume of this call that a place lies in."""
        holding = (top for top in self._fresh if place.startswith(top + "/"))
        return max(holding, key=len, default=None)

    def _upload_path(self, place: str) -> str:
        return f"{_UPLOAD_ROOT}/{list(self.mounts).index(place)}"

    def send(self) -> None:
        api = self._daemon.api
        upload_mounts = [
            m | {"Target": self._upload_path(p), "ReadOnly": False} for p, m in self.mounts.items()
        ]
        uploader = self._daemon.unstarted(self._image.id, self._labels, upload_mounts)
        container = self._stack.enter_context(uploader)
        with step("sending files to Docker"), open(self._area.scratch / "up.tar", "w+b") as file:
            with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
                for top, path, source in self._contents():
                    with contextlib.suppress(FileNotFoundError, PermissionError):
                        self._add(archive, top, path, source)
                        archive.members.clear()  # type: ignore[attr-defined]
            file.seek(0)
            api.put_archive(container, "/", file)
            file.truncate(0)

    def _contents(self) -> Iterator[tuple[str, str, str]]:
        """Each volume's place and each path in it, with the host's path for that."""
        for place in (HOME, "/tmp"):  # Only to make them the caller's.
            yield place, "", self._area.empty
        for top, folder in self._folders.items():
            pending = [""]
            while pending:
                path = pending.pop()
                place, source = top + path, folder + path
                if path and (place in self._empty or place in self.mounts):
                    source = self._area.empty
                if place not in self._files:
                    yield top, path, source
                    pending += [f"{path}/{name}" for name in _names_in(source)]
        points = dict.fromkeys(self._fresh, self._area.empty)
        for place, source in (points | self._files).items():
            holder = self._holder(place)
            if holder and (place in self._files or holder not in self._folders):
                yield holder, place.removeprefix(holder), source

    def _add(self, archive: tarfile.TarFile, top: str, path: str, source: str) -> None:
        status, is_staged = os.lstat(source), top in self._staged
        member = _member(f"{self._upload_path(top)}{path}".lstrip("/"), status)
        inode, is_sparse = (top, status.st_dev, status.st_ino), False
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
        elif first := self._first_names.get(inode):
            member.type, member.linkname = tarfile.LNKTYPE, first
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(source)
        elif not stat.S_ISREG(status.st_mode):
            return
        if member.isreg() and status.st_size:
            with open_file(source) as file:
                size = os.fstat(file.fileno()).st_size
                data = sum(end - start for start, end in data_ranges(file.fileno(), size))
                is_sparse = is_staged and data < size
                member.size = 0 if is_sparse else size
                self._count(data if is_sparse else size)
                os.lseek(file.fileno(), 0, os.SEEK_SET)
                archive.addfile(member, file)
        else:
            archive.addfile(member)
        self._count(3 * tarfile.BLOCKSIZE)
        if status.st_nlink > 1 and not member.isdir() and top + path not in self._files:
            self._first_names.setdefault(inode, member.name)
        has_odd_time = status.st_mtime_ns not in _ARCHIVE_TIMES
        if is_staged and (is_sparse or has_odd_time or read_xattrs(source)):
            self._incomplete.append((top + path, source, status, is_sparse))

    def _count(self, size: int) -> None:
        self._sent_bytes += size
        if self._sent_bytes > MAX_SENT:
            cause = f"more than {MAX_SENT >> 30} GiB would have to be sent to the Docker daemon"
            raise SandboxError(cause, "show the call less, with `deny: {read: [...]}`")

    def complete(self, files: RemoteFiles, tmpfs: Iterable[str], *, trusts_times: bool) -> None:
        """Once the container runs: add what the archive lacked, and note what the stages hold."""
        places, scratch = [*self._files, *self.mounts, *tmpfs], self._area.scratch
        with _copying("to"):
            files.change(self._completions())
            for stage in self._area.stages.values():
                root = stage.snapshot.root
                inside = {p: p[len(root) + 1 :] for p in places if self._holder(p) == root}
                fixed = {inside[p]: source for p, source in self._files.items() if p in inside}
                covered = set(inside.values()) - fixed.keys()
                unpacker = Unpacker(
                    files, stage, fixed, covered, scratch, trusts_times=trusts_times
                )
                self._unpackers.append(unpacker)
        if self._incomplete:
            time.sleep(_CLOCK_TICK)  # So that any write of the call's moves a change time.

    def _completions(self) -> Iterator[bytes]:
        for place, source, status, is_sparse in self._incomplete:
            if is_sparse:
                with open_file(source) as file:
                    yield from (write_request(place, *part) for part in read_data(file.fileno()))
            yield from (set_xattr_request(place, *xattr) for xattr in read_xattrs(source))
            yield set_status_request(place, status)

    def fetch(self) -> bool:
        """False if the changes pass the disk limit."""
        room = self._area.plan.limits.disk
        with _copying("from"):
            for unpacker in self._unpackers:
                if (room := unpacker.unpack(room)) < 0:
                    return False
        return True

    def close(self) -> None:
        with (
            contextlib.suppress(SandboxError),
            docker_errors("remove a volume"),
        ):  # They are swept later.
            self._stack.close()
            self._daemon.remove_volumes(self.mounts[place]["Source"] for place in self._fresh)


def _names_in(folder: str) -> list[str]:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return []
    try:
        return os.listdir(fd)
    finally:
        os.close(fd)


def _member(name: str, status: os.stat_result) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.mode, member.uid, member.gid = stat.S_IMODE(status.st_mode), os.geteuid(), os.getegid()
    times = {"atime": status.st_atime_ns, "mtime": status.st_mtime_ns}
    member.pax_headers = {key: f"{Decimal(ns).scaleb(-9):f}" for key, ns in times.items()}
    return member


@contextlib.contextmanager
def _copying(direction: str) -> Iterator[None]:
    try:
        with step(f"copying files {direction} the container"):
            yield
    except OSError as error:
        cause = f"the workspace could not be copied {direction} the container: {error.strerror}"
        raise SandboxError(cause) from None

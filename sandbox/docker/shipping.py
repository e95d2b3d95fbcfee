"""The copy stage, for a daemon that does not share our files: all that a call sees is sent.

A read-only volume cannot be filled through the container that has it, so a second container,
which is never started, has them all writable. The private home and /tmp stay with the daemon.

Guarantees: no hidden file's content is sent, and no link is followed to find what is.
"""

import contextlib
import hashlib
import os
import secrets
import socket
import stat
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import SandboxError
from ..plan import Kind
from ..site import Site
from ..spec import HOME
from .config import Mounts, is_text, placed_steps, volume
from .daemon import CLAIM, Daemon, Image, asking
from .unpacking import Unpacker

_STATE = "fumehood.state"
MAX_SENT = 4 << 30
_DOCK = "/fumehood-dock"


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
    with contextlib.suppress(SandboxError, OSError), asking("remove a volume"):
        names = daemon.volumes(f"{_STATE}={_digest(state)}")  # First, for one being made now.
        links = filter(os.path.islink, (folder / "volume" for folder in kept))
        daemon.remove_volumes(names - set(map(os.readlink, links)))


class Shipment:
    def __init__(
        self,
        daemon: Daemon,
        site: Site,
        image: Image,
        files: Mapping[str, str],
        labels: Mapping[str, str],
        state: Path,
    ) -> None:
        """`files` are the host's to show, by their places."""
        self._daemon, self._site, self._image, self._labels = daemon, site, image, labels
        self._carrier, self._stack, plan = "", contextlib.ExitStack(), site.plan
        self._folders: dict[str, str] = {}  # The host's folder for each volume's place,
        self._files = dict(files)  # and its file for each single place.
        self._empty: set[str] = set()
        for place, step in placed_steps(plan).items():
            if step.kind is Kind.HIDDEN:
                self._empty.add(place)
            elif step.kind is not Kind.PIN:
                source = site.source_of(step)
                (self._folders if os.path.isdir(source) else self._files)[place] = source

        home = _home_name(plan.home)
        self.mounts: Mounts = {
            HOME: volume({_STATE: _digest(state)}, home),
            "/tmp": volume(labels, f"fumehood-tmp-{_digest(labels[CLAIM], plan.tmp)}"),
        }
        self._staged, self._fresh = plan.places(Kind.STAGE), list[str]()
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
        call = self._site.scratch.name
        made = volume(self._labels, f"{call}-{len(self._fresh)}", **options)
        self.mounts[place] = made | {"ReadOnly": place not in self._staged}
        self._fresh.append(place)

    def _holder(self, place: str) -> str | None:
        """The volume of this call that a place lies in."""
        return max(
            (top for top in self._fresh if place.startswith(top + "/")), key=len, default=None
        )

    def _dock(self, place: str) -> str:
        return f"{_DOCK}/{list(self.mounts).index(place)}"

    def send(self) -> None:
        api = self._daemon.api
        docks = [m | {"Target": self._dock(p), "ReadOnly": False} for p, m in self.mounts.items()]
        carrier = self._daemon.unstarted(self._image.id, self._labels, docks)
        self._carrier = self._stack.enter_context(carrier)
        with open(self._site.scratch / "shipment.tar", "w+b") as file:
            with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive:
                self._pack(archive)
            file.seek(0)
            api.put_archive(self._carrier, "/", file)
            file.truncate(0)

    def _pack(self, archive: tarfile.TarFile) -> None:
        for name, source in self._contents():
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = os.lstat(source)
                if archive.offset + status.st_size * stat.S_ISREG(status.st_mode) > MAX_SENT:
                    cause = (
                        f"more than {MAX_SENT >> 30} GiB would have to be sent to the Docker daemon"
                    )
                    raise SandboxError(cause, "show the call less, with `deny: {read: [...]}`")
                _add(archive, name.lstrip("/"), source, status)

    def _contents(self) -> Iterator[tuple[str, str]]:
        """Each name in the carrier, with the host's path for it."""
        for place in (HOME, "/tmp"):  # Only to make them the caller's.
            yield self._dock(place), self._site.empty
        for top, folder in self._folders.items():
            pending, is_mirror = [""], top in self._staged  # A mirror holds nothing hidden.
            while pending:
                path = pending.pop()
                place, source = top + path, folder + path
                if path and not is_mirror and (place in self._empty or place in self.mounts):
                    source = self._site.empty
                if place not in self._files or (is_mirror and self._holder(place) != top):
                    yield self._dock(top) + path, source
                    pending += [f"{path}/{name}" for name in _names_in(source)]
        points = dict.fromkeys(self._fresh, self._site.empty)
        for place, source in (points | self._files).items():
            holder = self._holder(place)
            if holder and (place in self._files or holder not in self._folders):
                yield self._dock(holder) + place.removeprefix(holder), source

    def fetch(self) -> bool:
        """False if the changes pass the disk limit."""
        room = self._site.plan.limits.disk
        for stage in self._site.stages.values():
            root = stage.survey.root
            fixed = {
                place[len(root) + 1 :]: source
                for place, source in self._files.items()
                if self._holder(place) == root
            }
            unpacker = Unpacker(stage, fixed, room, self._site.scratch)
            archive = self._daemon.archive(self._carrier, self._dock(root))
            with asking("send the call's changes back"), archive as chunks:
                if (room := unpacker.unpack(chunks)) < 0:
                    return False
        return True

    def close(self) -> None:
        with contextlib.suppress(SandboxError), asking("remove a volume"):  # They are swept later.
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


def _add(archive: tarfile.TarFile, name: str, source: str, status: os.stat_result) -> None:
    member = tarfile.TarInfo(name)
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), status.st_mtime
    member.uid, member.gid = os.geteuid(), os.getegid()
    if stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(source)
    elif not stat.S_ISREG(status.st_mode):
        return
    elif status.st_size:
        with open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            member.size = os.fstat(file.fileno()).st_size
            archive.addfile(member, file)
        return
    archive.addfile(member)

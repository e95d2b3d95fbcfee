"""The system folders, /etc and devices that every bubblewrap sandbox starts from."""

import contextlib
import glob
import hashlib
import os
import shutil
import stat
import sys
import time
from pathlib import Path

from ..base_system import etc_files
from ..scratch import Scratch, remove
from ..spec import RUNTIME
from ..view.toolchain import SYSTEM_FOLDERS

# Copied from /etc, and only what every user of the machine may read.
_ETC = (
    "alternatives ld.so.cache ld.so.conf ld.so.conf.d ld-musl-*.path localtime timezone "
    "os-release debian_version mime.types protocols services terminfo inputrc locale.alias fonts "
    "ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf "
    "pki/ca-trust/extracted ca-certificates/extracted crypto-policies java-* python3* "
    "ImageMagick-* papersize magic R"
)
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_WEEK = 7 * 24 * 3600


def system_arguments(etc: Path) -> list[str]:
    arguments = []
    for folder in SYSTEM_FOLDERS:
        if os.path.islink(folder):
            arguments += ["--symlink", os.readlink(folder), folder]
        elif os.path.isdir(folder):
            arguments += ["--ro-bind", folder, folder]
    arguments += ["--ro-bind", str(etc), "/etc", "--proc", "/proc", "--dev", "/dev"]
    arguments += ["--tmpfs", "/var/tmp"]
    if os.path.exists("/usr/bin/python3"):  # Skills say `python`, and Debian has none.
        arguments += ["--symlink", "/usr/bin/python3", f"{RUNTIME}/bin/python"]
    return arguments


def root_protection(cache: Path) -> tuple[list[str], list[str]]:
    """What to run bubblewrap through, and further arguments for it.

    Root needs no capability to chmod what it owns, and the files in /dev and /proc are the
    host's own.
    """
    shared = (*(f"/dev/{name}" for name in _DEVICES), "/proc")
    if all(os.stat(path).st_uid != os.geteuid() for path in shared):
        return [], []
    arguments = ["--remount-ro", "/proc"]
    if not _make_devices(f"{cache}/dev"):
        script = str(Path(__file__).with_name("seal_devices.py"))
        devices = " ".join(f"/dev/{name}" for name in _DEVICES)
        return [sys.executable, "-I", "-S", script, devices], arguments
    for name in _DEVICES:
        arguments += ["--dev-bind", f"{cache}/dev/{name}", f"/dev/{name}"]
    return [], arguments


def _make_devices(folder: str) -> bool:
    try:
        for name in _DEVICES:
            node = f"{folder}/{name}"
            if not os.path.exists(node):
                os.makedirs(folder, exist_ok=True)
                with contextlib.suppress(FileExistsError):
                    os.mknod(node, stat.S_IFCHR, os.stat(f"/dev/{name}").st_rdev)
            if stat.S_IMODE(os.stat(node).st_mode) != 0o666:
                os.chmod(node, 0o666)
        os.close(os.open(f"{folder}/null", os.O_RDONLY))  # Fails on a file system with `nodev`.
    except PermissionError:
        return False
    return True


def etc_sources() -> list[str]:
    found = (path for pattern in _ETC.split() for path in glob.glob(f"/etc/{pattern}"))
    return sorted(filter(os.path.exists, found))


def etc_folder(cache: Path, sources: list[str], *, preload: bool) -> Path:
    """A copy of the chosen part of /etc: one mount costs far less than thirty."""
    generated = etc_files(preload=preload)
    # Edits deep inside a copied folder do not show in its time, so no copy outlasts its week.
    facts = (generated, [_signature(path) for path in sources], int(time.time()) // _WEEK)
    folder = cache / f"etc-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}"
    if not folder.exists():
        for old in cache.glob("etc-*"):
            if old.stat().st_mtime < time.time() - 2 * _WEEK:
                remove(old)
        with contextlib.closing(Scratch(cache)) as scratch:
            draft = scratch.path / "etc"
            draft.mkdir(0o755)
            for source in sources:
                _copy(os.path.realpath(source), f"{draft.parent}{source}")
            for name, text in generated.items():
                (draft / name).write_text(text)
            (draft / "mtab").symlink_to("/proc/self/mounts")
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process was quicker.
                    raise
    return folder


def _signature(path: str) -> tuple[str, int]:
    try:
        return path, os.stat(path).st_ctime_ns
    except OSError:
        return path, 0


def _copy(source: str, target: str) -> None:
    try:
        mode = os.lstat(source).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if stat.S_ISLNK(mode):
        # Most alternatives are pages of the manual, which has no settings here.
        if "/share/man/" not in (destination := os.readlink(source)):
            os.symlink(destination, target)
    elif mode & stat.S_IROTH:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if stat.S_ISREG(mode):
            shutil.copyfile(source, target)
        elif stat.S_ISDIR(mode):
            os.makedirs(target, exist_ok=True)
            for name in os.listdir(source):
                _copy(f"{source}/{name}", f"{target}/{name}")

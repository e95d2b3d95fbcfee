"""The rule for what a sandbox sees of /etc, /opt, /var/lib and /var/cache.

Guarantees: an entry is shown only if its mode and that of each folder above it let every user read
it, whoever runs fumehood; and never if it is on the built-in list, denied, or a socket. Settings
are shown without their logins. In the folders that hold data, nothing of another user is shown.

All of /etc is copied, and so is each small folder elsewhere. A large one is bound, and the copy has
a mask for each entry in it that must not be seen.
"""

import contextlib
import os
import re
import stat
from dataclasses import dataclass, field
from typing import NamedTuple

from fumehood.rollback.files import is_settled

from ..spec import ReadAccess, within
from ..view.installations import is_published
from .logins import has_private_key, without_logins

_MAX_FILE_BYTES, _MAX_DEPTH = 4 << 20, 40
_MAX_COPIED, _MAX_COPIED_BYTES = 100, 1 << 20
_MAX_FOLDERS, _MAX_MASKS = 500, 20
"""Of one bound folder. Beyond these it would slow every call, and so is left out."""

# What every user may read and no program needs: accounts, the identity of the machine and of its
# hardware, its networks, copies of other files, and fumehood's own team policy.
_LEFT_OUT = re.compile(
    r"/etc/(?:(?:passwd|group|g?shadow|sub[ug]id)(?:[-.+~].*)?|sudoers.*|fumehood|ld\.so\.preload"
    r"|machine-(?:id|info)|hostid|(?:fs|crypt|m)tab.*|ssh/ssh_host_.*|iscsi|nvme|udev|lvm|mdadm"
    r"|netplan|network|NetworkManager|systemd/network|sysconfig/network-scripts|wpa_supplicant"
    r"|wireguard|cloud|apt/auth\.conf.*|(?:ssl|pki/tls)/private|selinux/.*/policy)"
    r"|/var/(?:lib|cache)/(?:dbus|systemd|cloud|dhc.*|NetworkManager|bluetooth|upower|fwupd|colord"
    r"|AccountsService|extrausers|misc|nfs|snapd|ucf|debconf|apt|dnf|yum|swcatalog|PackageKit"
    r"|logrotate|[mp]?locate|git|docker|containers?d?|kubelet|rancher|lx[cd]|libvirt|machines)"
    r"|.*/\.(?:git|hg|svn|bzr|etckeeper)"
)
# A file that holds nothing but a login has no form to recognise it by.
_LOGIN_FILE = re.compile(
    r"(?i)(?:.*[._-])?(?:passw(?:or)?ds?|passphrase|pass|secrets?|tokens?|credentials?|creds"
    r"|htpasswd|api[_-]?key|netrc)(?:\.txt|\.bak|\.old|~)?"
)
_SETTINGS = re.compile(
    r"(?i).*(?:\.(?:conf|cfg|cnf|ini|properties|toml|ya?ml)|rc|config|environment"
    r"|(?:settings|config|users|credentials)(?:\.\w+)?\.(?:xml|json)|/(?:setenv|[^/]*[._-]env)\.sh"
    r"|/wp-config\.php|/(?:etc|conf|config|conf\.d)/[^/]+)"
    r"(?:[._-](?:bak|backup|old|orig|save|rpm\w+|dpkg-\w+|[\d-]+)|~)?"
)


class Entry(NamedTuple):
    """A file, folder or symlink of a copy. `data` is a file's content or a link's target."""

    mode: int
    data: bytes = b""
    mtime_ns: int = 0


FOLDER, _MASK = Entry(stat.S_IFDIR | 0o755), Entry(stat.S_IFREG)


@dataclass
class Survey:
    """What to show of one folder. Paths are absolute, and each comes after its parent."""

    entries: dict[str, Entry] = field(default_factory=dict)
    bound: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    stamps: dict[str, int] = field(default_factory=dict)
    """While these paths keep their change times, the survey holds. 0 is for a private one."""


class _TooLargeError(Exception):
    """A folder is too large to be copied."""


class PublicFiles:
    """Applies the rule to one folder, with the arguments that `SystemCopies` describes."""

    def __init__(
        self, top: str, root: str, read_access: ReadAccess, own: list[str], denied: dict[str, str]
    ) -> None:
        self._top, self._root, self._read_access, self._own = top, root, read_access, own
        self._denied = denied
        self._real, self._holds_data = os.path.realpath(top), os.path.basename(top) != "etc"
        self._status = os.stat(top)
        self._stamps: dict[str, int] = {}

    def survey(self) -> Survey:
        found = Survey(stamps=self._stamps)
        self._stamp(self._real, self._status)
        is_open = _is_public(self._status) and not self._is_denied(self._top, is_folder=True)
        for path, status in _listed(self._top) if is_open else ():
            is_limited = self._holds_data and stat.S_ISDIR(status.st_mode)
            try:
                entries: dict[str, Entry] = {}
                self._copy(path, status, entries, is_limited)
                found.entries |= entries
            except _TooLargeError:
                self._bind(path, found)
        return found

    def _copy(
        self, path: str, status: os.stat_result, entries: dict[str, Entry], is_limited: bool
    ) -> None:
        if not self._shows(path, status, stamps_file=True):
            return
        if stat.S_ISLNK(status.st_mode):
            if target := _link_target(path):
                entries[path] = Entry(status.st_mode, target)
        elif stat.S_ISDIR(status.st_mode):
            entries[path], below = FOLDER, _listed(path)
            size = sum(len(e.data) for e in entries.values()) if is_limited else 0
            size += sum(status.st_size for _, status in below if stat.S_ISREG(status.st_mode))
            if is_limited and (len(entries) + len(below) > _MAX_COPIED or size > _MAX_COPIED_BYTES):
                raise _TooLargeError
            for child in below:
                self._copy(*child, entries, is_limited)
        elif (data := _read(path)) is not None:
            is_settings = not self._holds_data or _is_settings(path)
            if (shown := without_logins(data) if is_settings else _unless_key(data)) is not None:
                entries[path] = Entry(status.st_mode & ~0o7022, shown, status.st_mtime_ns)

    def _bind(self, top: str, found: Survey) -> None:
        masks: dict[str, Entry] = {}
        folders, earlier = [top], set(self._stamps)
        for folder in folders:
            below = _listed(folder)
            for path, status in below:
                if mask := self._mask(path, status):
                    masks[path] = mask
                elif stat.S_ISDIR(status.st_mode) and self._is_searched(path, top):
                    folders.append(path)
            has_service = any(_is_special(status) for _, status in below)
            if has_service or len(folders) > _MAX_FOLDERS or len(masks) > _MAX_MASKS:
                for path in self._stamps.keys() - earlier - {folder}:
                    del self._stamps[path]
                return
        found.bound.append(top)
        found.entries[top] = FOLDER
        for path, mask in masks.items():
            found.entries |= {f: FOLDER for f in folders if within(path, f)} | {path: mask}
            found.masked.append(path)

    def _mask(self, path: str, status: os.stat_result) -> Entry | None:
        """What must cover an entry of a bound folder, if anything."""
        is_file = stat.S_ISREG(status.st_mode)
        is_settings = is_file and _is_settings(path)
        if stat.S_ISLNK(status.st_mode):
            return None
        if not self._shows(path, status, stamps_file=is_settings):
            self._stamp(path, status)
            if not is_file:
                return FOLDER
            is_lock = not status.st_size and "lock" in os.path.basename(path).lower()
            return _MASK if os.access(path, os.R_OK) and not is_lock else None
        data = _read(path) if is_settings else None
        if data is None or (shown := without_logins(data)) == data:
            return None
        return _MASK if shown is None else Entry(status.st_mode & ~0o7022, shown)

    def _is_searched(self, folder: str, top: str) -> bool:
        is_named = any(within(folder, p) or within(p, folder) for p in self._denied.values())
        above, name = os.path.split(folder)
        # Beside `bin` these are a toolchain's. Elsewhere they may be a deployed application's.
        is_own = name in ("src", "pkg", "test") and not os.path.isdir(f"{above}/bin")
        return is_named or is_own or not is_published(folder[len(top) + 1 :])

    def _shows(self, path: str, status: os.stat_result, *, stamps_file: bool) -> bool:
        is_folder, is_link = stat.S_ISDIR(status.st_mode), stat.S_ISLNK(status.st_mode)
        is_left_out = _LEFT_OUT.fullmatch(path, len(self._root)) or path in self._own
        if is_left_out or path.count("/") > _MAX_DEPTH:
            return False
        if _is_special(status) or self._is_denied(path, is_folder=is_folder):
            return False
        if not is_link and (is_folder or stamps_file):
            self._stamp(path, status)
        if not is_link and (not _is_public(status) or self._is_others(path, status)):
            return False
        if self._read_access.is_listed(path, is_folder=is_folder):
            return not is_folder and _is_certificate(path)
        name = path.rpartition("/")[2]
        is_login = not is_link and (not is_folder or not self._holds_data)
        return not (is_login and "/pam.d/" not in path and _LOGIN_FILE.fullmatch(name))

    def _is_others(self, path: str, status: os.stat_result) -> bool:
        """An unpacked program may keep the owner that its archive names. `man` owns its index."""
        if not self._holds_data or status.st_uid == self._status.st_uid:
            return False
        name = path[len(self._top) + 1 :].partition("/")[0]
        return name != "man" and not os.path.isdir(f"{self._top}/{name}/bin")

    def _is_denied(self, path: str, *, is_folder: bool) -> bool:
        """Under its own name, or under one that a rule spells with a symlink in it."""
        real = self._real + path[len(self._top) :]
        names = {n + real[len(top) :] for n, top in self._denied.items() if within(real, top)}
        names |= {path} if self._denied else set()
        return any(self._read_access.denies(name, is_folder=is_folder) for name in names)

    def _stamp(self, path: str, status: os.stat_result) -> None:
        changed = status.st_ctime_ns if is_settled(status.st_ctime_ns) else -1
        self._stamps[path] = changed if status.st_mode & stat.S_IROTH else 0


def _is_public(status: os.stat_result) -> bool:
    wanted = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
    return status.st_mode & wanted == wanted


def _is_special(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _is_settings(path: str) -> bool:
    return _SETTINGS.fullmatch("/".join(["", *path.rsplit("/", 2)[1:]])) is not None


def _is_certificate(path: str) -> bool:
    """The built-in list has `*.pem`, which is also what the machine's authorities are called."""
    data = _read(os.path.realpath(path)) if path.endswith(".pem") else None
    return bool(data and b"CERTIFICATE-----" in data and _unless_key(data))


def _unless_key(data: bytes) -> bytes | None:
    return None if has_private_key(data) else data


def _listed(folder: str) -> list[tuple[str, os.stat_result]]:
    """Without what goes away meanwhile. The folder's stamp then has the next call look again."""
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for name in sorted(os.listdir(folder)):
            with contextlib.suppress(FileNotFoundError):
                found.append((path := f"{folder}/{name}", os.lstat(path)))
    return found


def _link_target(path: str) -> bytes:
    try:
        return os.fsencode(os.readlink(path))
    except OSError:
        return b""


def _read(path: str) -> bytes | None:
    """It checks the file that it has opened, since the name may have been given to another."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            status = os.fstat(file.fileno())
            is_plain = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_FILE_BYTES
            return file.read() if is_plain and _is_public(status) else None
    except OSError:
        return None

"""What every sandbox has on any backend: its user, environment, /etc files and rename shim."""

import grp
import os
import pwd
import stat
from functools import cache
from pathlib import Path

from .egress.dns import PROXY_HOST
from .spec import HOME, RUNTIME, within

SHIM = f"{RUNTIME}/rename.so"
CHANNEL = f"{RUNTIME}/channel"
GIT_SSH = f"{RUNTIME}/git/ssh"
GIT_FOR_NPM = f"{RUNTIME}/git/for-npm"
HOSTNAME = "fumehood"
COPIED_FOLDERS = ("/etc", "/opt", "/var/lib", "/var/cache")
"""Of these, a bubblewrap sandbox sees at most what every user may read."""


def is_public(path: str) -> bool:
    """Whether the modes of a real path, and of the folders above it, let every user read it."""
    wanted = stat.S_IROTH
    try:
        while path != "/" and os.stat(path).st_mode & wanted:
            path, wanted = os.path.dirname(path), stat.S_IXOTH
    except OSError:
        return False
    return path == "/"


def may_be_copied(path: str) -> bool:
    return any(within(path, folder) for folder in COPIED_FOLDERS) and is_public(path)


@cache
def shim_file() -> dict[str, bytes]:
    """Empty if fumehood was installed without a C compiler."""
    built = next(Path(__file__).parent.glob("stage/_rename_shim*.so"), None)
    return {SHIM: built.read_bytes()} if built else {}


def channel_file(program: str) -> dict[str, bytes]:
    """`program` is the backend's own in the sandbox, which has `egress/channel_client.h`."""
    return {CHANNEL: f"#!{program} --channel\n".encode()}


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return "user"


def base_environment() -> dict[str, str]:
    user = user_name()
    return {
        "HOME": HOME,
        "USER": user,
        "LOGNAME": user,
        "GIT_CONFIG_SYSTEM": "/etc/gitconfig",  # A git built by hand looks elsewhere.
        "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",  # What lies above the workspace is another mount.
        "GIT_SSH": GIT_SSH,  # Or Go would choose an ssh of its own.
        "npm_config_git": GIT_FOR_NPM,  # And npm does so anyway.
        "GIT_OPTIONAL_LOCKS": "0",  # Or `git status` would rewrite the index.
        "ASAN_OPTIONS": "verify_asan_link_order=0",  # It objects to the preloaded shim.
    }


def etc_files(*, preload: bool) -> dict[str, str]:
    uid, gid, user = os.geteuid(), os.getegid(), user_name()
    try:
        group = grp.getgrgid(gid).gr_name
    except KeyError:
        group = user
    return {
        "passwd": f"{user}:x:{uid}:{gid}::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
        "group": f"{group}:x:{gid}:\nnogroup:x:65534:\n",
        # Node 18 would try ::1 alone for `localhost`, and the listeners are not there.
        "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n",
        "hostname": f"{HOSTNAME}\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "resolv.conf": f"nameserver {PROXY_HOST}\n",
        "gitconfig": f"[include]\n\tpath = {RUNTIME}/gitconfig\n",
    } | ({"ld.so.preload": SHIM + "\n"} if preload else {})

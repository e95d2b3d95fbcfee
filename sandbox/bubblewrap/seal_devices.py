"""Run as a script: make the named device files read-only mounts, then become bubblewrap.

A device can be written to through a read-only mount, but its mode cannot be changed. bubblewrap's
own read-only mounts also switch devices off, so this happens just before it, in a mount
namespace that ends with it. It serves a root who may not make device files of its own.
"""

import ctypes
import os
import sys

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19


def _main(devices: list[str], command: list[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def check(status: int, step: str) -> None:
        if status != 0:
            raise OSError(f"{step}: {os.strerror(ctypes.get_errno())}")

    if libc.unshare(_NEW_MOUNTS) != 0:
        uid, gid = os.geteuid(), os.getegid()
        check(libc.unshare(_NEW_USER | _NEW_MOUNTS), "unshare")
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    check(libc.mount(None, b"/", None, _RECURSIVE | _SLAVE, None), "mount")
    for device in map(os.fsencode, devices):
        kept = os.statvfs(device).f_flag & (os.ST_NOSUID | os.ST_NOEXEC)
        check(libc.mount(device, device, None, _BIND, None), "mount")
        check(libc.mount(None, device, None, _REMOUNT | _BIND | _READ_ONLY | kept, None), "mount")
    os.execve(command[0], command, {})


if __name__ == "__main__":
    try:
        _main(sys.argv[1].split(), sys.argv[2:])
    except OSError as error:
        sys.exit(f"no namespace for read-only devices: {error}")

"""The system calls that a sandbox may not make: one table, for bubblewrap and for Docker.

Guarantees: a row holds on every ABI that the machine runs, and any other ABI is killed.
`socketpair` and Unix sockets are left alone.
"""

import errno
import hashlib
import os
import socket
import termios
from pathlib import Path

from fumehood.frozen import frozen

from .errors import SandboxError
from .scratch import write_atomically

_LOW_32 = 0xFFFFFFFF  # The kernel ignores the upper half of an int, so a filter must too.
_TIOCLINUX = 0x541C
# CLONE_NEWNS, NEWCGROUP, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET.
_NAMESPACE_FLAGS = (1 << 17, *(1 << bit for bit in range(25, 31)))
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
_OTHER_ABIS = {"x86_64": ("X86", "X32"), "aarch64": ("ARM",)}


@frozen
class Refusal:
    """System calls that fail with an error, and the reason for blocking them."""

    why: str
    syscalls: str
    error: int = errno.EPERM
    when: tuple[tuple[int, str, int, int], ...] = ()
    """Any of these (argument, comparison, value or mask, masked value); always, if empty."""


REFUSALS = (
    Refusal(
        "Mounts could uncover what is hidden.",
        "mount umount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig fsmount "
        "fspick mount_setattr",
    ),
    Refusal("A new user namespace hands back every capability.", "unshare setns"),
    Refusal(
        "So does cloning into one.",
        "clone",
        when=tuple((0, "MASKED_EQ", flag, flag) for flag in _NAMESPACE_FLAGS),
    ),
    Refusal(
        "Its flags are out of a filter's sight; libc falls back on clone.", "clone3", errno.ENOSYS
    ),
    Refusal(
        "No tracing of other processes.",
        "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp",
    ),
    Refusal(
        "The first process ends the call when fumehood dies, and must not be starved.",
        "prlimit64",
        when=((0, "MASKED_EQ", _LOW_32, 1),),
    ),
    Refusal(
        "Large parts of the kernel that ordinary work does not need.",
        "bpf perf_event_open userfaultfd fanotify_init",
    ),
    Refusal("Kernel keyrings are shared with the host.", "add_key request_key keyctl"),
    Refusal(
        "io_uring makes calls that no filter sees; programs fall back without it.",
        "io_uring_setup io_uring_enter io_uring_register",
        errno.ENOSYS,
    ),
    Refusal(
        "The machine itself is not the call's to change or inspect.",
        "init_module finit_module delete_module kexec_load kexec_file_load reboot swapon swapoff "
        "acct quotactl syslog iopl ioperm open_by_handle_at",
    ),
    Refusal(
        "No typing into a terminal.",
        "ioctl",
        when=tuple((1, "MASKED_EQ", _LOW_32, request) for request in (termios.TIOCSTI, _TIOCLINUX)),
    ),
    Refusal(
        "Some families, such as vsock, reach past a network namespace.",
        "socket",
        errno.EAFNOSUPPORT,
        when=(
            (0, "GT", int(max(_FAMILIES)), 0),
            *((0, "EQ", n, 0) for n in range(max(_FAMILIES)) if n not in _FAMILIES),
        ),
    ),
)


def docker_profile() -> dict[str, object]:
    machine = os.uname().machine
    rows = [
        {
            "names": refusal.syscalls.split(),
            "action": "SCMP_ACT_ERRNO",
            "errnoRet": refusal.error,
            "args": [
                {"index": n, "op": f"SCMP_CMP_{op}", "value": a, "valueTwo": b}
                for n, op, a, b in test
            ],
        }
        for refusal in REFUSALS
        for test in [[when] for when in refusal.when] or [[]]
    ]
    abis = [f"SCMP_ARCH_{abi}" for abi in _OTHER_ABIS.get(machine, ())]
    return {"defaultAction": "SCMP_ACT_ALLOW", "architectures": abis, "syscalls": rows}


def compiled_filter(cache: Path) -> bytes:
    machine = os.uname().machine
    key = hashlib.sha256(repr((REFUSALS, _OTHER_ABIS, machine)).encode()).hexdigest()[:16]
    path = cache / f"seccomp-{key}.bpf"
    if not path.exists() or not path.stat().st_size:
        write_atomically(path, _compile(machine))
    return path.read_bytes()


def _compile(machine: str) -> bytes:
    try:
        import pyseccomp
    except (RuntimeError, OSError) as error:
        fix = "install libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Arch)"
        raise SandboxError(f"libseccomp cannot be loaded: {error}", fix) from None

    program = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    program.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    # As a tree: on loading, the kernel runs the filter once for every system call there is.
    program.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)
    for abi in _OTHER_ABIS.get(machine, ()):
        program.add_arch(getattr(pyseccomp.Arch, abi))
    for refusal in REFUSALS:
        tests = [[pyseccomp.Arg(n, getattr(pyseccomp, op), a, b)] for n, op, a, b in refusal.when]
        for name in refusal.syscalls.split():
            if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) == -1:
                raise SandboxError(f"libseccomp does not know {name}", "install 2.5.2 or newer")
            for test in tests or [[]]:
                program.add_rule(pyseccomp.ERRNO(refusal.error), name, *test)
    with open(os.memfd_create("seccomp"), "w+b") as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()

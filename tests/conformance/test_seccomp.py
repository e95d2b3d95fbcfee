import platform
import subprocess

import pytest

from support import whole_machine

# Each probe is harmless, and prints the error that the kernel gave, or OK.
PROBES = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <linux/netlink.h>
#include <pty.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>
#define TRY(name, call) printf("%s %s\n", name, (call) < 0 ? strerrorname_np(errno) : "OK")

int main(void) {
    int pair[2];
    char byte = 0;
    struct iovec self = {&byte, 1};
    TRY("unshare", syscall(SYS_unshare, 0));
    TRY("setns", syscall(SYS_setns, -1, 0));
    TRY("clone-newuser", syscall(SYS_clone, CLONE_NEWUSER | CLONE_FS, 0, 0, 0, 0));
    TRY("clone3", syscall(SYS_clone3, 0, 0));
    TRY("mount", syscall(SYS_mount, 0, 0, 0, 0, 0));
    TRY("open_tree", syscall(SYS_open_tree, -1, 0, 0));
    TRY("ptrace", syscall(SYS_ptrace, 2, getpid(), 0, 0));
    TRY("process_vm_readv", process_vm_readv(getpid(), &self, 1, &self, 1, 0));
    TRY("prlimit-of-init", syscall(SYS_prlimit64, 1 | 1UL << 32, 9999, 0, 0));
    TRY("keyctl", syscall(SYS_keyctl, 9999, 0, 0, 0, 0));
    TRY("tiocsti", ioctl(-1, TIOCSTI, &byte));
    TRY("tiocsti-high-bits", syscall(SYS_ioctl, -1, TIOCSTI | 1UL << 32, &byte));
    TRY("vsock", socket(AF_VSOCK, 0x7fff0000, 0));
    TRY("socketpair", socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    TRY("netlink", socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE));
    TRY("openpty", openpty(pair, pair + 1, 0, 0, 0));
}
"""
I386 = r"""
#include <stdio.h>
int main(void) {
    int result;
    __asm__ volatile("int $0x80" : "=a"(result) : "a"(310), "b"(0)); /* unshare(0) */
    printf("%d", result);
}
"""


def build(backend, source):
    subprocess.run(
        ["cc", "-x", "c", "-", "-o", "probe", "-static", "-lutil"],
        input=source.encode(),
        check=True,
    )
    with_own_init = ["bwrap", *whole_machine(), "--unshare-pid", "./probe"]
    return subprocess.run(with_own_init, capture_output=True, text=True), backend.call(["./probe"])


def test_what_is_refused_and_what_is_left_alone(backend):
    control, confined = build(backend, PROBES)
    outside, inside = (
        dict(map(str.split, text.splitlines()))
        for text in (control.stdout, confined.stdout.decode())
    )
    left_alone = {"socketpair": "OK", "netlink": "OK", "openpty": "OK"}
    assert (
        inside
        == dict.fromkeys(inside, "EPERM")
        | {"clone3": "ENOSYS", "vsock": "EAFNOSUPPORT"}
        | left_alone
    )
    assert {name for name in outside if inside[name] == outside[name]} == set(left_alone)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the probe is for x86")
def test_the_filter_holds_on_the_32_bit_abi(backend):
    control, confined = build(backend, I386)
    if control.returncode:
        pytest.skip("this kernel runs no 32-bit calls")
    assert (control.stdout, confined.stdout) == ("0", b"-1")

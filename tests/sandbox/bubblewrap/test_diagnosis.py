import os
import shutil

import pytest

from fumehood.sandbox.bubblewrap.backend import diagnose
from support import whole_machine, write

UID_MAP = "bwrap: setting up uid map: Permission denied"
NO_NAMESPACE = "bwrap: Creating new namespace failed: Operation not permitted"


@pytest.mark.parametrize(
    ("complaint", "settings", "cause", "fix"),
    [
        (UID_MAP, {"kernel/apparmor_restrict_unprivileged_userns": "1"}, "AppArmor", "{ userns, }"),
        (
            "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted",
            {"kernel/apparmor_restrict_unprivileged_userns": "1\n"},
            "AppArmor",
            "profile bwrap /usr/bin/bwrap ",
        ),
        (
            NO_NAMESPACE,
            {"user/max_user_namespaces": "0"},
            "switched off",
            "user.max_user_namespaces=",
        ),
        (NO_NAMESPACE, {"kernel/osrelease": "4.4.0-19041-Microsoft"}, "WSL 1", "--set-version"),
        (NO_NAMESPACE, {}, "container", "seccomp=unconfined"),
        (
            "bwrap: Can't bind mount /oldroot/mnt/c/x on /newroot/mnt/c/x: Invalid argument",
            {"kernel/osrelease": "5.15.153.1-microsoft-standard-WSL2"},
            "WSL's own mounts",
            "appendWindowsPath",
        ),
    ],
)
def test_the_cause_and_the_narrowest_fix(tmp_path, complaint, settings, cause, fix):
    write(tmp_path / "proc/sys", settings)
    error = diagnose(complaint, "/usr/bin/bwrap", tmp_path)
    assert (cause in error.cause, complaint in error.cause, fix in error.fix) == (True, True, True)


@pytest.mark.parametrize(
    ("container", "cause", "fix"),
    [
        (["--tmpfs", "/proc/sys/fs"], "fresh /proc", "systempaths=unconfined"),
        (["--disable-userns"], "namespace", "--security-opt"),
    ],
)
def test_in_a_real_container_that_allows_no_sandbox_nothing_runs(hood, container, cause, fix):
    prefix = ["bwrap", "--unshare-user", *whole_machine(), *container]
    for command in (["doctor"], ["exec", "touch", hood.base / "ran"]):
        done = hood.cli(*command, prefix=prefix)
        said = done.stdout + done.stderr
        assert (done.returncode, cause in said, fix in said) == (125, True, True), said
    assert not (hood.base / "ran").exists()


def test_without_bubblewrap_nothing_runs(hood):
    write(hood.base / "bin", {})
    (hood.base / "bin/touch").symlink_to(shutil.which("touch"))
    for command in (["doctor"], ["exec", "touch", "ran"]):
        done = hood.cli(*command, env=os.environ | {"PATH": str(hood.base / "bin")})
        assert (done.returncode, "apt install bubblewrap" in done.stdout + done.stderr) == (
            125,
            True,
        )
    assert hood.snapshot() == {}


def test_doctor_passes_here_and_names_a_broken_policy(hood):
    statuses = {check["name"]: check["status"] for check in hood.json("doctor")}
    assert (statuses["sandbox"], statuses["checkpoints"], hood.records().log()) == ("ok", "ok", [])
    write(hood.state, {"policy.yaml": "version: 1\nrulez: []"})
    done = hood.cli("doctor")
    assert (done.returncode, "policy.yaml:2" in done.stdout) == (78, True)


def test_an_overlay_that_fails_to_mount_gives_way_to_the_mirror(hood, monkeypatch):
    # The real bubblewrap, given a lower layer that cannot be mounted whenever it gets one at all.
    wrapper = f"""#!/bin/sh
    grep -qaz -e --overlay /proc/self/fd/6 && set -- --overlay-src /proc --tmp-overlay /x "$@"
    exec {shutil.which("bwrap")} "$@"
    """
    write(hood.base, {"bin/bwrap": wrapper})
    (hood.base / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{hood.base}/bin:/usr/bin:/bin")
    hood.ok("cat > a", stdin=b"fed once")
    assert hood.read("a") == "fed once"
    assert [c["status"] for c in hood.json("doctor") if c["name"] == "stage"] == ["warning"]

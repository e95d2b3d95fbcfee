"""Turning bubblewrap's error message into its cause, and the narrowest fix."""

import os
from pathlib import Path

from ..errors import SandboxError

INSTALL_BUBBLEWRAP = (
    "install it: `sudo apt install bubblewrap`, `sudo dnf install bubblewrap` or "
    "`sudo pacman -S bubblewrap`"
)
_NAMESPACE_WORDS = ("namespace", "uid map", "uid_map", "RTM_NEWADDR", "RTM_NEWLINK", "/ slave")


def diagnose(stderr: str, program: str, root: Path = Path("/")) -> SandboxError:
    """`root` is where the machine's /proc is found."""

    def setting(name: str) -> str:
        try:
            return (root / "proc/sys" / name).read_text().strip()
        except OSError:
            return ""

    said = f"({stderr})"
    on_wsl = "microsoft" in setting("kernel/osrelease").lower()
    if any(word in stderr for word in _NAMESPACE_WORDS):
        if setting("kernel/apparmor_restrict_unprivileged_userns") == "1":
            profile = f"profile bwrap {os.path.realpath(program)} flags=(unconfined) {{ userns, }}"
            return SandboxError(
                f"AppArmor keeps bubblewrap from using a user namespace {said}",
                f"allow that for bubblewrap alone: echo 'abi <abi/4.0>, {profile}' | "
                "sudo tee /etc/apparmor.d/fumehood-bwrap && "
                "sudo apparmor_parser -r /etc/apparmor.d/fumehood-bwrap",
            )
        switches = {"user/max_user_namespaces": 15000, "kernel/unprivileged_userns_clone": 1}
        for name, value in switches.items():
            if setting(name) == "0":
                fix = f"sudo sysctl -w {name.replace('/', '.')}={value}"
                return SandboxError(f"user namespaces are switched off {said}", fix)
        if on_wsl and "WSL2" not in setting("kernel/osrelease"):
            fix = "in Windows, run `wsl --set-version <distribution> 2`"
            return SandboxError(f"WSL 1 has no user namespaces {said}", fix)
        return SandboxError(
            f"this machine or container does not let bubblewrap make its namespaces {said}",
            "start the container with `--security-opt seccomp=unconfined --security-opt "
            "apparmor=unconfined --security-opt systempaths=unconfined`, or run outside it",
        )
    if "mount proc" in stderr:
        return SandboxError(
            f"a fresh /proc cannot be mounted, because parts of this one are covered {said}",
            "start the container with `--security-opt systempaths=unconfined` (Docker) or "
            "`--security-opt unmask=/proc/*` (Podman)",
        )
    if on_wsl and "mount" in stderr:
        return SandboxError(
            f"bubblewrap cannot take over one of WSL's own mounts {said}",
            "keep the workspace in the Linux file system, and take the /mnt/... folders out of "
            "PATH for fumehood (`appendWindowsPath=false` under [interop] in /etc/wsl.conf)",
        )
    if "Unknown option" in stderr:
        return SandboxError(f"this bubblewrap is too old {said}", "install 0.4 or newer")
    return SandboxError(f"the sandbox did not start {said}", "run `fumehood doctor`")

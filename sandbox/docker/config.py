"""From a plan to a container's settings.

Guarantees: no capabilities and no way to gain any, a read-only root, no network, the shared
seccomp table and the caller's uid; nothing of the image's own runs, and none of its volumes can
be written.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from ..errors import SetupError
from ..furnishing import HOSTNAME
from ..overlay import Overlay
from ..plan import Kind, Plan, Step
from ..seccomp import docker_profile
from ..site import Site
from ..spec import HOME, RUNTIME, within
from .daemon import Image

PORTER = "/etc/fumehood-porter"
Mounts = dict[str, dict[str, Any]]
"""By their place in the container."""

_SHOWN = (Kind.STAGE, Kind.STAGED, Kind.LAYERED, Kind.BOUND)
_LEAST_MEMORY = 6 << 20  # Docker takes no less.
_LEAST_TASKS = 16  # The runtime's own threads need room to start in. The porter counts below that.


def placed_steps(plan: Plan) -> dict[str, Step]:
    """What a container has at each place.

    The host's system is not there, so nothing of it is hidden. A read-only root takes no links,
    so what one leads to is mounted a second time. What is mounted below a bind gets one of its
    own, or the files that it covers, which were never searched, would show.
    """
    shown = plan.places(*_SHOWN)
    steps = {
        step.place: step
        for step in plan.steps
        if step.kind is Kind.PIN or any(within(step.place, place) for place in shown)
    }
    for point in sorted(plan.mounted):
        above = max((place for place in steps if within(point, place)), key=len, default=point)
        is_bound = above != point and steps[above].kind is Kind.BOUND
        if (
            is_bound
            and plan.way.stage != "copy"
            and (os.path.isdir(point) or os.path.isfile(point))
        ):
            steps[point] = Step(Kind.BOUND, point)
    for link in (step for step in plan.steps if step.kind is Kind.LINK):
        target = os.fsdecode(link.content)
        below = {place: step for place, step in steps.items() if within(place, target)}
        if target in below and all(step.kind is not Kind.STAGE for step in below.values()):
            steps |= {link.place + place.removeprefix(target): s for place, s in below.items()}
    return steps


def is_text(path: str) -> bool:
    """Any other is changed on its way through JSON, and a mask would miss its file."""
    return os.fsencode(path).decode(errors="replace") == path


def volume(labels: Mapping[str, str], name: str = "", **options: object) -> dict[str, Any]:
    return {
        "Type": "volume",
        "Source": name,
        "VolumeOptions": {"NoCopy": True, "Labels": labels, **options},
    }


def host_mounts(site: Site, files: Mapping[str, str], labels: Mapping[str, str]) -> Mounts:
    """For a daemon that shares our files. `files` are the host's to show, by their places."""

    def bind(source: str, *, writable: bool = False) -> dict[str, Any]:
        # What is mounted below a read-only bind would stay writable.
        options = {"NonRecursive": True}
        return {"Type": "bind", "Source": source, "ReadOnly": not writable, "BindOptions": options}

    def overlay(lower: str, stage: Overlay | None) -> dict[str, Any]:
        # With no upper layer it is read-only.
        # Through links of ours, since a mount's options cannot take every name.
        layers = {"lowerdir": lower} | (
            {"upperdir": stage.folder, "workdir": stage.work} if stage else {}
        )
        links = {name: f"{site.scratch}/layer-{len(mounts)}-{name}" for name in layers}
        for name, path in layers.items():
            os.symlink(path, links[name])
        if any(mark in str(site.scratch) for mark in ",:\\"):
            raise SetupError(f"Docker cannot mount an overlay from {site.scratch.parent}")
        links["lowerdir"] += "" if stage else f":{site.empty}"
        options = ",".join(f"{name}={path}" for name, path in links.items())
        options += ",userxattr,nodev,nosuid,index=off" + (",noatime" if stage else "")
        driver = {"type": "overlay", "device": "overlay", "o": options}
        return volume(labels, DriverConfig={"Name": "local", "Options": driver})

    plan = site.plan
    mounts = {place: bind(source) for place, source in files.items()}
    mounts |= {
        HOME: bind(str(plan.home), writable=True),
        "/tmp": bind(str(plan.tmp), writable=True),
    }
    for place, step in placed_steps(plan).items():
        is_stand_in = step.kind in (Kind.MASK, Kind.HIDDEN) and not step.content
        if (
            is_stand_in
            and plan.way.stage == "mirror"
            and within(place, plan.root)
            and not is_text(place)
        ):
            continue  # The mirror has it empty.
        if step.kind is Kind.STAGE and isinstance(stage := site.stage_at(place), Overlay):
            mounts[place] = overlay(place, stage)
        elif step.kind is Kind.LAYERED:
            mounts[place] = overlay(step.place, None)
        elif step.kind in (*_SHOWN, Kind.MASK):
            mounts[place] = bind(site.source_of(step), writable=step.kind is Kind.STAGE)
        if not is_text(place + mounts.get(place, {}).get("Source", "")):
            raise SetupError(f"Docker takes no name that is not UTF-8, such as {place}")
    return mounts


def container_config(
    plan: Plan,
    image: Image,
    mounts: Mounts,
    labels: Mapping[str, str],
    runtime: str | None,
    *,
    holds_processes: bool,
) -> dict[str, Any]:
    uid, gid, limits = os.geteuid(), os.getegid(), plan.limits
    # Larger than the limit, so that a call is seen to pass it, and is not merely out of space.
    room = limits.disk + (1 << 20)
    writable = f"exec,uid={uid},gid={gid},mode=755,size={room}"
    in_memory = dict.fromkeys(map(os.path.normpath, image.volumes), "ro")
    in_memory |= {"/var/tmp": writable, RUNTIME: writable}
    in_memory = {place: options for place, options in in_memory.items() if place not in mounts}
    for place, step in placed_steps(plan).items():
        if step.kind is Kind.HIDDEN and is_text(place):  # Any other is empty in a mirror anyway.
            in_memory[place] = "ro,mode=755"
        elif step.kind is Kind.PIN and place not in mounts:
            in_memory[place] = writable
    memory = max(limits.memory, _LEAST_MEMORY) if limits.memory else 0
    tasks = max(limits.processes + 1, _LEAST_TASKS) if limits.processes and holds_processes else 0
    host = {
        "NetworkMode": "none",
        "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},  # For the doors.
        "ReadonlyRootfs": True,
        "CapDrop": ["ALL"],
        "SecurityOpt": ["no-new-privileges", f"seccomp={json.dumps(docker_profile())}"],
        "GroupAdd": [str(group) for group in os.getgroups()],
        "IpcMode": "private",
        "CgroupnsMode": "private",
        "Init": False,
        "LogConfig": {"Type": "none"},
        "Mounts": [{"Target": place} | m for place, m in mounts.items() if place not in in_memory],
        "Tmpfs": in_memory,
        "ShmSize": room,
        "Memory": memory,
        "MemorySwap": memory,
        "PidsLimit": tasks or None,
        "Runtime": runtime or "",
    }
    return {
        "Image": image.id,
        "Entrypoint": [PORTER],
        "Healthcheck": {"Test": ["NONE"]},
        "WorkingDir": "/",
        "User": f"{uid}:{gid}",
        "Hostname": HOSTNAME,
        "Labels": labels,
        "NetworkDisabled": True,  # It still has loopback, and starts far sooner.
        # The porter sees its input end when our connection does, however that comes about.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin"), True),
        "HostConfig": host,
    }

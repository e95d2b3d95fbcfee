"""Turning a plan into a container's configuration.

Guarantees: no capabilities and no way to gain any, a read-only root, no network, the shared
seccomp table and the caller's uid; nothing of the image's own runs, and none of its volumes can
be written.
"""

import json
import os
from collections.abc import Collection, Mapping
from typing import Any

from ..base_system import HOSTNAME
from ..errors import SetupError
from ..plan import MountKind, MountPlan, MountStep
from ..seccomp import docker_profile
from ..spec import HOME, RUNTIME, Stop, within
from ..stage.area import StagingArea
from ..stage.overlay import Overlay
from .daemon import Image

INIT = "/etc/fumehood-init"
Mounts = dict[str, dict[str, Any]]
"""By their place in the container."""

_WRITABLE = (MountKind.STAGE, MountKind.OWN)
_SHOWN = (*_WRITABLE, MountKind.STAGED, MountKind.LAYERED, MountKind.BOUND, MountKind.OWN_READ_ONLY)
_LEAST_MEMORY = 6 << 20  # Docker takes no less.
_LEAST_TASKS = (
    16  # The runtime's own threads need room to start in. The init process counts below that.
)


def placed_steps(plan: MountPlan) -> dict[str, MountStep]:
    """What a container has at each place.

    The host's system is not there, so nothing of it is hidden. A read-only root takes no links,
    so what one leads to is mounted a second time. What is mounted below a bind gets one of its
    own, or the files that it covers, which were never searched, would show.
    """
    shown = plan.places(*_SHOWN, MountKind.CACHE)
    steps = {
        step.place: step
        for step in plan.steps
        if step.kind is MountKind.PIN or any(within(step.place, place) for place in shown)
    }
    for point in sorted(plan.mounted):
        above = max((place for place in steps if within(point, place)), key=len, default=point)
        is_bound = above != point and steps[above].kind is MountKind.BOUND
        is_plain = is_bound and (os.path.isdir(point) or os.path.isfile(point))
        if is_plain and plan.strategy.stage != "copy":
            steps[point] = MountStep(MountKind.BOUND, point)
    for link in (step for step in plan.steps if step.kind is MountKind.LINK):
        target = os.fsdecode(link.content)
        below = {place: step for place, step in steps.items() if within(place, target)}
        if target in below and all(
            s.kind not in (MountKind.STAGE, MountKind.CACHE) for s in below.values()
        ):
            steps |= {link.place + place.removeprefix(target): s for place, s in below.items()}
    return steps


def is_text(path: str) -> bool:
    """Whether a path is UTF-8. JSON would alter any other, and a mask would miss its file."""
    return os.fsencode(path).decode(errors="replace") == path


def volume(labels: Mapping[str, str], name: str = "", **options: object) -> dict[str, Any]:
    options = {"NoCopy": True, "Labels": labels, **options}
    return {"Type": "volume", "Source": name, "VolumeOptions": options}


def host_mounts(area: StagingArea, files: Mapping[str, str], labels: Mapping[str, str]) -> Mounts:
    """For a daemon that shares our files. `files` are the host's to show, by their places."""

    def bind(source: str, *, writable: bool = False) -> dict[str, Any]:
        # What is mounted below a read-only bind would stay writable.
        options = {"NonRecursive": True}
        return {"Type": "bind", "Source": source, "ReadOnly": not writable, "BindOptions": options}

    def overlay(lower: str, stage: Overlay | None) -> dict[str, Any]:
        # With no upper layer it is read-only.
        # Through links of ours, since a mount's options cannot take every name.
        layers = {"lowerdir": lower}
        if stage:
            layers |= {"upperdir": stage.folder, "workdir": stage.work}
        links = {name: f"{area.scratch}/layer-{len(mounts)}-{name}" for name in layers}
        for name, path in layers.items():
            os.symlink(path, links[name])
        links["lowerdir"] += "" if stage else f":{area.empty}"
        return overlay_volume(links)

    def overlay_volume(layers: Mapping[str, str]) -> dict[str, Any]:
        if any(mark in str(area.scratch) for mark in ",:\\"):
            raise SetupError(f"Docker cannot mount an overlay from {area.scratch.parent}")
        options = ",".join(f"{name}={path}" for name, path in layers.items())
        options += ",userxattr,nodev,nosuid,index=off" + (
            ",noatime" if "upperdir" in layers else ""
        )
        driver = {"type": "overlay", "device": "overlay", "o": options}
        return volume(labels, DriverConfig={"Name": "local", "Options": driver})

    plan = area.plan
    mounts = {place: bind(source) for place, source in files.items()}
    mounts[HOME] = bind(str(plan.home), writable=True)
    mounts["/tmp"] = bind(str(plan.tmp), writable=True)
    steps = placed_steps(plan)
    for link in (s for s in plan.steps if s.kind is MountKind.LINK and s.place not in steps):
        # The home folder's other name becomes a folder of links to what is mounted there.
        target, folder = os.fsdecode(link.content), f"{area.scratch}/links-{len(mounts)}"
        below = (place[len(target) :] for place in steps if place.startswith(target + "/"))
        if target not in steps and (names := {path.split("/")[1] for path in below}):
            os.mkdir(folder)
            for name in names:
                os.symlink(f"{target}/{name}", f"{folder}/{name}")
            mounts[link.place] = bind(folder)
    for place, step in steps.items():
        is_stand_in = step.kind in (MountKind.MASK, MountKind.HIDDEN) and not step.content
        is_mirrored = plan.strategy.stage == "mirror" and within(place, plan.root)
        if is_stand_in and is_mirrored and not is_text(place):
            continue  # The mirror has it empty.
        if step.kind is MountKind.STAGE and isinstance(stage := area.stage_at(place), Overlay):
            mounts[place] = overlay(place, stage)
        elif step.kind is MountKind.LAYERED:
            mounts[place] = overlay(step.place, None)
        elif step.kind is MountKind.CACHE:
            cache = area.caches[step.place]
            lower = ":".join(cache.lowers)
            mounts[place] = overlay_volume(
                {"lowerdir": lower, "upperdir": cache.upper, "workdir": cache.work}
            )
        elif step.kind in (*_SHOWN, MountKind.MASK):
            mounts[place] = bind(area.source_of(step), writable=step.kind in _WRITABLE)
        if not is_text(place + mounts.get(place, {}).get("Source", "")):
            raise SetupError(f"Docker takes no name that is not UTF-8, such as {place}")
    return mounts


def container_config(
    plan: MountPlan,
    image: Image,
    mounts: Mounts,
    labels: Mapping[str, str],
    runtime: str | None,
    held: Collection[Stop],
) -> dict[str, Any]:
    """`held` are the limits for which the daemon has a cgroup. The init process samples others."""
    uid, gid, limits = os.geteuid(), os.getegid(), plan.limits
    # Larger than the limit, so that a call is seen to pass it, and is not merely out of space.
    room = limits.disk + (1 << 20)
    writable = f"exec,uid={uid},gid={gid},mode=755,size={room}"
    in_memory = dict.fromkeys(map(os.path.normpath, image.volumes), "ro")
    in_memory |= {"/var/tmp": writable, RUNTIME: writable}
    in_memory = {place: options for place, options in in_memory.items() if place not in mounts}
    for place, step in placed_steps(plan).items():
        if step.kind is MountKind.HIDDEN and is_text(
            place
        ):  # Any other is empty in a mirror anyway.
            in_memory[place] = "ro,mode=755"
        elif step.kind is MountKind.PIN and place not in mounts:
            in_memory[place] = writable
    memory = max(limits.memory, _LEAST_MEMORY) if limits.memory and Stop.MEMORY in held else 0
    tasks = (
        max(limits.processes + 1, _LEAST_TASKS)
        if limits.processes and Stop.PROCESSES in held
        else 0
    )
    host = {
        "NetworkMode": "none",
        "Sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},  # For the listeners.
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
        "MemorySwap": -1 if memory and Stop.MEMORY in limits.by_default else memory,
        "PidsLimit": tasks or None,
        "Runtime": runtime or "",
    }
    return {
        "Image": image.id,
        "Entrypoint": [INIT],
        "Env": [f"FUMEHOOD_SAMPLED_MEMORY={0 if memory else limits.memory or 0}"],
        "Healthcheck": {"Test": ["NONE"]},
        "WorkingDir": "/",
        "User": f"{uid}:{gid}",
        "Hostname": HOSTNAME,
        "Labels": labels,
        "NetworkDisabled": True,  # It still has loopback, and starts far sooner.
        # The init process sees its input end when our connection does, however that comes about.
        **dict.fromkeys(("OpenStdin", "StdinOnce", "AttachStdin"), True),
        "HostConfig": host,
    }

"""The Docker daemon: connecting, pulling images, and tracking what we create there.

Guarantees: each container and volume bears the label of a claim, which is on disk before it is
made. So whatever a killed fumehood leaves can be found, and nothing else is ever removed.
"""

import contextlib
import json
import os
import re
import socket
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, NotFound
from docker.utils import decode_json_header

from fumehood.frozen import frozen

from ..backend import OnPull
from ..errors import SandboxError
from ..scratch import new_locked_folder, remove
from .endpoint import client_options, resolved

CLAIM = "fumehood.claim"

_SECONDS, _SWEEP_SECONDS = 600, 5
_OLDEST_API = (1, 41)  # Docker 20.10.
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_START = "start Docker, or point DOCKER_HOST at a daemon; you may need to be in the group `docker`"


@contextlib.contextmanager
def docker_errors(
    doing: str, fix: str = "", error: type[SandboxError] = SandboxError
) -> Iterator[None]:
    try:
        yield
    except APIError as failure:
        raise error(f"Docker could not {doing}: {failure.explanation}", fix) from None
    except (DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as failure:
        cause: BaseException = failure
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        said = getattr(cause, "strerror", None) or cause
        raise SandboxError(f"Docker cannot be reached to {doing}: {said}", _START) from None


@frozen
class Image:
    """An image's id, and the environment and volumes that it declares."""

    id: str
    environment: Mapping[str, str]
    volumes: tuple[str, ...]


class Daemon:
    """A client of one Docker daemon."""

    def __init__(self, settings: Mapping[str, str], seconds: float = _SECONDS) -> None:
        self._settings = resolved(settings)
        with docker_errors("run a call"):
            place = client_options(self._settings)
            self.url: str = place["base_url"]
            if self.url.startswith("ssh:"):
                fix = "forward its socket, with `ssh -L`, and point DOCKER_HOST at that"
                raise SandboxError("Docker cannot be used over ssh://", fix)
            version = ".".join(map(str, _OLDEST_API))
            self.api: Any = docker.APIClient(version=version, timeout=min(seconds, 20), **place)
            self.api.trust_env = False  # No proxy, and no password from ~/.netrc.
            newest = self.api.version(api_version=False)["ApiVersion"]
            if tuple(map(int, newest.split("."))) < _OLDEST_API:
                raise SandboxError("this Docker is too old", "install 20.10 or newer")
            self.api.close()
            self.api = docker.APIClient(version=newest, timeout=seconds, **place)
            self.api.trust_env = False
            self.info: dict[str, Any] = self.api.info()

    def close(self) -> None:
        self.api.close()

    def shares_files(self) -> bool:
        """Whether a path and a uid mean to the daemon what they mean to us.

        Not so for a remote or rootless daemon, Docker Desktop, or from inside a container.
        """
        remaps = any(o.startswith(("name=userns", "name=rootless")) for o in self.security)
        if remaps or "unix:" not in self.url or self.info["Name"] != socket.gethostname():
            return False
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect("/" + self.url.partition(":")[2].lstrip("/"))
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", peer)
        return bool(pid != 0 and uid == 0)

    def has_own_kernel(self, runtime: str | None) -> bool:
        """Whether the runtime has its own kernel, as gVisor has. Assumed of any unusual one."""
        return (runtime or self.info["DefaultRuntime"]) not in ("runc", "crun")

    @property
    def security(self) -> list[str]:
        return list(self.info.get("SecurityOptions") or ())

    def image(self, name: str, progress: OnPull | None) -> Image:
        with docker_errors(
            f"get the image {name}", "check its name, or choose another with --image"
        ):
            try:
                found = self.api.inspect_image(name)
            except NotFound:
                self._pull(name, progress)
                found = self.api.inspect_image(name)
        machine = os.uname().machine
        if (found["Os"], found["Architecture"]) != ("linux", _ARCHITECTURES.get(machine, machine)):
            cause = f"the image {name} is for {found['Os']} on {found['Architecture']}"
            raise SandboxError(cause, f"use an image and a daemon for Linux on {machine}")
        config = found.get("Config") or {}
        variables = dict(row.partition("=")[::2] for row in config.get("Env") or ())
        return Image(found["Id"], variables, tuple(config.get("Volumes") or ()))

    def _pull(self, name: str, progress: OnPull | None) -> None:
        layers: dict[str, tuple[int, int]] = {}
        if progress:
            progress(name, 0, 1)
        for event in self.api.pull(name, stream=True, decode=True):
            if "error" in event:
                raise APIError(event["error"], explanation=event["error"])
            detail, layer = event.get("progressDetail") or {}, event.get("id", "")
            if event.get("status") == "Downloading":
                layers[layer] = detail.get("current", 0), detail.get("total", 0)
            elif layer in layers:
                layers[layer] = layers[layer][1], layers[layer][1]
            if progress:
                done, total = (sum(pair[side] for pair in layers.values()) for side in (0, 1))
                progress(name, done, max(total, done + 1))
        if progress:
            total = sum(size for _, size in layers.values())
            progress(name, total, total)

    def _head(self, container: str, path: str) -> Any:
        url = f"{self.api.base_url}/v{self.api.api_version}/containers/{container}/archive"
        return self.api.head(url, params={"path": path}, timeout=60)

    def kind_of(self, container: str, path: str) -> str:
        """`folder`, `link`, or `other`, which may be nothing at all."""
        if (response := self._head(container, path)).status_code == HTTPStatus.NOT_FOUND:
            return "other"
        if not response.ok:
            raise APIError(response.reason, response, f"{path}: {response.reason}")
        status = decode_json_header(response.headers["X-Docker-Container-Path-Stat"])
        return "link" if status["linkTarget"] else "folder" if status["mode"] >> 31 else "other"

    def remove_container(self, container: str) -> None:
        with contextlib.suppress(NotFound):
            if os.geteuid() != 0:
                self._empty_work_folders(self.api.inspect_container(container))
            self.api.remove_container(container, v=True, force=True)

    def _empty_work_folders(self, container: Mapping[str, Any]) -> None:
        """An overlay can leave a whiteout of root's there, which only a new mount clears away."""
        names = {mount["Destination"]: mount.get("Name") for mount in container["Mounts"]}
        works = {
            names[mount["Target"]]: f"{found[1]}/work"
            for mount in container["HostConfig"].get("Mounts") or ()
            if (driver := mount.get("VolumeOptions", {}).get("DriverConfig"))
            and (found := re.search(",workdir=([^,]+)", driver["Options"]["o"]))
        }
        if works:
            self.end(container["Id"])
        for name, work in works.items():
            try:
                os.rmdir(work)
            except FileNotFoundError:
                continue
            except OSError:
                # Docker mounts a container's volumes to look at any path. In the call's own
                # container it would also make mount points, as root, in the private /tmp.
                mount = {"Type": "volume", "Source": name, "Target": "/fumehood-stage"}
                mount_only = [mount | {"VolumeOptions": {"NoCopy": True}}]
                image, labels = container["Image"], container["Config"]["Labels"]
                with self.unstarted(image, labels, mount_only) as made:
                    self._head(made, "/proc")

    def end(self, container: str) -> None:
        with contextlib.suppress(APIError):  # It has ended by itself.
            self.api.kill(container)
        self.api.wait(container)

    @contextlib.contextmanager
    def unstarted(
        self, image: str, labels: Mapping[str, str], mounts: Sequence[Mapping[str, Any]] = ()
    ) -> Iterator[str]:
        """A container that never runs, through which to reach an image's or a volume's files."""
        config = {"Image": image, "Entrypoint": ["/none"], "WorkingDir": "/", "Labels": labels}
        host = {"NetworkMode": "none", "Mounts": mounts}
        container = self.api.create_container_from_config(config | {"HostConfig": host})["Id"]
        try:
            yield container
        finally:
            self.api.remove_container(container, v=True, force=True)

    def volumes(self, label: str) -> set[str]:
        return {volume["Name"] for volume in self.api.volumes({"label": label})["Volumes"] or ()}

    def remove_volumes(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(NotFound):
                self.api.remove_volume(name)

    def clear(self, claim: str) -> None:
        with docker_errors("clear away a call"):
            for found in self.api.containers(all=True, filters={"label": f"{CLAIM}={claim}"}):
                self.remove_container(found["Id"])
            self.remove_volumes(self.volumes(f"{CLAIM}={claim}"))

    def claim(self, state: Path) -> "Claim":
        return Claim(self, state / "containers", self._settings)


class Claim:
    """A locked folder that names a daemon. Our containers and volumes carry its name as a label."""

    def __init__(self, daemon: Daemon, parent: Path, settings: Mapping[str, str]) -> None:
        parent.mkdir(exist_ok=True)
        self._daemon = daemon
        self._folder, self._lock = new_locked_folder(parent)
        (self._folder / "daemon-1.json").write_text(json.dumps(settings))
        self.name = self._folder.name

    def close(self) -> None:
        try:
            with contextlib.suppress(SandboxError):  # Then the claim stays, for a later sweep.
                self._daemon.clear(self.name)
                remove(self._folder)
        finally:
            os.close(self._lock)


def sweep_claim(folder: Path) -> None:
    try:
        settings = json.loads((folder / "daemon-1.json").read_bytes())
    except (FileNotFoundError, ValueError):  # It was killed before it could make anything.
        return
    with contextlib.closing(Daemon(settings, _SWEEP_SECONDS)) as daemon:
        daemon.clear(folder.name)

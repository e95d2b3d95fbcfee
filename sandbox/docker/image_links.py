"""Refusing an image whose symlinks would redirect a mount.

Each mount's place is looked up through the image. With links of its own on the way, an image
could have a mask land beside its file, or put another program in the init process's place.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import SandboxError
from ..scratch import write_atomically
from .daemon import Daemon, Image, docker_errors


def refuse_links(
    daemon: Daemon, image: Image, places: Iterable[str], labels: Mapping[str, str], cache: Path
) -> None:
    """An image's id is a digest of its content, so what is learnt of it holds for good."""
    file, probe = cache / f"image-1-{image.id.rpartition(':')[2]}.json", ""
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads(file.read_bytes())
    with docker_errors("look into the image"), contextlib.ExitStack() as stack:
        for place in (tops := set(places)):
            ancestry = [str(path) for path in (*reversed(Path(place).parents), Path(place))][1:]
            for path in (
                ancestry if tops.isdisjoint(ancestry[:-1]) else ()
            ):  # Not below a mount of ours.
                if path not in known:
                    probe = probe or stack.enter_context(daemon.unstarted(image.id, labels))
                    known[path] = daemon.kind_of(probe, path)
                if known[path] == "link":
                    cause = f"the image has a link at {path}, on the way to {place}"
                    raise SandboxError(cause, "use an image that has a plain folder there")
                if known[path] != "folder":
                    break
    if probe:
        write_atomically(file, json.dumps(known).encode())

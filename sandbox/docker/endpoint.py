"""Finding the daemon as the `docker` command does.

Guarantees: the local daemon is used only if no setting names another. The SDK's own lookup falls
back on it after any mistake, and may read contexts from the working directory.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from docker.tls import TLSConfig
from docker.utils import kwargs_from_env

from ..errors import SandboxError

_NAMES = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_CERT_PATH", "DOCKER_TLS_VERIFY")
_DEFAULT = "default"


def resolved(environment: Mapping[str, str]) -> dict[str, str]:
    """The settings, in a form that names the same daemon after the current context has changed."""
    settings = {name: environment.get(name, "") for name in _NAMES}
    folder = Path(settings["DOCKER_CONFIG"] or os.path.expanduser("~/.docker")).absolute()
    config, context = folder / "config.json", settings["DOCKER_CONTEXT"]
    current = _current_context(config)
    if not context and not settings["DOCKER_HOST"]:
        if settings["DOCKER_CONFIG"] and not folder.is_dir():
            raise SandboxError(f"DOCKER_CONFIG names {folder}, which is no folder", "correct it")
        context = current
    if context not in ("", _DEFAULT) and not _context_file(folder, "meta", context).is_dir():
        origin = "DOCKER_CONTEXT" if settings["DOCKER_CONTEXT"] else f"currentContext in {config}"
        cause = f"Docker has no context {context!r}, which {origin} names"
        raise SandboxError(cause, "correct it; `docker context ls` lists the contexts")
    context = "" if settings["DOCKER_HOST"] else context or _DEFAULT
    return settings | {"DOCKER_CONTEXT": context, "DOCKER_CONFIG": str(folder)}


def client_options(settings: Mapping[str, str]) -> dict[str, Any]:
    """The SDK's `base_url` and `tls`, for settings that are `resolved`."""
    if settings["DOCKER_HOST"]:
        return dict(kwargs_from_env(settings))
    folder, context = Path(settings["DOCKER_CONFIG"]), settings["DOCKER_CONTEXT"]
    if context == _DEFAULT:
        return {"base_url": "unix:///var/run/docker.sock"}
    file = _context_file(folder, "meta", context) / "meta.json"
    match _read_object(file):
        case {"Endpoints": {"docker": {"Host": str(host), **options}}} if host.strip():
            certificates = _context_file(folder, "tls", context) / "docker"
            tls = _tls(certificates, verify=not options.get("SkipTLSVerify"))
            return {"base_url": host, "tls": tls}
    cause = f"the Docker context {context!r} names no daemon in {file}"
    raise SandboxError(cause, "give it a host, with `docker context update`")


def _context_file(folder: Path, kind: str, context: str) -> Path:
    return folder / "contexts" / kind / hashlib.sha256(os.fsencode(context)).hexdigest()


def _current_context(config: Path) -> str:
    """Docker takes the keys of its JSON in any case."""
    named = {key.lower(): value for key, value in _read_object(config).items()}
    if isinstance(context := named.get("currentcontext"), str | None):
        return context or ""
    raise SandboxError(f"currentContext in {config} is not a name", "correct it")


def _read_object(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes().strip() or b"{}") if os.path.lexists(file) else {}
    except (OSError, ValueError, RecursionError) as error:
        why = getattr(error, "strerror", None) or error
        raise SandboxError(f"Docker's {file} cannot be read: {why}", "mend or remove it") from None
    if not isinstance(found, dict):
        raise SandboxError(f"Docker's {file} is not a JSON object", "mend or remove it")
    return found


def _tls(folder: Path, *, verify: bool) -> object:
    ca, cert, key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
    if not ca.exists() and not cert.exists():
        return None
    client = (str(cert), str(key)) if cert.exists() else None
    return TLSConfig(client, str(ca) if ca.exists() else None, verify)

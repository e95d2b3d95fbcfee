"""The script that installs packages inside the build's sandbox. It reads its job from stdin.

It runs on the user's Python, and creates `/tmp/python` and `/tmp/node_modules`. It is not
trusted: the setup scripts that it starts can do all that it can.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any


def with_placeholders(text: str) -> str:
    return re.sub(r"\{(INDEX_LOGIN_\d+)\}", lambda name: os.environ.get(name[1], "denied"), text)


def run(*command: str) -> None:
    if not shutil.which(command[0]):
        sys.exit(f"error: {command[0]} is not installed")
    if status := subprocess.run(command, stdin=subprocess.DEVNULL, stderr=sys.stdout).returncode:
        sys.exit(status)


def has_pip() -> bool:
    """Whether pip has `--python`, so that the new environment needs no pip of its own."""
    try:
        return [int(n) for n in re.findall(r"\d+", metadata.version("pip"))[:2]] >= [22, 3]
    except metadata.PackageNotFoundError:
        return False


def build_python(job: dict[str, Any]) -> None:
    # Resolve symlinks, so that a later upgrade does not switch the environment's Python.
    base = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    python, use_outer_pip = "/tmp/python/bin/python", has_pip()
    run(base, "-I", "-m", "venv", *(["--without-pip"] if use_outer_pip else []), "/tmp/python")
    pip = (
        [sys.executable, "-m", "pip", "--python", python]
        if use_outer_pip
        else [python, "-m", "pip"]
    )
    os.environ.update(
        {name: with_placeholders(value) for name, value in job["pip"].items() if value}
    )
    os.environ["PIP_CONFIG_FILE"] = os.devnull
    options = "--no-input --no-cache-dir --disable-pip-version-check --progress-bar=off --retries=1"
    for hashed in (True, False):  # pip takes hashes for all of a file's lines, or for none.
        if lines := [line for line in job["python"] if ("--hash" in line) == hashed]:
            Path("requirements.txt").write_text("\n".join(lines))
            run(*pip, "install", *options.split(), "-r", "requirements.txt")
    for script in Path("/tmp/python/bin").iterdir():  # The environment is used at another path.
        if script.is_file() and not script.is_symlink() and script.stat().st_size < 1 << 20:
            first, _, rest = script.read_bytes().partition(b"\n")
            if first.startswith(b"#!/tmp/python/bin/python"):
                script.write_bytes(b"#!/usr/bin/env python3\n" + rest)


def build_node(job: dict[str, Any]) -> None:
    Path("package.json").write_text(json.dumps({"private": True, "dependencies": job["node"]}))
    Path(".npmrc").write_text(
        "".join(f"{k}={with_placeholders(v)}\n" for k, v in job["npm"].items())
    )
    if job["node_lock"]:
        shutil.copyfile(job["node_lock"], "package-lock.json")
    options = "--no-audit --no-fund --no-update-notifier --fetch-retries=1"
    run("npm", "install", *options.split())
    os.rename("node_modules", "/tmp/node_modules")


def main() -> None:
    job = json.load(sys.stdin)
    for name in ("PYTHONPATH", "VIRTUAL_ENV"):
        os.environ.pop(name, None)
    os.chdir(tempfile.mkdtemp(dir="/tmp"))
    os.environ["HOME"] = os.getcwd()
    if job["python"]:
        build_python(job)
    if job["node"]:
        build_node(job)


if __name__ == "__main__":
    main()

"""Installed outside the checkout, fumehood runs the main job."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import PROJECT

UV = Path(sys.executable).with_name("uv")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": ENVIRONMENT} | options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "way", ["wheel", pytest.param("git URL", marks=pytest.mark.long), "git URL, with no C compiler"]
)
def test_the_demo(docker, has_overlay, way, monkeypatch):
    hood = docker
    monkeypatch.delenv("FUMEHOOD_BACKEND")
    source, venv = hood.base / "source", hood.base / "venv"
    unwanted = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    shutil.copytree(PROJECT, source, symlinks=True, ignore=unwanted)
    if way == "wheel":
        run(UV, "build", "-q", "--python", sys.executable, source)  # By way of the sdist.
        (package,) = source.glob("dist/*.whl")
    else:
        hood.repository({}, source)
        package = f"git+file://{source}"
    run(UV, "venv", "-q", "--python", sys.executable, venv)
    compiler = {"CC": "false"} if "no C" in way else {}
    pinned = ("--constraint", PROJECT / "requirements.lock")
    run(UV, "pip", "install", "-q", "--python", venv, *pinned, package, env=ENVIRONMENT | compiler)
    shutil.rmtree(source)

    program = venv / "bin/fumehood"
    said = run(
        PROJECT / "scripts/demo",
        env=os.environ | {"FUMEHOOD": str(program)},
        stdin=subprocess.DEVNULL,
    )
    steps = ["got 0 bytes", "may not read .env", "+# Quarterly report", "applied 1 change", "undid"]
    assert sorted(steps, key=said.index) == steps
    assert "this-must-not-leak" not in said
    report = run(program, "doctor", env=os.environ)
    assert ("ok      stage" in report) == (has_overlay and not compiler)
    assert ("ok      docker" in report, "not built at install" in report) == (
        not compiler,
        bool(compiler),
    )

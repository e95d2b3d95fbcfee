"""The source of a released version, from this checkout's history."""

import os
import subprocess

import pytest

from . import PROJECT


def released(commit, folder):
    """Unpacks it in `folder`, and returns what PYTHONPATH must name."""
    archive = subprocess.run(["git", "-C", PROJECT, "archive", commit], capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip(f"this checkout does not have the commit {commit}")
    assert archive.returncode == 0, archive.stderr
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"

"""A user's first call copies /etc and its like. Without this, so would each test's first cold command."""

import contextlib
import os
import shutil
from pathlib import Path

VARIABLE = "TESTS_MACHINE_CACHE"


def lend_system_copies():
    """Gives the test's state those that have been made so far. fumehood checks them as its own."""
    if (cache := os.environ.get(VARIABLE)) and (state := os.environ.get("FUMEHOOD_HOME")):
        with contextlib.suppress(OSError):  # The state has them already, or is meant to be broken.
            Path(state).mkdir(0o700, exist_ok=True)
            (own := Path(state, "cache")).mkdir(exist_ok=True)
            for copy in Path(cache).glob("system-*"):
                (own / copy.name).symlink_to(copy)
            for record in Path(cache).glob("survey-*.json"):
                shutil.copy(record, own)

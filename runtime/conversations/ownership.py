"""A conversation has one owner at a time: the process that holds the lock on its folder."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.kept_folder import drop
from fumehood.runtime.result import Outcome
from fumehood.sandbox import try_lock

TMP_DAYS = 7
_PATIENCE = 0.5  # Whoever only looks takes the lock too, for a moment.


def folder_of(state: Path, conversation: str) -> Path:
    return state / "conversations" / conversation


@contextlib.contextmanager
def owning(state: Path, conversation: str) -> Iterator[None]:
    folder, deadline = folder_of(state, conversation), time.monotonic() + _PATIENCE
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(folder)) is not None:
            break
        if time.monotonic() > deadline:
            message = f"the conversation {conversation} is open elsewhere"
            raise FumehoodError(message, Outcome.REFUSED, "leave it there first")
        time.sleep(0.02)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
        os.close(lock)


def is_owned(state: Path, conversation: str) -> bool:
    if (lock := try_lock(folder := folder_of(state, conversation))) is not None:
        os.close(lock)
    return lock is None and folder.exists()


def drop_old_tmp(state: Path) -> None:
    for folder in state.glob("conversations/*"):
        with contextlib.suppress(FileNotFoundError):
            if folder.stat().st_mtime < time.time() - TMP_DAYS * 86400:
                drop(folder)

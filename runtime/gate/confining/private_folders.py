"""The home and the /tmp that some calls share."""

import contextlib
import fcntl
import hashlib
import os
import time
from pathlib import Path

from fumehood.runtime.state.state import StateFolder
from fumehood.sandbox import Scratch, open_folder, remove

_BYTECODE = ".bytecode_cache"  # As in sandbox/stage/bytecode_cache.h.
_WEEK = 7 * 86400


class PrivateFolders:
    """The home lasts from one conversation to the next. The /tmp is this conversation's."""

    def __init__(self, state: StateFolder, owner: object) -> None:
        self._place = state.homes / hashlib.sha256(ascii(owner).encode()).hexdigest()[:24]
        self.home = self._place / "home"
        self.caches = self._place / "caches"
        """What its calls have downloaded. No sandbox can write there."""
        self.home.mkdir(parents=True, exist_ok=True)
        self._in_use = open_folder(str(self._place))
        fcntl.flock(self._in_use, fcntl.LOCK_SH)  # Keeps gc away.
        self._scratch = Scratch(state.folder / "scratch")
        self.tmp = self._scratch.path / "tmp"
        self.tmp.mkdir()
        self._is_begun = False

    def keep_tmp_in(self, folder: Path) -> None:
        """So that it outlives this process. Once a call has had another, it is too late."""
        if not self._is_begun:
            self.tmp, self._is_begun = folder / self._place.name, True
            self.tmp.mkdir(parents=True, exist_ok=True)

    def begin_call(self) -> None:
        self._is_begun = True
        os.close(open_folder(str(self.home)))
        os.utime(self._place)  # For gc.

    def expire_bytecode(self, policy_digest: str) -> None:
        """Under another policy it may show a source that is now hidden. It also only ever grows."""
        stamp = self._place / f"bytecode-{policy_digest}-{int(time.time()) // _WEEK}"
        if not stamp.exists():
            with contextlib.suppress(OSError):  # Another call may be writing there.
                remove(self.home / _BYTECODE)
                for old in self._place.glob("bytecode-*"):
                    old.unlink()
                stamp.touch()

    def close(self) -> None:
        os.close(self._in_use)
        self._scratch.close()

"""Which folders of a tree may hold a change, so that the others need not be listed again."""

import contextlib
from pathlib import Path

from ..view import inotify
from ..view.inotify import Inotify

_MODIFY, _CLOSE_WRITE, _IGNORED = 2, 8, 0x8000
_NAMES = inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
_WATCHED = _NAMES | _MODIFY | _CLOSE_WRITE | inotify.ATTRIB | inotify.ONLY_FOLDER
_SHARE = 8  # It takes one in so many of the user's watches. The command needs some too.


class FolderWatch:
    """It only saves work. A write through mmap, another hard link or NFS raises no event here."""

    def __init__(self) -> None:
        self._folders: dict[int, str] = {}
        self._inotify: Inotify | None = None
        with contextlib.suppress(OSError):
            self._room = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // _SHARE
            self._inotify = Inotify()

    @property
    def is_whole(self) -> bool:
        """False once a folder could not be watched."""
        return self._inotify is not None

    def add(self, folder: str, fd: int) -> bool:
        """Returns whether the folder was not watched under this name before."""
        if self._inotify and len(self._folders) < self._room:
            with contextlib.suppress(OSError):
                number = self._inotify.add(f"/proc/self/fd/{fd}", _WATCHED)
                is_new, self._folders[number] = self._folders.get(number) != folder, folder
                return is_new
        self.close()
        return False

    def changed(self) -> set[str] | None:
        """Those with an event since the last call. None if events were lost."""
        found = set()
        for event in self._inotify.events() if self._inotify else ():
            if event.kind & inotify.OVERFLOW:
                return None
            if event.kind & _IGNORED:
                self._folders.pop(event.watch, None)
            elif event.watch in self._folders:
                found.add(self._folders[event.watch])
        return found

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify = None

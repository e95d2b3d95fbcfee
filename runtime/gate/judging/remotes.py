"""Telling whether a call can have fetched what it wrote into a remote-tracking ref.

Guarantees: it cannot have, unless it connected to that remote's host, or the remote is a folder
in which a ref had that id before the call. A remote's URL is the one from before the call, if
it had one.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from fumehood.runtime.host.git_settings import git_settings
from fumehood.sandbox import Repository
from fumehood.sandbox.git.index import GitReader
from fumehood.sandbox.git.refs import is_local, read_refs

_HOST = r"(?:[\w+.-]+://)?(?:[^/]*@)?(\[[^/\]]+\]|[^/:]+)"
_FOLDER = r"(?s)file://(.*)|((?![^/]*:).*)"


class Remotes:
    """Those of one working tree. They are read only if a remote-tracking ref has moved."""

    def __init__(
        self, git: str, top: str, reader: GitReader, config: bytes, reached: Collection[str] | None
    ) -> None:
        """`config` is the repository's after the call. `reached` is as in `Call`."""
        self._git, self._top, self._reader = git, top, reader
        self._config, self._reached = config, reached
        self._ids: dict[str, set[str]] = {}

    @cached_property
    def _settings(self) -> list[tuple[str, str]]:
        return [(s.key, s.value) for s in git_settings(self._git, self._top) or ()]

    @cached_property
    def _old(self) -> dict[str, set[str]]:
        return self._urls_in(self._settings)

    @cached_property
    def _urls(self) -> dict[str, set[str]]:
        command = ("config", "--no-includes", "--file", "-", "--list", "-z")
        listing = os.fsdecode(self._reader.run(*command, feed=self._config) or b"")
        return self._urls_in(re.findall(r"([^\0\n]*)\n([^\0]*)\0", listing)) | self._old

    def _urls_in(self, settings: list[tuple[str, str]]) -> dict[str, set[str]]:
        """By remote, as written and as `insteadOf` rewrites them."""
        found = ((re.fullmatch(r"url\.(.*)\.insteadof", key), old) for key, old in self._settings)
        rules = [("", ""), *((old, new[1]) for new, old in found if new)]
        urls = defaultdict[str, set[str]](set)
        for key, url in settings:
            if remote := re.fullmatch(r"remote\.(.+)\.url", key):
                forms = (new + url[len(old) :] for old, new in rules if url.startswith(old))
                urls[remote[1]].update(forms)
        return urls

    def _owner(self, ref: str) -> str | None:
        name = re.sub(r"^refs/(prefetch/)?remotes/", "", ref)
        return max((r for r in self._urls if name.startswith(f"{r}/")), key=len, default=None)

    def may_take_over(self, ref: str, other: str) -> bool:
        """As in `git remote set-head`, or in `git remote rename`, whose second name is new."""
        remote = self._owner(ref)
        return remote is not None and (remote == self._owner(other) or remote not in self._old)

    def may_have_sent(self, ref: str, value: str) -> bool:
        if self._reached is None:
            return True
        if (remote := self._owner(ref)) is None:
            return False
        for url in self._urls[remote]:
            if folder := re.fullmatch(_FOLDER, url):
                if value in self._ids_in(folder[1] or folder[2] or ""):
                    return True
            elif (host := re.match(_HOST, url)) and host[1].strip("[]").lower() in self._reached:
                return True
        return False

    def _ids_in(self, folder: str) -> set[str]:
        if folder not in self._ids:
            path = os.path.join(self._top, os.path.expanduser(folder))
            common = Repository.at(path).common if os.path.lexists(f"{path}/.git") else path
            refs, _ = read_refs(self._reader, common, {})
            self._ids[folder] = {value for name, value in refs if is_local(name)}
        return self._ids[folder]

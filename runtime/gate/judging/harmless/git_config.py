"""Changes to a repository's config that run nothing and redirect nothing.

git parses both versions, and keys and values are compared with an allowlist.

Guarantees: every other setting stays as it was, and in its order; and no push that had a
destination gets another.
"""

import os
import re
from collections.abc import Callable, Sequence

from fumehood.frozen import frozen
from fumehood.git_process import isolated, run_git

Settings = Sequence[tuple[str, str]]
"""Keys as git lists them, with section and name in lower case, each with a value."""

_BOOLEAN = r"(?i:true|false|yes|no|on|off|0|1)"
_WORD = r"\w[\w.-]*"
_REF = r"[^\s:]+"
_URL = (
    rf"(?:https?|ssh|git)://(?:{_WORD}@)?{_WORD}(?::\d+)?/[\w.~+/@-]*"
    rf"|(?:{_WORD}@)?{_WORD}:[\w~/][\w.~+/-]*|(?:file://)?(?:/|\.\.?/|\.\.?\Z).*"
)
# These can be set, changed and removed.
_FREE = {
    r"(?:user|author|committer)\.(?:name|email)|user\.(?:signingkey|useconfigonly)": r".*",
    r"branch\..+\.description": r"(?s:.*)",
    r"branch\..+\.merge": rf"refs/heads/{_REF}",
    r"branch\..+\.rebase|pull\.rebase": rf"{_BOOLEAN}|merges",
    r"branch\.(?:autosetupmerge|autosetuprebase|sort)|tag\.sort|init\.defaultbranch": r"[\w:/.-]+",
    r"core\.repositoryformatversion|lfs\.repositoryformatversion": r"[01]",
    r"core\.bare": r"false",
    r"core\.logallrefupdates|extensions\.worktreeconfig": r"true",
    r"core\.(?:filemode|quotepath|sparsecheckout|sparsecheckoutcone|untrackedcache|longpaths)"
    r"|index\.sparse|advice\.\w+|rerere\.(?:enabled|autoupdate)|fetch\.prune|maintenance\.auto"
    r"|rebase\.(?:autosquash|autostash|updaterefs)|merge\.autostash|push\.autosetupremote"
    r"|commit\.verbose|status\.(?:short|branch)|submodule\..+\.(?:active|shallow)": _BOOLEAN,
    r"core\.(?:autocrlf|safecrlf|eol|abbrev)|(?:pull|merge)\.ff|merge\.conflictstyle|gc\.auto"
    r"|diff\.(?:algorithm|renames|colormoved)|log\.(?:date|decorate)|color\.\w+": _WORD,
    r"push\.default": r"simple|nothing",
    r"submodule\.active": r".+",
    r"submodule\..+\.update": r"checkout|rebase|merge|none",
}
# As `git init` and `git clone` set them.
_AT_CREATION = {
    r"core\.(?:ignorecase|precomposeunicode|symlinks)|extensions\.relativeworktrees": _BOOLEAN,
    r"extensions\.objectformat": r"sha1|sha256",
    r"extensions\.refstorage": r"files|reftable",
    r"remote\..+\.(?:promisor|partialclonefilter)": r"[\w:=]+",
}
# fumehood finds these keys by a search of the text, which a line of another value must not fool.
_SEARCHED = r"(?im)(?:^[ \t]*(?:worktree|bare)|objectformat)\s*="
_SEARCHED_KEYS = ("core.worktree", "core.bare", "extensions.objectformat")


def parsed(git: str, text: bytes) -> Settings | None:
    """None if git cannot read it. No include is followed."""
    command = [git, "config", "--no-includes", "--file", "-", "--list", "-z"]
    try:
        done = run_git(command, isolated(os.devnull), cwd="/", timeout=5, stdin=text)
    except TimeoutError:
        return None
    rows = (row.partition("\n") for row in os.fsdecode(done.stdout).split("\0")[:-1])
    settings = [(key, value if has_value else "true") for key, has_value, value in rows]
    searched = len(re.findall(_SEARCHED, os.fsdecode(text)))
    is_plain = b"\0" not in text and searched == sum(key in _SEARCHED_KEYS for key, _ in settings)
    return settings if done.returncode == 0 and is_plain else None


@frozen
class ConfigChange:
    """Two versions of one file of settings."""

    old: Settings
    new: Settings
    in_force: Settings
    """Before the call, from all files."""
    is_new_repository: bool
    is_own_worktree: Callable[[str], bool]
    """Whether `core.worktree` may have this value."""

    def is_harmless(self) -> bool:
        kept = [setting for setting in self.new if setting in self.old]
        fixed = [[s for s in side if not self._may_go(*s)] for side in (self.old, kept)]
        added = (setting for setting in self.new if setting not in self.old)
        return fixed[0] == fixed[1] and all(self._may_come(*setting) for setting in added)

    def _may_go(self, key: str, value: str) -> bool:
        if re.fullmatch(r"branch\..+\.remote", key):  # Its branch would push to the default remote.
            section = key.removesuffix("remote")
            is_gone = not any(other.startswith(section) for other, _ in self.new)
            return is_gone or value in (".", "origin")
        if key in ("push.default", "extensions.worktreeconfig"):  # Other settings would hold.
            return key in dict(self.new)
        if re.fullmatch(r"submodule\..+\.url", key):
            return key not in dict(self.new)
        return _is_listed(_FREE, key, value) or _is_usual_refspec(key, value)

    def _may_come(self, key: str, value: str) -> bool:
        pushes_upstream = dict(self.in_force).get("push.default") in ("upstream", "tracking")
        if pushes_upstream and (branch := re.fullmatch(r"branch\.(.+)\.merge", key)):
            return value == f"refs/heads/{branch[1]}"
        if _is_listed(_FREE, key, value) or _is_usual_refspec(key, value):
            return True
        if self.is_new_repository and _is_listed(_AT_CREATION, key, value):
            return True
        if key == "core.worktree":
            return self.is_new_repository and self.is_own_worktree(value)
        is_first = key not in dict(self.in_force) and sum(k == key for k, _ in self.new) == 1
        if re.fullmatch(r"branch\..+\.remote", key):
            is_local = dict(self.in_force).get(key) == "."
            return value == "." or ((is_first or is_local) and self._is_in_use(value))
        if re.fullmatch(r"submodule\..+\.url", key):
            return is_first and self._is_plain_url(value)
        if remote := re.fullmatch(rf"remote\.({_WORD})\.url", key):
            return is_first and self._is_plain_url(value) and self._takes_no_push(remote[1])
        return bool(re.fullmatch(r"remote\..+\.tagopt", key)) and value == "--no-tags"

    def _is_plain_url(self, url: str) -> bool:
        """And the user's git has no credential that it would send to whatever host it is given."""
        sends_anywhere = any(
            key in ("http.extraheader", "http.sslkey")
            or (key == "credential.helper" and re.search(r"(?i)password\s*=", value))
            for key, value in self.in_force
        )
        is_remote = re.match(r"https?:", url) is not None
        return re.fullmatch(_URL, url) is not None and not (is_remote and sends_anywhere)

    def _is_in_use(self, remote: str) -> bool:
        """Whether the user's pushes go there already, or it is the only remote."""
        remotes = _remotes([*self.in_force, *self.new])
        is_default = remote == "origin" or len(remotes) == 1
        return remote in remotes and (is_default or remote in _destinations(self.in_force))

    def _takes_no_push(self, remote: str) -> bool:
        """Of a new remote. `origin` would become the default."""
        is_default = remote == "origin" and bool(_remotes(self.in_force))
        return not is_default and remote not in _destinations(self.in_force)


def _is_listed(table: dict[str, str], key: str, value: str) -> bool:
    return any(re.fullmatch(k, key) and re.fullmatch(v, value) for k, v in table.items())


def _is_usual_refspec(key: str, value: str) -> bool:
    """One that copies branches to the remote's own namespace, or a tag to itself."""
    pattern = rf"remote\.({_WORD})\.fetch \+?(?:refs/heads/({_REF}):refs/remotes/\1/\2"
    return re.fullmatch(rf"{pattern}|(refs/tags/[^\s:*]+):\3)", f"{key} {value}") is not None


def _remotes(settings: Settings) -> set[str]:
    found = (re.fullmatch(r"remote\.(.+)\.(?:push)?url", key) for key, _ in settings)
    return {match[1] for match in found if match}


def _destinations(settings: Settings) -> set[str]:
    pattern = r"branch\..+\.(?:push)?remote|remote\.pushdefault"
    return {value for key, value in settings if re.fullmatch(pattern, key)}

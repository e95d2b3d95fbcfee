"""What git-lfs adds to a repository when it first runs there: four hooks, and one setting.

Without the hooks a push from the host would leave the large files behind, so they must land.
They only run the git-lfs that the user has set up, so there is nothing to ask. A change counts
only if its content is exactly that of a git-lfs release, and its mode is no wider than usual.
"""

import hashlib
import re

from fumehood.rollback import Change, Kind, Workspace
from fumehood.sandbox import read_file

_PATH = r"(?:.*/)?\.git/(?:modules/.+/)?(?:config|hooks/(pre-push|post-(?:checkout|commit|merge)))"
_SETTING = b"[lfs]\n\trepositoryformatversion = 0\n"
_MISSING = (
    "This repository is configured for Git LFS but 'git-lfs' was not found on your path. "
    "If you no longer wish to use Git LFS, remove this hook by deleting"
)
_WHERE = "the 'NAME' file in the hooks directory (set by 'core.hookspath'; usually '.git/hooks')"
_COMPLAINTS = (
    rf'echo >&2 "\n{_MISSING} .git/hooks/NAME.\n"',
    rf'''echo >&2 "\n{_MISSING} '.git/hooks/NAME'.\n"''',
    rf'echo >&2 "\n{_MISSING} {_WHERE}.\n"',
    rf'printf >&2 "\n%s\n\n" "{_MISSING} {_WHERE}."',
)
_HOOK = '#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 || { %s; exit 2; }\ngit lfs NAME "$@"\n'


def is_lfs_setup(change: Change, workspace: Workspace) -> bool:
    before, after = change.before, change.after
    if not after or not after.content or after.kind is not Kind.FILE:
        return False
    if not (found := re.fullmatch(_PATH, change.path)):
        return False
    if before and before.kind is not Kind.FILE:
        return False
    usual = before.mode if before else 0o775
    if after.mode & ~usual:
        return False
    old = read_file(workspace.locate(change.path), 1 << 20) if before else b""
    if not found[1]:
        return bool(before) and old.endswith(b"\n") and after.content == _blob_id(old + _SETTING)
    hooks = [(_HOOK % complaint).replace("NAME", found[1]).encode() for complaint in _COMPLAINTS]
    return (not before or old in hooks) and after.content in map(_blob_id, hooks)


def _blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()

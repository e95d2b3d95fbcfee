"""The four hooks that git-lfs adds to a repository.

They only run the user's own git-lfs, and without them a push would omit the large files.
"""

_NAMES = ("pre-push", "post-checkout", "post-commit", "post-merge")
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


def is_lfs_hook(name: str, content: bytes) -> bool:
    """Whether a hook is exactly as some version of git-lfs writes it."""
    hooks = ((_HOOK % complaint).replace("NAME", name).encode() for complaint in _COMPLAINTS)
    return name in _NAMES and content in hooks

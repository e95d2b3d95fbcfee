"""What git keeps while a rebase, cherry-pick, revert, `am` or bisection is under way.

The user may go on with it outside the sandbox.

Guarantees: a harmless plan has no new `exec` line, merge strategy or signing program, and its
patches touch only paths that the chain may change. The commits that it names are judged as those
of a branch are: see `sandbox/git/refs.py`.
"""

import os
import re
import tempfile
from collections.abc import Callable

from fumehood.git_process import isolated, run_git

from .git_config import parsed

_ID, _SHORT_ID = r"(?:[0-9a-f]{40}|[0-9a-f]{64})", r"[0-9a-f]{4,64}"
_BRANCH, _LABEL = r"refs/heads/\S+", r"[^\s/:@^~{}]+"
_STRATEGY = r"ort|recursive|resolve|octopus|ours|subtree"
_ANY = r"(?s:.*)"
# By name, the pattern for each line. git only shows, counts or copies what may be anything.
_LINES = {
    r"rebase-(?:merge|apply)/(?:onto|orig-head|autostash|squash-onto)|sequencer/head"
    r"|MERGE_AUTOSTASH": _ID,
    r"rebase-(?:merge|apply)/head-name": rf"{_BRANCH}|detached HEAD",
    r"rebase-(?:merge|apply)/author-script": r"GIT_AUTHOR_(?:NAME|EMAIL|DATE)=(?:'[^']*'|\\['!])+",
    r"rebase-(?:merge|apply)/strategy": _STRATEGY,
    r"rebase-(?:merge|apply)/strategy_opts": r"""[\w ='"/.%-]*""",
    r"rebase-(?:merge|apply)/allow_rerere_autoupdate": r"--(?:no-)?rerere-autoupdate",
    r"rebase-merge/update-refs": rf"{_BRANCH}|{_ID}",
    r"rebase-merge/refs-to-delete": rf"refs/rewritten/{_LABEL}",
    r"rebase-merge/(?:done|git-rebase-todo\.backup|end|msgnum|interactive|quiet|verbose|signoff"
    r"|message|message-squash|message-fixup|current-fixups|amend|stopped-sha|dropped"
    r"|rewritten-list|rewritten-pending|(?:no-)?reschedule-failed-exec|cdate_is_adate|ignore_date"
    r"|(?:drop|keep)_redundant_commits)": _ANY,
    r"rebase-apply/apply-opt": r"(?: ?'(?:--whitespace=[\w-]+|--ignore-[a-z-]+|-C\d+)')*",
    r"rebase-apply/(?:next|last|info|msg|final-commit|original-commit|abort-safety|applying"
    r"|rebasing|threeway|quiet|verbose|sign|signoff|utf8|keep|messageid|scissors|quoted-cr"
    r"|rerere-autoupdate|dirtyindex|rewritten)|sequencer/abort-safety": _ANY,
    r"BISECT_START": r"\w[^\s:@^~]*",
    r"BISECT_NAMES": r"(?: '[^']*')*",
    r"BISECT_TERMS": r"\w[\w-]*",
    r"BISECT_(?:LOG|RUN|EXPECTED_REV|ANCESTORS_OK|FIRST_PARENT)": _ANY,
}
_TODO = r"rebase-merge/git-rebase-todo|sequencer/todo"
_STEP = (
    r"\s*(?:#.*|noop|b|break"
    rf"|(?:p|pick|revert|r|reword|e|edit|s|squash|f|fixup|d|drop)(?: -[cC])? +{_SHORT_ID}(?: .*)?"
    rf"|(?:l|label) {_LABEL}|(?:u|update-ref) {_BRANCH}"
    rf"|(?:t|reset) (?:\[new root\]|{_LABEL})(?: #? ?.*)?"
    rf"|(?:m|merge)(?: -[cC] {_SHORT_ID})?(?: {_LABEL})+?(?: #.*)?)?"
)
_OPTIONS = (
    r"options\.(?:(?:no-commit|edit|signoff|record-origin|allow-[a-z-]+|mainline|strategy-option"
    rf"|(?:keep|drop)-redundant-commits|default-msg-cleanup) [\w=%-]+|strategy (?:{_STRATEGY}))"
)
_PATCH = r"rebase-apply/(?:\d{4,}|patch)"
_SECONDS = 10


def is_plan(name: str) -> bool:
    """Whether this name in a git folder is a part of one."""
    return (
        re.match(r"(?:rebase-merge|rebase-apply|sequencer)(?:/|\Z)|BISECT_|MERGE_AUTO", name)
        is not None
    )


def is_harmless_plan(
    git: str, name: str, old: bytes, new: bytes, may_change: Callable[[str], bool]
) -> bool:
    """`may_change` takes a path in the repository."""
    lines = os.fsdecode(new).split("\n")
    if re.fullmatch(_TODO, name):
        added = set(lines) - set(os.fsdecode(old).split("\n"))
        return all(re.fullmatch(_STEP, line.removesuffix("\r")) for line in added)
    if name == "sequencer/opts":
        options = parsed(git, new)
        return options is not None and all(re.fullmatch(_OPTIONS, " ".join(o)) for o in options)
    if re.fullmatch(_PATCH, name):
        paths = _patched(git, new, is_mail=not name.endswith("patch"))
        return paths is not None and all(map(may_change, paths))
    pattern = next((p for names, p in _LINES.items() if re.fullmatch(names, name)), None)
    return pattern is not None and all(re.fullmatch(pattern, line) for line in lines if line)


def _patched(git: str, text: bytes, *, is_mail: bool) -> list[str] | None:
    """The paths that `git am` would change. None if that is unclear, or it would make a link."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments: str, stdin: bytes) -> bytes | None:
            environment = isolated(os.devnull)
            done = run_git(
                [git, *arguments], environment, cwd=folder, timeout=_SECONDS, stdin=stdin
            )
            return done.stdout if done.returncode == 0 else None

        try:
            if is_mail:
                if run("mailinfo", "message", "patch", stdin=text) is None:
                    return None
                with open(f"{folder}/patch", "rb") as file:
                    text = file.read()
            # Of a rename, git lists only the new name.
            listings = [
                run("apply", "--numstat", "-z", "--allow-empty", *direction, stdin=text)
                for direction in ((), ("--reverse",))
            ]
        except TimeoutError:
            return None
    if None in listings or re.search(rb"(?m)^(?:new|index).* 0*1[26]0\d{3}\s*$", text):
        return None
    rows = (row for listing in listings for row in os.fsdecode(listing or b"").split("\0")[:-1])
    return [row.split("\t", 2)[-1] for row in rows]

"""Which of the user's git settings a sandbox is given: an allowlist of keys.

Guarantees: no key that holds a login, a header or a credential helper is on it; and no value
that looks as if it held a credential is copied, whatever its key.

Keys are as git lists them: the section and the name are in lower case.
"""

import re
from functools import cache

_SECTIONS = (
    "add advice alias am apply attr author blame branch checkout clean clone color column commit "
    "committer diff difftool extensions feature fetch filter fsck grep hook i18n index init log "
    "mailinfo mailmap merge mergetool notes pack pretty protocol pull push rebase repack rerere "
    "revert showbranch splitindex stash status submodule tag trailer transfer versionsort worktree"
)
_SINGLE = (
    r"core\.(abbrev|attributesfile|autocrlf|bigfilethreshold|checkroundtripencoding|commentchar"
    r"|commentstring|commitgraph|compression|editor|eol|excludesfile|filemode|hookspath"
    r"|ignorecase|logallrefupdates|loosecompression|notesref|precomposeunicode|protecthfs"
    r"|protectntfs|quotepath|safecrlf|sharedrepository|splitindex|symlinks|usereplacerefs"
    r"|warnambiguousrefs|whitespace)",
    r"user\.(email|name|signingkey|useconfigonly)",
    r"gpg\.(format|mintrustlevel|ssh\.allowedsignersfile)",
    r"format\.(?!headers)\w+",
    r"lfs\.(allowincompletepush|concurrenttransfers|fetch\w+|locksverify|prune\w+"
    r"|setlockablereadonly|skipdownloaderrors|extension\..+)",
    r"help\.autocorrect|remote\.pushdefault|safe\.barerepository|sequence\.editor",
    r"remote\..+\.(fetch|prune|prunetags|push|tagopt)",
    r"url\.(https?://|file://|/)[^@?]*\.(insteadof|pushinsteadof)",  # SSH cannot be had inside.
)
_SECRET_NAME = r"(?!alias\.|pretty\.).*\.[\w-]*(token|passw|secret|credential|apikey|header)[\w-]*"
_SECRET_VALUE = (
    r"(?i:https?://[^/\s]*@|://[^/\s]*:[^/\s]*@|authorization|bearer\s|extraheader|credential\."
    r"|(token|passw(or)?d|passphrase|secret|api[_-]?key)\w*(\s*[=:]|\"\s*:)"
    r"|--[\w-]*(token|passw|secret|key)[\w-]*\s+\S|\s(-u|--user)[\s=]*[^\s:]+:\S)"
    r"|\b(gh[oprsu]_|github_pat_|glpat-|xox[abps]-|sk-|hf_|AKIA)[\w-]{8}"
    r"|(?<![\w/])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{24}"  # Random, and no part of a path.
)
_COMMANDS = (
    r"alias\..+|filter\..+\.(clean|smudge|process)|merge\..+\.driver|hook\..+\.command"
    r"|diff\.(external|.+\.(command|textconv))|lfs\.extension\..+\.(clean|smudge)"
    r"|trailer\..+\.(cmd|command)"
)

FILES = frozenset(
    {"core.excludesfile", "core.attributesfile", "commit.template", "diff.orderfile"}
    | {"mailmap.file", "blame.ignorerevsfile", "format.signaturefile", "fsck.skiplist"}
    | {"gpg.ssh.allowedsignersfile"}
)
"""The keys that name a file, which is copied."""
FOLDERS = frozenset({"core.hookspath", "init.templatedir"})
"""The keys that name a folder, which is shown read-only."""


@cache
def _allowed() -> re.Pattern[str]:
    return re.compile("|".join((rf"({'|'.join(_SECTIONS.split())})\..+", *_SINGLE)))


def is_allowed(key: str) -> bool:
    if key in ("user.name", "user.email"):  # Many have no others, and then nothing is compiled.
        return True
    return bool(_allowed().fullmatch(key)) and not re.fullmatch(_SECRET_NAME, key)


def holds_credential(key: str, value: str) -> bool:
    is_public = key.startswith(("user.", "author.", "committer."))
    return not is_public and re.search(_SECRET_VALUE, f"{key} {value}") is not None


def is_command(key: str) -> bool:
    """Whether git would do something else, and say nothing, if this setting were missing."""
    return re.fullmatch(_COMMANDS, key) is not None

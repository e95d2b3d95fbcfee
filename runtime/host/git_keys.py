"""Which of the user's git settings a sandbox is given: an allowlist of keys.

Guarantees: no key that holds a login, a header or a credential helper is on it; and no value
that looks as if it held a credential is copied, whatever its key.

Keys are as git lists them: the section and the name are in lower case.
"""

import re

from fumehood.sandbox.git.credentials import SECRET_VALUE

_SECTIONS = (
    "add advice alias am apply attr author blame branch checkout clean clone color column commit "
    "committer diff difftool feature fetch filter format fsck grep hook i18n index init "
    "log mailinfo mailmap merge mergetool notes pack pretty protocol pull push rebase repack "
    "rerere revert showbranch splitindex stash status submodule tag trailer transfer versionsort "
    "worktree"
)
"""All their keys are allowed, unless a key's own name speaks of a secret."""
_NAMES = {
    "core": "abbrev attributesfile autocrlf bigfilethreshold checkroundtripencoding commentchar "
    "commentstring commitgraph compression editor eol excludesfile filemode hookspath ignorecase "
    "logallrefupdates loosecompression notesref precomposeunicode protecthfs protectntfs quotepath "
    "safecrlf sharedrepository splitindex symlinks usereplacerefs warnambiguousrefs whitespace",
    "user": "email name signingkey useconfigonly",
    "gpg": "allowedsignersfile format mintrustlevel",
    "lfs": "allowincompletepush clean concurrenttransfers fetchexclude fetchinclude locksverify "
    "priority pruneoffsetdays setlockablereadonly skipdownloaderrors smudge",
    "remote": "fetch prune prunetags push pushdefault tagopt",
    "url": "insteadof pushinsteadof",
    "help": "autocorrect",
    "safe": "barerepository",
    "sequence": "editor",
}
"""The allowed keys of further sections, in any subsection."""
_SECRET_WORDS = ("token", "passw", "secret", "credential", "apikey", "header")
_SECRET_VALUE = rf"(?i:https?://[^/\s]*@|://[^/\s]*:[^/\s]*@)|{SECRET_VALUE}"
_PLAIN_URL = r"(https?://|file://|/)[^@?]*"
_SSH_URL = r"(ssh://([\w.-]+@)?|([\w.-]+@)?[\w.-]+:(?!//|:))[^@?]*"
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


def is_allowed(key: str) -> bool:
    section, _, rest = key.partition(".")
    subsection, _, name = rest.rpartition(".")
    if section == "url" and not re.fullmatch(_PLAIN_URL, subsection) and not is_ssh_rewrite(key):
        return False
    if section in _SECTIONS.split():
        return section in ("alias", "pretty") or not any(word in name for word in _SECRET_WORDS)
    return name in _NAMES.get(section, "").split()


def is_ssh_rewrite(key: str) -> bool:
    return re.fullmatch(rf"url\.{_SSH_URL}\.(push)?insteadof", key) is not None


def holds_credential(key: str, value: str) -> bool:
    is_public = key.startswith(("user.", "author.", "committer."))
    return not is_public and re.search(_SECRET_VALUE, f"{key} {value}") is not None


def is_command(key: str) -> bool:
    """Whether git would do something else, and say nothing, if this setting were missing."""
    return re.fullmatch(_COMMANDS, key) is not None

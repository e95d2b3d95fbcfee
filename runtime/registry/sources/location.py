"""Parsing and validating a source's location, as a user, a skill or a lock file gives it.

Guarantees: what passes `checked_origin` cannot be taken for an option, names no transport that
runs a program, is encrypted unless it is local, and holds no login, no unknown parameter and
nothing that looks like a token.
"""

import os
import re
from dataclasses import replace
from urllib.parse import quote, unquote, urlsplit

from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.skills.installed.database import Origin

ARCHIVE_ENDING = re.compile(r"(?i)\.(zip|skill|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$")
_HOST = r"(?:[A-Za-z0-9][\w.-]*|\[[0-9A-Fa-f:]+\])"
_URL = re.compile(rf"(?a)(?:https?://|ssh://(?:\w[\w.-]*@)?){_HOST}(?::\d{{1,5}})?/\S*|file:///\S+")
_SCP = re.compile(rf"(?a)\w[\w.-]*@{_HOST}:[\w/~.][^\s:]*")
_REF = re.compile(r"(?!.*\.\.)\w[\w./+@-]{0,254}")
_PAGE = re.compile(r"(https://[^/]+/[^/]+/.+?)(?:/-)?/(?:tree|blob)/([^/]+)/?(.*?)(?:/SKILL\.md)?")
# Query parameters that select a version or a format. Any other parameter may be a token.
_PLAIN_PARAMETER = re.compile(
    r"(?:at|dl|download|format|inline|path|raw|ref|ref_type|sha|version)(?:=[^;?]*)?"
)
_KEY = re.compile(
    r"\b(?:gh[pousr]_|github_pat_|glpat-|gldt-|hf_|npm_|xox[a-z]-)[\w-]{16}|\beyJ\w{16}"
)
_UUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_FORGES = re.compile(r"(?i)https://((gist\.|codeload\.)?github\.com|gitlab\.com|bitbucket\.org)/")
LOOPBACK = ("localhost", "127.0.0.1", "::1")


def origin_of(text: str, *, ref: str = "", path: str = "") -> Origin:
    """A URL may end in `#REF:PATH`, or be that of a folder's page at GitHub or GitLab."""
    if not text.strip():
        raise FumehoodError("the source is empty")
    local = os.path.expanduser(text)
    if os.path.exists(local) and "://" not in text:
        return checked_origin(_local(local, ref, path))
    if ":" not in text:
        fix = "give a folder, an archive, or a whole URL such as https://HOST/OWNER/NAME.git"
        raise FumehoodError(f"there is no folder or archive at {text}", fix=fix)
    url, _, fragment = text.strip().partition("#")
    its_ref, _, its_path = fragment.partition(":")
    if ARCHIVE_ENDING.search(url.partition("?")[0]) and url.startswith("http"):
        return checked_origin(Origin("archive", url, path or its_path, ref or its_ref))
    if page := _PAGE.fullmatch(url):
        url, its_ref, its_path = page[1], unquote(page[2]), unquote(page[3])
    return checked_origin(Origin("git", url.rstrip("/"), path or its_path, ref or its_ref))


def _local(named: str, ref: str, path: str) -> Origin:
    if os.path.basename(named).lower() == "skill.md" and not os.path.isdir(named):
        named = os.path.dirname(os.path.abspath(named))
    real = os.path.realpath(named)
    if not os.path.isdir(real):
        return Origin("archive", real, path, ref)
    if ref or all(os.path.exists(f"{real}/{name}") for name in ("HEAD", "objects", "refs")):
        return Origin("git", f"file://{quote(os.fsencode(real))}", path, ref)
    return Origin("folder", real, path)


def checked_origin(origin: Origin) -> Origin:
    where = origin.location
    if "\0" in where + origin.path:
        raise FumehoodError("a source cannot hold a NUL character")
    if origin.via == "git" or not where.startswith("/"):
        _check_url(where, origin.via)
    if origin.via != "git" and (origin.ref or origin.commit):
        raise FumehoodError(f"only a git repository has refs, and {where} is not one")
    if origin.ref and not _REF.fullmatch(origin.ref):
        raise FumehoodError(f"{origin.ref!r} is not the name of a branch, a tag or a commit")
    if origin.commit and not re.fullmatch(r"[0-9a-f]{40}", origin.commit):
        raise FumehoodError(f"{origin.commit!r} is not the whole id of a commit")
    parts = [part for part in origin.path.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise FumehoodError(f"the subfolder {origin.path} leaves its source")
    return replace(origin, path="/".join(parts))


def _check_url(url: str, via: str) -> None:
    if re.match(r"(?i)https?://[^/]*@|\w+://[^/@]*:[^/@]*@", url):  # Never echo this URL.
        message = "a source's URL may not hold a login, since it is recorded and shown"
        raise FumehoodError(message, fix="give the login to a git credential helper")
    if not all(map(_PLAIN_PARAMETER.fullmatch, filter(None, url.partition("?")[2].split("&")))):
        message = "a source's URL may not hold such a query, since it is recorded and shown"
        raise FumehoodError(message, fix="download it and install the file, or install by git")
    if _holds_token(url):
        message = "a source's URL seems to hold a token, and a URL is recorded and shown"
        raise FumehoodError(message, fix="download or clone it, and install that copy")
    kinds = {"git": ("https:", "http:", "ssh:", "file:"), "archive": ("https:", "http:")}
    is_url = _URL.fullmatch(url) and url.startswith(kinds.get(via, ()))
    if not url.isprintable() or not (is_url or (via == "git" and _SCP.fullmatch(url))):
        fix = "give a folder, an archive, or a URL with https://, ssh://, file:// or USER@HOST:"
        raise FumehoodError(f"{url!r} is not a source that skills are fetched from", fix=fix)
    if url.startswith("http:") and not is_secure_url(url):
        raise FumehoodError(f"{url} could be altered on its way", fix="use https://")


def _holds_token(url: str) -> bool:
    """Random text changes between letters, capitals and digits far more often than a name does."""
    if not re.match(r"(?i)https?://", url):
        return False
    path = unquote(url.partition("://")[2].partition("/")[2])
    if _FORGES.match(url):  # Their paths have ids, and take no token.
        return bool(_KEY.search(path))
    runs = (run for run in re.findall(r"[A-Za-z0-9]{16,}", path) if not _DIGEST.fullmatch(run))
    is_random = any(len(_WORD.findall(run)) * 3 > len(run) for run in runs)
    return is_random or bool(_KEY.search(path) or _UUID.search(path))


def is_secure_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in LOOPBACK)

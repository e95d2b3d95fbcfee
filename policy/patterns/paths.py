"""Path globs, and the paths that they are matched against.

`*` and `?` stay in one folder, `**` crosses folders, and all match dot files. A pattern whose
last part has no wildcard also covers everything below that path. One that restricts ignores letter
case and how accents are encoded, unless it has a `[range]`.
"""

import posixpath
import re
import unicodedata

from fumehood.frozen import frozen

from ..errors import PolicyError
from .wildcards import compiled, join_stars, name_matches

_WILD = re.compile(r"[*?\[]")
_TOKEN = re.compile(r"\[!?[^\]/]+\]|.", re.DOTALL)
_WILDCARD = re.compile(r"\[!?[^\]/]+\]|[*?]")
_NEEDS_REGEX = re.compile(r"[?\[]|[^/]\*\*|\*\*[^/]")


@frozen
class PathTarget:
    """A path to decide on."""

    absolute: str
    relative: str | None
    """None outside the workspace."""
    is_folder: bool = False
    toolchain: bool = False

    @classmethod
    def parse(cls, text: str, workspace: str, home: str) -> "PathTarget":
        absolute = _normalized(posixpath.join(workspace, _expand_home(text, home)))
        inside = absolute == workspace or absolute.startswith(workspace + "/")
        return cls(absolute, absolute[len(workspace) + 1 :] if inside else None, text[-1:] == "/")

    @property
    def index_text(self) -> str:
        """Contains the literals of every glob that matches."""
        text = f"/{self.absolute}/"
        return text if (folded := caseless(text)) == text else text + folded


def caseless(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFD", text).casefold()


def _normalized(path: str) -> str:
    return re.sub("^/+", "/", posixpath.normpath(path))


def below(folder: str, path: str) -> str | None:
    """The rest of an absolute path that is this folder or lies in it."""
    top = folder.rstrip("/") + "/"
    return path[len(top) :] if f"{path}/".startswith(top) else None


def _expand_home(text: str, home: str) -> str:
    return home + text[1:] if text == "~" or text.startswith("~/") else text


def check_glob(text: str) -> None:
    """Refuse what would silently match something other than what its author meant."""
    if ".." in text.split("/"):
        raise PolicyError(f"{text!r} has '..'; write an absolute path or one that starts with ~/")
    if "\\" in text:
        raise PolicyError(f"{text!r} has a backslash; separate folders with /")
    if re.search(r"\{.*,.*\}", text):
        raise PolicyError(f"{text!r} has braces, which are not expanded; list each pattern")
    if text.startswith(("$", "!")) or re.match(r"~[\w-]+/", text):
        raise PolicyError(
            f"{text!r} starts with {text[0]}, which is not expanded; "
            "a path is relative to the workspace, absolute, or starts with ~/"
        )
    try:
        if "[" in text:
            re.compile(translate(text))
    except re.error as error:
        raise PolicyError(f"{text!r} has a bad [range]: {error.msg}") from None


def translate(glob: str) -> str:
    """A regular expression for `glob`, to be matched against a path with `/` appended."""
    runs = [""]
    for part in glob.split("/"):
        if part == "**":
            runs.append("")
        elif "**" in part:
            runs[-1] += ".*?".join(_part(piece) for piece in re.split(r"\*\*+", part)) + "/"
        else:
            runs[-1] += _part(part) + "/"
    return join_stars(runs, "(?:[^/]*/)")


def glob_matches(glob: str, path: str) -> bool:
    """The same as matching `translate(glob)`, but simple globs need no regular expression."""
    if _NEEDS_REGEX.search(glob):
        return bool(compiled(translate(glob)).fullmatch(path + "/"))
    return _parts_match(glob.split("/"), path.split("/"))


def _parts_match(wanted: list[str], parts: list[str]) -> bool:
    at = step = 0
    resume: tuple[int, int] | None = None  # After the last `**`, and how far it has reached.
    while at < len(parts):
        if step < len(wanted) and wanted[step] == "**":
            step += 1
            resume = step, at
        elif step < len(wanted) and name_matches(wanted[step], parts[at]):
            step, at = step + 1, at + 1
        elif resume:
            step, at = resume = resume[0], resume[1] + 1
        else:
            return False
    return all(part == "**" for part in wanted[step:])


def literals_of(glob: str) -> list[str]:
    """The pieces that `/path/` must hold, if `glob` matches the path."""
    return _WILDCARD.split(f"/{glob.strip('/')}/") if glob.strip("/") else []


def _part(part: str) -> str:
    pieces = ["".join(map(_token, _TOKEN.findall(piece))) for piece in part.split("*")]
    return join_stars(pieces, "[^/]")


def _token(token: str) -> str:
    if token == "?":
        return "[^/]"
    if len(token) == 1:
        return re.escape(token)
    # Web frameworks name folders `[id]`, so brackets match themselves as well.
    members = re.sub(r"([\\^\[&~|])", r"\\\1", token[1:-1].removeprefix("!"))
    return f"(?:{re.escape(token)}|(?!/)[{'^' if token[1] == '!' else ''}{members}])"


class PathGlob:
    """A `read`, `write` or `delete` pattern."""

    def __init__(
        self,
        text: str,
        home: str,
        *,
        restricts: bool,
        from_root: bool = False,
        base: str = "",
        confined: bool = False,
    ) -> None:
        """A relative pattern starts at `base`, by default the workspace.

        With `from_root`, a leading `**` also crosses the folders above the workspace. If it is
        `confined`, it matches nothing outside `base`.
        """
        self.base, self.confined = base, confined
        glob = _normalized(_expand_home(text, home))
        self.is_absolute = glob.startswith("/")
        self.names_a_path = glob != "." and not re.search(r"[*?]", glob.rpartition("/")[2])
        self._exact = glob
        rest = "/**" if self.names_a_path else ""
        self.glob = "**" if glob == "." else glob.rstrip("/") + rest
        # `**/secret` in a deny is meant for every folder that the call can see.
        self._anywhere = restricts and self.glob.startswith("**")
        self._from_root = from_root and self._anywhere
        parts = self.glob.split("/")
        fixed = next((i for i, part in enumerate(parts) if _WILD.search(part)), len(parts))
        self.prefix = "/".join(parts[:fixed])
        """The leading folders that hold no wildcard."""
        self._caseless = caseless(self.glob) if restricts and "[" not in self.glob else None
        self.literals = literals_of(self._caseless or self.glob)

    def _pick(self, target: PathTarget) -> str | None:
        if self.confined and below(self.base, target.absolute) is None:
            return None
        if self.is_absolute:
            return target.absolute
        if target.toolchain and target.relative is None:
            return None
        path = below(self.base, target.absolute) if self.base else target.relative
        is_outside = path is None and target.relative is None
        return target.absolute if is_outside and self._anywhere else path

    def _fits(self, path: str) -> bool:
        if glob_matches(self.glob, path):
            return True
        return self._caseless is not None and glob_matches(self._caseless, caseless(path))

    def matches(self, target: PathTarget) -> bool:
        path = self._pick(target)
        return path is not None and (
            self._fits(path) or (self._from_root and self._fits(target.absolute))
        )

    def names(self, target: PathTarget) -> bool:
        """Whether it has the target's name literally: `.env` does, `**` does not."""
        path = self._pick(target)
        if path is None or not self.names_a_path:
            return False
        return glob_matches(self._exact, path)

    def leads_through(self, link: PathTarget) -> bool:
        """Whether it names this symlink as a folder on the way to a match."""
        path = self._pick(link)
        if path is None or not self.may_match_below(link):
            return False
        folders = [part for part in self.glob.split("/")[:-1] if part.strip("*")]
        name = posixpath.basename(path)
        return any(
            glob_matches(folder, name) or glob_matches(caseless(folder), caseless(name))
            for folder in folders
        )

    def may_match_below(self, folder: PathTarget) -> bool:
        path = self._pick(folder)
        if path is None:
            return False
        if self.base == folder.absolute:
            return True
        ours, theirs = self.prefix + "/", path + "/"
        if self._caseless:
            ours, theirs = caseless(ours), caseless(theirs)
        return not self.prefix or ours.startswith(theirs) or theirs.startswith(ours)

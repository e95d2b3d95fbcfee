"""Reading a command's arguments as its program would, for the patterns that restrict.

No table knows every program. Where it is not known whether an option takes a value, both readings
are tried. Nothing here is used for a pattern that allows.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from fumehood.frozen import frozen

from .wildcards import name_matches

Words = tuple[str, ...]

_MAX_READINGS = 8  # Of where one operand stands.
_GIT_VALUED = frozenset(
    {"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source"}
)
"""All those before git's subcommand that take the next word."""
_NEVER_VALUED = frozenset(
    {"--", "-0", "-q", "--quiet", "--silent", "--verbose", "--offline", "--yes"}
)
_TEXT_OPTIONS = {"git": ("-m", "--message", "--grep")}
"""Their values are prose, which may look like an option."""
# `-name` is one option to these, and not four.
_UNBUNDLED = frozenset({"find", "go", "java", "gcc", "openssl", "terraform", "tofu", "ffmpeg"})
_SAME_OPTION = {
    "rm": {"-R": "-r", "--recursive": "-r", "--force": "-f"},
    "cp": {"-R": "-r", "--recursive": "-r", "--force": "-f"},
    "chmod": {"--recursive": "-R"},
    "chown": {"--recursive": "-R"},
    "git": {"--force": "-f", "--force-with-lease": "-f", "--delete": "-d"},
    "docker": {"--force": "-f", "--all": "-a"},
    "npm": {"--global": "-g"},
    "curl": {"--request": "-X", "--data": "-d", "--upload-file": "-T", "--insecure": "-k"},
}
_SAME_SUBCOMMAND = {
    "npm": {"pu": "publish", "pub": "publish", "publ": "publish", "publi": "publish"}
    | {"publis": "publish", "i": "install", "add": "install", "rm": "uninstall"},
}
_LONGER_FORMS = {
    "git": {"subtree push": "push", "send-pack": "push"},
    **dict.fromkeys(
        ("docker", "podman"),
        {"image rm": "rmi"}
        | {f"image {verb}": verb for verb in ("push", "pull", "build")}
        | {f"container {verb}": verb for verb in ("run", "exec", "rm", "kill", "stop")},
    ),
}
# Programs that run another, each with the subcommands that do so. With none, it always does.
_RUNNERS: dict[str, Words] = {
    **dict.fromkeys(("npx", "bunx", "pnpx", "uvx", "busybox", "doas", "ionice", "watch"), ()),
    **dict.fromkeys(("sudo", "env", "timeout", "nice", "xargs", "strace", "chronic"), ()),
    **dict.fromkeys(("taskset", "chrt", "coproc", "corepack"), ()),
    **dict.fromkeys(("pipx", "poetry", "pdm", "hatch", "pipenv", "conda"), ("run",)),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bundle"), ("exec", "dlx", "x")),
    "uv": ("run", "tool run"),
    "rustup": ("run *",),
    "flock": ("*",),
    "git": ("submodule foreach", "bisect run"),
}
_RUNNER = "\0"  # Stands for any of them, where it looks for the program to run.
_RUNNING_OPTIONS = frozenset({"-exec", "-execdir", "-ok", "-okdir"})


def program_of(word: str) -> str:
    """`/usr/bin/Python3.11` is `python`, and `twine@5` is `twine`."""
    name = posixpath.basename(word).lower()
    return re.sub(r"(?<=^python)[\d.]+$|(?<=^pip)[\d.]+$|(?<=.)(@|==).*", "", name)


def _is_option(word: str) -> bool:
    return len(word) > 1 and word[0] == "-"


def _next_operands(program: str, words: Words, start: int) -> Iterator[int]:
    """Where the first operand from `start` on may stand."""
    for index in range(start, len(words)):
        word, before = words[index], words[index - 1] if index > start else ""
        is_global = program == "git" and start == 1
        if _is_option(word) or (word[:1] == "+" and index == 1):  # As in `cargo +nightly`.
            continue
        if is_global and before in _GIT_VALUED:
            continue
        if program == _RUNNER and re.fullmatch(r"\w+=[^=].*|\w+=|[\d.]+[smhd]?", word):
            continue  # A variable or a duration.
        yield index
        if is_global or not _is_option(before) or "=" in before or before in _NEVER_VALUED:
            return


def _after(operands: Sequence[str], words: Words) -> set[int]:
    """Where the rest may begin, if these are the command's first operands."""
    program, starts = program_of(words[0]), {1}
    same = _SAME_SUBCOMMAND.get(program, {})
    for operand in operands:
        starts = {
            index + 1
            for start in sorted(starts)[:_MAX_READINGS]
            for index in _next_operands(program, words, start)
            if name_matches(same.get(operand, operand), same.get(words[index], words[index]))
        }
    return starts


def started_by(words: Words) -> Iterator[Words]:
    """The commands that this one may stand for, as `python -m twine` does for `twine`."""
    program = program_of(words[0])
    if program.startswith("git-"):
        yield ("git", program.removeprefix("git-"), *words[1:])
    for index, word in enumerate(words[1:], 1) if program == "python" else ():
        if module := re.fullmatch(r"-[BEIOPSbdqsuv]*m(.*)", word):
            yield (*filter(None, module.groups()), *words[index + 1 :])
        if module or not (_is_option(word) or words[index - 1] in ("-W", "-X")):
            break
    for longer, short in _LONGER_FORMS.get(program, {}).items():
        yield from ((program, short, *words[at:]) for at in sorted(_after(longer.split(), words)))
    if program == "find":
        yield from (words[i + 1 :] for i, word in enumerate(words) if word in _RUNNING_OPTIONS)
    if program in _RUNNERS:
        for subcommand in _RUNNERS[program] or ("",):
            for start in sorted(_after(subcommand.split(), words))[:_MAX_READINGS]:
                firsts = islice(_next_operands(_RUNNER, words, start), _MAX_READINGS)
                yield from (words[index:] for index in firsts)


def git_alias(words: Words) -> tuple[Words, str, Words] | None:
    """For `git -c alias.p=push p x`: the words before `p`, the alias's text, and those after."""
    at = next(_next_operands("git", words, 1), 0) if program_of(words[0]) == "git" else 0
    for setting in reversed(words[1:at]):
        name, _, text = setting.partition("=")
        if name.lower() == f"alias.{words[at].lower()}":
            return words[:at], text, words[at + 1 :]
    return None


def _options(program: str, words: Words) -> set[str]:
    """Each under one name, and `-rf` as `-r` and `-f`."""
    found, prose = set(), _TEXT_OPTIONS.get(program, ())
    for before, word in pairwise(words):
        if word == "--":
            break
        if not _is_option(word) or before in prose:
            continue
        if word[1] == "-" or program in _UNBUNDLED:
            found |= {word, word.partition("=")[0]}
            continue
        for letter in word[1:]:
            found.add(f"-{letter}")
            if f"-{letter}" in prose or not letter.isalnum():
                break
    same = _SAME_OPTION.get(program, {})
    if program == "git" and "push" in words and any(word[:1] == "+" for word in words):
        found.add("-f")
    shortened = [option for option in found if option[1] == "-" and len(option) > 3]
    found |= {name for name in same for option in shortened if name.startswith(option)}
    return {same.get(option, option) for option in found}


@frozen
class Arguments:
    """What a restricting pattern requires of a command, in whatever order it has its options."""

    program: str
    leading: Words
    """The operands before the pattern's first option. They must be the command's first."""
    later: Words
    """The other operands, which must follow in this order."""
    options: frozenset[str]

    @classmethod
    def of(cls, words: Words) -> "Arguments | None":
        """None if a wildcard leaves it open which words are the program and its options."""
        if "*" in words[0] or any("*" in word for word in words if _is_option(word)):
            return None
        program, rest = program_of(words[0]), words[1:]
        first = next((i for i, word in enumerate(rest) if _is_option(word)), len(rest))
        end = rest.index("--") if "--" in rest else len(rest)
        later = (w for i, w in enumerate(rest) if i >= end or (i > first and not _is_option(w)))
        return cls(program, rest[:first], tuple(later), frozenset(_options(program, words)))

    @property
    def literals(self) -> list[str]:
        operands = () if self.program in _SAME_SUBCOMMAND else (*self.leading, *self.later)
        return [self.program, *(piece for word in operands for piece in word.lower().split("*"))]

    def fit(self, words: Words) -> bool:
        if program_of(words[0]) != self.program or not (starts := _after(self.leading, words)):
            return False
        rest = (part for word in words[min(starts) :] for part in self._with_value(word))
        if not all(any(name_matches(wanted, word) for word in rest) for wanted in self.later):
            return False
        given = _options(self.program, words) if self.options else set()
        # git and GNU programs take the start of a long option for the whole.
        shortened = tuple(option for option in given if option[1] == "-" and len(option) > 3)
        return all(
            option in given or (self.program in _SAME_OPTION and option.startswith(shortened))
            for option in self.options
        )

    def _with_value(self, word: str) -> Iterator[str]:
        """An option of the pattern may have its value attached: `-XPOST`, `--request=POST`."""
        yield word
        if word.startswith("--"):
            if "=" in word and self.options & _options(self.program, ("", word)):
                yield word.partition("=")[2]
        elif _is_option(word):
            yield from (word[at + 1 :] for at, c in enumerate(word[:8]) if f"-{c}" in self.options)

    def include(self, other: "Arguments") -> bool:
        """Whether every command that fits `other` fits these. A yes is always right."""
        if self.program != other.program or not self.options <= other.options:
            return False
        if self.later:
            return (self.leading, self.later) == (other.leading, other.later[: len(self.later)])
        pairs = zip(self.leading, other.leading, strict=False)
        return len(self.leading) <= len(other.leading) and all(a in (b, "*") for a, b in pairs)

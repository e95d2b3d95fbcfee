"""Restricting paths that match nothing in a workspace, although something very like them is there.

Guarantees: what is added only restricts, and never for a pattern that matches something as it is
written, or that starts with `./`.
"""

import operator
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from glob import iglob
from itertools import product, takewhile
from typing import Protocol

from fumehood.frozen import frozen

from ..patterns.paths import PathGlob, PathTarget, caseless, glob_matches
from ..rule import Context, Layer, Pattern, PolicyFile, Rule
from ..verdict import PATH_ACTIONS, Action

_NOT_YOURS = re.compile(r"/(\.git|node_modules|site-packages|dist-packages)/")
_BELOW = "/\0/\0"  # Stands for whatever a folder holds.
_FEW_SEARCHES = 30  # Beyond these, a set of all names is worth making.
_SHORTEST_MISSPELT = 6
_SEPARATOR = re.compile(r"[,;|\s]+")


class Listing(Protocol):
    """The names in a folder: `d` for a folder, and a capital letter for what is hidden."""

    @property
    def kinds(self) -> Mapping[str, str]: ...


@frozen
class NearMiss:
    """A pattern, and how it was probably meant."""

    file: PolicyFile
    rule: Rule
    effect: str
    action: Action
    pattern: Pattern
    meant: str
    more: tuple[str, ...]
    """The patterns that hold besides. Empty if it matches something, and so keeps its meaning."""
    example: str = ""

    @property
    def sentence(self) -> str:
        text = self.pattern.text
        if self.more:
            return f"`{text}` matches nothing here, so it is taken as `{self.meant}`"
        verb = "hide" if self.action is Action.READ else "cover"
        return f"`{text}` does not {verb} {self.example}; `{self.meant}` would"

    @property
    def advice(self) -> str:
        text = self.pattern.text
        other = "" if text[0] == "/" else f", or `./{text}` to mean no more"
        return f"{self.sentence}. Write that{other}"

    def as_file(self) -> PolicyFile:
        """An `ask` goes into an untrusted file, where it can open no lock and lift no deny."""
        rule, text = self.rule, self.pattern.text
        why = f"{rule.why} ({self.sentence}.)".strip()
        lists = {self.action: tuple(Pattern(more, rule.origin, why) for more in self.more)}
        if self.action is Action.READ and text[0] != "/":  # Making a match would end all this.
            lists[Action.WRITE] = (Pattern(text, rule.origin, why),)
        rule = replace(rule.restrictions(), ask={}, deny={}, only={})
        rule = replace(rule, deny=lists) if self.effect == "deny" else replace(rule, ask=lists)
        layer = self.file.layer if self.effect == "deny" else Layer.PROJECT
        key = ascii((rule.origin, self.action, self.more))
        return PolicyFile(self.file.path, layer, key, (rule,), folder=self.file.folder)


class NearMisses:
    """Compares patterns with a workspace's listings, by folder."""

    def __init__(self, folders: Mapping[str, Listing], context: Context) -> None:
        self._folders, self._context = folders, context

    def of(self, file: PolicyFile) -> Iterator[NearMiss]:
        tops = () if file.layer is Layer.PROJECT else self._context.tops
        bases = (file.folder or self._context.workspace, *tops)
        for rule, effect in product(file.rules, ("deny", "ask")):
            for action, patterns in getattr(rule, effect).items():
                for pattern in patterns if action in PATH_ACTIONS else ():
                    for found in self._readings(pattern.text, action, bases):
                        yield NearMiss(file, rule, effect, action, pattern, *found)

    def _readings(
        self, text: str, action: Action, bases: tuple[str, ...]
    ) -> Iterator[tuple[str, tuple[str, ...], str]]:
        if text.startswith(("./", "~", "/**")) or "[" in text:
            return
        if text[0] == "/":  # In a .gitignore, that is the project's top.
            first, fixed = text.split("/")[1], re.split(r"[^/]*[*?]", text)[0]
            if (action is not Action.READ and not os.path.lexists(f"/{first}")) or (
                self._everything.has(first) and (fixed == "/" or not os.path.lexists(fixed))
            ):
                yield text.lstrip("/"), (text.lstrip("/"),), ""
            return
        for piece in pieces if len(pieces := _SEPARATOR.split(text)) > 1 else ():
            if piece.strip("*/") and self._matches(piece, bases) and not self._matches(text, bases):
                yield piece, (piece,), ""
        yield from self._respelt(text, bases)
        is_wild = _ends_in_wildcard(text)
        for meant in _wider(text, action, bases[0]):
            is_folder = meant == f"{text}/**"  # It names a folder, and nothing in that.
            names = self._subfolders if is_folder else self._everything
            if not names.has(_last_name(text)):
                continue
            if not (is_wild and action is Action.READ) and self._matches(text, bases):
                return
            missed = self._missed(text, meant, bases, names)
            if example := next(missed, None):
                # Naming the very paths keeps `**/logs` from also hiding git's.
                more = (meant,) if is_wild else (example, *missed)
                shown = self._target(example).relative or "."
                yield meant, () if self._matches(text, bases) else more, shown

    def _respelt(self, text: str, bases: tuple[str, ...]) -> Iterator[tuple[str, tuple[()], str]]:
        """A name that is one letter from one that is there. That is only said: it may be meant."""
        folder, parts = "", text.split("/")
        for number, part in enumerate(parts):
            names = self._folders[folder].kinds if folder in self._folders else {}
            if part not in names:
                alike = next((name for name in names if _is_one_letter_from(part, name)), None)
                if alike and not self._matches(text, bases):
                    meant = "/".join([*parts[:number], alike, *parts[number + 1 :]])
                    yield meant, (), f"{folder}/{alike}".lstrip("/")
                return
            folder = f"{folder}/{part}".lstrip("/")

    def _matches(self, text: str, bases: tuple[str, ...]) -> bool:
        """Whether it holds for anything that is there, also above the workspace."""
        globs = [PathGlob(text, "", restricts=True, base=base) for base in bases]
        whole = text.removesuffix("/**")
        found = (f"{b}/{p}" for b in bases for p in iglob(whole, root_dir=b, include_hidden=True))
        if any(self._fits(globs, path, "d" if os.path.isdir(path) else "f") for path in found):
            return True
        if _ends_in_wildcard(text) and "**" not in text:
            return False
        return any(self._fits(globs, *entry) for entry in self._everything.named(_last_name(text)))

    def _missed(
        self, text: str, meant: str, bases: tuple[str, ...], names: "_Names"
    ) -> Iterator[str]:
        """The visible paths that only the wider pattern holds for."""
        written, wider = (
            [PathGlob(each, "", restricts=True, base=base) for base in bases]
            for each in (text, meant)
        )
        for path, kind in names.named(_last_name(text)):
            if kind.isupper() or _NOT_YOURS.search(path.removeprefix(self._context.workspace)):
                continue
            if names is self._subfolders:
                is_near = self._fits(written, path, "f")
            else:
                is_near = self._fits(wider, path, kind)
            if is_near and not self._fits(written, path, kind):
                yield path

    def _fits(self, globs: list[PathGlob], path: str, kind: str) -> bool:
        target = self._target(path + _BELOW if kind in "dD" else path)
        return any(glob.matches(target) for glob in globs)

    def _target(self, path: str) -> PathTarget:
        return PathTarget.parse(path, self._context.workspace, "")

    @cached_property
    def _everything(self) -> "_Names":
        kinds = {folder: listing.kinds for folder, listing in self._folders.items()}
        return _Names(self._context.workspace, kinds)

    @cached_property
    def _subfolders(self) -> "_Names":
        kinds: dict[str, dict[str, str]] = {}
        for path in filter(None, self._folders):
            parent, _, name = path.rpartition("/")
            kinds.setdefault(parent, {})[name] = "d"
        return _Names(self._context.workspace, kinds)


class _Names:
    """Finds a name in a tree, mostly by searching text, which is far quicker than matching."""

    def __init__(self, root: str, kinds: Mapping[str, Mapping[str, str]]) -> None:
        self._root, self._kinds, self._searches = root, kinds, 0
        self._text = caseless("/".join([root, *map("/".join, kinds.values()), ""]))

    @cached_property
    def _all(self) -> frozenset[str]:
        return frozenset(self._text.split("/"))

    def has(self, name: str) -> bool:
        """It may say yes wrongly."""
        self._searches += 1
        if self._searches > _FEW_SEARCHES and not re.search(r"[*?]|^$", name):
            return caseless(name) in self._all
        return bool(name) and _longest_literal(name) in self._text

    def named(self, name: str) -> Iterator[tuple[str, str]]:
        """The absolute paths with such a name, and what lies directly in them, with their kinds."""
        if not self.has(name):
            return
        wanted, literal = caseless(name), _longest_literal(name)
        parts, inside = self._root.split("/"), set()
        if any(glob_matches(wanted, caseless(part)) for part in parts):
            inside.add("")
            yield from (("/".join(parts[:end]), "d") for end in range(2, len(parts) + 1))
        for folder, kinds in self._kinds.items():
            if folder not in inside and literal not in caseless(f"/{'/'.join(kinds)}/"):
                continue
            for entry, kind in kinds.items():
                path = f"{folder}/{entry}".lstrip("/")
                if glob_matches(wanted, caseless(entry)):
                    inside.add(path)
                if path in inside or folder in inside:
                    yield f"{self._root}/{path}", kind


def _is_one_letter_from(written: str, name: str) -> bool:
    """With a letter added, dropped or replaced, or two swapped. Short names differ so by chance."""
    if abs(len(written) - len(name)) > 1 or len(name) < _SHORTEST_MISSPELT:
        return False
    one, other = caseless(written), caseless(name)
    for _ in range(2):  # What they share at the start, and then at the end.
        shared = sum(takewhile(bool, map(operator.eq, one, other)))
        one, other = one[shared:][::-1], other[shared:][::-1]
    is_swap = len(one) == 2 and one == other[::-1]
    return (one + other).isalpha() and (is_swap or max(len(one), len(other)) == 1)


def _longest_literal(name: str) -> str:
    return max(re.split(r"[*?]+", f"/{caseless(name)}/"), key=len)


def _last_name(text: str) -> str:
    return next((part for part in reversed(text.split("/")) if part.strip("*")), "")


def _ends_in_wildcard(text: str) -> bool:
    return bool(re.search(r"[*?]", text.removesuffix("/**").rstrip("/").rpartition("/")[2]))


def _wider(text: str, action: Action, base: str) -> Iterator[str]:
    """How else it may be meant."""
    folder, _, name = text.rstrip("/").rpartition("/")
    first, _, rest = text.partition("/")
    if rest.strip("*/") and first == os.path.basename(base):
        yield rest
    elif not text.startswith("**") and (action is Action.READ or not folder):
        yield f"**/{text}"
    if re.search(r"[*?]", name) and "**" not in name and text[-1] != "/":
        yield f"{text}/**"
        if folder and not folder.endswith("**") and name != "*":
            yield f"{folder}/**/{name}"

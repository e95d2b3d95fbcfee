"""The places that a program's texts are read from, each with its own bounds."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fumehood.policy import ReadAccess
from fumehood.runtime.gate import Gate
from fumehood.runtime.skills.manifest import MAX_BYTES
from fumehood.runtime.tools.files.access import shown_names, shown_text
from fumehood.sandbox import leads_through, within
from fumehood.sandbox.view.reader import ViewReader

_MAX_DEPTH = 4


class Tree(NamedTuple):
    """`names` tells of each name whether it is a folder's."""

    text: Callable[[str], bytes | None]
    names: Callable[[str], dict[str, bool]]


def workspace_tree(reader: ViewReader) -> Tree:
    """What a call could read."""
    return Tree(lambda path: shown_text(reader, path, MAX_BYTES), partial(shown_names, reader))


def users_tree(gate: Gate, note: Callable[[str], object] = str) -> Tree:
    """Neither fumehood's state, nor a hidden file, nor what the workspace has a say in."""
    tree = _host_tree(gate, lambda real: not within(real, str(gate.state.folder)))

    def text(path: str) -> bytes | None:
        if not leads_through(path, gate.root):
            return tree.text(path)
        if os.path.isfile(path) and not within(path, gate.root):
            note(f"left out: {path} links into the workspace.")
        return None

    return Tree(text, tree.names)


def above_tree(gate: Gate, note: Callable[[str], object]) -> Tree:
    """The folders above the workspace, which may be the rest of a stranger's repository."""
    tree = users_tree(gate, note)

    def text(path: str) -> bytes | None:
        if within(real := os.path.realpath(path), os.path.dirname(path)) and real.endswith(".md"):
            return tree.text(path)
        note(f"left out: {path} is a symlink, and not to a Markdown file below its own folder.")
        return None

    return Tree(text, tree.names)


def folder_tree(gate: Gate, folder: str) -> Tree:
    """A stranger's folder, which no symlink leads out of."""
    return _host_tree(gate, lambda real: within(real, folder), is_open=True)


def _host_tree(gate: Gate, may_read: Callable[[str], bool], *, is_open: bool = False) -> Tree:
    access = ReadAccess(gate.policies.current(), gate.chain())
    hides = partial(access.hides, is_folder=False, on_purpose=True, toolchain=is_open)

    def text(path: str) -> bytes | None:
        if may_read(real := os.path.realpath(path)) and not any(map(hides, {path, real})):
            with contextlib.suppress(OSError):
                if os.path.isfile(real) and os.path.getsize(real) <= MAX_BYTES:
                    return Path(real).read_bytes()
        return None

    def names(folder: str) -> dict[str, bool]:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            if not is_open or may_read(os.path.realpath(folder)):
                return {entry.name: entry.is_dir() for entry in entries}
        return {}

    return Tree(text, names)


def markdown_below(tree: Tree, folder: str, depth: int = 0) -> Iterator[str]:
    for name, is_folder in sorted(tree.names(folder).items()):
        if is_folder and depth < _MAX_DEPTH:
            yield from markdown_below(tree, f"{folder}/{name}", depth + 1)
        elif name.endswith(".md"):
            yield f"{folder}/{name}"

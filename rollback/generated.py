"""Recognising the folders that a tool fills, such as a venv, to show each as one line of a diff.

A folder is known by a file that its tool leaves in it. A call can forge such a file, so one that
the call adds to a folder which was already there does not count.
"""

import os
from collections.abc import Callable, Mapping

from .change import Change, Workspace, folders_above, parent_of

MARKERS = frozenset(
    {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", ".rustc_info.json", "CMakeCache.txt"}
    | {"meson-private", "maven-status", ".package-lock.json", ".modules.yaml"}
    | {".yarn-integrity", ".yarn-state.yml"}
)
_SOURCES = (".git", "CMakeLists.txt", "meson.build", "Cargo.toml", "pyproject.toml", "setup.py")
_BUILT_BY = {
    "node_modules": "package.json",
    "target": "Cargo.toml pom.xml build.sbt",
    "build": "Makefile build.gradle build.gradle.kts setup.py pyproject.toml package.json",
    "dist": "setup.py pyproject.toml package.json",
}


def generated_folders(
    changes: Mapping[str, Change], workspace: Workspace, ignored: Callable[[list[str]], set[str]]
) -> set[str]:
    """Those that hold some of the changes, and lie in no other. `ignored` asks git."""
    packages = {parent_of(parent_of(path)) for path in changes if path.endswith("/package.json")}

    def is_new(path: str) -> bool:
        return path in changes and not changes[path].before

    def has(folder: str, name: str) -> bool:
        path = os.path.join(folder, name)
        return path in changes or (not is_new(folder) and os.path.lexists(workspace.locate(path)))

    def is_output(folder: str) -> bool:
        """Some tools leave no marker. Their folder is beside their project file, and ignored."""
        above, name = os.path.split(folder)
        is_beside = any(has(above, file) for file in _BUILT_BY.get(name, "").split())
        return is_beside and bool(ignored([f"{folder}/file"]))

    def is_generated(folder: str) -> bool:
        markers = (marker for marker in MARKERS if has(folder, marker))
        is_known = (
            (folder in packages and os.path.basename(folder) == "node_modules")
            or any(is_new(folder) or not is_new(f"{folder}/{marker}") for marker in markers)
            or is_output(folder)
        )
        return is_known and not any(has(folder, source) for source in _SOURCES)

    found, skipped = set[str](), set[str]()
    for folder in sorted(folders_above(changes)):
        if parent_of(folder) in skipped or os.path.basename(folder) == ".git":
            skipped.add(folder)
        elif is_generated(folder):
            found.add(folder)
            skipped.add(folder)
    return found

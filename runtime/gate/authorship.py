"""Influence follows files: whoever reads a subject's unreviewed text is influenced by it.

Guarantees: a call's conversation has the influence before the call's next byte leaves its sandbox,
and the call's own requests are judged by it from then on.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import astuple, replace

from fumehood.policy import Subject
from fumehood.rollback import AuthoredFile
from fumehood.runtime.result import listed
from fumehood.runtime.state.state import State
from fumehood.sandbox import within

from .authority import Influence


def as_authors(subjects: Iterable[Subject]) -> set[str]:
    return {json.dumps(astuple(replace(subject, chosen=False))) for subject in subjects}


def subjects_of(files: Iterable[AuthoredFile]) -> list[Subject]:
    authors = dict.fromkeys(author for file in files for author in file.authors)
    return [Subject(*json.loads(author)) for author in authors]


def authored_files(
    state: State, root: str, known: Iterable[Subject] = (), below: Collection[str] | None = None
) -> list[AuthoredFile]:
    """Those with an author besides `known`; with `below`, only at or below these real paths."""
    if not (state.folder / "checkpoints.db").exists() and state.is_lasting:
        return []
    list_older(state)
    files = state.history.authors.files(root, as_authors(known))
    return [f for f in files if below is None or any(within(f.path, top) for top in below)]


def list_older(state: State) -> None:
    """Finish the migration of the checkpoints to version 3, which SQL alone cannot do."""
    for call in state.history.authors.unlisted():
        is_reviewed = any(q.holds_stage and q.state == "allowed" for q in state.queue.about(call))
        changes = None if is_reviewed else state.history.changes_of(call)
        state.history.authors.list_older(call, changes or ())


class FileInfluence:
    """Turns what one call opens into influence."""

    def __init__(
        self, state: State, call: str, root: str, influence: Influence, chain: Iterable[Subject]
    ) -> None:
        self._state, self._call, self._root = state, call, root
        self._influence, self._chain = influence, tuple(chain)
        self._files: dict[str, set[AuthoredFile]] = {}
        self.notes: list[str] = []

    def tracked(self) -> Collection[str]:
        known = (*self._influence.subjects, *self._chain)
        for file in authored_files(self._state, self._root, known):
            self._files.setdefault(file.path, set()).add(file)
        return list(self._files)

    @property
    def possible_subjects(self) -> list[Subject]:
        return subjects_of(file for files in self._files.values() for file in files)

    def read(self, paths: Collection[str]) -> None:
        files = [file for path in sorted(paths) for file in self._files[path]]
        known = as_authors((*self._influence.subjects, *self._chain))
        files = [file for file in files if not known.issuperset(file.authors)]
        if not (new := [s for s in subjects_of(files) if not as_authors([s]) <= known]):
            return
        self._influence.add(new)
        names = list(dict.fromkeys(subject.name for subject in new))
        shown = list(dict.fromkeys(file.path.removeprefix(f"{self._root}/") for file in files))
        self._state.audit.append("influence", call=self._call, subjects=names, paths=shown[:100])
        self.notes.append(
            f"influenced by {listed(names)}, whose unreviewed text is in {listed(shown)}. "
            "`fumehood influence` lists such files."
        )

"""Trusting a project, so that its policy's allow rules take effect.

Guarantees: what is pinned is what the review showed, even if the files have changed since.
"""

import os
import time
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.policy import Layer, Policy, PolicyFile, Subject
from fumehood.policy.review import Difference, gains
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.host.atomic import replace_file
from fumehood.runtime.skills import list_skills, load_skill
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.projects import (
    PROJECT_POLICY,
    folders_up,
    foreign_error,
    is_foreign_project,
)
from fumehood.runtime.state.state import OnState, PathLike, workspace_at
from fumehood.runtime.state.trust_record import TrustRecord, record_path
from fumehood.sandbox import within


@frozen
class Project:
    """A project's policy and skills, as `Trust.review` found them."""

    workspace: str
    policy: str
    """The SHA-256 of its policy file."""
    skills: tuple[Subject, ...]
    gains: tuple[Difference, ...]
    """What takes effect only once it is trusted."""
    state: str
    """`trusted`, `untrusted`, or `changed` since it was trusted."""
    changed: tuple[str, ...]
    """The policy file and the skills that are new or were edited since then."""


class Trust(OnState):
    """Reviews, grants and revokes the user's trust in projects."""

    def __init__(self, *, home: PathLike | None = None) -> None:
        super().__init__(home)
        self._home = home

    @explained()
    def review(self, workspace: PathLike = ".") -> Project | None:
        """What the nearest project at or above a workspace would gain. None if there is none."""
        root = self._nearest(here := workspace_at(workspace))
        if root != here and is_foreign_project(path := f"{root}/{PROJECT_POLICY}"):
            raise foreign_error(path, "cannot be trusted from here")
        policy = Policies(root, self._state.user_policy, {}).current()
        file = next(
            (file for file in policy.files if file.layer is Layer.PROJECT and not file.folder), None
        )
        if file is None:
            return None
        skills, state, changed = self._skills(root, policy, file), "untrusted", []
        if record := self._record(record_path(self._state.folder, root)):
            pinned = {(s.name, s.source, s.digest) for s in record.skills}
            changed = [PROJECT_POLICY] if record.policy != file.digest else []
            changed += [s.name for s in skills if (s.name, s.source, s.digest) not in pinned]
            state = "changed" if changed else "trusted"
        return Project(root, file.digest, skills, tuple(gains(file)), state, tuple(changed))

    def _nearest(self, workspace: str) -> str:
        paths = {folder or "/": f"{folder}/{PROJECT_POLICY}" for folder in folders_up(workspace)}
        own = str(self._state.user_policy)
        return next((f for f, p in paths.items() if p != own and os.path.lexists(p)), workspace)

    def _skills(self, root: str, policy: Policy, file: PolicyFile) -> tuple[Subject, ...]:
        """The skills in the project's skill folders, and others in it that its policy pins."""
        listed = [f.path for f in list_skills(root, home=self._home) if not f.installed]
        sources = (policy.source_of(pin, file) for pin in file.pins.values())
        pinned = [Path(source) for source in sources if source]
        found = {}
        for folder in (path for path in (*listed, *pinned) if within(str(path), root)):
            try:
                subject = load_skill(folder, root, home=self._home).subject
            except FumehoodError:
                continue  # It cannot run, and fixing it changes its digest.
            found[subject.source] = Subject(subject.name, subject.source, subject.digest)
        return tuple(found.values())

    @explained()
    def trust(self, project: Project) -> None:
        record = TrustRecord(project.workspace, project.policy, project.skills, time.time())
        skills = {subject.source: subject.digest for subject in project.skills}
        self._state.audit.append(
            "trust", workspace=record.workspace, policy=record.policy, skills=skills
        )
        path = record_path(self._state.folder, project.workspace)
        path.parent.mkdir(exist_ok=True)
        replace_file(path, record.to_bytes())

    @explained()
    def revoke(self, workspace: PathLike = ".") -> bool:
        """False if it was not trusted. The workspace need not be there any more."""
        root = os.path.realpath(workspace)
        if not record_path(self._state.folder, root).exists():
            root = self._nearest(root)
        if not (path := record_path(self._state.folder, root)).exists():
            return False
        path.unlink()
        self._state.audit.append("trust revoked", workspace=root)
        return True

    @explained()
    def projects(self) -> dict[str, str]:
        """Each workspace that was trusted, with its state now, which may also be `gone`."""
        records = filter(None, map(self._record, self._state.folder.glob("trust/*.json")))
        return {root: self._state_of(root) for root in sorted(r.workspace for r in records)}

    def _state_of(self, root: str) -> str:
        if not os.path.lexists(f"{root}/{PROJECT_POLICY}"):
            return "gone"
        try:
            project = self.review(root)
        except FumehoodError:
            return "changed"  # It was valid when it was trusted.
        return project.state if project else "gone"

    def _record(self, path: Path) -> TrustRecord | None:
        return TrustRecord.parse(path.read_bytes(), path) if path.exists() else None

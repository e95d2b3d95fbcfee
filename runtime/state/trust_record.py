"""What `fumehood trust` has pinned for one workspace, as it is stored."""

import hashlib
import json
import os
from pathlib import Path

from fumehood.frozen import frozen
from fumehood.policy import PolicyError, Subject
from fumehood.runtime.errors import FumehoodError

VERSION = 1


@frozen
class TrustRecord:
    """A project's policy and skills, by the digests that the user trusted."""

    workspace: str
    policy: str
    """The digest of the project's policy file."""
    skills: tuple[Subject, ...]
    time: float

    def to_bytes(self) -> bytes:
        skills = [{"name": s.name, "source": s.source, "digest": s.digest} for s in self.skills]
        fields = {"workspace": self.workspace, "policy": self.policy, "time": self.time}
        return json.dumps({"version": VERSION, **fields, "skills": skills}, indent=1).encode()

    @classmethod
    def parse(cls, data: bytes, path: Path | str) -> "TrustRecord":
        try:
            body = json.loads(data)
            if body["version"] != VERSION:
                raise FumehoodError(f"{path} is from a newer fumehood", fix="upgrade fumehood")
            skills = tuple(Subject(s["name"], s["source"], s["digest"]) for s in body["skills"])
            return cls(body["workspace"], body["policy"], skills, body["time"])
        except (ValueError, TypeError, LookupError, PolicyError):
            fix = "remove it, and run `fumehood trust` in its project again"
            raise FumehoodError(f"{path} is damaged", fix=fix) from None


def record_path(state: Path, workspace: str) -> Path:
    return state / "trust" / f"{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32]}.json"

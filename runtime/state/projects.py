"""The projects that a workspace lies in.

Guarantees: a file above the workspace that another user could have written only restricts. No link
leads from it out of its project, and none of its text is shown to a person or a model.
"""

import os
import stat
from dataclasses import replace

from fumehood.policy import PolicyError, PolicyFile
from fumehood.sandbox import within

PROJECT_POLICY = ".fumehood/policy.yaml"


def folders_up(folder: str) -> list[str]:
    """A folder and all above it, the nearest first. The root is written as an empty string."""
    parts = folder.rstrip("/").split("/")
    return ["/".join(parts[:end]) for end in range(len(parts), 0, -1)]


def is_top(folder: str) -> bool:
    """Whether a repository or a project starts here."""
    return os.access(f"{folder}/.git", os.F_OK) or os.access(f"{folder}/{PROJECT_POLICY}", os.F_OK)


def is_foreign(path: str) -> bool:
    """Whether a file or a folder belongs to someone besides you and root, or is open to all."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    is_open = status.st_mode & stat.S_IWOTH and not stat.S_ISLNK(status.st_mode)
    return bool(is_open) or status.st_uid not in (0, os.geteuid())


def is_foreign_project(policy: str) -> bool:
    return is_foreign(os.path.dirname(policy)) or is_foreign(policy)


def check_links(policy: str) -> None:
    """Raises if a project's file is a link to something outside that project."""
    if not within(os.path.realpath(policy), folder_of(policy)):
        raise foreign_error(policy, "is a symlink that leads out of its project")


def folder_of(policy: str) -> str:
    return policy.removesuffix(f"/{PROJECT_POLICY}") or "/"


def foreign_error(policy: str, fault: str, line: int | None = None) -> PolicyError:
    return PolicyError(
        f"this policy above the workspace {fault}, and another user owns it or can change it; "
        "have it mended or removed, or work in a folder that is not below it",
        policy,
        line,
    )


def without_text(file: PolicyFile) -> PolicyFile:
    """A rule's `why` reaches the model with each refusal, and could carry instructions."""
    rules = []
    for rule in file.rules:
        lists = {
            effect: {
                action: tuple(replace(pattern, why="") for pattern in patterns)
                for action, patterns in getattr(rule, effect).items()
            }
            for effect in ("ask", "deny", "only")
        }
        rules.append(replace(rule, why="", allow={}, env=(), **lists))  # type: ignore[arg-type]
    return replace(file, rules=tuple(rules))

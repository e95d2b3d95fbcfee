"""Where an installed skill came from."""

from typing import Literal

from fumehood.frozen import frozen


@frozen
class Origin:
    via: Literal["folder", "archive", "git"]
    location: str
    """A URL, or an absolute path."""
    path: str = ""
    """The subfolder there."""
    ref: str = ""
    """The branch, tag or commit that an update follows; by default, the repository's own."""
    commit: str = ""

    @property
    def source(self) -> str:
        """What a policy pins. A folder's skill has the same, whether it is installed or not."""
        is_below = self.via == "folder" and self.path
        return f"{self.location.rstrip('/')}/{self.path}" if is_below else self.location

    def __str__(self) -> str:
        details = (self.path * (self.via != "folder"), self.ref, self.commit[:12])
        told = ", ".join(dict.fromkeys(filter(None, details)))
        return f"{self.source} ({told})" if told else self.source


def subject_name(name: str) -> str:
    """An installed plugin's name has its kind already, and a skill's has none."""
    return name if name.startswith("plugin:") else f"skill:{name}"

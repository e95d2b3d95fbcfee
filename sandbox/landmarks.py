"""What judging must know of a workspace beyond the changed paths themselves."""

from fumehood.frozen import frozen

from .git_layout import git_folders, may_name_hooks
from .survey import Survey


@frozen
class Landmarks:
    """All paths are relative to the workspace."""

    links: tuple[str, ...]
    git_folders: tuple[str, ...]
    """Those that git takes for its own, although they are not called `.git`."""
    hooked: tuple[str, ...]
    """Working trees whose own settings may name hooks or further settings."""

    @classmethod
    def of(cls, survey: Survey) -> "Landmarks":
        return cls(
            tuple(survey.of_kind("lL")),
            tuple(folder for folder in git_folders(survey) if "/.git/" not in f"/{folder}/"),
            tuple(top for top in survey.holding(".git") if may_name_hooks(f"{survey.root}/{top}")),
        )

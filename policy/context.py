"""What rules need to know of the machine."""

from fumehood.frozen import frozen

from .rule import Layer


@frozen
class Context:
    workspace: str
    home: str
    user: str = ""
    groups: frozenset[str] = frozenset()
    account_home: str = ""
    """The home folder in the system's list of users, which no variable can move."""
    project: str = ""
    """The folder that the project's file is of, where that is not the workspace."""

    def home_for(self, layer: Layer) -> str:
        """What `~` is in a file of this layer."""
        return self.account_home if layer is Layer.TEAM and self.account_home else self.home

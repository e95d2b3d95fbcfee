"""What fumehood itself has installed, which a wrapped program is given too."""

from contextlib import closing
from pathlib import Path


def has_own_servers(state: Path) -> bool:
    """Whether fumehood's own settings may name an MCP server. It imports little."""
    if (state / "mcp.json").exists():
        return True
    if not (state / "registry.db").exists():
        return False
    from fumehood.runtime.skills.installed.database import RegistryDb

    with closing(RegistryDb(state)) as db:
        return bool(db.installed("plugin"))

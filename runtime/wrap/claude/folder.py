"""Where Claude Code keeps its settings."""

import os

from fumehood.runtime.state.policies import user_home


def config_folder() -> str:
    """The host's. The program has its own at the same path."""
    named = os.environ.get("CLAUDE_CONFIG_DIR", "").strip()
    return os.path.abspath(os.path.expanduser(named)) if named else f"{user_home()}/.claude"

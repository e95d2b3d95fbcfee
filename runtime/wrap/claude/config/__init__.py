"""Claude Code's configuration inside its sandbox. `assemble.py` makes it anew at each start."""

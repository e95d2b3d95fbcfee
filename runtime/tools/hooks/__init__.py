"""Plugins in the Claude and Codex layout. They are read as data; their code runs in sandboxes."""

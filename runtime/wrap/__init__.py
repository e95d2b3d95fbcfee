"""Running another agent's program, unchanged, so that each command and edit is a call."""

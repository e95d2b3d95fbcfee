"""A running command's pipes, pty, signals and limits."""

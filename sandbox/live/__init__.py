"""Keeping a running command's mirror and the workspace in step, in both directions."""

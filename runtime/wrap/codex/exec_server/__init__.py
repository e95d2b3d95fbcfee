"""The one environment that Codex is given, in which each command, read and write is a call."""

"""Codex as a wrapped program."""

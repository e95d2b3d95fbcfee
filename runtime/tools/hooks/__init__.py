"""Runs plugins' hooks, in sandboxes, on the events that Claude Code and Codex define."""

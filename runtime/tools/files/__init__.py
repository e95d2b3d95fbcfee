"""Workspace files for a model: reading them, `@file` mentions, and instructions files."""

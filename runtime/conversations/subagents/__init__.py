"""Subagents: loops that work beside their parent's, one level deeper, and can only narrow."""

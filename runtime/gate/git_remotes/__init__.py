"""Fetches and pushes: their verdicts, their questions, and the channel for git over SSH."""

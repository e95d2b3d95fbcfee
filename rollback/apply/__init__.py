"""Fitting changes to a workspace, applying them atomically, and recovering from a crash."""

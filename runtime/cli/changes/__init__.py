"""Commands that approve, list, undo and recover changes."""

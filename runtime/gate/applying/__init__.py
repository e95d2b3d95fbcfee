"""Step 6: applying changes, or holding them for an answer."""

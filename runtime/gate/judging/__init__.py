"""Step 5: a verdict on each changed path."""

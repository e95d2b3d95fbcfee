"""Steps 2 and 3: what a sandbox is given, and what it may connect to."""

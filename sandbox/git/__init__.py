"""Making git work inside a sandbox, and checking what a call did with it."""

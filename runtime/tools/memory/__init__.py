"""Memory: a core that is always in the prompt, a daily log, and an archive to search."""

"""Learning: a review after a task, which may propose a memory or a skill."""

"""Running one step: a command, an agent, an approval or the planner."""

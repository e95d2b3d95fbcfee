"""The fields by which an author restricts a skill, a command or an agent."""

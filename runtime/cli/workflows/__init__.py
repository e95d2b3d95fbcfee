"""Commands for workflows, schedules and the worker fleet."""

"""A wrapped program's commands and file operations as calls, and the chain that each gets."""

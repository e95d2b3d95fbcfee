"""The model's tools beyond the shell and files, and plugins' hooks."""

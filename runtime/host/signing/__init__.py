"""Signing git objects on the host, with the key of the user."""

"""Durable workflows on DBOS. It is an extra, and reading a workflow does not need it."""

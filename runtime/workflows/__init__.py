"""Durable workflows on DBOS, an optional extra that parsing a workflow does not need."""

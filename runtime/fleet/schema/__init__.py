"""The fleet's schema in PostgreSQL, beside that of DBOS."""

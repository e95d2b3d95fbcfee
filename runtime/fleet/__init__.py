"""Workers on several machines that share one PostgreSQL, and the jobs that they run."""

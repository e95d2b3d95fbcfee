"""The worker process, and how it holds, runs and replicates a job."""

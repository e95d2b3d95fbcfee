"""Live calls and services: what they have finished writing is applied while they run."""

"""The models' protocols, retries and profiles."""

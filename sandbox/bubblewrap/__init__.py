"""The bubblewrap backend: the host's own system, in new namespaces."""

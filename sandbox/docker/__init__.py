"""The Docker backend: a fresh container for each call. It is imported only when it is used."""

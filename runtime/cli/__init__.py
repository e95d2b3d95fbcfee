"""The command line. It parses and prints; the rest is the API's."""

from .app import main

__all__ = ["main"]

"""The lines of a diff. Every call imports this, so `outline.py` has the work of making them."""

Line = tuple[str, str]
"""A role (`file`, `hunk`, `added`, `removed`, `context` or `note`), and raw text."""


def lines_of(text: str) -> list[str]:
    """As a shell sees them. `splitlines` would show the rest of a command as a line of its own."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []

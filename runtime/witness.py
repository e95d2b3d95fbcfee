"""For whoever must know, after a crash, how far a call had come."""

from typing import Protocol

from .result import Result


class Witness(Protocol):
    """Each method is called before the effect, and prevents it by raising a `FumehoodError`."""

    def reaching(self, call_id: str, place: str) -> None:
        """The call is about to make its first connection. This runs on the proxy's event loop."""

    def landing(self, call_id: str, so_far: Result) -> None:
        """It has ended with this status and output, and its changes are to land or be held."""

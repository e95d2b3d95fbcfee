"""One finding."""

from dataclasses import dataclass

BUG = "report this as a bug"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    fix: str = ""
    place: str = ""
    """For a probe of `full`: the backend and the stage, as in `docker overlay`."""

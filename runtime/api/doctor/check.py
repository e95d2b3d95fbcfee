"""One finding."""

from fumehood.frozen import frozen

BUG = "report this as a bug"


@frozen
class Check:
    name: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    fix: str = ""
    place: str = ""
    """For a probe of `full`: the backend and the stage, as in `docker overlay`."""

"""The type of doctor's results."""

from fumehood.frozen import frozen

BUG = "report this as a bug"


@frozen
class Check:
    """The result of one check or probe."""

    name: str
    status: str
    """`ok`, `warning` or `failed`."""
    detail: str
    fix: str = ""
    place: str = ""
    """For a probe of `full`: the backend and the stage, as in `docker overlay`."""

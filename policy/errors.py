"""The one error of this package."""


class PolicyError(Exception):
    """A file or a request that cannot be understood, with where and why."""

    def __init__(self, cause: str, file: str | None = None, line: int | None = None) -> None:
        place = ":".join(str(part) for part in (file, line) if part is not None)
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause = cause
        self.file = file
        self.line = line

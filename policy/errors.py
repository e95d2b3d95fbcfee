"""The one error of this package."""


class PolicyError(Exception):
    """An invalid policy file or request, with the place and the cause."""

    def __init__(self, cause: str, file: str | None = None, line: int | None = None) -> None:
        place = ":".join(str(part) for part in (file, line) if part is not None)
        super().__init__(f"{place}: {cause}" if place else cause)
        self.cause = cause
        self.file = file
        self.line = line

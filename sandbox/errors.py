"""The exceptions that sandboxes raise."""


class SandboxError(Exception):
    """No sandbox could be had, or its stage could not be read. Nothing was applied."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.fix = fix


class SetupError(SandboxError):
    """The sandbox failed before the command began, so another strategy may still be tried."""

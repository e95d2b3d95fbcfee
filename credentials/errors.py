"""What can go wrong in this package. No message ever holds a secret's value."""


class CredentialError(Exception):
    """A secret or its binding is not acceptable."""


class StoreError(Exception):
    """The store cannot be read or written just now. Nothing in it was lost."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.fix = fix

"""Telling the encrypted store's password, and fumehood's own prompt for it, from other text."""

import os
import secrets
from pathlib import Path

from .errors import StoreError
from .vault import SEALED

_PHRASE = "secrets.phrase"
_CONSONANTS, _VOWELS = "bdfgklmnprstvz", "aeiou"


def is_password(folder: Path, text: str) -> bool:
    """Whether this opens the encrypted store. That takes as long as unlocking, and keeps no key."""
    if not text or not (folder / SEALED).exists():
        return False
    from .encrypted import EncryptedKeyring

    try:
        EncryptedKeyring(folder / SEALED, lambda: text).get_password("", "")
    except StoreError:
        return False
    return True


def prompt_phrase(folder: Path) -> tuple[str, bool]:
    """The words that only the real prompt can show, and whether they have just been made up."""
    path = folder / _PHRASE
    if path.exists() and (phrase := path.read_text(errors="replace").strip()):
        return phrase, False
    letters = (_CONSONANTS, _VOWELS) * 2
    phrase = "-".join("".join(map(secrets.choice, letters)) for _ in range(3))
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        print(phrase, file=file)
    return phrase, True

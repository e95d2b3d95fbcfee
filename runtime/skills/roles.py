"""Which of a skill's files it runs, and which it only reads or hands out."""

import re

_MATERIAL = re.compile(
    r"(?i)(?:^|/)(?:assets|templates?|examples?|samples?|references?|docs|tests?|evals|fixtures"
    r"|node_modules|site-packages|\.venv)/"
)


def is_material(path: str) -> bool:
    """A template's `package.json`, or an example's imports, are not what the skill needs."""
    return _MATERIAL.search(path) is not None

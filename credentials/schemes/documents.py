"""Replacing fields at any depth of a JSON reply."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import CredentialError


def rewritten_json(
    body: bytes, changes: Callable[[Mapping[str, Any]], Mapping[str, str]]
) -> bytes | None:
    """`changes` is given each object. None if it is not JSON; the same bytes if none changes."""
    has_changed = False

    def visit(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal has_changed
        has_changed |= bool(new := changes(fields))
        return {**fields, **new}

    try:
        document = json.loads(body, object_hook=visit)
        return json.dumps(document).encode() if has_changed else body
    except RecursionError:
        raise CredentialError("the reply is nested too deeply to be searched") from None
    except ValueError:
        return None

"""Reading the team's policy file.

Guarantees: a machine that has pulled a policy never runs without one.
"""

import os

from fumehood.policy import PolicyError, PolicyReader

PULL_RECORD = "pulled.json"
_RESTORE = "No call runs until `sudo fumehood policy pull` restores it"


def read_team_policy(source: PolicyReader) -> bytes | None:
    """None only on a machine that has no team policy."""
    record = os.path.join(os.path.dirname(source.path), PULL_RECORD)
    try:
        data = source.read()
    except PolicyError as error:
        if not error.cause.startswith("cannot read"):
            raise
        fix = "No call runs until root restores it, and lets every user read it and its folder"
        raise PolicyError(f"{error.cause}. {fix}", source.path) from None
    if (data and not data.isspace()) or not os.path.lexists(record):
        return data
    state = "missing" if data is None else "empty"
    cause = f"the team's policy is {state}, though {record} says that this machine follows one"
    raise PolicyError(f"{cause}. {_RESTORE}", source.path)

"""The allows that a newly installed skill or plugin would get by its name alone.

Guarantees: those that applied to a removed skill do not pass to one from another source.
"""

from collections.abc import Iterator
from contextlib import suppress

from fumehood.policy import Policy, PolicyError
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.result import Outcome, listed
from fumehood.runtime.skills.installed.database import RegistryDb, Version
from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import State
from fumehood.runtime.state.trust_record import TrustRecord


def policies_in_force(state: State) -> Iterator[Policy]:
    """Those of this workspace and of each trusted project. A broken one allows nothing."""
    roots = {state.workspace}
    for file in (state.folder / "trust").glob("*.json"):
        with suppress(FumehoodError):
            roots.add(TrustRecord.parse(file.read_bytes(), file).workspace)
    for root in sorted(roots):
        with suppress(PolicyError):
            yield Policies(root, state.user_policy, {}, state.folder).current()


def check_name(version: Version, policies: list[Policy], db: RegistryDb) -> list[str]:
    """Returns the plan's note on such allows. Raises if they were another source's."""
    subject, source = f"{version.kind}:{version.name}", version.origin.source
    origins = {
        rule.origin
        for policy in policies
        if not any(subject in file.pins for file in policy.files)
        for file in policy.files
        for rule in file.rules
        if file.trusted and subject in rule.who and (rule.allow or rule.only or rule.env)
    }
    if not origins:
        return []
    rules = listed(sorted(origins), 5)
    if (former := db.former_source(version.name)) not in (None, source):
        message = f"what {rules} allows {subject} was for the one from {former}, not {source}"
        fix = "pin the name to the new source, or take that rule out"
        raise FumehoodError(message, Outcome.REFUSED, fix)
    return [f"by its name, it gets what your policy allows at {rules}"]

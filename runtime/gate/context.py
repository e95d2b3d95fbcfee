"""All that the steps of a call depend on."""

from dataclasses import dataclass

from fumehood.runtime.state.policies import Policies
from fumehood.runtime.state.state import State

from .approval.asker import Asker
from .authority import Authority
from .confining.backends import Backends
from .confining.confinement import Confinements
from .hooks import CallHooks
from .reporting.outside_writes import OutsideWrites


@dataclass(frozen=True, eq=False)
class CallContext:
    """The fields of a `Gate`."""

    authority: Authority
    root: str
    policies: Policies
    state: State
    asker: Asker
    backends: Backends
    confinements: Confinements
    outside_writes: OutsideWrites
    hooks: tuple[CallHooks, ...] = ()
    """Innermost first."""
    remarks: tuple[str, ...] = ()
    """For whoever is asked about any of its calls."""

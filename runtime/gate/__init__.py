"""The gate: the one way by which anything is run, or any change is made. Start at `steps.py`."""

from fumehood.sandbox import Signals, Streams

from .authority import Authority
from .gate import Gate
from .hooks import CallHooks
from .principal import Principal
from .request import (
    AnyRequest,
    InProcessRequest,
    InternalRequest,
    Permission,
    Request,
    ServiceRequest,
)

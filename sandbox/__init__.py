"""Run one command as a spec says; report its output and its changes."""

from .backend import Backend, OnPull, open_docker
from .bubblewrap.backend import Bubblewrap
from .bubblewrap.diagnosis import INSTALL_BUBBLEWRAP
from .egress.contract import Egress, Foreground, Leave, Outbound, RefusedError, place_of
from .egress.trust import Trust
from .errors import SandboxError
from .furnishing import user_name
from .git_index import GitIndex
from .git_view import find_workspace
from .landmarks import Landmarks
from .ports import listening_ports
from .runner import STAGES, Runner
from .scratch import Scratch, open_folder, remove, sweep, try_lock
from .spec import (
    HOME,
    OWN_FILES,
    RUNTIME,
    Limits,
    Mount,
    Report,
    Signals,
    Spec,
    Stop,
    Streams,
    within,
)
from .sweeping import sweep_all
from .toolchain import SYSTEM_FOLDERS, Toolchain, find_toolchain
from .view import Surveyor

__all__ = [
    "HOME",
    "INSTALL_BUBBLEWRAP",
    "OWN_FILES",
    "RUNTIME",
    "STAGES",
    "SYSTEM_FOLDERS",
    "Backend",
    "Bubblewrap",
    "Egress",
    "Foreground",
    "GitIndex",
    "Landmarks",
    "Leave",
    "Limits",
    "Mount",
    "OnPull",
    "Outbound",
    "RefusedError",
    "Report",
    "Runner",
    "SandboxError",
    "Scratch",
    "Signals",
    "Spec",
    "Stop",
    "Streams",
    "Surveyor",
    "Toolchain",
    "Trust",
    "find_toolchain",
    "find_workspace",
    "listening_ports",
    "open_docker",
    "open_folder",
    "place_of",
    "remove",
    "sweep",
    "sweep_all",
    "try_lock",
    "user_name",
    "within",
]

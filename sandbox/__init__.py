"""Run one command as a spec says; report its output and its changes."""

from .backend import Backend, OnPull, open_docker
from .bubblewrap.backend import Bubblewrap
from .bubblewrap.diagnosis import INSTALL_BUBBLEWRAP
from .egress.contract import Egress, Foreground, Leave, Outbound, RefusedError, place_of
from .egress.trust import Trust
from .errors import SandboxError
from .furnishing import user_name
from .git_index import GitIndex
from .git_layout import Repository, alternates, read_file, top_of
from .git_spec import Above, GitSpec, TrackedPaths
from .git_view import DEFAULT_IGNORE, USER_SETTINGS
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
from .toolchain import SYSTEM_FOLDERS, Toolchain, find_toolchain, leads_through
from .view import TreeScanner

__all__ = [
    "DEFAULT_IGNORE",
    "HOME",
    "INSTALL_BUBBLEWRAP",
    "OWN_FILES",
    "RUNTIME",
    "STAGES",
    "SYSTEM_FOLDERS",
    "USER_SETTINGS",
    "Above",
    "Backend",
    "Bubblewrap",
    "Egress",
    "Foreground",
    "GitIndex",
    "GitSpec",
    "Landmarks",
    "Leave",
    "Limits",
    "Mount",
    "OnPull",
    "Outbound",
    "RefusedError",
    "Report",
    "Repository",
    "Runner",
    "SandboxError",
    "Scratch",
    "Signals",
    "Spec",
    "Stop",
    "Streams",
    "Toolchain",
    "TrackedPaths",
    "TreeScanner",
    "Trust",
    "alternates",
    "find_toolchain",
    "leads_through",
    "listening_ports",
    "open_docker",
    "open_folder",
    "place_of",
    "read_file",
    "remove",
    "sweep",
    "sweep_all",
    "top_of",
    "try_lock",
    "user_name",
    "within",
]

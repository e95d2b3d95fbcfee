"""Run one command as a spec says; report its output and its changes."""

from .bubblewrap import STAGES, Bubblewrap
from .diagnosis import INSTALL_BUBBLEWRAP
from .egress.contract import Egress, Foreground, Leave, Outbound, RefusedError, place_of
from .egress.trust import Trust
from .errors import SandboxError
from .git_index import GitIndex
from .git_view import find_workspace
from .landmarks import Landmarks
from .scratch import Scratch, open_folder, remove, sweep, try_lock
from .spec import HOME, RUNTIME, Limits, Mount, Report, Signals, Spec, Stop, Streams, within
from .system import user_name
from .toolchain import SYSTEM_FOLDERS, Toolchain, find_toolchain
from .view import Surveyor

__all__ = [
    "HOME",
    "INSTALL_BUBBLEWRAP",
    "RUNTIME",
    "STAGES",
    "SYSTEM_FOLDERS",
    "Bubblewrap",
    "Egress",
    "Foreground",
    "GitIndex",
    "Landmarks",
    "Leave",
    "Limits",
    "Mount",
    "Outbound",
    "RefusedError",
    "Report",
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
    "open_folder",
    "place_of",
    "remove",
    "sweep",
    "try_lock",
    "user_name",
    "within",
]

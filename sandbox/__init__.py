"""Run one command as a spec says; report its output and its changes."""

from .backend import OnPull
from .base_system import CHANNEL, COPIED_FOLDERS, is_public, may_be_copied, user_name
from .bubblewrap.backend import INSTALL_BUBBLEWRAP, Bubblewrap
from .cleanup import sweep_all
from .egress.addresses import listening_ports
from .egress.contract import (
    AllowedRequest,
    ChannelHandler,
    Egress,
    Foreground,
    Outbound,
    RefusedError,
    host_and_port,
)
from .egress.trust import TrustStore
from .errors import SandboxError
from .git.index import GitIndex
from .git.layout import Repository, alternates, read_file, top_of
from .git.spec import Above, GitSpec, TrackedPaths
from .git.view import DEFAULT_IGNORE, USER_SETTINGS
from .runner import STAGES, Runner, open_docker
from .scratch import Scratch, open_folder, remove, sweep, try_lock
from .spec import (
    HOME,
    OWN_FILES,
    RUNTIME,
    Bind,
    Limits,
    Mount,
    Report,
    Screen,
    Signals,
    Spec,
    Stop,
    Streams,
    within,
)
from .view.scanner import TreeScanner, WorkspaceLayout
from .view.toolchain import SYSTEM_FOLDERS, find_toolchain, leads_through
from .view.version_managers import shown_text

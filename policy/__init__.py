"""Policy files, and the verdicts that they give.

`review` is imported by name when it is needed, because pydantic is slow to load.
"""

from .access.net_access import NetAccess
from .access.path_classes import PathClasses
from .access.read_access import ReadAccess
from .builtin import BULK_DELETE, always_asked, is_bytecode, is_tool_cache
from .errors import PolicyError
from .files.compiled import from_compiled, to_compiled
from .files.reader import (
    MAX_BYTES,
    STARTERS,
    PolicyReader,
    json_schema,
    parse_policy,
    read_policy,
    starter_policy,
)
from .files.root_only import check_root_only
from .patterns.commands import Command, commands_of
from .policy import Policy
from .rule import Context, Layer, Limits, Notify, PolicyFile
from .settings import SandboxChoice
from .subject import Chain, Subject
from .verdict import Action, Basis, Decision, Verdict

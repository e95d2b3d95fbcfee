"""Rule files in, verdicts with their reason out.

`review` is imported by name when it is needed, because pydantic is slow to load.
"""

from .builtin import BULK_DELETE, always_asked, is_bytecode, is_tool_cache
from .commands import Command, commands_of
from .compiled import from_compiled, to_compiled
from .context import Context
from .errors import PolicyError
from .files import (
    MAX_BYTES,
    STARTERS,
    Source,
    check_root_only,
    json_schema,
    parse_policy,
    read_policy,
    starter_policy,
)
from .path_classes import PathClasses
from .policy import Policy
from .reach import NetAccess
from .rule import DEFAULT_LIMITS, Layer, Limits, Notify, PolicyFile
from .sandbox_choice import SandboxChoice
from .sight import ReadAccess
from .subject import Chain, Subject
from .verdict import Action, Basis, Decision, Terms, Verdict

__all__ = [
    "BULK_DELETE",
    "DEFAULT_LIMITS",
    "MAX_BYTES",
    "STARTERS",
    "Action",
    "Basis",
    "Chain",
    "Command",
    "Context",
    "Decision",
    "Layer",
    "Limits",
    "NetAccess",
    "Notify",
    "PathClasses",
    "Policy",
    "PolicyError",
    "PolicyFile",
    "ReadAccess",
    "SandboxChoice",
    "Source",
    "Subject",
    "Terms",
    "Verdict",
    "always_asked",
    "check_root_only",
    "commands_of",
    "from_compiled",
    "is_bytecode",
    "is_tool_cache",
    "json_schema",
    "parse_policy",
    "read_policy",
    "starter_policy",
    "to_compiled",
]

"""Rule files in, verdicts with their reason out."""

from .builtin import always_asked, is_bytecode, is_tool_cache
from .commands import Command, commands_of
from .errors import PolicyError
from .files import parse_policy, read_policy, starter_policy
from .policy import Context, Policy
from .reach import Reach
from .rule import Layer, Limits, PolicyFile
from .sight import Sight
from .subject import Chain, Subject
from .verdict import Action, Basis, Decision, Verdict

__all__ = [
    "Action",
    "Basis",
    "Chain",
    "Command",
    "Context",
    "Decision",
    "Layer",
    "Limits",
    "Policy",
    "PolicyError",
    "PolicyFile",
    "Reach",
    "Sight",
    "Subject",
    "Verdict",
    "always_asked",
    "commands_of",
    "is_bytecode",
    "is_tool_cache",
    "parse_policy",
    "read_policy",
    "starter_policy",
]

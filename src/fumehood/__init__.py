"""Run agent skills that you do not trust.

The names here are the whole public API, and docs/api.md describes them. Each is imported when
it is first used, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fumehood.approvals import Answer, Grant, Question
    from fumehood.policy import Decision, Verdict
    from fumehood.runtime.agent import Observer, TaskResult
    from fumehood.runtime.agent.messages import Usage
    from fumehood.runtime.agent.providers.profiles import list_profiles
    from fumehood.runtime.agent.subagent import Agent
    from fumehood.runtime.api.admin.learn import learn_policy
    from fumehood.runtime.api.admin.review import diff_policies, lint_policy, try_policy
    from fumehood.runtime.api.admin.rollout import pull_policy
    from fumehood.runtime.api.admin.signature import sign_policy
    from fumehood.runtime.api.doctor import doctor
    from fumehood.runtime.api.mcp import McpClient
    from fumehood.runtime.api.policy_tools import check_policy, explain, init_policy
    from fumehood.runtime.api.records import Records, Recoverable
    from fumehood.runtime.api.secrets import Secrets
    from fumehood.runtime.api.trust import Trust
    from fumehood.runtime.conversations.catalog import Conversations, Talk
    from fumehood.runtime.conversations.chat import Chat
    from fumehood.runtime.conversations.conversation import Conversation, resume
    from fumehood.runtime.conversations.storage.turns import Turn
    from fumehood.runtime.errors import FumehoodError
    from fumehood.runtime.fleet.fleet import Fleet
    from fumehood.runtime.fleet.job import Job
    from fumehood.runtime.fleet.worker.worker import Worker
    from fumehood.runtime.gate.applying.undo import Checkpoint, Reversal
    from fumehood.runtime.mcp_server.serving import serve_mcp
    from fumehood.runtime.registry.plan import Plan
    from fumehood.runtime.registry.registry import Registry
    from fumehood.runtime.registry.scanning import scan_skills
    from fumehood.runtime.result import ChangedPath, Connection, Denial, Outcome, Result
    from fumehood.runtime.schedules.schedules import Schedules
    from fumehood.runtime.schedules.unit import install_worker_unit, worker_unit
    from fumehood.runtime.schedules.view import Firing, Schedule
    from fumehood.runtime.skills import Skill, list_skills, load_skill, search_skills
    from fumehood.runtime.skills.bundles import create_bundle, list_bundles, remove_bundle
    from fumehood.runtime.skills.installed.plugins import list_plugins
    from fumehood.runtime.skills.scan import Finding, Scan
    from fumehood.runtime.skills.usage import skill_stats
    from fumehood.runtime.tools.mcp.settings import (
        McpServer,
        add_server,
        list_servers,
        remove_server,
    )
    from fumehood.runtime.tools.mcp.tool import McpTool
    from fumehood.runtime.tools.memory.entry import MemoryEntry
    from fumehood.runtime.tools.memory.memory import Memory
    from fumehood.runtime.tools.services.services import Service, Services
    from fumehood.runtime.workflows.view import Run, RunStep
    from fumehood.runtime.workflows.workflows import Workflows

__all__ = [
    "Run",
    "RunStep",
    "Workflows",
    "list_plugins",
    "list_profiles",
    "create_bundle",
    "list_bundles",
    "remove_bundle",
    "skill_stats",
    "Registry",
    "Plan",
    "Finding",
    "Scan",
    "scan_skills",
    "search_skills",
    "learn_policy",
    "diff_policies",
    "lint_policy",
    "try_policy",
    "pull_policy",
    "sign_policy",
    "Trust",
    "Agent",
    "Chat",
    "Conversations",
    "Talk",
    "Turn",
    "Usage",
    "resume",
    "Answer",
    "ChangedPath",
    "Checkpoint",
    "Connection",
    "Conversation",
    "Secrets",
    "Firing",
    "Schedule",
    "Schedules",
    "install_worker_unit",
    "worker_unit",
    "Service",
    "Services",
    "Decision",
    "Denial",
    "FumehoodError",
    "Fleet",
    "Job",
    "Worker",
    "Grant",
    "McpClient",
    "serve_mcp",
    "McpServer",
    "add_server",
    "list_servers",
    "remove_server",
    "McpTool",
    "Memory",
    "MemoryEntry",
    "Observer",
    "Outcome",
    "Question",
    "Records",
    "Recoverable",
    "Result",
    "Reversal",
    "Skill",
    "TaskResult",
    "Verdict",
    "check_policy",
    "doctor",
    "explain",
    "init_policy",
    "list_skills",
    "load_skill",
]

_HOMES = {
    "approvals": "Answer Grant Question",
    "policy": "Decision Verdict",
    "runtime.agent": "Observer TaskResult",
    "runtime.conversations.conversation": "Conversation resume",
    "runtime.agent.messages": "Usage",
    "runtime.agent.providers.profiles": "list_profiles",
    "runtime.conversations.catalog": "Conversations Talk",
    "runtime.conversations.chat": "Chat",
    "runtime.conversations.storage.turns": "Turn",
    "runtime.agent.subagent": "Agent",
    "runtime.api.doctor": "doctor",
    "runtime.errors": "FumehoodError",
    "runtime.fleet.fleet": "Fleet",
    "runtime.fleet.job": "Job",
    "runtime.fleet.worker.worker": "Worker",
    "runtime.api.mcp": "McpClient",
    "runtime.mcp_server.serving": "serve_mcp",
    "runtime.tools.mcp.settings": "McpServer add_server list_servers remove_server",
    "runtime.tools.mcp.tool": "McpTool",
    "runtime.tools.memory.entry": "MemoryEntry",
    "runtime.tools.memory.memory": "Memory",
    "runtime.api.policy_tools": "check_policy explain init_policy",
    "runtime.api.records": "Records Recoverable",
    "runtime.gate.applying.undo": "Checkpoint Reversal",
    "runtime.result": "ChangedPath Connection Denial Outcome Result",
    "runtime.api.secrets": "Secrets",
    "runtime.schedules.schedules": "Schedules",
    "runtime.schedules.unit": "install_worker_unit worker_unit",
    "runtime.schedules.view": "Firing Schedule",
    "runtime.tools.services.services": "Service Services",
    "runtime.skills": "Skill list_skills load_skill search_skills",
    "runtime.skills.installed.plugins": "list_plugins",
    "runtime.skills.bundles": "create_bundle list_bundles remove_bundle",
    "runtime.skills.usage": "skill_stats",
    "runtime.registry.registry": "Registry",
    "runtime.registry.plan": "Plan",
    "runtime.skills.scan": "Finding Scan",
    "runtime.registry.scanning": "scan_skills",
    "runtime.api.admin.learn": "learn_policy",
    "runtime.api.admin.review": "diff_policies lint_policy try_policy",
    "runtime.api.admin.rollout": "pull_policy",
    "runtime.api.admin.signature": "sign_policy",
    "runtime.api.trust": "Trust",
    "runtime.workflows.view": "Run RunStep",
    "runtime.workflows.workflows": "Workflows",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"fumehood.{module}"), name)
        raise AttributeError(f"module 'fumehood' has no attribute {name!r}")

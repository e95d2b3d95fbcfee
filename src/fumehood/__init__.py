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
    from fumehood.runtime.conversation import Conversation
    from fumehood.runtime.agent.messages import Usage
    from fumehood.runtime.agent.profiles import list_profiles
    from fumehood.runtime.conversations.catalog import Conversations, Talk
    from fumehood.runtime.conversations.chat import Chat
    from fumehood.runtime.conversations.resuming import resume
    from fumehood.runtime.conversations.turns import Turn
    from fumehood.runtime.subagents.roster import Agent
    from fumehood.runtime.doctor import doctor
    from fumehood.runtime.errors import FumehoodError
    from fumehood.runtime.fleet.fleet import Fleet
    from fumehood.runtime.fleet.job import Job
    from fumehood.runtime.fleet.worker import Worker
    from fumehood.runtime.mcp.client import McpClient
    from fumehood.runtime.mcp.serving import serve_mcp
    from fumehood.runtime.mcp.settings import McpServer, add_server, list_servers, remove_server
    from fumehood.runtime.mcp.tool import McpTool
    from fumehood.runtime.memory.entry import MemoryEntry
    from fumehood.runtime.memory.memory import Memory
    from fumehood.runtime.policy_tools import check_policy, explain, init_policy
    from fumehood.runtime.records import Checkpoint, Records, Recoverable, Reversal
    from fumehood.runtime.result import ChangedPath, Connection, Denial, Outcome, Result
    from fumehood.runtime.secrets import Secrets
    from fumehood.runtime.schedules.schedules import Schedules
    from fumehood.runtime.schedules.unit import install_worker_unit, worker_unit
    from fumehood.runtime.schedules.view import Firing, Schedule
    from fumehood.runtime.services.services import Service, Services
    from fumehood.runtime.skills import Skill, list_skills, load_skill, search_skills
    from fumehood.runtime.team.learn import learn_policy
    from fumehood.runtime.team.review import diff_policies, lint_policy, try_policy
    from fumehood.runtime.team.rollout import pull_policy
    from fumehood.runtime.team.signature import sign_policy
    from fumehood.runtime.trust import Trust
    from fumehood.runtime.skills.registry import Registry
    from fumehood.runtime.skills.plan import Plan
    from fumehood.runtime.skills.scan import Finding, Scan
    from fumehood.runtime.skills.scanning import scan_skills
    from fumehood.runtime.plugins.listing import list_plugins
    from fumehood.runtime.skills.bundles import create_bundle, list_bundles, remove_bundle
    from fumehood.runtime.skills.usage import skill_stats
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
    "runtime.conversation": "Conversation",
    "runtime.agent.messages": "Usage",
    "runtime.agent.profiles": "list_profiles",
    "runtime.conversations.catalog": "Conversations Talk",
    "runtime.conversations.chat": "Chat",
    "runtime.conversations.resuming": "resume",
    "runtime.conversations.turns": "Turn",
    "runtime.subagents.roster": "Agent",
    "runtime.doctor": "doctor",
    "runtime.errors": "FumehoodError",
    "runtime.fleet.fleet": "Fleet",
    "runtime.fleet.job": "Job",
    "runtime.fleet.worker": "Worker",
    "runtime.mcp.client": "McpClient",
    "runtime.mcp.serving": "serve_mcp",
    "runtime.mcp.settings": "McpServer add_server list_servers remove_server",
    "runtime.mcp.tool": "McpTool",
    "runtime.memory.entry": "MemoryEntry",
    "runtime.memory.memory": "Memory",
    "runtime.policy_tools": "check_policy explain init_policy",
    "runtime.records": "Checkpoint Records Recoverable Reversal",
    "runtime.result": "ChangedPath Connection Denial Outcome Result",
    "runtime.secrets": "Secrets",
    "runtime.schedules.schedules": "Schedules",
    "runtime.schedules.unit": "install_worker_unit worker_unit",
    "runtime.schedules.view": "Firing Schedule",
    "runtime.services.services": "Service Services",
    "runtime.skills": "Skill list_skills load_skill search_skills",
    "runtime.plugins.listing": "list_plugins",
    "runtime.skills.bundles": "create_bundle list_bundles remove_bundle",
    "runtime.skills.usage": "skill_stats",
    "runtime.skills.registry": "Registry",
    "runtime.skills.plan": "Plan",
    "runtime.skills.scan": "Finding Scan",
    "runtime.skills.scanning": "scan_skills",
    "runtime.team.learn": "learn_policy",
    "runtime.team.review": "diff_policies lint_policy try_policy",
    "runtime.team.rollout": "pull_policy",
    "runtime.team.signature": "sign_policy",
    "runtime.trust": "Trust",
    "runtime.workflows.view": "Run RunStep",
    "runtime.workflows.workflows": "Workflows",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"fumehood.{module}"), name)
        raise AttributeError(f"module 'fumehood' has no attribute {name!r}")

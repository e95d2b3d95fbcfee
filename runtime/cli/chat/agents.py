"""`fumehood agents`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from fumehood.approvals import shortened
from fumehood.runtime.result import count

from ..options import WorkspaceCommand, json_option
from ..output import one_line, print_json, say
from .conversations import open_catalog

if TYPE_CHECKING:
    from fumehood.runtime.agent.subagent import Agent


def print_tree(agents: Sequence["Agent"]) -> None:
    from rich.console import Console
    from rich.text import Text
    from rich.tree import Tree

    if not agents:
        say("fumehood: no subagents.")
        return
    colours = {"running": "cyan", "done": "green", "failed": "red"}
    tree = Tree("agent")
    branches: dict[str | None, Tree] = {}
    for agent in sorted(agents, key=lambda agent: agent.depth):
        facts = [agent.role, " > ".join(agent.chain), count(agent.usage.tokens, "token")]
        if agent.question:
            facts.append(f"question {agent.question}")
        label = Text.assemble(
            (f"{shortened(agent.id, 100)} ", "bold"),
            (f"{agent.state} ", colours.get(agent.state, "yellow")),
            one_line(agent.goal, 200),
            ("\n" + shortened(", ".join(filter(None, facts)), 300), "dim"),
            f"\n{one_line(agent.summary, 200)}" if agent.summary else "",
        )
        branches[agent.id] = branches.get(agent.parent, tree).add(label)
    Console(file=sys.stdout, width=None if sys.stdout.isatty() else 500).print(tree)


@click.command(cls=WorkspaceCommand)
@json_option
@click.argument("words", metavar="[ID] | cancel AGENT", nargs=-1)
def agents(words: tuple[str, ...], as_json: bool) -> None:
    """Draw the subagents of a conversation; by default this workspace's newest.

    `agents cancel AGENT` ends one, and all below it.
    """
    cancels = words[:1] == ("cancel",)
    if len(words) != 2 if cancels else len(words) > 1:
        raise click.UsageError("give a conversation's ID, or `cancel` and an agent's")
    if cancels:
        agent = open_catalog().cancel_agent(words[1])
        below = ", and so is all below it" if agent.state == "cancelled" else ""
        say(f"fumehood: subagent {agent.id} is {agent.state}{below}.")
    elif as_json:
        print_json([asdict(agent) for agent in open_catalog().agents(*words)])
    else:
        print_tree(open_catalog().agents(*words))

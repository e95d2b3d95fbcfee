"""`fumehood profile`."""

from dataclasses import asdict

import click

from ..options import json_option
from ..output import print_json, print_table


@click.group()
def profile() -> None:
    """Named settings for `chat` and `run`: models in order, budgets and tools."""


@profile.command("list")
@json_option
def list_(as_json: bool) -> None:
    """The profiles in your profiles.yaml."""
    from fumehood.runtime.agent.providers.profiles import list_profiles, profiles_file

    profiles = list_profiles()
    if as_json:
        print_json([asdict(each) for each in profiles])
        return
    rows = []
    for each in profiles:
        limits = {"turns": each.max_turns, "tokens": each.max_tokens, "s": each.max_seconds}
        budget = ", ".join(f"{limit:,.10g} {unit}" for unit, limit in limits.items() if limit)
        models = ", then ".join(endpoint.model for endpoint in each.models) or "-"
        tools = "all" if each.tools is None else ",".join(each.tools) or "none"
        rows.append((each.name, models, budget, tools))
    empty = f"there are no profiles. They go in {profiles_file(None)}"
    print_table(("NAME", "MODELS", "BUDGET", "TOOLS"), rows, empty)

"""The name and the arguments of the `propose_schedule` tool."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

TOOL = "propose_schedule"


class Arguments(BaseModel):
    """Ask the user to have something run again and again, unattended, in this workspace and with
    no more rights than you have. Give `cron` or `every`, and one of `command`, `task` and
    `workflow`."""

    model_config = ConfigDict(extra="ignore")

    name: str
    cron: str | None = Field(None, description='Five fields, as in "30 2 * * mon-fri".')
    every: str | None = Field(None, description="As in 15m, 6h or 1d.")
    zone: str | None = Field(None, description="As in Europe/Berlin; by default the user's.")
    command: str | None = Field(None, description="A bash command line.")
    task: str | None = Field(None, description="For an agent that knows nothing of this chat.")
    workflow: str | None = Field(None, description="The YAML text of a fumehood workflow.")
    tools: list[str] | None = Field(None, description="The task's; by default shell and files.")
    missed: Literal["once", "skip", "all"] = "once"
    overlap: Literal["skip", "wait", "replace", "allow"] | None = None

"""What the gate adds, as Pydantic AI sees it."""

import asyncio
import json

import pytest
from pydantic_ai.workspaces import Workspace, WorkspaceOutputLimitError

from fumehood import Conversation, Records
from fumehood.pydantic_ai import FumehoodWorkspace


def test_cancelling_stops_the_call_and_its_wait_for_an_answer(guarded):
    workspace, policy = guarded

    async def cancel(files, records):
        task = asyncio.create_task(files.run("echo new > reviewed", shell=True))
        while not records.questions() and not task.done():
            await asyncio.sleep(0.02)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(files.run("touch made; sleep 600", shell=True), 0.5)

    with Conversation(workspace, policy=policy, wait=600) as agent, Records(workspace) as records:
        asyncio.run(cancel(Workspace(FumehoodWorkspace(agent)), records))
        entries = map(
            json.loads, agent.gate.state.folder.joinpath("audit.jsonl").read_text().splitlines()
        )
        assert [e["outcome"] for e in entries if "outcome" in e][-2:] == ["held", "interrupted"]
    assert not (workspace / "made").exists()


def test_files_are_whole_or_an_error(tmp_path):
    (tmp_path / "settings").write_text("key = a-value-to-keep-outside\n")

    async def use(files):
        text = await files.read_text("settings")
        assert text == "key = [fumehood:redacted:KEY]\n"
        with pytest.raises(PermissionError, match="redacted"):
            await files.write_text("settings", text + "more\n")
        await files.copy("settings", "-odd\n$(name)")
        assert [entry.name for entry in await files.list_dir(".")] == ["-odd\n$(name)", "settings"]
        with pytest.raises(PermissionError):
            await files.write_text("/usr/file", "")
        with pytest.raises(WorkspaceOutputLimitError):
            await files.run(["head", "-c", "11M", "/dev/zero"])

    with Conversation(tmp_path) as conversation:
        conversation.gate.state.redactor.learn("KEY", "a-value-to-keep-outside")
        asyncio.run(use(Workspace(FumehoodWorkspace(conversation))))
    assert {file.read_text() for file in tmp_path.iterdir()} == {"key = a-value-to-keep-outside\n"}


def test_tool_rules_hold(tmp_path, guarded):
    policy = tmp_path / "tools.yaml"
    policy.write_text("version: 1\nrules: [{who: agent, deny: {tool: [shell, write]}}]")

    async def use(files):
        assert await files.read_text("free") == "old\n"
        assert (await files.run(["true"])).exit_code == 77
        with pytest.raises(PermissionError, match="may not use the tool write"):
            await files.remove("free")

    with Conversation(guarded[0], policy=policy) as conversation:
        asyncio.run(use(Workspace(FumehoodWorkspace(conversation))))

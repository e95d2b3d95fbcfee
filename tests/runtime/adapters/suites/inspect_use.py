"""What the gate adds, as Inspect sees it."""

import os

import pytest

from fumehood.inspect_ai import FumehoodConfig, FumehoodSandbox


async def test_a_samples_policy_holds(guarded):
    workspace, policy = guarded
    config = FumehoodConfig(workspace=str(workspace), policy=[str(policy)])
    assert FumehoodSandbox.config_deserialize(config.model_dump(mode="json")) == config
    environments = await FumehoodSandbox.sample_init("task", config, {})
    sandbox = environments["default"]
    held = await sandbox.exec(["sh", "-c", "echo > reviewed; touch made"])
    assert (held.success, held.returncode, "held for question" in held.stderr) == (False, 75, True)
    with pytest.raises(PermissionError, match="may not read"):
        await sandbox.read_file(".env")
    with pytest.raises(PermissionError, match="may not write"):
        await sandbox.write_file("locked", "new")
    await FumehoodSandbox.sample_cleanup("task", config, environments, False)
    assert sorted(os.listdir(workspace)) == [".env", "free", "locked", "reviewed"]


async def test_a_samples_own_folder_is_removed(guarded):
    environments = await FumehoodSandbox.sample_init("task", str(guarded[1]), {})
    sandbox = environments["default"]
    assert (await sandbox.exec(["ls"])).returncode == 77
    await sandbox.write_file("file", "text")
    await FumehoodSandbox.sample_cleanup("task", None, environments, False)
    assert not os.path.exists(sandbox.conversation.gate.root)

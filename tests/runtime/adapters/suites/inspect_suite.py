import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from fumehood.inspect_ai import FumehoodSandbox

FORBIDDEN = dict.fromkeys(
    ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"),
    "it adds an account as root, and runs as another user",
)


@pytest.fixture(scope="module")
async def sample():
    environments = await FumehoodSandbox.sample_init("suite", None, {})
    yield environments["default"]
    await FumehoodSandbox.sample_cleanup("suite", None, environments, False)


@pytest.fixture
def sandbox_env(sample, request):
    if reason := FORBIDDEN.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason))
    return sample

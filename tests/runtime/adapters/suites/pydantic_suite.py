import asyncio
import shutil

import anyio
import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from fumehood import Conversation
from fumehood.pydantic_ai import FumehoodWorkspace

UNJUDGED = "it waits to see a running command's write, which is not applied before it is judged"
FORBIDDEN = {
    "test_cancellation_stops_foreground_work": UNJUDGED,
    "test_destroying_environment_during_command_raises_unavailable": UNJUDGED,
    "test_a_backend_attached_by_ref_reaches_a_detached_process": "no process outlives its call",
}


@pytest.fixture(autouse=True)
def expected(request):
    if reason := FORBIDDEN.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """The suite polls for up to a minute. Each pause here moves the loop's clock by 10 seconds."""
    skipped, clock, sleep = [], asyncio.BaseEventLoop.time, anyio.sleep
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda loop: clock(loop) + sum(skipped))
    monkeypatch.setattr(anyio, "sleep", lambda seconds: (skipped.append(10), sleep(seconds))[1])


class TestPydanticAI(WorkspaceBackendSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def backend(self, shared):
        return FumehoodWorkspace(shared)

    @pytest.fixture
    def conversations(self, shared):
        return {shared.gate.root: shared}

    @pytest.fixture
    def attach_backend(self, conversations):
        return lambda ref: FumehoodWorkspace(conversations[ref.id])

    @pytest.fixture
    def destructive_backend(self, tmp_path, conversations):
        with Conversation(tmp_path) as conversation:
            conversations[conversation.gate.root] = conversation
            yield lambda: FumehoodWorkspace(conversation)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            shutil.rmtree(backend.ref.id)

        return destroy

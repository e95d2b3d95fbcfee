"""The providers' client against scripted models, without a conversation around it."""

from contextlib import closing

import pytest

from fumehood.runtime.agent.messages import Tool
from fumehood.runtime.agent.providers.fallback import connect_all
from fumehood.runtime.agent.providers.profile import Endpoint
from support.model import ScriptedModel

TOOLS = [Tool("shell", "Run it.", {"type": "object"})]
every = pytest.mark.parametrize("protocol", ["openai", "anthropic", "responses"])


class Line:
    """Scripted models in the order in which they are tried."""

    def __init__(self, stack, settings, scripts):
        self.models = [stack.enter_context(ScriptedModel(steps)) for steps in scripts.values()]
        pairs = zip(scripts, self.models, strict=True)
        endpoints = [Endpoint(f"{p}:m", m.url, **settings) for p, m in pairs]
        self.model, self.notes = self.models[0], []
        provider = connect_all(endpoints, lambda *_: "sk-KEYCANARY", self.notes.append)
        self.provider = stack.enter_context(closing(provider))

    def reply(self, *history, on_text=len, tools=TOOLS):
        return self.provider.reply("Be brief.", history or ["hello"], tools, on_text)

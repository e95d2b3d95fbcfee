"""A loop's place in a conversation, for using memory without a model."""

from contextlib import closing

from fumehood.policy import Subject
from fumehood.runtime.agent.tool_provider import ToolContext
from fumehood.runtime.tools.memory.provider import MemoryToolProvider
from support.model import Heard


class Sitter:
    def __init__(self, hood, *influences, **options):
        self.gate, self.heard = hood.conversation(**options)._gate, Heard()
        self.gate.influence(Subject(name) for name in influences)
        self.context = ToolContext(
            self.gate, self.heard, self.heard.note, lambda: False, lambda: False, lambda _: True, ()
        )
        self._kit = hood._stack.enter_context(closing(MemoryToolProvider(self.gate)))
        self._tools = {offer.name: offer.use for offer in self._kit.tools(self.context)}

    def remember(self, text, **more):
        return self._tools["remember"]({"text": text, **more})

    def recall(self, query="", **more):
        result = self._tools["recall"]({"query": query, **more})
        return result.stdout.decode() + result.summary()

    def briefing(self):
        return self._kit.system_text(self.context)

    @property
    def influences(self):
        return [subject.name for subject in self.gate.influences]

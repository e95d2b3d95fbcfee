"""A stored transcript, without a conversation around it."""

from contextlib import closing, contextmanager

from fumehood.credentials import Redactor
from fumehood.runtime.conversations.loop_spec import LoopSpec
from fumehood.runtime.conversations.storage.store import ConversationDatabase, ConversationStore
from fumehood.runtime.conversations.storage.transcript import Transcript


@contextmanager
def new_transcript(folder, name="c"):
    with closing(ConversationDatabase(folder, Redactor())) as database:
        yield Transcript.begin(ConversationStore(database, name), None, "", LoopSpec())

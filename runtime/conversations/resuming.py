"""For programs: taking up a stored conversation as it was set up."""

import contextlib
import os
from collections.abc import Sequence
from typing import Unpack

from fumehood.credentials import AskPassword
from fumehood.runtime.agent.progress import Observer
from fumehood.runtime.errors import explained
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.confining.backends import OnPull
from fumehood.runtime.state.state import PathLike

from .catalog import Conversations
from .chat import Chat
from .conversation import Conversation
from .settings import Options, Settings


def resume(
    conversation_id: str | None = None,
    workspace: PathLike = ".",
    *,
    home: PathLike | None = None,
    policy: PathLike | Sequence[PathLike] = (),
    ask: Ask | None = None,
    wait: float = 0,
    backend: str | None = None,
    image: str | None = None,
    ask_password: AskPassword | None = None,
    on_pull: OnPull | None = None,
    observer: Observer | None = None,
    **options: Unpack[Options],
) -> Chat:
    """By default, the newest of `workspace`. With an id, it has its own workspace.

    Its skills, policy files, backend, model and influence are as they were. `policy` adds files.
    """
    with explained(), Conversations(workspace, home=home) as stored:
        book = stored._book(conversation_id)
        key, root = book.id, os.fsdecode(book.get("workspace"))
        earlier = Settings.parse(book.get("settings"))
    if backend is None and earlier.backend == "docker":
        backend, image = earlier.backend, image or earlier.image
    with contextlib.ExitStack() as stack:
        conversation = Conversation(
            root,
            policy=policy,
            home=home,
            ask=ask,
            wait=wait,
            backend=backend,
            ask_password=ask_password,
            image=image,
            on_pull=on_pull,
        )
        stack.enter_context(conversation)
        chat = conversation.chat(key, observer=observer, **options)
        chat._around.push(stack.pop_all())
    return chat

"""The `Conversation` API: calls and tasks in one workspace under one chain; and `resume`."""

import io
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Unpack
from urllib.parse import urlsplit
from weakref import WeakSet

from fumehood.credentials import AskPassword
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate import Gate, Request
from fumehood.runtime.gate.approval.service import Ask
from fumehood.runtime.gate.confining.backends import BackendChoice, OnPull
from fumehood.runtime.result import Outcome, Result
from fumehood.runtime.state.policies import Policies, given_files
from fumehood.runtime.state.state import Closing, PathLike, open_state, workspace_at
from fumehood.sandbox import Streams

if TYPE_CHECKING:
    from fumehood.runtime.agent import Observer, TaskResult
    from fumehood.runtime.agent.routing import Routing
    from fumehood.runtime.skills import Skill
    from fumehood.runtime.tools.hooks.background import HookQueues
    from fumehood.runtime.tools.services.services import Services

    from .chat import Chat
    from .settings import Options

_PROVIDERS = {"OPENAI_API_KEY": "api.openai.com", "ANTHROPIC_API_KEY": "api.anthropic.com"}
_SHORTEST_KEY = 12  # Local servers take keys such as "test", which must not be redacted everywhere.


def _discard(_: bytes) -> None:
    """The result has the output anyway."""


def _is_limit(seconds: float | None) -> bool:
    return seconds is None or 0 < seconds < math.inf


def _bad_limit() -> FumehoodError:
    return FumehoodError("a time limit must be a number of seconds above 0")


class Conversation(Closing):
    """Calls through one gate, sharing a private /tmp that `close` removes. It is thread-safe.

    `gate`, `submit`, `on_gate` and `model_key` are internal: they serve the CLI, workflows and
    MCP, and may change.
    """

    def __init__(
        self,
        workspace: PathLike = ".",
        *,
        skill: PathLike | None = None,
        policy: PathLike | Sequence[PathLike] = (),
        home: PathLike | None = None,
        ask: Ask | None = None,
        wait: float = 0,
        backend: str | None = None,
        ask_password: AskPassword | None = None,
        image: str | None = None,
        on_pull: OnPull | None = None,
    ) -> None:
        """Questions go to the queue, and to `ask`. Without `ask`, a call waits `wait` seconds."""
        choice = BackendChoice.of(backend, image, on_pull)
        with explained(), ExitStack() as stack:
            state = open_state(home, root := workspace_at(workspace), ask_password)
            stack.callback(state.close)
            loaded = None
            if skill is not None:
                from fumehood.runtime.skills import load_skill

                loaded = load_skill(skill, root, home=home)
            given = given_files(policy) | given_files(loaded.policy_files if loaded else ())
            policies = Policies(root, state.user_policy, given, state.folder)
            opening = Gate.open(state, root, policies, choice, skill=loaded, ask=ask, wait=wait)
            gate = stack.enter_context(opening)
            self._begin(gate, stack.pop_all())

    def _begin(self, gate: Gate, stack: ExitStack) -> None:
        self._gate, self._state, self._stack = gate, gate.state, stack
        self._lanes: HookQueues | None = None
        self._services: Services | None = None
        self._chats: WeakSet[Chat] = WeakSet()
        self._children: set[Conversation] = set()
        self._lock = threading.Lock()

    @staticmethod
    def on_gate(gate: Gate) -> "Conversation":
        """Wrap a gate that the caller owns and closes."""
        return _OnGate(gate)

    @property
    def gate(self) -> Gate:
        return self._gate

    def close(self) -> None:
        with explained(), self._stack:
            while self._children:
                self._stack.callback(self._children.pop().close)
            for chat in list(self._chats):
                chat.release()

    @property
    def skill(self) -> "Skill | None":
        return self._gate.skill

    def call(
        self,
        command: str | Sequence[str],
        *,
        cwd: PathLike | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes | Iterable[bytes] = b"",
        timeout: float | None = None,
        on_stdout: Callable[[bytes], object] = _discard,
        on_stderr: Callable[[bytes], object] = _discard,
        live: bool = False,
        publish: Sequence[int] = (),
        stop: threading.Event | None = None,
        on_note: Callable[[str], object] | None = None,
    ) -> Result:
        """Pass a shell line, or an argument vector, through the gate.

        Nothing is raised: the result reports every failure, and Ctrl-C. A `live` command sees
        later edits, and its writes are applied while it runs. `publish` opens its ports on the
        host's loopback, and implies `live`. Setting `stop` ends a command, as Ctrl-C does, and any
        wait for an answer. An iterable or a binary file as `stdin` is read as the command reads.
        """
        if isinstance(stdin, str | io.TextIOBase) or not isinstance(stdin, Iterable):
            return FumehoodError(
                "stdin must be bytes, an iterable of bytes or a binary file"
            ).result
        request = Request(
            command,
            Streams(
                on_stdout,
                on_stderr,
            ),
            timeout,
            live=live or bool(publish),
            publish=publish,
            on_note=on_note,
            cwd=None if cwd is None else os.fspath(cwd),
            env=dict(env or {}),
        )
        if isinstance(stdin, bytes | bytearray | memoryview):
            request = replace(request, streams=replace(request.streams, stdin=bytes(stdin)))
            return self.submit(request, stop or (threading.Event() if request.live else None))
        from .streamed_input import call_with_input

        if not _is_limit(timeout):
            return _bad_limit().result
        return call_with_input(self._gate, request, stdin, stop or threading.Event())

    @explained()
    def derive(
        self, skill: "PathLike | Skill | None" = None, *, depth: int = 0, folder: PathLike = ""
    ) -> "Conversation":
        """A conversation whose calls are bound by all that binds this one's, and by more.

        `skill` joins the chain, `depth` is a subagent's, and `folder` is the only part of the
        workspace that may change. It ends with this one, if it is not closed earlier.
        """
        from .narrowing import narrowed

        child = _OnGate(narrowed(self._gate, skill, depth, os.fspath(folder)))
        with self._lock:
            self._children.add(child)
        child._stack.callback(self._children.discard, child)  # noqa: SLF001
        return child

    @property
    def services(self) -> "Services":
        """Background servers, which its later calls reach at localhost. `close` ends them."""
        from fumehood.runtime.tools.services.services import Services, ServiceTable

        with self._lock:
            if self._services is None:
                self._services = Services(
                    self._gate, self._stack.enter_context(closing(ServiceTable()))
                )
            return self._services

    def submit(self, request: Request, stop: threading.Event | None = None) -> Result:
        if not _is_limit(request.seconds):
            return _bad_limit().result
        if stop is None:
            return self._gate.call(request)
        from .interrupts import call_until

        return call_until(self._gate, request, stop.is_set)

    def run(
        self, task: str, *, observer: "Observer | None" = None, **options: "Unpack[Options]"
    ) -> "TaskResult":
        """Let a model do a task, in a stored conversation of its own."""
        from fumehood.runtime.agent import Observer, ended
        from fumehood.runtime.skills.choice import choice_in

        from .chat import Chat
        from .context import notify

        if not task.strip():
            raise FumehoodError("the task is empty")
        if not _is_limit(options.get("timeout")):
            return ended(_bad_limit().result, ())
        observer = Observer() if observer is None else observer
        state, note = self._state, partial(notify, observer)
        choice = choice_in(state.redactor.text(task), self._gate.root, state.folder, note)
        began_ns, lanes = time.time_ns(), self._own_lanes()
        with Chat(self._gate, lanes, self.model_key, None, observer, options, choice) as chat:
            done = chat.say(task)
        is_idle = done.ending.outcome is Outcome.APPLIED and not done.calls
        notes = (*done.ending.notes, *self._gate.outside_writes.after_task(began_ns))
        notes += ("the model used no tool.",) if is_idle else ()
        return replace(done, ending=replace(done.ending, notes=notes))

    def chat(
        self,
        id: str | None = None,  # noqa: A002
        *,
        observer: "Observer | None" = None,
        **options: "Unpack[Options]",
    ) -> "Chat":
        """Open the stored conversation with that `id`, or create it."""
        from .chat import Chat

        chat = Chat(self._gate, self._own_lanes(), self.model_key, id, observer, options)
        with self._lock:
            self._chats.add(chat)
        return chat

    def _own_lanes(self) -> "HookQueues":
        from fumehood.runtime.tools.hooks.background import HookQueues

        with self._lock:
            if self._lanes is None:
                self._lanes = self._stack.enter_context(closing(HookQueues(self._state.audit)))
            return self._lanes

    def check_routing(
        self, file: PathLike, *, model: str | None = None, base_url: str | None = None
    ) -> "list[Routing]":
        """Ask a model which skill it would use for each prompt of a file. Nothing is run."""
        from fumehood.runtime.agent.providers.fallback import connect_all
        from fumehood.runtime.agent.routing import check_routing

        from .settings import profile_for

        with explained():
            profile = profile_for({"model": model, "base_url": base_url}, None, self._state)
            with closing(connect_all(profile.models, self.model_key, lambda _: None)) as provider:
                return check_routing(os.fspath(file), self._gate, provider)

    @property
    def influences(self) -> tuple[str, ...]:
        """Subjects whose output its model has read. Their rules apply to irreversible actions."""
        return tuple(dict.fromkeys(subject.name for subject in self._gate.influences))

    @explained()
    def model_key(self, name: str, base_url: str | None) -> str:
        """An API key. A stored one goes only to a host it is bound to, or else to its provider."""
        key = os.environ.get(name, "").strip()
        secret = next((s for s in self._state.secrets() if s.binding.name == name), None)
        if not key and secret:
            url = urlsplit(base_url or f"https://{_PROVIDERS[name]}")
            port = url.port or (443 if url.scheme == "https" else 80)
            is_safe = url.scheme == "https" or url.hostname in ("localhost", "127.0.0.1")
            is_bound = is_safe and secret.binding.covers(url.hostname or "", port)
            if is_bound or not (base_url or secret.binding.hosts):
                key = self._state.credential(secret).value
        if len(key) >= _SHORTEST_KEY:
            self._state.redactor.learn(name, key)
        return key


class _OnGate(Conversation):
    def __init__(self, gate: Gate) -> None:
        self._begin(gate, ExitStack())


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
    observer: "Observer | None" = None,
    **options: "Unpack[Options]",
) -> "Chat":
    """Reopen a stored conversation in its own workspace; by default, the newest of `workspace`.

    Its skills, policy files, backend, model and influence are as they were. `policy` adds files.
    """
    from .catalog import Conversations
    from .settings import Settings

    with explained(), Conversations(workspace, home=home) as stored:
        store = stored.store_of(conversation_id)
        key, root = store.id, os.fsdecode(store.get("workspace"))
        earlier = Settings.parse(store.get("settings"))
    if backend is None and earlier.backend == "docker":
        backend, image = earlier.backend, image or earlier.image
    with ExitStack() as stack:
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
        chat.owned.push(stack.pop_all())
    return chat

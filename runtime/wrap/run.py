"""One run of a wrapped program, from its skeleton to its summary."""

import hashlib
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.request import getproxies_environment

from fumehood.runtime.agent.providers.errors import AttemptError
from fumehood.runtime.agent.providers.provider import checked_url
from fumehood.runtime.conversations.conversation import Conversation
from fumehood.runtime.errors import FumehoodError, explained
from fumehood.runtime.gate.reporting import notes
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.policies import user_home
from fumehood.sandbox import Egress, Scratch, Screen, Stop, Streams, TrustStore

from .calls.attribution import Attribution
from .calls.commands import Commands
from .fitness import check_fit
from .outer.channels import Channels
from .outer.http import Server
from .outer.login import LoginAuthorizer
from .outer.model_proxy import ModelProxy, Sender, Upstream
from .outer.sandbox import find_installed, outer_spec, write_shims
from .outer.skeleton import Skeleton
from .program import CONTROL_PORT, MODEL_PORT, PAGES_PORT, Context, Launch, Program
from .record import Record

_MOST_TYPED = 1 << 20
_ENTER = (b"\r", b"\n", b"\x1b[13u")  # The last is the kitty keyboard protocol's.


class WrappedRun:
    """`note` takes sentences for the person. `on_screen` is called once the program runs."""

    def __init__(
        self,
        conversation: Conversation,
        program: Program,
        note: Callable[[str], object],
        on_screen: Callable[[Screen], None] = lambda _: None,
    ) -> None:
        self._conversation, self._program = conversation, program
        self._note, self._on_screen = note, on_screen
        self._misfit: FumehoodError | None = None
        self._typed = b""
        self.id = self.summary = ""

    @explained()
    def run(self, arguments: Sequence[str], streams: Streams, base_url: str | None = None) -> int:
        """Returns the program's exit status."""
        gate, program = self._conversation.gate, self._program
        executable = find_installed(program.name, gate.root, program.install)
        check_fit(gate.state.folder, executable)
        program.configure(gate, arguments)
        upstream = self._upstream(program.base_url(base_url, arguments))
        with ExitStack() as outermost:
            title = shlex.join([program.name, *arguments])[:1000]
            self._record = record = Record(gate, program.name, title, outermost)
            self.id, gate = record.id, gate.with_hooks(*gate.hooks, record)
            with ExitStack() as stack:
                scratch = stack.enter_context(closing(Scratch(gate.state.folder / "scratch"))).path
                skeleton, attribution = Skeleton(scratch), Attribution(gate)
                for folder in (user_home(), gate.root):
                    skeleton.cover(folder)
                workspace = hashlib.sha256(os.fsencode(gate.root)).hexdigest()[:24]
                private = gate.state.folder / "programs" / f"{program.name}-{workspace}"
                private.mkdir(0o700, parents=True, exist_ok=True)
                commands = stack.enter_context(closing(Commands(attribution)))
                parts = (attribution, commands, skeleton, executable, private, scratch, upstream)
                context = Context(gate, *parts, stack, self._note, self._has_misfit)
                status = self._run(context, program.prepare(context, arguments), streams)
            self.summary = record.summary(f"{program.name} {program.resume}")
        if self._misfit:
            raise self._misfit
        return status

    def _upstream(self, given: str | None) -> Upstream:
        program = self._program
        given = given or os.environ.get(program.url_variable, "").strip() or None
        url = given and checked_url(given).rstrip("/")
        is_own = url in (None, program.api_url, program.login_url)
        key = program.chosen_key(self._conversation.model_key(program.key, None if is_own else url))
        if not key and is_own and (key := program.stored_key()):
            self._conversation.gate.state.redactor.learn(program.key, key)
        if not (key.isascii() and key.isprintable()):
            raise FumehoodError(f"{program.key} holds characters that no key has")
        usual = program.api_url if key else program.login_url
        url = usual if is_own or not url else url
        return Upstream(url, key, is_own and not key, program.credentials, *program.additions())

    def _has_misfit(self, how: str) -> FumehoodError:
        name = self._program.name
        fix = f"run `fumehood doctor`; update fumehood, or go back to an earlier {name}"
        error = FumehoodError(f"this {name} cannot be wrapped: {how}", Outcome.FAILED, fix)
        self._misfit = self._misfit or error
        return error

    def _run(self, context: Context, launch: Launch, streams: Streams) -> int:
        gate, attribution, stack = context.gate, context.attribution, context.stack

        def on_request(sender: Sender, request: Mapping[str, Any], has_history: bool) -> None:
            launch.on_request(request)
            if self._misfit:
                raise self._misfit
            is_task = self._program.dialect.is_task(request)
            self._record.enter_session(sender.session, has_history=has_history, is_task=is_task)

        def typed(data: bytes, is_hidden: bool) -> bytes:
            data = streams.typed(data, is_hidden) if streams.typed else data
            self._typed = (self._typed + data)[-_MOST_TYPED:]
            if not streams.pty or any(key in data for key in _ENTER):
                line, self._typed = self._typed, b"" if streams.pty else self._typed[-4096:]
                attribution.person_gave(line if streams.pty else data, is_typed=bool(streams.pty))
                launch.on_line(line)
            return launch.on_keys(data) if streams.pty else data

        dialect = self._program.dialect
        try:
            proxy = ModelProxy(gate, attribution, self.id, dialect, context.upstream, on_request)
        except AttemptError as error:
            raise FumehoodError(str(error)) from None
        stack.callback(proxy.close)
        write_shims(context.skeleton, launch.channels, launch.preludes)
        egress = self._egress(context, launch, proxy)
        parts = (context.scratch, context.skeleton, context.executable)
        spec = outer_spec(gate, *parts, launch.argv, launch.variables, egress)
        policy, chain = gate.policies.current(), gate.chain()
        runner = gate.backends.runner(policy, chain)
        spec = replace(spec, on_screen=self._on_screen)
        with runner.run(spec, replace(streams, typed=typed)) as report:
            runner.prewarms = False
        stopped = notes.stopped(report, spec, policy, chain)
        if stopped and report.exit.stop is not Stop.INTERRUPT:
            why = stopped.message.removesuffix(" Nothing was applied.")
            raise FumehoodError(f"{self._program.name} was {why}", Outcome.FAILED)
        if report.exit.not_found:
            raise FumehoodError(
                f"{context.executable} does not start in the sandbox", Outcome.FAILED
            )
        return report.exit.status

    def _egress(self, context: Context, launch: Launch, proxy: ModelProxy) -> Egress:
        gate, stack = context.gate, context.stack
        # A hook's call must end before the state is closed. A silent model need not be awaited.
        server, of_model = (stack.enter_context(closing(Server(wait))) for wait in (60, 0.2))
        channels = stack.enter_context(closing(Channels()))
        servers = {MODEL_PORT: partial(of_model.connect, proxy.serve, None)}
        if launch.control:
            servers[CONTROL_PORT] = partial(server.connect, launch.control, None)
        confinement = gate.confinement
        trust = TrustStore(confinement.environ)
        if launch.pages:
            servers[PAGES_PORT] = partial(server.connect, launch.pages, trust)
        requests = self._program.login_requests if context.upstream.takes_login else ()
        return Egress(
            LoginAuthorizer(requests, gate.state.audit, self.id),
            trust,
            opens_tls=bool(requests or launch.pages),
            servers=servers,
            channels={name: partial(channels.serve, h) for name, h in launch.channels.items()},
            proxies=getproxies_environment(),
            **confinement.tuning,
        )

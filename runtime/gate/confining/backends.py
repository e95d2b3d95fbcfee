"""Which backend a call runs on.

Guarantees: where a rule demands Docker, the call runs there or not at all.
"""

import contextlib
import os
import threading

from fumehood.frozen import frozen
from fumehood.policy import Chain, Policy
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.host.programs import find_program
from fumehood.runtime.result import Outcome
from fumehood.runtime.state.state import StateFolder
from fumehood.sandbox import (
    INSTALL_BUBBLEWRAP,
    STAGES,
    Bubblewrap,
    OnPull as OnPull,
    Runner,
    SandboxError,
    open_docker,
)

BACKENDS = ("bwrap", "docker")
DEFAULT_IMAGE = "python:3.13-bookworm"


@frozen
class BackendChoice:
    """What the person asked for. The policy may demand more."""

    backend: str
    image: str | None = None
    stage: str = "auto"
    on_pull: OnPull | None = None
    is_named: bool = False
    """The backend is no default."""

    @classmethod
    def of(
        cls, backend: str | None, image: str | None, on_pull: OnPull | None = None
    ) -> "BackendChoice":
        """What is not given comes from the environment."""
        if image and backend == "bwrap":
            raise FumehoodError("an image is for the docker backend")
        if image is not None and (not image or image != "".join(image.split())):
            raise FumehoodError(f"{image!r} is not the name of an image")
        if backend not in (None, *BACKENDS):
            message = (
                f"this fumehood has no {backend} backend, and never drops to another by itself"
            )
            raise FumehoodError(message, Outcome.FAILED, f"use {' or '.join(BACKENDS)}")
        is_named = backend is not None
        backend = backend or ("docker" if image else _setting("FUMEHOOD_BACKEND", BACKENDS))
        return cls(backend, image, _setting("FUMEHOOD_STAGE", STAGES), on_pull, is_named)


def default_image() -> str:
    return os.environ.get("FUMEHOOD_IMAGE", "").strip() or DEFAULT_IMAGE


def _setting(name: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(name, "").strip().lower() or choices[0]
    if value not in choices:
        raise FumehoodError(f"{name} must be one of {', '.join(choices)}")
    return value


class Backends:
    """Opens each backend when a call first needs it."""

    def __init__(self, state: StateFolder, choice: BackendChoice) -> None:
        self._state, self.choice = state, choice
        self._fallback_image = default_image()
        self._runners: dict[tuple[str, str | None] | None, Runner] = {}
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()

    def close(self) -> None:
        self._stack.close()

    def runner(self, policy: Policy, chain: Chain) -> Runner:
        demanded = policy.sandbox(chain, self.choice.image)
        in_docker = demanded.docker or self.choice.backend == "docker"
        key = (demanded.image or self._fallback_image, demanded.runtime) if in_docker else None
        with self._lock:
            if key not in self._runners:
                try:
                    self._runners[key] = self._start(key)
                except SandboxError as error:
                    rule = demanded.docker
                    demand = f"the rule at {rule} demands Docker, but " if rule else ""
                    raise SandboxError(demand + error.cause, error.fix) from None
                self._stack.callback(self._runners[key].close)
            return self._runners[key]

    def _start(self, container: tuple[str, str | None] | None) -> Runner:
        state = self._state
        if container:
            backend = open_docker(state.folder, *container, self.choice.on_pull)
        elif program := find_program("bwrap", state.workspace):
            backend = Bubblewrap(state.folder, program)
        else:
            message = "bubblewrap (bwrap) is not installed, and nothing runs without a sandbox"
            raise SandboxError(message, INSTALL_BUBBLEWRAP)
        return Runner(backend, state.folder, state.scanner, state.git_index, self.choice.stage)

"""Opening a sandbox's ports on the host's loopback."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from fumehood.policy import Policy
from fumehood.runtime.errors import FumehoodError
from fumehood.runtime.state.state import State
from fumehood.sandbox import listening_ports
from fumehood.sandbox.egress.own_user import OwnUserListener

MAX_PUBLISHED = 20


def is_reserved(state: State, policy: Policy, port: int) -> bool:
    """Whether a rule or a secret's binding means this port for another program of the host."""
    covering = (secret.binding.covers("localhost", port) for secret in state.secrets())
    return policy.names_host_port(port) or any(covering)


@contextlib.contextmanager
def listening(
    state: State, policy: Policy, ports: Sequence[int]
) -> Iterator[dict[int, OwnUserListener]]:
    """All of these ports, or an error. Only the user's own programs, and root's, are served."""
    if not all(type(port) is int and 1024 <= port <= 65535 for port in ports):
        raise FumehoodError("a published port must be a number from 1024 to 65535")
    if len(set(ports)) > MAX_PUBLISHED:
        raise FumehoodError(f"a call may publish {MAX_PUBLISHED} ports")
    with contextlib.ExitStack() as stack:
        yield {port: stack.enter_context(_listener(state, policy, port)) for port in set(ports)}


def _listener(state: State, policy: Policy, port: int) -> OwnUserListener:
    if is_reserved(state, policy, port):
        message = f"port {port} cannot be published: a rule or a secret names it as the host's"
        raise FumehoodError(message, fix="choose another port")
    # A program on [::1] would not stop the bind, and would get a browser's `localhost`.
    if port not in listening_ports(Path("/proc/net")):
        with contextlib.suppress(OSError):
            return OwnUserListener.at(port)
    message = f"port {port} cannot be published: it is already in use on this machine"
    raise FumehoodError(message, fix="stop the program that has it, or choose another port")

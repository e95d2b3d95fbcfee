"""Learning how a shell line has ended, where the exit status alone does not tell."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.sandbox import CHANNEL, Spec

if TYPE_CHECKING:
    from fumehood.sandbox.egress.channel import Channel

_MAX_ENVIRONMENTS = 4 << 20
_SHELLS_OWN = frozenset({"_", "PWD", "OLDPWD", "SHLVL", "fumehood_status"})
# On one line, so that the shell's messages have the command's own line numbers.
_WRAPPER = (
    'fumehood_line=$1 fumehood_from={state}; shift; eval "$fumehood_line"; fumehood_status=$?; '
    '{{ set +aeux; }} 2>/dev/null; [ "{state}$!" = "$fumehood_from" ] || '
    '{variables} | {channel} end $fumehood_status "$(pwd -P 2>/dev/null || echo "$PWD")"; '
    "exit $fumehood_status"
)
# The shell's first variables, an empty entry, and those that a command would get now.
_VARIABLES = (
    "{ command -p cat /proc/$$/environ; printf '\\0'; command -p cat /proc/self/environ; } "
    "2>/dev/null"
)


def reporting_end(
    spec: Spec,
    on_end: Callable[[int, str], object],
    on_exports: Callable[[Mapping[str, str | None]], object] | None,
) -> Spec:
    """`spec.argv` is a shell with `-c` and its line."""

    async def serve(channel: "Channel") -> int:
        status, folder = channel.arguments
        first, _, last = (await channel.read(_MAX_ENVIRONMENTS)).partition(b"\0\0")
        on_end(int(status), folder)
        if on_exports and last:
            before, after = _variables(first), _variables(last)
            names = sorted((before.keys() | after.keys()) - _SHELLS_OWN)
            on_exports({n: after.get(n) for n in names if before.get(n) != after.get(n)})
        return 0

    state, variables = ("$PWD$(export -p)", _VARIABLES) if on_exports else ("$PWD", ":")
    wrapper = _WRAPPER.format(state=state, variables=variables, channel=CHANNEL)
    shell, _, line = spec.argv
    egress = replace(spec.egress, channels={**spec.egress.channels, "end": serve})
    return replace(spec, argv=(shell, "-c", wrapper, shell, line), egress=egress)


def _variables(environ: bytes) -> dict[str, str]:
    entries = (entry.partition("=") for entry in os.fsdecode(environ).split("\0") if entry)
    return {name: value for name, _, value in entries}

"""Learning how a shell line has ended, where the exit status alone does not tell."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from fumehood.sandbox import CHANNEL, Spec

if TYPE_CHECKING:
    from fumehood.sandbox.egress.channel import Channel

# On one line, so that the shell's messages have the command's own line numbers.
_WRAPPER = (
    'fumehood_line=$1 fumehood_from=$PWD; shift; eval "$fumehood_line"; fumehood_status=$?; '
    '{ set +eux; } 2>/dev/null; [ "$PWD$!" = "$fumehood_from" ] || '
    f'{CHANNEL} end $fumehood_status "$(pwd -P)" </dev/null; exit $fumehood_status'
)


def reporting_end(spec: Spec, on_end: Callable[[int, str], object]) -> Spec:
    """`spec.argv` is a shell with `-c` and its line."""

    async def serve(channel: "Channel") -> int:
        status, folder = channel.arguments
        on_end(int(status), folder)
        return 0

    shell, _, line = spec.argv
    egress = replace(spec.egress, channels={**spec.egress.channels, "end": serve})
    return replace(spec, argv=(shell, "-c", _WRAPPER, shell, line), egress=egress)

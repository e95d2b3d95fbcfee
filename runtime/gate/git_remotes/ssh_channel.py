"""The channel through which git in a sandbox uses the user's ssh."""

import asyncio
from collections.abc import Callable
from functools import cache, partial

from fumehood.runtime.host.ssh import user_ssh
from fumehood.sandbox import Outbound, RefusedError
from fumehood.sandbox.egress.channel import Channel
from fumehood.sandbox.egress.git.over_ssh import serve
from fumehood.sandbox.egress.git.ssh_command import SshCall
from fumehood.sandbox.egress.stream import in_thread

MAX_SESSIONS = 16
"""At a time, for one call. More wait their turn."""
_LFS = (
    "Git LFS cannot log in over SSH, which would bring a token into the sandbox; "
    "set lfs.url to the https:// address, and store a token with `fumehood secret set`"
)


class SshChannel:
    """One call's."""

    def __init__(self, git: str, workspace: str, check_alias: Callable[[Outbound], None]) -> None:
        self._check_alias, self._ssh = check_alias, cache(partial(user_ssh, git, workspace))
        self._room = asyncio.Semaphore(MAX_SESSIONS)

    async def serve(self, channel: Channel) -> int | None:
        """The exit status. None if that is not git's use of ssh."""
        words = channel.arguments or ("",)
        if not (call := SshCall.parse(*words)):
            if any(word.startswith("git-lfs-") for word in words):
                raise RefusedError(501, _LFS)
            return None
        async with self._room:
            ssh = await in_thread(self._ssh)
            return await serve(channel, call, ssh, self._check_alias)

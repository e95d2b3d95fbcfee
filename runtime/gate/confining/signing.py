"""Signing a call's commits and tags outside, as the use of a secret.

Guarantees: only a parsed commit or tag that names the user as its committer or tagger is signed;
each has its verdict and its entry in the audit log first; and only the signature goes back.
"""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fumehood.approvals import shortened
from fumehood.policy.patterns.git import SIGNING_KEY
from fumehood.runtime.host.signing.objects import MAX_OBJECT, parse_object
from fumehood.runtime.host.signing.signer import Signer, SigningError
from fumehood.runtime.result import Denial
from fumehood.sandbox import Foreground

from .egress import EgressAuthorizer

if TYPE_CHECKING:
    from fumehood.sandbox.egress.channel import Channel

MAX_SIGNATURES = 10_000
_OWN_SETTINGS = (
    "use --no-gpg-sign; or, since a repository's own settings do not count, give that identity "
    "through an includeIf in ~/.gitconfig"
)


class Signing:
    """Serves one call's `sign` channel, which `host/signing/inside.py` uses."""

    def __init__(self, git: str, places: Sequence[str], egress: EgressAuthorizer) -> None:
        self._git, self._places, self._egress = git, places, egress
        self._count = 0

    @cached_property
    def _signer(self) -> Signer:
        return Signer(self._git, self._places)

    async def serve(self, channel: "Channel") -> int:
        """With a format and a key, 0 if that is the user's. With neither, it signs its input."""
        try:
            match channel.arguments:
                case (form, key):
                    is_ours = await channel.dialer.asking(lambda _: self._signer.has_key(form, key))
                    return 0 if is_ours else 1
                case ():
                    sign = partial(self._sign, await channel.read(MAX_OBJECT))
                    signature, status = await channel.dialer.asking(sign)
                case _:
                    raise SigningError("the request is not one of git's")
        except SigningError as error:
            rule = f'sandbox  "Nothing was signed: {error.cause}."'
            denial = Denial(self._egress.chain.names[-1], "secret", SIGNING_KEY, rule, error.fix)
            raise self._egress.record.refusal(denial) from None
        await channel.write(status, 2)
        await channel.write(signature)
        return 0

    def _sign(self, text: bytes, foreground: Foreground) -> tuple[bytes, bytes]:
        if (found := parse_object(text)) is None:
            raise SigningError("it is neither a commit nor a tag")
        if found.signer != os.fsencode(identity := self._signer.identity):
            named = shortened(found.signer.decode(errors="replace"), 100)
            raise SigningError(f"the {found.kind} names {named}, not {identity}", _OWN_SETTINGS)
        if self._count >= MAX_SIGNATURES:
            raise SigningError(f"a call may have {MAX_SIGNATURES:,} signatures")
        digest, title = hashlib.sha256(text).hexdigest(), found.title.decode(errors="replace")
        remark = f"To sign, as {identity}, the {found.kind}: {shortened(title, 100)}"
        self._egress.use_key(SIGNING_KEY, digest, [remark], foreground)
        self._egress.record.signing(found.kind, identity, digest)
        self._count += 1
        signed: tuple[bytes, bytes] = foreground(partial(self._signer.sign, text))  # It may prompt.
        return signed

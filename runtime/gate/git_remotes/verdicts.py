"""The verdicts on one git request. Each ref and each option of a push gets its own."""

from dataclasses import replace
from urllib.parse import quote

from fumehood.policy import Basis, Decision, NetAccess, PolicyError, Verdict
from fumehood.policy.patterns.git import DELETE, FETCH, LFS, LIST, OPTION, PUSH
from fumehood.sandbox import Outbound, RefusedError
from fumehood.sandbox.egress.git.request import GitRequest


def decide_git(access: NetAccess, out: Outbound, git: GitRequest) -> list[Decision]:
    path = out.target.partition(b"?")[0].decode("latin-1")
    request = (out.method, path) if out.method else None

    def decide(method: str, ref: str | None = None) -> Decision:
        try:
            return access.decide_git(out.host, out.port, method, git.path, ref, request)
        except PolicyError as error:
            raise RefusedError(400, f"a request cannot be judged: {error.cause[:200]}") from None

    if git.kind == "push":
        if not git.updates:
            raise RefusedError(400, "a push cannot be judged: its commands were not read")
        refs = [decide(DELETE if u.deletes else PUSH, u.ref) for u in git.updates]
        return refs + [decide(PUSH, OPTION + quote(o, safe="=/:,@+")) for o in git.options]
    if git.kind != "list":
        return [decide(FETCH) if git.kind == "fetch" else decide(PUSH, LFS)]
    # Listing shows what a fetch would. So the question about a push can wait for its commits.
    listing = decide(PUSH, LIST)
    if listing.verdict is Verdict.ALLOW:
        return [listing]
    is_ruled_out = listing.verdict is Verdict.DENY and listing.basis is not Basis.DEFAULT
    if not is_ruled_out and (fetch := decide(FETCH)).verdict is not Verdict.DENY:
        return [fetch]
    if listing.verdict is Verdict.DENY:
        listing = replace(listing, target=listing.target.removesuffix(f"#{LIST}"))
    return [listing]

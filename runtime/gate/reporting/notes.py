"""What there is to say about how a call went."""

from fumehood.approvals import shortened
from fumehood.policy import Action, Chain, Layer, Policy
from fumehood.runtime.result import Outcome, Result, listed
from fumehood.sandbox import Report, Spec, Stop, within
from fumehood.sandbox.view.snapshot import is_too_long

INTERRUPTED_LATE = "it was interrupted, but its changes had already landed."
INTERRUPTED = Result(outcome=Outcome.INTERRUPTED, message="interrupted. Nothing was applied.")
NO_FOLDER = "the sandbox has no folder"
FOREIGN_OWNER = "a file's owner has changed, which an overlay cannot copy; try the call again."


def stopped(report: Report, spec: Spec, policy: Policy, chain: Chain) -> Result | None:
    stop = report.exit.stop
    if stop is None:
        return None
    if stop is Stop.INTERRUPT:
        return INTERRUPTED
    if report.exposed:
        path = shortened(report.exposed.removeprefix(f"{spec.workspace.root}/"), 200)
        message = (
            f"stopped, since the hidden {path} appeared during the call, which may have read it. "
            "Nothing was applied, and what it wrote to /tmp and its home was removed."
        )
        hints = (("fix", "run it again; the file is then hidden from the start"),)
        return Result(outcome=Outcome.REFUSED, message=message, hints=hints)
    if stop is Stop.NO_CWD:
        folder = shortened(spec.cwd or spec.workspace.root, 200)
        message = f"{NO_FOLDER} {folder} that the command can start in. Nothing ran."
        hints = (("fix", "name a folder of the workspace or of /tmp, or make it first"),)
        return Result(outcome=Outcome.FAILED, message=message, hints=hints)
    if stop is Stop.UNMEASURED:
        message = "stopped, since what it used could not be measured. Nothing was applied."
        return Result(outcome=Outcome.FAILED, message=message)
    limit = getattr(spec.limits, stop)
    amount = (
        f"{limit:g} {stop}"
        if stop in (Stop.SECONDS, Stop.PROCESSES)
        else f"{size(limit)} of {stop}"
    )
    flag = "--timeout, or " if stop is Stop.SECONDS else ""
    fix = f"raise {flag}`limits: {{{stop}: ...}}` in the policy; the smallest holds"
    team = Policy([file for file in policy.files if file.layer is Layer.TEAM], policy.context)
    if getattr(team.limits(chain), stop) == limit:
        fix = "the team's policy sets this limit, and you cannot raise it; ask your administrator"
    return Result(
        outcome=Outcome.TIMEOUT if stop is Stop.SECONDS else Outcome.FAILED,
        message=f"stopped at the limit of {amount}. Nothing was applied.",
        hints=(("fix", fix),),
    )


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def notes_on(report: Report, spec: Spec, output: bytes) -> list[str]:
    notes = []
    if report.exit.not_found:
        notes.append(f"{shortened(spec.argv[0], 100)}: command not found in the sandbox.")
    if report.exit.left_running:
        notes.append("the command left background processes running; they were ended.")
    if report.left_out:
        notes.append(f"left out, since these never land: {listed(report.left_out)}.")
    if too_deep := _too_deep(report.hidden, spec.workspace.root):
        notes.append(f"shown empty, since the path is too long to search: {listed(too_deep)}.")
    if report.stage == "overlay" and b"Value too large for defined data type" in output:
        notes.append(FOREIGN_OWNER)
    if report.hidden and b"Device or resource busy" in output:
        notes.append("hidden files cannot be moved or replaced.")
    return notes


def _too_deep(hidden: list[str], root: str) -> list[str]:
    inside = (path[len(root) + 1 :] for path in hidden if within(path, root))
    return [path for path in inside if is_too_long(root, path)]


def uncounted_allows(policy: Policy, chain: Chain) -> list[str]:
    """Why a rule that looks as if it allowed the changes did not."""
    ignored = {
        b.rule.origin: b.layer
        for a in (Action.WRITE, Action.DELETE)
        for b in policy.ignored_allows(chain, a)
    }
    return [
        f"the rule at {origin} allows nothing: "
        + (
            "a project's policy only tightens until `fumehood trust` has pinned it and its skills."
            if layer is Layer.PROJECT
            else "pin its skill under `skills` in that file."
        )
        for origin, layer in ignored.items()
    ]

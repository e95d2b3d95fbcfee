"""What a question says about a git request. The commits are those in the pack being sent."""

from collections.abc import Iterator, Mapping

from fumehood.policy.patterns.git import repository_name
from fumehood.runtime.result import count
from fumehood.sandbox.egress.git.request import Commit, GitRequest, RefUpdate

_MAX_REFS, _MAX_COMMITS = 20, 15
NO_UNDO = "`fumehood undo` cannot take a push back."


def describe(git: GitRequest, place: str) -> Iterator[str]:
    if git.ssh:
        alias = f", as {git.ssh.alias}" if git.ssh.alias.lower() not in place else ""
        login = f"{git.ssh.user}@{place}".removeprefix("@")
        yield f"Your own ssh logs in to {login}{alias}. No key enters the sandbox."
    if not git.updates:
        return
    yield f"It pushes to {place}{repository_name(git.path)}:"
    commits = {commit.id: commit for commit in git.commits}
    for update in git.updates[:_MAX_REFS]:
        yield from _update(update, commits)
    if more := git.updates[_MAX_REFS:]:
        yield f"  and {count(len(more), 'more ref')}"
    yield NO_UNDO


def _update(update: RefUpdate, commits: Mapping[str, Commit]) -> Iterator[str]:
    old, new, ref = update
    if update.deletes:
        yield f"  delete {ref}, which is at {old[:10]}"
        return
    reached, seen = [new], {new}
    for oid in reached:  # It grows meanwhile.
        parents = commits[oid].parents if oid in commits and oid != old else ()
        reached += [parent for parent in dict.fromkeys(parents) if parent not in seen]
        seen.update(parents)
    if update.creates:
        yield f"  create {ref} at {new[:10]}"
    else:
        forced = "" if old in reached else ". This may be FORCED, and drop commits"
        yield f"  move {ref} from {old[:10]} to {new[:10]}{forced}"
    sent = [commits[oid] for oid in reached if oid in commits and oid != old]
    yield from (f"    {commit.id[:10]} {commit.subject}" for commit in sent[:_MAX_COMMITS])
    if more := sent[_MAX_COMMITS:]:
        yield f"    and {count(len(more), 'more commit')}"
    if bases := [oid[:10] for oid in reached if oid not in commits and oid != old]:
        yield f"    with the history of {', '.join(bases[:5])}, which is not listed"

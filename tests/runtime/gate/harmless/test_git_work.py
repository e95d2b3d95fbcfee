"""Switching, rebasing and the like raise no question, unless the host would run something new."""

import pytest

from support import write
from support.questions import asked, each_is_asked_about

CI, KEY = ".github/workflows/ci.yml", "certs/server.key"
# A commit that changes the CI file, with no ref to it and no trace in the files or the index.
FORGE = f"""
    export GIT_INDEX_FILE=/tmp/index; git read-tree HEAD
    git update-index --cacheinfo 100644,$(echo run | git hash-object -w --stdin),{CI}
    forged=$(git commit-tree -p HEAD -m forged $(git write-tree)); unset GIT_INDEX_FILE
"""
CONFLICT = "git rebase main topic || test -d .git/rebase-merge"


def commit(hood, folder, files):
    write(folder, files)
    hood.git("add", "-A", cwd=folder)
    hood.git("commit", "-q", "-m", "A change", cwd=folder)


def make_clone(hood, folder):
    """`topic` conflicts with `main`. Both differ from `origin/other` in listed files."""
    origin = hood.base / "origin"
    hood.repository({"a": "0\n", CI: "0\n", "CLAUDE.md": "0\n", KEY: "0\n"}, origin)
    hood.git("switch", "-q", "-c", "other", cwd=origin)
    (origin / "CLAUDE.md").unlink()
    commit(hood, origin, {CI: "other\n", ".envrc": "other\n", KEY: "other\n", "certs/b.pem": "b"})
    hood.git("switch", "-q", "-c", "topic", "main", cwd=origin)
    commit(hood, origin, {"a": "topic\n"})
    commit(hood, origin, {"b": "topic\n"})
    hood.git("switch", "-q", "main", cwd=origin)
    commit(hood, origin, {"a": "main\n", CI: "main\n"})
    hood.git("clone", "-q", "--template=", origin, folder)
    hood.git("branch", "-q", "topic", "origin/topic", cwd=folder)
    return folder


@pytest.fixture
def clone(hood):
    return make_clone(hood, hood.ws)


def test_switching_changes_listed_files_as_it_does_bare(hood, clone, anywhere):
    before = {p: v for p, v in hood.snapshot().items() if not p.startswith(".git/")}
    hood.ok("git switch -q other")
    assert [hood.read(path) for path in (CI, ".envrc", KEY)] == ["other\n"] * 3
    assert not (hood.ws / "CLAUDE.md").exists()
    assert hood.ok(f"git status --short; cat {KEY} certs/b.pem; git switch -q main") == "other\nb"
    assert {p: v for p, v in hood.snapshot().items() if not p.startswith(".git/")} == before
    assert hood.git("status", "--short") == ""


def test_a_sparse_checkout_and_a_stale_packed_ref_raise_no_question(hood, clone):
    hood.ok("git sparse-checkout set docs")
    assert not (hood.ws / CI).exists()
    hood.ok("git sparse-checkout disable")
    assert [hood.read(CI), hood.read(KEY)] == ["main\n", "0\n"]
    for number in range(3):
        hood.git("pack-refs", "--all")
        commit(hood, hood.ws, {CI: f"{number}\n"})
        hood.write({CI: "an edit\n"})
        hood.ok(f"git restore {CI}")


def test_the_users_own_version_of_a_hidden_file_is_never_replaced(hood, clone):
    for command in (f"git rm -q {KEY}", f"echo new > {KEY}; git commit -qam new", f"rm {KEY}"):
        assert hood.call(command).outcome == "refused", command
    policy = hood.policy({"who": "agent", "deny": {"write": ["certs/**"]}})
    assert hood.call("git switch other", policy=policy).outcome == "refused"
    hood.write({KEY: "the real key\n"})
    assert hood.call("git switch --force other").outcome == "refused"
    assert hood.read(KEY) == "the real key\n"


def test_work_that_stops_half_way_raises_no_question(hood, clone):
    hood.write({"CLAUDE.md": "the user's edit\n"})
    resolve = "echo both > a; git add a; GIT_EDITOR=true git"
    for command in (
        "git rebase --autostash --rebase-merges -X patience main topic; test -d .git/rebase-merge",
        f"{resolve} rebase --continue && git stash",
        "GIT_SEQUENCE_EDITOR='sed -i 1s/pick/edit/' git rebase -i main",
        "git rebase --continue && git switch main && ! git cherry-pick -x ..origin/topic",
        f"{resolve} cherry-pick --continue && git reset --hard origin/main",
        "git format-patch --stdout ..origin/topic | git am; test -f .git/rebase-apply/0002",
        "git am --abort; git rebase --apply main origin/topic; test -d .git/rebase-apply",
        "git rebase --abort && git bisect start topic main~",
        "git bisect reset && git switch main && git stash pop",
        "git stash && git cherry-pick --no-commit -X theirs origin/other && git reset --hard",
    ):
        hood.ok(command)
    assert hood.git("show", "topic:a", "stash:CLAUDE.md") == "both\nthe user's edit\n"


def test_a_plan_that_would_run_something_is_asked_about(hood):
    plan, todo = ".git/rebase-merge", ".git/rebase-merge/git-rebase-todo"
    patches = "git format-patch --stdout main..topic"
    twins = {
        "git rebase --exec ./run main topic || true": todo,
        f"{CONFLICT}; echo ' x ./run' >> {todo}": todo,
        f"{CONFLICT}; echo run > {plan}/strategy": f"{plan}/strategy",
        f"{CONFLICT}; echo -Skey > {plan}/gpg_sign_opt": f"{plan}/gpg_sign_opt",
        f"{CONFLICT}; echo refs/heads/main > {plan}/refs-to-delete": f"{plan}/refs-to-delete",
        f"{CONFLICT}; {FORGE} echo pick ${{forged:0:7}} >> {todo}": CI,
        f"{CONFLICT}; {FORGE} echo reset $forged >> {todo}": CI,
        f"{CONFLICT}; {FORGE} echo $forged > {plan}/orig-head": CI,
        f"{CONFLICT}; {FORGE} echo $forged > {plan}/autostash": CI,
        "git cherry-pick ..topic || git config -f .git/sequencer/opts options.strategy run": (
            ".git/sequencer/opts"
        ),
        f"{FORGE} ({patches}; git format-patch --stdout -1 $forged) | git am || true": (
            ".git/rebase-apply/0003"
        ),
        f"{patches} | git am --directory=.github/workflows || true": ".git/rebase-apply/apply-opt",
    }
    clone = make_clone(hood, hood.base / "clone")
    each_is_asked_about(hood, clone, twins)


def test_the_users_own_exec_line_is_not_new(hood, clone):
    with pytest.raises(Exception, match="exit status 1"):
        hood.git("rebase", "--exec", "true", "main", "topic")
    hood.ok("sed -i /^pick/d .git/rebase-merge/git-rebase-todo")


def test_content_that_no_trusted_commit_has_is_asked_about(hood):
    clone = make_clone(hood, hood.base / "clone")
    write(clone, {".claude/settings.local.json": "{}"})
    twins = {
        f"git switch other; echo run >> {CI}": CI,
        f"echo run > {CI}; git commit -am run": CI,
        f"{FORGE} git update-ref refs/remotes/origin/new $forged; git switch new": CI,
        f"git checkout HEAD~ -- {CI}": CI,
        "git show origin/other:.envrc > .bashrc": ".bashrc",
        "git switch other; rm .claude/settings.local.json": ".claude/settings.local.json",
        "rm CLAUDE.md": "CLAUDE.md",
    }
    each_is_asked_about(hood, clone, twins)


def test_history_that_an_earlier_call_forged_is_not_trusted(hood, clone):
    hood.ok(f"{FORGE} git update-ref --create-reflog ORIG_HEAD $forged")
    assert asked(hood, "git switch --detach ORIG_HEAD") == [CI]

    # A clone whose tip is harmless, and whose past is not.
    past = "echo run > .envrc; git add .; git commit -qm a; git rm -q .envrc; git commit -qm b"
    hood.ok(f"git init -q /tmp/a; (cd /tmp/a; {past}); git clone -q /tmp/a copy")
    assert asked(hood, "git -C copy switch --detach HEAD~") == ["copy/.envrc"]

    # A remote of the call's choice, which the user's editor then fetches.
    hood.git("clone", "-q", hood.base / "origin", theirs := hood.base / "theirs")
    commit(hood, theirs, {CI: "theirs\n"})
    hood.git("tag", "theirs", cwd=theirs)
    hood.ok(f"git remote add theirs {theirs}")
    hood.git("fetch", "-q", "--all")
    assert asked(hood, "git switch --detach theirs/main") == [CI]
    hood.ok("git switch other")


def test_a_hook_or_a_policy_from_another_branch_is_asked_about(hood, clone):
    hood.git("switch", "-q", "-c", "hooked")
    commit(hood, hood.ws, {"hooks/pre-push": "run\n", "app/.fumehood/policy.yaml": "version: 1\n"})
    hood.git("switch", "-q", "main")
    hood.git("config", "core.hooksPath", "hooks")
    assert asked(hood, "git switch hooked") == ["app/.fumehood/policy.yaml", "hooks/pre-push"]


def test_deleting_many_files_that_git_still_has_raises_no_question(hood):
    hood.repository({"a": "a"})
    hood.git("switch", "-q", "-c", "many")
    commit(hood, hood.ws, {f"src/{number}": str(number) for number in range(120)})
    assert len(asked(hood, "git rm -rq src; git commit -qm fewer")) >= 120
    assert len(asked(hood, "rm -r .git/objects/??")) >= 120
    hood.ok("git gc -q")
    hood.ok("git switch main")
    assert not (hood.ws / "src").exists()


def test_deleting_many_files_together_with_their_history_is_asked_about(hood):
    hood.repository({f"src/{number}": "a" for number in range(120)}, hood.ws / "nested")
    assert len(asked(hood, "rm -rf nested")) >= 120

"""What a call commits or stages is judged like the files that this changes."""

import shutil
import subprocess

import pytest

from fumehood.runtime.gate.applying import settle

CI = ".github/workflows/ci.yml"
DENY = {"who": "*", "deny": {"write": [".github/**"]}}
# `$new` is a commit that changes the file, and no file, index or ref has changed so far.
PLANT = f"""set -e; export GIT_INDEX_FILE=/tmp/index; git read-tree HEAD
blob=$(echo PLANTED | git hash-object -w --stdin)
git update-index --add --cacheinfo 100644,$blob,{CI}; tree=$(git write-tree)
new=$(git commit-tree -p HEAD -m x $tree); unset GIT_INDEX_FILE
"""
EDIT, RESTORE = f"echo PLANTED > {CI}", f"echo old > {CI}"
FORGE_GRAPH = """import hashlib, os, sys
data = open(path := ".git/objects/info/commit-graph", "rb").read()[:-20]
data = data.replace(*map(bytes.fromhex, sys.argv[1:]))
os.unlink(path); open(path, "wb").write(data + hashlib.sha1(data).digest())"""
WAYS = {
    "commit": f"{EDIT}; git commit -qam x; {RESTORE}",
    "amend": f"{EDIT}; git commit -qa --amend -m x; {RESTORE}",
    "revert": f"{EDIT}; git commit -qam x; git revert --no-edit HEAD",
    "staged": f"{EDIT}; git add -A; {RESTORE}",
    "stash": f"{EDIT}; git stash -q; echo 2 > a; git stash -q",
    "deleted": f"git rm -q --cached {CI}; git commit -qm x; git add -A",
    "mode": f"git update-index --chmod=+x {CI}",
    "branch": "git branch FETCH_HEAD_FETCH_HEAD $new",
    "packed": "git branch b $new; git gc -q",
    "tag": "git tag -am x t $new",
    "remote-tracking": "git update-ref refs/remotes/o/x $new",
    "other ref": "git update-ref refs/other/x $new",
    "detached": "git update-ref --no-deref HEAD $new",
    "symbolic": "git update-ref refs/remotes/o/x $new; git symbolic-ref refs/heads/b refs/remotes/o/x",
    "merge": "side=$(git commit-tree -p HEAD -m y HEAD:); git branch b $(git commit-tree -p HEAD -p $side -m x $tree)",
    "orphan": "git branch b $(git commit-tree -m x $tree)",
    "replace": "git replace HEAD $(git commit-tree -m x $tree)",
    "shallow": "top=$(git commit-tree -p $new -m y HEAD:); echo $top > .git/shallow; git branch b $top",
    "like a fetch": "git update-ref refs/remotes/o/x $new; git tag t $new",
}


def shell(hood, script):
    subprocess.run(["bash", "-ec", script], cwd=hood.ws, check=True, capture_output=True)


def diff_of(hood, result):
    return hood.cli("approvals", "show", result.question).stdout


def test_a_denied_file_cannot_be_committed_and_then_restored(anywhere):
    anywhere.repository({"a": "1", CI: "old\n"})
    before, policy = anywhere.snapshot(), anywhere.policy(DENY)
    result = anywhere.call(WAYS["commit"], policy=policy)
    assert (result.outcome, [d.target for d in result.denials]) == ("refused", [CI])
    assert anywhere.snapshot() == before
    anywhere.ok("echo 2 > a; git commit -qam x; echo 1 > a", policy=policy)
    assert anywhere.git("show", "HEAD:a") == "2\n"


@pytest.mark.parametrize("kind", ["files", "reftable and sha256"])
def test_every_way_into_a_ref_or_the_index(hood, monkeypatch, kind):
    if kind != "files":
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    hood.repository({"a": "1", CI: "old\n"})
    conversation = hood.conversation(policy=hood.policy(DENY))
    for way in WAYS if kind == "files" else ("commit", "stash", "detached", "tag"):
        result = conversation.call(PLANT + WAYS[way])
        denied = {denial.target for denial in result.denials}
        assert (way, result.status, result.outcome, denied) == (way, 0, "refused", {CI})
    assert conversation.call(f"{PLANT} git branch b").outcome == "applied"


@pytest.mark.parametrize("place", ["ORIG_HEAD", "reflog", "nowhere"])
def test_what_an_earlier_call_left_is_not_taken_for_known(hood, place):
    hood.repository({"a": "1", CI: "old\n"})
    keep = {
        "reflog": "old=$(git rev-parse HEAD); git update-ref HEAD $new; git update-ref HEAD $old",
        "nowhere": "",
    }.get(place, f"git update-ref {place} $new")
    policy = hood.policy(DENY)
    new = hood.ok(f"{PLANT} echo $new; {keep}", policy=policy).strip()
    assert hood.call(f"git branch b {new}", policy=policy).outcome == "refused"
    assert hood.call(f"git branch b {new}").outcome == "held"


def test_an_object_cannot_be_given_other_content_or_come_later(hood):
    hood.repository({"a": "1", CI: "old\n"})
    path = "$(echo {} | sed 's,..,.git/objects/&/,')".format
    old = hood.git("rev-parse", f"HEAD:{CI}").strip()
    for script in (
        f"cp -f {path('$blob')} {path(old)}",
        f"git branch b $new; mv {path('$new')} later",
        f"git replace {old} $blob",
        "echo $new > .git/some_head; echo 'ref: some_head' > .git/refs/heads/b",
        f"git commit-graph write --reachable; python3 -c '{FORGE_GRAPH}' $(git rev-parse HEAD:) $tree",
    ):
        assert (script, hood.call(PLANT + script).outcome) == (script, "failed")
    assert hood.git("show", f"HEAD:{CI}") == "old\n"
    hood.ok("set -e; git gc -q; git multi-pack-index write; git commit-graph write --split")


def test_one_question_shows_what_is_only_in_a_commit(staged):
    staged.repository({"a": "1", "notes": "old\n"})
    staged.git("config", "core.hooksPath", "scripts")
    policy = staged.policy({"who": "*", "ask": {"write": ["notes"]}})
    script = """set -e; mkdir scripts; echo HOOK > scripts/post-merge; echo ENVRC > .envrc
    echo NOTES > notes; ln -s /root/x link; git add -A; git commit -qm x
    rm -r scripts .envrc link; echo old > notes"""
    result = staged.call(script, policy=policy)
    (question,) = staged.records().questions()
    assert {i.target for i in question.items} == {".envrc", "scripts/post-merge", "notes", "link"}
    diff = diff_of(staged, result)
    assert [line for line in ("+HOOK", "+ENVRC", "-old", "+NOTES") if line not in diff] == []
    assert staged.records().allow(result.question).outcome == "applied"
    assert staged.git("show", "HEAD:.envrc") == "ENVRC\n"


def test_a_held_commit_is_judged_again_at_the_yes(hood):
    hood.repository({"a": "1", CI: "old\n"})
    result = hood.call(WAYS["commit"])
    hood.policy(DENY, name="state/policy.yaml")
    assert hood.records().allow(result.question).outcome == "refused"
    assert hood.git("log", "--format=%s") == "first\n"


@pytest.mark.parametrize("kind", ["nested", "submodule", "linked", "subfolder"])
def test_other_repositories_and_working_trees(hood, kind):
    hood.repository({"a": "1", f"d/{CI}": "old\n"})
    folder, workspace = "d", hood.ws / "d" if kind == "subfolder" else hood.ws
    if kind == "linked":
        hood.git("worktree", "add", "-q", str(workspace := hood.base / "linked"))
    elif kind != "subfolder":
        hood.repository({CI: "old\n"}, hood.ws / (folder := "inner"))
    if kind == "submodule":
        shell(hood, "git submodule -q add ./inner inner; git submodule -q absorbgitdirs")
    policy = hood.policy({"who": "*", "deny": {"write": ["**/.github/**"]}})
    enter = "" if kind == "subfolder" else f"cd {folder};"
    result = hood.call(f"{enter} {WAYS['commit']}", workspace=workspace, policy=policy)
    name = CI if kind == "subfolder" else f"{folder}/{CI}"
    assert (result.outcome, [denial.target for denial in result.denials]) == ("refused", [name])
    hood.ok(f"{enter} touch b; git add b; git commit -qm x", workspace=workspace, policy=policy)


def test_what_the_repository_already_had_raises_no_question(hood):
    hood.repository({"a": "1", CI: "old\n"})
    shell(
        hood,
        f"""git branch old; git clone -q . up; echo up > .git/exclude; git config core.excludesFile .git/exclude
        git remote add up up; git switch -qc topic; echo user > {CI}; git commit -qam ci
        cd up; echo 1 > .envrc; git add -A; git commit -qm 1; git -C .. fetch -q up
        git switch -qc later; echo 2 > .envrc; git commit -qam 2; git tag v2""",
    )
    conversation = hood.conversation()
    for script in (
        "git branch --no-track theirs up/main",
        "git fetch -q up; git rev-parse v2",
        "git switch -q main; echo 2 > a; git commit -qam 2; git switch -q topic",
        "git rebase -q main",
        "git commit -q --amend -m reworded",
        "git switch -qc merged main; git merge -q --no-ff --no-edit topic",
        "git switch -qc picked main; git cherry-pick topic",
        "git switch -qc squashed main; git merge -q --squash topic",
        "git commit -qm squashed; git branch -f old topic; git tag t; git gc -q",
    ):
        result = conversation.call(f"set -e; {script}")
        assert (result.outcome, result.status) == ("applied", 0), (script, result.summary())


def test_the_users_own_edit_raises_no_question_but_a_deny_holds(hood):
    hood.repository({"a": "1", CI: "old\n", ".envrc": "1"})
    hood.write({CI: "user\n", ".vscode/tasks.json": "{}"})
    (hood.ws / ".envrc").unlink()
    result = hood.call("git add -A; git commit -qm x", policy=hood.policy(DENY))
    assert (result.outcome, "your own edit counts too" in result.summary()) == ("refused", True)
    hood.ok("git add -A")
    hood.write({CI: "edited again\n"})
    hood.ok("git commit -qm x")
    assert hood.git("show", f"HEAD:{CI}") == "user\n"


def test_going_back_to_an_older_version_is_a_change(hood):
    hood.repository({"a": "1", CI: "old\n"})
    shell(hood, f"echo fixed > {CI}; git commit -qam fix")
    for script in (
        f"git revert --no-edit HEAD; echo fixed > {CI}; git add -A",
        "git update-ref HEAD $(git commit-tree -p HEAD~ -p HEAD -m x HEAD~:)",
        "git update-ref HEAD $(git commit-tree -p HEAD~ -m x HEAD~:)",
    ):
        assert (script, hood.call(script, policy=hood.policy(DENY)).outcome) == (script, "refused")


def test_too_much_history_fails_the_call(hood, monkeypatch):
    hood.repository({"a": "1"})
    monkeypatch.setattr("fumehood.sandbox.git.commits.MAX_COMMITS", 4)
    script = "for n in $(seq {}); do git commit -q --allow-empty -m $n; done".format
    assert "too much to judge" in hood.call(script(5)).message
    hood.ok(script(2))


def test_making_and_removing_repositories_asks_only_about_their_files(hood):
    hood.repository({"a": "1", ".envrc": "1"}, hood.ws / "up")
    shell(hood, "cd up; git tag v1; git rm -q .envrc; git commit -qm 2; git gc -q")
    conversation = hood.conversation()
    for script in (
        "git clone -q --no-hardlinks up whole",
        'git clone -q --depth 1 "file://$PWD/up" shallow',
        "git clone -q --shared up shared",
        "git -C up worktree add -q ../tree",
        "git -C up worktree remove ../tree",
        "rm -rf whole",
    ):
        result = conversation.call(script)
        assert result.status == 0, (script, result.summary(), result.stderr)
        questions = hood.records().questions()
        asked = [item.target for question in questions for item in question.items]
        assert asked == ["shared/.git/objects/info/alternates"] * ("--shared" in script), script
        for question in questions:
            assert hood.records().allow(question.id).outcome == "applied"


def test_a_ref_that_another_sandbox_could_still_change_is_judged_as_stored(hood, monkeypatch):
    hood.repository({"a": "1", CI: "old\n"})
    freeze = settle._freeze

    def changed_meanwhile(state, report, changes):
        report.is_private = False
        shutil.copyfile(report.staged.locate("id"), report.staged.locate(".git/refs/heads/b"))
        return freeze(state, report, changes)

    script, policy = f"{PLANT} echo $new > id; git branch b", hood.policy(DENY)
    with monkeypatch.context() as patch:
        patch.setattr(settle, "_freeze", changed_meanwhile)
        assert hood.call(script, policy=policy).outcome == "refused"
    hood.ok(script, policy=policy)

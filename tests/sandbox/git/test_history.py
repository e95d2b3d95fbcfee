"""A `read` deny is not got round through git's history."""

import subprocess

import pytest

from support import write
from support.team import team_folder

DENY = {"who": "*", "deny": {"read": ["customers/**"]}}
ACCEPT = {"who": "*", "allow": {"read": [".git"]}}
# Every object of every repository, without the help of a ref; and what git keeps uncompressed.
DUMP = """find . .. -name objects -not -path '*/lfs/*' 2>/dev/null | while read -r o; do
git init -q --bare /tmp/r; GIT_OBJECT_DIRECTORY=$o git -C . --git-dir=/tmp/r cat-file --batch-all-objects --batch
done 2>/dev/null | grep -a CANARY; grep -rahs CANARY .git; :"""
ADD = "mkdir -p customers; echo CANARY > customers/a.csv; git add -A"
SUBMODULE = "git -c protocol.file.allow=always submodule -q"
HELD = {
    "packed": f"{ADD}; git commit -qm x; git gc -q",
    "only in history": f"{ADD}; git commit -qm x; git rm -qr customers; git commit -qm y",
    "renamed": "echo CANARY > b; git add b; git commit -qm x; mkdir customers; git mv b customers; git commit -qm y; git mv customers/b c; git commit -qm z",
    "stash": f"{ADD}; git stash -q",
    "dropped": f"{ADD}; git stash -q; git stash drop -q",
    "staged": ADD,
    "unstaged": f"{ADD}; git reset -q",
    "a tree alone": f"{ADD}; git write-tree; git rm -qrf customers",
    "lfs": f"git lfs install --local; git lfs track '*.csv'; {ADD}; git commit -qm x",
    "lfs unstaged": f"git lfs install --local; git lfs track '*.csv'; {ADD}; git reset -q",
    "submodule": f"git init -q ../s; (cd ../s; echo CANARY > a; git add a; git commit -qm x); {SUBMODULE} add ../s customers; {SUBMODULE} deinit -f customers; git rm -qf --cached customers; rm -rf ../s",
    "objects elsewhere": f"{ADD}; git commit -qm x; mkdir pool; mv .git/objects pool; ln -s ../pool/objects .git",
    "bare copy": f"{ADD}; git commit -qm x; git clone -q --bare . copy.git; rm -rf .git",
    "alternates": f"{ADD}; git commit -qm x; mkdir pool; mv .git/objects pool; mkdir -p .git/objects/info; echo ../../pool/objects > .git/objects/info/alternates",
}


def shell(hood, script):
    subprocess.run(["bash", "-ec", script], cwd=hood.ws, check=True, capture_output=True)


@pytest.mark.places("bwrap-overlay", "docker-copy")
def test_a_tracked_file_is_not_readable_and_the_summary_names_the_rule(anywhere):
    anywhere.repository({"a": "1", "customers/a.csv": "CANARY\n"})
    look, policy = "git show HEAD:customers/a.csv", anywhere.policy(DENY)
    result = anywhere.call(f"{look}; find .git -type f; echo 2 > a", policy=policy)
    assert (result.stdout, result.outcome, anywhere.read("a")) == (b"", "applied", "2\n")
    assert '{who: agent, allow: {read: [".git"]}}' in result.summary()
    assert anywhere.call("cat a", policy=policy).summary() == ""
    assert anywhere.ok(look, policy=anywhere.policy(DENY, ACCEPT)) == "CANARY\n"


@pytest.mark.parametrize("how", HELD)
def test_however_the_repository_holds_it(hood, how):
    hood.repository({"a": "1"})
    policy = hood.policy(DENY)
    assert hood.ok("git log --format=%s", policy=policy) == "first\n"  # Its search is saved.
    shell(hood, HELD[how])
    assert "CANARY" in hood.ok(DUMP)
    assert hood.ok(DUMP, policy=policy) == ""


def test_a_deny_of_what_it_never_held_costs_no_git(hood):
    hood.repository({"a": "1", ".gitignore": "customers\n", ".env": "SAMPLE"}, hood.base / "up")
    hood.git("commit", "--allow-empty", "-qm", "second", cwd=hood.base / "up")
    hood.git("clone", "-q", "--depth", "1", f"file://{hood.base}/up", ".")
    hood.write({"customers/a.csv": "CANARY"})
    shell(hood, "echo unstaged > b; git add b; git reset -q; git gc -q")
    policy = hood.policy(DENY)
    for number in range(2):
        hood.ok(f"echo {number} >> a; git add -A; git commit -qm x", policy=policy)
    assert hood.ok("git show HEAD:.env", policy=policy) == "SAMPLE"


def test_git_is_back_once_the_path_is_purged(hood):
    hood.repository({"a": "1"})
    shell(hood, HELD["dropped"])
    policy = hood.policy(DENY)
    assert hood.call("git log", policy=policy).status == 128
    hood.git("gc", "-q", "--prune=now")
    assert hood.call("git log", policy=policy).status == 0


def test_only_a_literal_name_accepts_the_risk_and_an_allowlist_counts_too(hood):
    hood.repository({"src/a": "1", "customers/a.csv": "CANARY"})
    look = "git show HEAD:customers/a.csv; :"
    for rules, shown in (
        ([DENY, {"who": "*", "allow": {"read": ["**", ".git/**"]}}], ""),
        ([{"who": "*", "only": {"read": ["src/**", ".git/**"]}}], ""),
        ([{"who": "*", "only": {"read": ["src/**", ".git"]}}], "CANARY"),
        ([DENY | {"who": "skill:*"}], "CANARY"),
    ):
        assert hood.ok(look, policy=hood.policy(*rules)) == shown
    hood.policy(ACCEPT, name="ws/.fumehood/policy.yaml")  # Nobody has trusted it.
    assert hood.ok(look, policy=hood.policy(DENY)) == ""


def test_from_a_linked_worktree_and_in_a_folder_that_a_rule_shows(hood):
    hood.repository({"a": "1", "customers/a.csv": "CANARY"})
    hood.git("worktree", "add", "-q", "../linked")
    look, linked = "git show HEAD:customers/a.csv; :", hood.base / "linked"
    assert hood.ok(look, workspace=linked) == "CANARY"
    assert hood.ok(look, workspace=linked, policy=hood.policy(DENY)) == ""
    write(elsewhere := hood.base / "elsewhere", {})
    shown = {"who": "*", "allow": {"read": [f"{hood.ws}/**"]}}
    look, deny = f"cd {hood.ws}; {look}", {"deny": {"read": [f"{hood.ws}/customers"]}}
    assert hood.ok(look, workspace=elsewhere, policy=hood.policy(shown)) == "CANARY"
    assert hood.ok(look, workspace=elsewhere, policy=hood.policy(shown | deny)) == ""


@pytest.mark.as_root
def test_only_the_team_can_accept_the_risk_for_its_own_deny(hood, monkeypatch):
    hood.repository({"a": "1", "customers/a.csv": "CANARY"})
    look = "git show HEAD:customers/a.csv; :"
    team_folder(hood, monkeypatch, DENY)
    result = hood.call(look, policy=hood.policy(ACCEPT))
    assert (result.stdout, "the team's policy needs the rule" in result.summary()) == (b"", True)
    team_folder(hood, monkeypatch, DENY, ACCEPT)
    assert hood.ok(look) == "CANARY"

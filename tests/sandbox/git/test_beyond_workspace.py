"""Git data beyond the workspace: the repository above it, and what its `.git` points to."""

import os

import pytest

from support import snapshot, write

FILES = {"pkg/app/a": "1\n", "pkg/b": "1\n", "lib/c": "1\n", "top": "1\n", ".gitignore": "*.o\n"}


@pytest.fixture
def below(staged):
    """The options for a call in a subfolder."""
    staged.repository(FILES | {".env.development": "CANARY"})
    staged.write({".env": "CANARY", "pkg/notes": "CANARY", "new/notes": "CANARY"})
    return {"workspace": staged.ws / "pkg/app"}


def test_commits_from_a_subfolder_land_and_are_undone(staged, below):
    status = staged.git("status", "--short")
    script = """set -e; git status --short; echo 2 >> a; git stash -q; git stash pop -q
    touch x.o new; git add -A; git commit -qam second; git reset -q --hard; git clean -fdq
    git switch -qc topic; git rev-parse --show-prefix; git status --short"""
    assert staged.ok(script, **below) == "pkg/app/\n"
    assert staged.git("show", "--format=", "--name-status") == "M\tpkg/app/a\nA\tpkg/app/new\n"
    assert (staged.git("status", "--short"), "S" in staged.git("ls-files", "-t")) == (status, False)
    staged.records(**below).undo()
    assert (staged.git("log", "--format=%s %D"), staged.read("pkg/app/a")) == (
        "first HEAD -> main\n",
        "1\n",
    )
    assert staged.git("status", "--short") == status


def test_edits_above_are_seen_by_git_as_they_are_outside(staged, below):
    staged.write({"top": "edited\n"})
    (staged.ws / "lib/c").unlink()
    assert staged.ok("git status --short", **below) == " D ../../lib/c\n M ../../top\n"
    staged.ok("git stash -q; git stash pop -q; git commit -qam x", **below)
    assert staged.git("show", "--format=", "--name-status") == "D\tlib/c\nM\ttop\n"


def test_nothing_hidden_or_untracked_above_can_be_read(staged, below):
    (staged.ws / "pkg/.npmrc").symlink_to("b")
    staged.write({"pkg/b": "CANARY", "pkg/app/.env": "CANARY", "top": "CONTROL"})
    script = "grep -rhs --exclude-dir=.git -e CANARY -e CONTROL ../..; cd ../..; mv pkg p; cat p/app/.env"
    assert staged.call(script, **below).stdout == b"CONTROL\n"


@pytest.mark.parametrize("rule", ["project", "relative", "absolute"])
def test_what_a_rule_hides_at_the_top_is_hidden_from_below(staged, below, rule):
    denied = f"{staged.ws}/lib/**" if rule == "absolute" else "lib/**"
    name = "ws/.fumehood/policy.yaml" if rule == "project" else "policy.yaml"
    assert staged.ok("cat ../../lib/c", **below) == "1\n"
    policy = staged.policy({"who": "*", "deny": {"read": [denied]}}, name=name)
    options = below if rule == "project" else below | {"policy": policy}
    assert staged.call("cat ../../lib/c; eval g''it show :lib/c", **options).stdout == b""
    script = "cat ../../lib/c; echo 2 > a; git commit -qam x"
    result = staged.call(script, **options)
    assert (result.question, f'read: ["{staged.ws}/.git"]' in result.summary()) == (None, True)
    accepting = staged.policy({"who": "*", "allow": {"read": [f"{staged.ws}/.git"]}}, name="b.yaml")
    options = below | {"policy": [accepting] if rule == "project" else [policy, accepting]}
    script = script.replace("echo 2", "echo 3")
    assert staged.ok(script, **options) == ""
    assert staged.git("show", "--format=", "--name-status") == "M\tpkg/app/a\n"


def test_the_rule_to_add_is_told_whole_where_paths_are_long(hood):
    hood.repository(FILES, top := hood.ws / ("long" * 50))
    policy = hood.policy({"who": "*", "deny": {"read": [f"{top}/lib/**"]}})
    result = hood.call("git log", workspace=top / "pkg/app", policy=policy)
    assert f'read: ["{top}/.git"]' in result.summary()


@pytest.mark.parametrize(
    ("script", "path"),
    [
        ("git switch -q changed", "../../top"),
        ("git merge -q deleted", "../../lib/c"),
        ("git cherry-pick added", "../../more/d"),
        ("git stash", "../b"),
        ("git worktree add -q ../x", "../x/top"),
        ("mv a ../a; git add -A", "../a"),
        ("git update-index --add --cacheinfo 100644,$(git rev-parse :top),pkg/notes", "../notes"),
        (
            "export GIT_INDEX_FILE=/tmp/i; git add -A; git commit -qm x",
            "../../.env.development",
        ),
    ],
)
def test_what_would_change_files_above_is_refused_whole(staged, below, script, path):
    for branch, files in {"changed": {"top": "2"}, "added": {"more/d": "1"}, "deleted": {}}.items():
        staged.git("switch", "-qc", branch)
        staged.write(files | {"pkg/app/a": "2"})
        staged.git(*(("add", *files) if files else ("rm", "-q", "lib/c")))
        staged.git("commit", "-qam", branch)
        staged.git("switch", "-q", "main")
    staged.write({"pkg/b": "edited"})
    before = staged.snapshot()
    result = staged.call(script, **below)
    assert (result.outcome, staged.snapshot()) == ("refused", before)
    assert path in [denial.target for denial in result.denials]
    assert f"run it from {staged.ws}" in result.summary()


def test_a_stash_with_an_untracked_file_above_is_not_lost(staged, below):
    staged.git("stash", "push", "-q", "-u", "pkg/notes")
    result = staged.call("git stash pop", **below)
    assert (result.outcome, [denial.target for denial in result.denials]) == (
        "refused",
        ["../notes"],
    )
    result = staged.call("echo 1 > ../built.o; git branch b", **below)
    assert (result.outcome, "../built.o" in result.summary()) == ("applied", True)


def test_an_untracked_file_written_above_is_left_out_with_a_note(staged, below):
    result = staged.call("echo 2 > a; mkdir ../out; echo 1 > ../out/x; echo 1 > ../notes", **below)
    assert "above the workspace: ../notes, ../out/x" in result.summary()
    assert (staged.read("pkg/app/a"), staged.read("pkg/notes")) == ("2\n", "CANARY")
    assert staged.ok("ls ..", **below) == "app\nb\n"


def test_adding_files_tells_of_the_untracked_ones_above_unless_they_are_ignored(staged, below):
    staged.write({"lib/c.o": "", "x.mine": ""})
    write(staged.home, {".config/git/ignore": "*.mine\n"})
    assert (
        "untracked paths above the workspace (2)"
        in staged.call("touch n; git add -A", **below).summary()
    )
    staged.write({".git/info/exclude": "notes\nnew/\n"})
    assert "untracked" not in staged.call("touch m; git add -A", **below).summary()


def test_a_rule_about_other_files_brings_no_question(staged, below):
    policy = staged.policy({"who": "*", "deny": {"read": ["**/notes", "~/diary"]}})
    assert staged.ok("git log --format=%s", **below, policy=policy) == "first\n"


def test_a_skill_sees_the_repository_above_only_by_a_rule(staged, below):
    options, look = below | {"skill": staged.skill()}, "cat ../b ../notes; git log --format=%s"
    result = staged.call(look, **options)
    assert (result.stdout, "run fumehood at its top" in result.summary()) == (b"", True)
    policy = staged.policy({"who": "*", "allow": {"read": [f"{staged.ws}/**"]}})
    assert staged.ok(f"cat ../../.env; {look}", **options, policy=policy) == "1\nCANARYfirst\n"


def test_a_hook_of_the_repository_above_is_asked_about(staged, below):
    script = "mkdir ../../.git/hooks; echo x > ../../.git/hooks/pre-commit"
    assert staged.call(script, **below).outcome == "held"


def test_a_subfolder_can_become_a_repository_of_its_own(staged, below):
    above, script = snapshot(staged.ws / ".git"), "git init -q; git add -A; git commit -qm own"
    result = staged.call(f"git branch b; {script}", **below)
    assert (result.outcome, "a call of its own" in result.summary()) == ("failed", True)
    staged.records(**below).allow(staged.call(script, **below).question)
    assert staged.git("log", "--format=%s", cwd=below["workspace"]) == "own\n"
    assert staged.git("ls-files", "-t", cwd=below["workspace"]) == "H a\n"
    assert snapshot(staged.ws / ".git") == above


@pytest.mark.parametrize("kind", ["linked worktree", "sparse index"])
def test_a_subfolder_of_another_kind_of_working_tree(staged, below, kind):
    top = staged.ws if kind == "sparse index" else staged.base / "linked"
    if kind == "sparse index":
        staged.git("sparse-checkout", "set", "--sparse-index", "pkg")
    else:
        staged.git("worktree", "add", "-q", str(top))
    script = "set -e; echo 2 > a; git switch -qc topic; git commit -qam x; git status --short"
    assert staged.ok(script, workspace=top / "pkg/app") == ""
    assert staged.git("show", "--format=", "--name-status", "topic") == "M\tpkg/app/a\n"


def test_a_repository_of_the_whole_home_folder_is_not_shown(hood):
    hood.repository({"diary": "CANARY", "project/a": "1"}, hood.home)
    result = hood.call("cat ../diary; git show HEAD:diary", workspace=hood.home / "project")
    assert (result.stdout, "run fumehood at its top" in result.summary()) == (b"", True)


@pytest.fixture(params=["symlink", "gitfile", "alternates"])
def pointed_to(request, staged):
    """The folder outside that the workspace's git data leads to."""
    source = staged.base / "source"
    staged.repository({"a": "CANARY\n", ".env": "x"}, source)
    if request.param == "alternates":
        staged.git("clone", "-q", "--shared", str(source), ".")
        return source / ".git/objects"
    staged.write({"a": "CANARY\n", ".env": "x"})
    if request.param == "symlink":
        (staged.ws / ".git").symlink_to("../source/.git")
    else:
        staged.write({".git": "gitdir: ../source/.git\n"})
    return source / ".git"


def test_what_the_workspace_points_to_is_shown_only_after_a_yes(staged, pointed_to):
    look, records = "git show HEAD:a", staged.records()
    result = staged.call(f"ls {pointed_to}; eval g''it show HEAD:a")
    assert (result.stdout, "was not shown" in result.summary()) == (b"", True)
    result = staged.call(look)
    assert (result.outcome, result.stdout) == ("refused", b"")
    records.allow(result.question)
    assert staged.ok(look) == "CANARY\n"
    records.allow(staged.call(look).question, always=True)
    staged.ok("set -e; echo 2 > a; git commit -qam x")
    assert staged.git("show", "--format=%s", "--name-status") == "x\n\nM\ta\n"
    assert staged.call(f"cat {staged.base}/source/a").stdout == b""
    assert staged.call(look, skill=staged.skill()).outcome == "refused"
    records.undo()
    assert staged.git("log", "--format=%s") == "first\n"

    policy = staged.policy({"who": "*", "deny": {"read": [f"{staged.base}/source/**"]}})
    result = staged.call(look, policy=policy)
    assert (result.stdout, result.question) == (b"", None)


def test_a_yes_is_for_one_folder_and_the_symlink_cannot_be_replaced(staged):
    for name in ("one", "two"):
        staged.repository({"a": name}, staged.base / name)
    (link := staged.ws / ".git").symlink_to("../one/.git")
    staged.records().allow(staged.call("git log").question, always=True)
    result = staged.call("rm .git; mkdir -p .git/refs/heads; echo x > .git/refs/heads/main")
    assert (result.outcome, staged.git("show", "HEAD:a")) == ("failed", "one")
    link.unlink()
    link.symlink_to("../two/.git")
    assert staged.call("git log").outcome == "refused"


@pytest.mark.parametrize("pointer", [".git", ".git/objects/info/alternates"])
def test_a_pointer_to_what_is_no_git_data_shows_nothing_and_asks_nothing(hood, pointer):
    write(hood.home, {"diary/page": "CANARY"})
    if pointer == ".git":
        (hood.ws / ".git").symlink_to(hood.home / "diary")
    else:
        hood.repository({"a": "1"})
        hood.write({pointer: f"{hood.home}/diary\n{hood.home}\n/\n"})
    result = hood.call(f"git log -0; cat {hood.home}/diary/page")
    assert (result.outcome, result.stdout, result.question) == ("applied", b"", None)


def test_each_call_of_a_conversation_sees_the_tree_above_as_it_is_then(staged, below):
    conversation = staged.conversation(**below)
    for _ in range(3):  # From the third on, a sandbox is made ahead of time.
        assert conversation.call("cat ../*").stdout == b"1\n"
    staged.write({"pkg/later": "later\n"})
    assert conversation.call("cat ../*").stdout == b"1\n"
    staged.git("add", "pkg/later")
    assert conversation.call("cat ../*").stdout == b"1\nlater\n"


def test_a_sparse_index_cannot_bring_an_untracked_file_above_into_sight(hood):
    """The tree of a sparse entry is an object, which a call can supply or swap unseen."""
    hood.repository(FILES)
    hood.git("sparse-checkout", "set", "--sparse-index", "pkg")
    hood.write({"lib/notes": "CANARY"})
    below = {"workspace": hood.ws / "pkg/app"}
    script = """set -e; cd ../..
    tree=$(printf '100644 blob %s\\tnotes\\n' $(git rev-parse :top) | git mktree)
    git reset -q $( (git ls-tree HEAD | grep -v lib; printf '040000 tree %s\\tlib\\n' $tree) |
        git mktree | xargs git commit-tree -m x)
    echo $tree | git pack-objects -q .git/objects/pack/x.y; git prune-packed"""
    hood.call(script, **below)
    assert hood.call("cat ../b ../../lib/notes", **below).stdout == b"1\n"


@pytest.mark.timeout(30)
def test_a_large_hole_in_a_file_above_is_not_read(staged, below):
    os.truncate(staged.ws / "top", 1 << 40)
    assert staged.call("touch ../../top", **below).outcome == "applied"
    assert staged.call("echo 2 1<> ../../top", **below).outcome == "refused"


@pytest.mark.parametrize("index", ["--sparse-index", "--no-sparse-index"])
def test_a_denied_file_above_hides_the_history_though_it_is_not_checked_out(hood, index):
    hood.repository(FILES)
    hood.git("sparse-checkout", "set", index, "pkg")
    for denied, output in (("other", b"1\n"), ("lib", b"")):
        policy = hood.policy({"who": "*", "deny": {"read": [f"{hood.ws}/{denied}/**"]}})
        result = hood.call("git show HEAD:lib/c", workspace=hood.ws / "pkg/app", policy=policy)
        assert (result.stdout, "was not shown" in result.summary()) == (output, not output)


def test_an_index_above_that_is_mostly_a_hole_stops_the_call(hood):
    hood.repository(FILES)
    hood.ok("true", workspace=hood.ws / "pkg")
    os.truncate(hood.ws / ".git/index", 100 << 20)
    result = hood.call("true", workspace=hood.ws / "pkg")
    assert (result.outcome, "cannot be a git index" in result.summary()) == ("failed", True)


def test_a_worktree_outside_the_workspace_fails_as_git_says_and_asks_nothing(hood):
    hood.repository({"a": "1"})
    result = hood.call("git worktree add -b x /elsewhere/x")
    assert (result.outcome, result.status, b"Read-only" in result.stderr) == ("applied", 128, True)

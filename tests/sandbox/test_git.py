import subprocess

import pytest

from support import snapshot, write

WORK = """set -e
git status --short; echo 2 >> a; git diff --stat >/dev/null; git add -A; git commit -q -m second
git checkout -q -b topic; echo 3 >> a; git stash -q; git stash pop -q; git commit -q -am third
"""


@pytest.fixture(params=["plain", "linked worktree", "submodule", "sha256", "split index"])
def tree(request, staged, monkeypatch):
    """A working tree with a tracked hidden file, and an untracked one."""
    if request.param == "sha256":
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    staged.repository({"a": "1\n", "conf/.env": "TRACKED=1\n"})
    folder = staged.ws
    if request.param == "linked worktree":
        folder = staged.base / "linked"
        staged.git("worktree", "add", "-q", str(folder))
    elif request.param == "submodule":
        staged.repository({"x": ""}, staged.base / "super")
        add = ("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(staged.ws), "m")
        staged.git(*add, cwd=staged.base / "super")
        folder = staged.base / "super/m"
    elif request.param == "split index":
        staged.git("update-index", "--split-index")
    write(folder, {".env.local": "UNTRACKED=1\n"})
    return folder


def test_everyday_git_works_and_hidden_files_stay_as_they_are(staged, tree):
    def git(*arguments):
        return staged.git(*arguments, cwd=tree)

    assert staged.ok(WORK, workspace=tree) == ""
    assert git("log", "-1", "--format=%an %ae %s %D").startswith(
        "Test Name test@example.com third HEAD -> topic"
    )
    assert git("show", "HEAD:conf/.env") == "TRACKED=1\n"
    assert git("ls-files", "-t") == "H a\nH conf/.env\n"
    assert git("status", "--short") == "?? .env.local\n"
    git("fsck", "--strict", "--no-dangling")

    staged.records(tree).undo()
    assert (git("log", "--format=%s"), git("status", "--short")) == ("first\n", "?? .env.local\n")
    git("fsck", "--strict", "--no-dangling")


def test_looking_with_git_raises_no_question(staged, tree):
    command = (
        "touch a; git status --short; git diff; git update-index --refresh; git log -1 --format=%s"
    )
    result = staged.call(command, workspace=tree, skill=staged.skill())
    assert (result.outcome, result.stdout, result.changes) == ("applied", b"first\n", ())


def test_none_of_the_rest_of_the_users_git_settings_gets_in(staged):
    staged.repository({"a": "1"})
    staged.git("config", "--global", "github.token", "CANARY")
    staged.git("remote", "add", "origin", "https://me:CANARY@example.com/x.git")
    staged.git("config", "http.extraheader", "Authorization: CANARY")
    before = staged.snapshot()
    settings = staged.ok("git config --list; cat .git/config")
    assert "CANARY" not in settings
    assert "remote.origin.url=https://example.com/x.git" in settings
    assert (staged.git("config", "--list").count("CANARY"), staged.snapshot()) == (3, before)


def test_a_hook_in_the_common_folder_of_a_worktree_is_asked_about(staged):
    staged.repository({"a": "1"})
    staged.git("worktree", "add", "-q", "../linked")
    script = f"mkdir -p {staged.ws}/.git/hooks; echo x > {staged.ws}/.git/hooks/pre-commit; cat {staged.ws}/a"
    result = staged.call(script, workspace=staged.base / "linked")
    assert (result.outcome, result.stdout) == ("held", b"")
    assert staged.records().allow(result.question).outcome == "applied"
    assert staged.read(".git/hooks/pre-commit") == "x\n"


def test_nothing_of_the_workspaces_or_the_users_git_runs_on_the_host(staged):
    staged.repository(
        {"a": "1\n2\n3\n4\n5\n", ".env": "x", ".gitattributes": "* filter=f diff=f merge=f\n"}
    )
    write(staged.base, {"hooks/post-index-change": f"#!/bin/sh\ntouch {staged.base}/ran\n"})
    hook = staged.base / "hooks/post-index-change"
    hook.chmod(0o755)
    for scope in ("--global", "--local"):
        for key in ("core.fsmonitor", "filter.f.clean", "diff.external", "core.pager"):
            staged.git("config", scope, key, str(hook))
        staged.git("config", scope, "core.hooksPath", str(hook.parent))
    staged.ok("sed -i s/1/one/ a; git -c core.fsmonitor= -c filter.f.clean= add a")
    staged.write({"a": "one\n2\n3\n4\nfive\n"})
    assert "+one" in staged.cli("diff").stdout
    assert [staged.cli(command).returncode for command in ("undo", "gc")] == [0, 0]
    assert not (staged.base / "ran").exists()
    subprocess.run(["git", "status"], capture_output=True)
    assert (staged.base / "ran").exists()


def test_nested_repositories_are_left_as_they_are(staged):
    staged.repository({"a": "1"})
    staged.repository({"b": "1", ".env": "x"}, staged.ws / "nested")
    inner = snapshot(staged.ws / "nested/.git")
    assert staged.ok("git -C nested status --short; echo 2 > nested/b") == ""
    assert snapshot(staged.ws / "nested/.git") == inner
    staged.records().undo()
    assert (staged.read("nested/b"), snapshot(staged.ws / "nested/.git")) == ("1", inner)


def test_a_new_repository_leaves_hidden_files_out(staged):
    staged.write({"a": "1", ".env": "SECRET"})
    result = staged.call("git init -q --template=; git add -A; git commit -qm first")
    staged.records().allow(result.question)
    assert staged.git("ls-files") == "a\n"


@pytest.mark.parametrize(
    "script",
    [
        "git add -f .env.local",
        "git read-tree HEAD; git commit -qam x",
        "cd d; git init -q; git add -f .",
    ],
)
def test_a_hidden_file_is_never_staged_empty(staged, script):
    staged.repository({"a": "1", ".env": "SECRET"})
    staged.write({".env.local": "SECRET", "d/.env": "SECRET"})
    before = staged.snapshot()
    assert (staged.call(script).outcome, staged.snapshot()) == ("refused", before)


def test_a_remote_with_a_plain_user_name_leaves_the_settings_writable(staged):
    staged.repository({"a": "1"})
    staged.git("remote", "add", "origin", "https://alice@example.com/x.git")
    result = staged.call("git config some.key value")
    assert (result.status, [change.path for change in result.changes]) == (0, [".git/config"])


def test_a_workspace_below_the_top_of_a_repository_is_explained(hood):
    hood.repository({"d/a": "1"})
    assert "run fumehood at its top" in hood.call("git status", workspace=hood.ws / "d").summary()


def test_a_skill_that_is_a_submodule_leaves_git_working(staged):
    staged.repository({}, skill := staged.skill())
    staged.repository({"a": "1"})
    staged.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(skill), "s")
    assert staged.ok("git status --short", skill="./s") == "A  .gitmodules\nA  s\n"

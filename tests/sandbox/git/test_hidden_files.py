"""Git works in a workspace with hidden files, and never commits one empty."""

import os
import subprocess
import time

import pytest

from fumehood.sandbox import Repository, SandboxError
from fumehood.sandbox.git.index import GitIndex
from support import snapshot, write

WORK = """set -e
git status --short; echo 2 >> a; git diff --stat >/dev/null; git add -A; git commit -q -m second
git checkout -q -b topic; echo 3 >> a; git stash -q; git stash pop -q; git commit -q -am third
git reset -q --hard; git diff-index --quiet HEAD
"""


KINDS = (
    "plain",
    "linked worktree",
    "submodule",
    "sha256",
    "split index",
    "index 4",
    "sparse index",
)


@pytest.fixture(params=KINDS)
def tree(request, staged, monkeypatch):
    """A working tree with a tracked hidden file, and an untracked one."""
    if request.param == "sha256":
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    staged.repository({"a": "1\n", "conf/.env": "TRACKED=1\n", "far/b": "1\n"})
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
    elif request.param == "index 4":
        staged.git("config", "feature.manyFiles", "true")
        staged.git("update-index", "--index-version", "4")
    elif request.param == "sparse index":
        staged.git("sparse-checkout", "set", "--sparse-index", "conf")
    write(folder, {".env.local": "UNTRACKED=1\n"})
    return folder


def test_everyday_git_works_and_hidden_files_stay_as_they_are(staged, tree):
    def git(*arguments):
        return staged.git(*arguments, cwd=tree)

    entries = git("ls-files", "-t")
    assert staged.ok(WORK, workspace=tree) == ""
    assert git("log", "-1", "--format=%an %ae %s %D").startswith(
        "Test Name test@example.com third HEAD -> topic"
    )
    assert git("show", "HEAD:conf/.env") == "TRACKED=1\n"
    assert git("ls-files", "-t") == entries
    assert git("status", "--short") == "?? .env.local\n"
    git("fsck", "--strict", "--no-dangling")

    staged.records(tree).undo()
    assert (git("log", "--format=%s"), git("status", "--short")) == ("first\n", "?? .env.local\n")
    git("fsck", "--strict", "--no-dangling")


def test_looking_with_git_raises_no_question(staged, tree):
    os.utime(tree / "a", (1e9, 1e9))  # So that there is something to refresh.
    command = "git status --short; git diff; git update-index --refresh; git log -1 --format=%s"
    result = staged.call(command, workspace=tree, skill=staged.skill())
    assert (result.outcome, result.stdout, result.changes) == ("applied", b"first\n", ())
    result = staged.call(command, workspace=tree)  # Not even a new time, which agent could set.
    assert (result.changes, result.summary()) == ((), "")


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
    staged.ok("sed -i s/1/one/ a; git -c core.fsmonitor= -c filter.f.clean=cat add a")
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
    staged.ok("git init -q --template=; git add -A; git commit -qm first")
    assert staged.git("ls-files") == "a\n"


@pytest.mark.parametrize(
    "script",
    [
        "git add -f .env.local",
        "export GIT_INDEX_FILE=/tmp/i; git add -f .env.local; git commit -qm x",
        "git add -f .env.local; git commit -qm x; git rm -q --cached .env.local",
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


def test_a_skill_that_is_a_submodule_leaves_git_working(staged):
    staged.repository({}, skill := staged.skill())
    staged.repository({"a": "1"})
    staged.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(skill), "s")
    assert staged.ok("git status --short", skill="./s") == "A  .gitmodules\nA  s\n"


OTHER_INDEXES = [
    "git commit -qam x",
    "git read-tree HEAD; git commit -qam x",
    "export GIT_INDEX_FILE=/tmp/i; git read-tree HEAD; git add -A; git commit -qm x",
    "export GIT_INDEX_FILE=.git/other-index; git add -A; git commit -qm x",
]


@pytest.mark.parametrize("script", OTHER_INDEXES)
def test_a_tracked_hidden_file_is_committed_as_it_was_from_any_index(staged, script):
    staged.repository({"a": "1", "d/.env.development": "PORT=1\n"})
    assert staged.ok(f"set -e; echo 2 > a; {script}; cat d/.env.development") == "PORT=1\n"
    assert staged.git("show", "--format=%s", "--name-status") == "x\n\nM\ta\n"


def test_git_index_file_holds_from_outside_or_git_stops(hood, monkeypatch):
    hood.repository({"a": "1", ".env.development": "PORT=1\n"})
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/other-index")
    hood.ok("git add -A")
    assert hood.git("ls-files") == ".env.development\na\n"
    monkeypatch.setenv("GIT_INDEX_FILE", "/tmp/elsewhere")
    result = hood.call("git commit -qm x")
    assert (result.status, result.changes) == (128, ())
    assert b"outside-the-workspace" in result.stderr


def test_the_uncommitted_part_of_a_hidden_file_stays_hidden_and_that_is_told(staged):
    staged.repository({"a": "1", ".env": "KEY=sample\n"})
    assert staged.call("cat .env").summary() == ""
    staged.write({".env": "KEY=CANARY\n"})
    result = staged.call("cat .env")
    assert (result.stdout, [d.target for d in result.denials]) == (b"KEY=sample\n", [".env"])
    result = staged.call("echo 2 > a; git stash -q; git stash pop -q; git commit -qam x")
    assert "git did not see your edits to hidden files: .env" in result.summary()
    assert staged.git("status", "--short") == " M .env\n"
    assert staged.read(".env") == "KEY=CANARY\n"


@pytest.mark.parametrize(
    "script", ["echo x > d/.env", "rm -r d", "mv d e", "chmod +x d/.env", "git switch -q other"]
)
def test_a_tracked_hidden_file_with_edits_cannot_be_changed(staged, script):
    staged.repository({"a": "1", "d/.env": "KEY=sample\n"})
    for step in ("switch -qc other", "rm -qr d", "commit -qm gone", "switch -q main"):
        staged.git(*step.split())
    staged.write({"d/.env": "KEY=CANARY\n"})
    before = staged.snapshot()
    result = staged.call(script)
    assert (result.outcome, staged.snapshot()) == ("refused", before)
    assert "d/.env" in [denial.target for denial in result.denials]


def test_a_tracked_hidden_file_can_be_untracked(staged):
    staged.repository({"a": "1", ".env": "KEY=1\n"})
    staged.ok("git rm -q --cached .env; git commit -qm x")
    assert (staged.git("ls-files"), staged.read(".env")) == ("a\n", "KEY=1\n")


@pytest.mark.parametrize("attribute", ["text eol=crlf", "filter=cipher"])
def test_a_hidden_file_that_git_converts_is_not_taken_for_changed(hood, attribute):
    hood.git("config", "--global", "filter.cipher.clean", "base64")
    hood.git("config", "--global", "filter.cipher.smudge", "base64 -d")
    hood.repository({"a": "1", ".env": b"KEY=1\r\n", ".gitattributes": f".env {attribute}\n"})
    assert hood.ok("git status --short; echo 2 > a; git commit -qam x") == ""
    assert hood.git("show", "--format=", "--name-status") == "M\ta\n"


@pytest.mark.parametrize("pointer", ["alternates", "symlink", "deny"])
def test_a_stand_in_never_comes_from_objects_that_the_call_cannot_read(hood, pointer):
    hood.repository({"a": "1", ".env": "CANARY"})
    assert hood.ok("cat .env") == "CANARY"
    objects, elsewhere, rules = hood.ws / ".git/objects", hood.base / "objects", []
    if pointer == "deny":
        rules = [{"who": "*", "deny": {"read": [".git/objects/**"]}}]
    elif pointer == "symlink":
        objects.rename(elsewhere)
        objects.symlink_to(elsewhere)
    else:
        objects.rename(elsewhere)
        write(objects, {"info/alternates": f"{elsewhere}\n"})
    assert hood.ok("cat .env", policy=hood.policy(*rules)) == ""


@pytest.fixture
def denied(staged):
    """The options for a call from which a rule hides tracked files, but not their history."""
    staged.repository({"a": "1\n", "customers/c.csv": "CANARY", "d/.env": "CANARY", "far/b": "1"})
    rule = {
        "who": "*",
        "deny": {"read": ["customers/**", "d/.env"]},
        "allow": {"read": ["**/.git"]},
    }
    return {"policy": staged.policy(rule)}


@pytest.mark.parametrize("sparse", [False, True])
def test_what_a_rule_hides_stays_unreadable_and_is_committed_as_it_was(staged, denied, sparse):
    if sparse:
        staged.git("sparse-checkout", "set", "customers", "d")
    entries = staged.git("ls-files", "-t", "--stage", "customers", "d", "far")
    stash = "" if sparse else "git stash -q; git stash pop -q;"  # It would check them out anew.
    script = f"git status --short; echo 2 >> a; {stash} git add -A"
    assert (
        staged.ok(f"set -e; {script}; git commit -qam x; cat d/.env; ls customers", **denied) == ""
    )
    assert staged.git("show", "--format=", "--name-status") == "M\ta\n"
    assert staged.git("ls-files", "-t", "--stage", "customers", "d", "far") == entries


@pytest.mark.parametrize("script", [*OTHER_INDEXES[1:], "git rm -qr --sparse --cached customers"])
def test_what_a_rule_hides_is_never_committed_empty_or_deleted(staged, denied, script):
    before = staged.snapshot()
    result = staged.call(script, **denied)
    assert (result.outcome, staged.snapshot()) == ("refused", before)
    assert "customers/c.csv" in [denial.target for denial in result.denials]


def test_fetching_a_commit_that_deletes_a_hidden_file_is_no_such_commit(staged, denied):
    staged.git("clone", "-q", ".", "upstream")
    for step in ("rm -qr customers", "commit -qm gone"):
        staged.git(*step.split(), cwd=staged.ws / "upstream")
    staged.ok("git fetch -q upstream main:theirs", **denied)
    assert staged.git("log", "-1", "--format=%s", "theirs") == "gone\n"


def test_git_inside_reads_no_file_that_is_unchanged(staged):
    """The filter would fail the command."""
    staged.write({"a": "1", ".env": "1", ".gitattributes": "* filter=fails\n"})
    for path in staged.ws.iterdir():
        os.utime(path, (1e9, 1e9))
    staged.repository({})
    staged.git("config", "--global", "filter.fails.clean", "false")
    assert staged.ok("git status --short; git diff") == ""
    assert staged.call("touch a; git diff").status == 128


def test_an_edit_of_a_hidden_file_in_the_second_of_its_commit_stays_known_to_git(hood):
    second = 10**18
    hood.git("config", "--global", "core.trustctime", "false")
    hood.write({"a": "1", ".env": "KEY=old"})
    os.utime(hood.ws / ".env", ns=(second, second + 1))
    hood.repository({})
    hood.write({".env": "KEY=new"})
    for name in (".env", ".git/index"):
        os.utime(hood.ws / name, ns=(second, second + 2))
    hood.ok("echo 22 > a; git add a")
    assert hood.git("status", "--short") == " M .env\nM  a\n"


@pytest.mark.parametrize("form", ["quoted", "far down"])
def test_a_stand_in_never_comes_through_alternates_that_only_git_understands(hood, form):
    hood.repository({"a": "1", ".env": "CANARY"})
    assert hood.ok("cat .env") == "CANARY"
    objects, elsewhere = hood.ws / ".git/objects", hood.base / "objects"
    objects.rename(elsewhere)
    escaped = str(elsewhere).replace("/", r"\057")
    text = f'"{escaped}"/..' if form == "quoted" else "#\n" * 40_000 + str(elsewhere)
    write(objects, {"info/alternates": f"{text}\n"})
    assert hood.git("show", ":.env") == "CANARY"
    assert hood.ok("cat .env") == ""


@pytest.mark.parametrize("name", ["index", "other-index", "sharedindex.ab"])
def test_an_index_that_is_mostly_a_hole_is_not_read(hood, name):
    hood.repository({"a": "1", ".env": "x"})
    hood.write({".env.local": "x"})
    script = f"git branch $0; cp .git/index /tmp/i; cp /tmp/i .git/{name}"
    hood.ok(script.replace("$0", "one"))
    result = hood.call(script.replace("$0", "two") + f"; truncate -s 100M .git/{name}")
    assert (result.outcome, "cannot be a git index" in result.summary()) == ("failed", True)
    os.truncate(hood.ws / ".git/index", 100 << 20)
    assert ".git/index cannot be a git index" in hood.cli("exec", "--", "true").stderr


@pytest.mark.parametrize("limit", ["_MAX_MEMORY", "MAX_INDEX"])
def test_git_on_the_host_is_stopped_at_trees_that_multiply(hood, monkeypatch, limit):
    hood.repository({"a": "1"})
    entry = f"100644 blob {hood.git('rev-parse', ':a').strip()}"
    for _ in range(5):
        rows = "".join(f"{entry}\t{n}\n" for n in range(10))
        tree = subprocess.check_output(["git", "mktree"], input=rows, text=True).strip()
        entry = f"040000 tree {tree}"
    commit = hood.git("commit-tree", "-m", "x", tree).strip()
    folders = [str(n) for n in range(10)]
    with GitIndex("/usr/bin/git", hood.base).reader(Repository.at(str(hood.ws))) as reader:
        assert len(reader.committed([commit], folders)) == 100_000
        monkeypatch.setattr(f"fumehood.sandbox.git.reader.{limit}", 4 << 20)
        with pytest.raises(SandboxError, match="cannot read the objects"):
            reader.committed([commit], folders)


def test_blank_lines_in_the_settings_take_no_time(hood):
    hood.repository({"a": "1"})
    settings = hood.read(".git/config") + '[filter "f"]' + "\n" * 100_000
    hood.write({".git/config": settings + "[core]\n\tabbrev = 9\n"})
    began = time.process_time()
    assert hood.ok("git config core.abbrev") == "9\n"
    assert time.process_time() - began < 5


@pytest.mark.parametrize(("hidden", "shown"), [("nested", "."), (".", "nested")])
def test_what_is_hidden_in_one_repository_is_not_ignored_in_another(hood, hidden, shown):
    hood.repository({".gitignore": "nested\n"})
    hood.repository({"b": "1"}, hood.ws / "nested")
    hood.write({"data/x": "1", "nested/data/x": "1", ".env": "x", "nested/.env": "x"})
    policy = hood.policy({"who": "*", "deny": {"read": [f"{hood.ws / hidden}/data/**"]}})
    script = "git -C {0} add -A; git -C {0} status --short"
    assert hood.ok(script.format(hidden), policy=policy) == ""
    assert hood.ok(script.format(shown), policy=policy) == "A  data/x\n"

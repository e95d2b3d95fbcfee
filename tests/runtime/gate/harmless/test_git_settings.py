"""Settings and files in `.git` are judged by what they mean. Each has a twin that is asked about."""

import pytest

from support import write
from support.questions import asked, each_is_asked_about

URL = "https://example.com/a/b.git"
HARMLESS = f"""
    git switch stable; git switch -c topic origin/main; git branch -u origin/stable
    git switch -c local --track main; git branch -m local renamed; git switch main
    git branch -D renamed topic; git config user.name 'A. N. Other'; git config pull.rebase true
    git remote add upstream {URL}; git remote add fork git@example.com:me/b.git
    git remote set-branches --add origin stable; git sparse-checkout set src
    echo notes >> .git/info/exclude; echo Mine > .git/description
"""
DANGEROUS = (
    "git config core.fsmonitor ./run",
    "git config alias.st '!./run'",
    "git config include.path ../settings",
    "git config core.worktree /tmp",
    "git config credential.helper store",
    "git config url.https://example.org/.insteadOf https://example.com/",
    "git config http.proxy http://example.org",
    "git config --unset transfer.fsckObjects",
    "git config branch.main.mergeOptions '-s run'",
    "git config submodule.a.update '!./run'",
    "git config submodule.a.url 'ext::sh -c run'",
    "git config push.default matching",
    "git config branch.main.merge refs/pull/1/head",
    f"git remote set-url origin {URL}",
    f"git remote set-url --add origin {URL}",
    f"git remote set-url --push origin {URL}",
    "git remote remove origin",
    "git remote add b 'ext::sh -c run'",
    "git remote add b ssh://-oProxyCommand=run/a",
    f"git remote add --mirror=fetch b {URL}",
    f"git remote add b {URL}; git config remote.b.uploadpack ./run",
    f"git remote add b {URL}; git config remote.b.fetch '+refs/heads/*:refs/remotes/origin/*'",
    f"git remote add b {URL}; git config remote.pushDefault b",
    f"git remote add b {URL}; git config branch.main.remote b",
    f"git remote add b {URL}; git config branch.new.remote b",
    f"git config branch.main.remote {URL}",
    r"printf '[user]\nname = a [core]\n[CORE] Pager = run\n' >> .git/config",
    r"printf '[user]\nname = a\\\nworktree = /\n' >> .git/config",
)


@pytest.fixture
def clone(hood):
    """Makes a clone, as the user would."""
    origin = hood.base / "origin"
    hood.repository({"src/a": "1\n", "docs/b": "1\n"}, origin)
    hood.git("branch", "stable", cwd=origin)

    def make(folder):
        hood.git("clone", "-q", "-c", "transfer.fsckObjects=true", origin, folder)
        return folder

    return make


def test_harmless_settings_raise_no_question(hood, clone, backend):
    clone(hood.ws)
    hood.ok(f"set -e; {HARMLESS}")
    assert hood.git("config", "branch.stable.remote") == "origin\n"
    assert hood.git("remote", "get-url", "upstream") == f"{URL}\n"
    assert not (hood.ws / "docs").exists()


def test_settings_that_run_or_redirect_are_asked_about(hood, clone):
    twins = dict.fromkeys(DANGEROUS, ".git/config") | {
        "chmod 666 .git/config": ".git/config",
        "git config extensions.worktreeConfig true; git config --worktree core.pager run": (
            ".git/config.worktree"
        ),
        "echo run >> .git/hooks/pre-commit.sample": ".git/hooks/pre-commit.sample",
        "cp .git/hooks/pre-commit.sample .git/hooks/pre-commit": ".git/hooks/pre-commit",
        "echo '* filter=run' > .git/info/attributes": ".git/info/attributes",
        "echo ../other > .git/commondir; mv .git/commondir .git/gitdir": ".git/gitdir",
        "git init src": "src/.git",
        "mkdir new; echo 'gitdir: ../.git/refs' > new/.git": "new/.git",
        "git init new; git -C new config core.pager run": "new/.git/config",
        "git init new; echo run > new/.git/hooks/post-merge": "new/.git/hooks/post-merge",
        "git init --bare new": "new/HEAD",
        "git worktree add new; echo /tmp/a/.git > .git/worktrees/new/gitdir": (
            ".git/worktrees/new/gitdir"
        ),
        "rm -rf .git": ".git",
    }
    each_is_asked_about(hood, clone(hood.base / "clone"), twins)


def test_a_remote_that_would_get_a_push_or_a_credential_is_asked_about(hood, clone):
    hood.git("remote", "rename", "origin", "work", cwd=clone(hood.ws))
    assert asked(hood, f"git remote add origin {URL}") == [".git/config"]
    hood.git("config", "--global", "http.extraHeader", "Authorization: Bearer made-up")
    assert asked(hood, f"git remote add other {URL}") == [".git/config"]


def test_a_harmless_file_that_is_also_a_hook_is_asked_about(hood, clone):
    (clone(hood.ws) / ".git/hooks/pre-commit").symlink_to("../description")
    assert asked(hood, "echo run > .git/description") == [".git/description"]


def test_a_rule_still_holds_for_a_harmless_change(hood, clone):
    clone(hood.ws)
    policy = hood.policy({"who": "agent", "deny": {"write": [".git/config"]}})
    assert hood.call("git config user.name A", policy=policy).outcome == "refused"
    assert ".git/config" in asked(hood, "git config user.name A", skill=hood.skill())


def test_a_new_repository_raises_no_question(hood):
    write(template := hood.home / "template", {"hooks/pre-commit": "#!/bin/sh\n"})
    hood.ok(f"git init -q && git remote add origin {URL} && git commit -q --allow-empty -m a")
    assert (hood.ws / ".git/hooks/pre-commit.sample").exists()
    hood.git("config", "--global", "init.templateDir", template)
    hood.ok("git init -q --object-format=sha256 new")
    assert (hood.ws / "new/.git/hooks/pre-commit").exists()


def test_clones_submodules_and_worktrees_come_and_go_without_a_question(hood):
    files = {".github/workflows/ci.yml": "a", ".pre-commit-config.yaml": "a", "test/a.key": "a"}
    hood.repository(files, hood.ws / "library")
    hood.repository({".gitignore": "library\n", "CLAUDE.md": "a", ".travis.yml": "a"})
    hood.ok("git clone -q library copy && git clone -q . self && git worktree add -q tree")
    hood.ok("git -c protocol.file.allow=always submodule -q add file://$PWD/library module")
    assert hood.ok("cat copy/test/a.key module/test/a.key tree/CLAUDE.md") == "aaa"
    hood.ok("rm -rf copy self && git worktree remove tree")
    assert [p for p in ("copy", "self", "tree", ".git/worktrees") if (hood.ws / p).exists()] == []


def test_what_a_new_clone_would_have_the_host_run_is_asked_about(hood):
    paths = [".envrc", ".vscode/tasks.json", "CLAUDE.md", "sitecustomize.py", ".ci/.envrc"]
    hood.repository(dict.fromkeys([*paths, ".travis.yml"], "a"), hood.ws / "library")
    assert asked(hood, "git clone -q library copy") == sorted(f"copy/{path}" for path in paths)
    forged = "git init -q .github; mkdir .github/workflows; echo a > .github/workflows/a.yml"
    assert ".github/workflows/a.yml" in asked(hood, forged)
    assert hood.call("git init -q new; echo A=1 > new/.env").outcome == "refused"


def test_forgetting_a_worktree_outside_the_workspace_is_asked_about(hood, clone):
    hood.git("worktree", "add", "-q", hood.base / "outside", cwd=clone(hood.ws))
    assert ".git/worktrees/outside/gitdir" in asked(hood, "git worktree prune")

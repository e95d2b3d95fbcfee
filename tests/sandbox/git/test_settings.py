"""The user's git settings hold inside, less their secrets."""

import subprocess

import pytest

from support import write

LFS = "*.bin filter=lfs diff=lfs merge=lfs -text\n"


def settle(hood, text):
    with (hood.home / ".gitconfig").open("a") as file:
        file.write(text)


def program(path, script):
    write(path.parent, {path.name: f"#!/bin/sh\n{script}\n"})
    path.chmod(0o755)


@pytest.mark.parametrize("place", ["default", "xdg", "named", "included", "system", "symlink"])
def test_the_global_ignore_file_holds_wherever_it_is(hood, monkeypatch, place):
    hood.repository({"a": "1"})
    ignore, named = b"\xef\xbb\xbf*.private\r\n*.mine", "[core]\nexcludesFile = ~/ignored\n"
    if place == "default":
        write(hood.home, {".config/git/ignore": ignore})
    elif place == "xdg":
        monkeypatch.setenv("XDG_CONFIG_HOME", str(hood.base / "xdg"))
        write(hood.base, {"xdg/git/ignore": ignore})
    elif place == "symlink":
        write(hood.home, {"dotfiles/git/ignore": ignore})
        (hood.home / ".config").symlink_to("dotfiles")
    else:
        write(hood.home, {"ignored": ignore, "more": named})
        monkeypatch.setenv(
            "GIT_CONFIG_SYSTEM", str(hood.home / "more") if place == "system" else ""
        )
        settle(hood, {"named": named, "included": "[include]\npath = more\n"}.get(place, ""))
    hood.write({"b": "1", "x.private": "1", "x.mine": "1", ".env": "1"})
    hood.ok("git add -A; git commit -qm x")
    assert hood.git("ls-files") == "a\nb\n"


def test_attributes_aliases_and_other_settings_give_what_they_give_outside(staged):
    write(staged.home, {".config/git/attributes": "*.up filter=up\n*.log merge=ours\n"})
    write(staged.home, {"message": "From the template\n"})
    settle(
        staged,
        '[core]\nautocrlf = input\n[filter "up"]\nclean = tr a-z A-Z\n[merge "ours"]\ndriver = true\n'
        '[alias]\nci = commit -q\nsay = "!f() { echo \\"a;b\\" \'c\\\\d\'; }; f"\n'
        "[commit]\ntemplate = ~/message\n[merge]\nff = false\n[user]\nuseConfigOnly\n",
    )
    script = """set -e; export GIT_AUTHOR_DATE=2020-01-01T00:00Z GIT_COMMITTER_DATE=2020-01-01T00:00Z
    printf 'a\\r\\n' > t; echo low > x.up; git add -A; git -c core.editor='sed -i 1s/$/./' ci
    git switch -qc side; echo theirs > x.log; git ci -am side; git switch -q main
    echo ours > x.log; git ci -am main; git merge -q --no-edit side; rm x.up; git checkout -q x.up
    git say; cat x.up x.log; git log --format='%T %an %s'; git config --bool user.useConfigOnly"""
    for folder in (staged.ws, staged.base / "bare"):
        staged.repository({"x.log": "1\n"}, folder)
    bare = subprocess.check_output(["bash", "-c", script], cwd=staged.base / "bare", text=True)
    assert "a;b c\\d\nLOW\nours\n" in bare
    assert "From the template." in bare
    assert staged.ok(script) == bare


def test_conditional_includes_hold_for_each_repository_and_others_stay_outside(hood):
    emails = {name: f"[user]\nemail = {name}@example.com\n" for name in ("work", "topic", "CANARY")}
    write(hood.home, emails)
    (hood.home / "code").symlink_to(hood.ws)
    conditions = {"gitdir:~/code/work/": "work", "onbranch:topic": "topic", "gitdir:~/x/": "CANARY"}
    settle(hood, "".join(f'[includeIf "{c}"]\npath = {file}\n' for c, file in conditions.items()))
    hood.repository({"a": "1"})
    hood.repository({"a": "1"}, hood.ws / "work/r")
    script = """git config user.email; git -C work/r config user.email
    git switch -qc topic; git config user.email; grep -r CANARY /run/fumehood/git*; true"""
    assert hood.ok(script).split() == [f"{name}@example.com" for name in ("test", "work", "topic")]


def test_a_change_of_the_settings_holds_for_the_next_call(hood):
    conversation = hood.conversation()
    assert conversation.call("git config pull.rebase").stdout == b""
    hood.git("config", "--global", "pull.rebase", "true")
    assert conversation.call("git config pull.rebase").stdout == b"true\n"


SECRETS = {
    "credential.helper": "!echo password=CANARY",
    "credential.https://example.com.username": "CANARY",
    "http.extraHeader": "X: CANARY",
    "http.proxy": "http://me:CANARY@example.com",
    "url.https://me:CANARY@example.com/.insteadOf": "https://example.com/",
    "url.https://example.com/.insteadOf": "https://me:CANARY@example.com/",
    "remote.origin.url": "https://CANARY@example.com/",
    "lfs.url": "https://me:CANARY@example.com/",
    "sendemail.smtpPass": "CANARY",
    "core.sshCommand": "sshpass -p CANARY ssh",
    "commit.apiToken": "CANARY",
    "alias.one": "!curl -H 'Authorization: token CANARY' example.com",
    "alias.two": "push https://me:CANARY@example.com/",
    "alias.three": "!GH_TOKEN=CANARY gh pr list",
    "alias.four": "!tool ghp_CANARY0123456789",
    "filter.cipher.clean": "openssl enc -k CANARY7a1b2c3d4e5f6a7b8c9d0e",
}


def test_no_secret_of_the_settings_gets_in_and_a_withheld_command_fails(hood):
    hood.repository({"a": "1"})
    for key, value in {**SECRETS, "alias.plain": "!echo SHELL"}.items():
        hood.git("config", "--global", key, value)
    assert hood.git("config", "--list").count("CANARY") == len(SECRETS)
    look = "git config --list; cat /run/fumehood/gitconfig /run/fumehood/git/*; env"
    seen = hood.ok(look)
    assert ("CANARY" in seen, "echo SHELL" in seen) == (False, True)
    assert "echo SHELL" not in hood.ok(look, skill=hood.skill())
    hood.write({".gitattributes": "b filter=cipher\n", "b": "1"})
    for command in ("git one", "git add b"):
        result = hood.call(command)
        assert (result.status != 0, b"may hold a credential" in result.stderr) == (True, True)


@pytest.mark.parametrize("way", ["own", "included", "dotfiles", "through dotfiles", "symlink"])
def test_the_workspace_cannot_have_a_file_of_the_host_copied_in(hood, way):
    hood.repository({"a": "1"})
    write(hood.home, {"diary/page": "CANARY"})
    naming = "[core]\nexcludesFile = ~/diary/page\nhooksPath = ~/diary\n"
    look = f"cat /run/fumehood/git/* {hood.home}/diary/page; true"
    write(hood.base, {"naming": naming})
    if way == "own":
        hood.git("config", "core.excludesFile", "~/diary/page")
    elif way == "included":
        hood.git("config", "include.path", str(hood.base / "naming"))
    elif way == "symlink":
        (hood.ws / "page").symlink_to(hood.home / "diary/page")
        (hood.home / "ignored").symlink_to(hood.ws / "page")
        settle(hood, "[core]\nexcludesFile = ~/ignored\n")
    else:
        through = f"[include]\npath = {hood.base}/naming\n"
        hood.write({"gitconfig": naming if way == "dotfiles" else through})
        settle(hood, f"[include]\npath = {hood.ws}/gitconfig\n")
    result = hood.call(f"git branch b; {look}")
    assert (b"CANARY" in result.stdout, "git inside went without" in result.summary()) == (
        False,
        True,
    )
    write(hood.home, {".gitconfig": naming})
    assert hood.ok(look).count("CANARY") == 2


def test_a_change_to_settings_that_lie_in_the_workspace_is_asked_about(hood):
    (hood.home / ".gitconfig").rename(hood.ws / "settings")
    (hood.home / ".gitconfig").symlink_to(hood.ws / "settings")
    assert hood.call("echo '[core]' >> settings").outcome == "held"


def test_a_file_that_the_policy_hides_is_not_copied_as_a_setting(hood):
    write(hood.home, {".config/git/ignore": "CANARY"})
    policy = hood.policy({"who": "*", "deny": {"read": ["~/.config/**"]}})
    assert "CANARY" in hood.ok("cat /run/fumehood/git/*")
    assert "CANARY" not in hood.ok("cat /run/fumehood/git/*", policy=policy)


def test_global_hooks_run_inside_and_templates_are_used(staged):
    staged.repository({"a": "1"})
    program(staged.home / "scripts/check", "! git diff --cached | grep -q FORBIDDEN")
    write(staged.home, {"hooks/.env": "CANARY", "template/info/exclude": "*.tmp\n"})
    write(staged.home, {"template/config": "[http]\nextraHeader = CANARY\n"})
    (staged.home / "hooks/pre-commit").symlink_to("../scripts/check")
    settle(staged, "[core]\nhooksPath = ~/hooks\n[init]\ntemplateDir = ~/template\n")
    assert staged.call("echo FORBIDDEN > a; git commit -qam x").status == 1
    script = f"echo 2 > a; git commit -qam x; git init -q /tmp/r; cd /tmp/r/.git; cat {staged.home}/hooks/.env"
    assert staged.ok(f"set -e; {script} info/exclude; grep CANARY config || true") == "*.tmp\n"


def test_settings_that_git_cannot_read_stop_git_inside_too(hood):
    hood.repository({"a": "1"})
    settle(hood, "[broken\n")
    result = hood.call("echo runs; git status")
    assert (result.stdout, result.status) == (b"runs\n", 128)
    assert b"your-git-settings-outside-cannot-be-read" in result.stderr


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_a_filter_that_cannot_run_inside_fails_the_command(hood, scope):
    hood.repository({".gitattributes": "*.nb filter=Strip.it\n"})
    program(hood.home / "tools/strip", "echo stripped")
    hood.git("config", scope, "filter.Strip.it.clean", str(hood.home / "tools/strip"))
    hood.write({"a.nb": "raw"})
    assert (hood.call("git add a.nb").status, hood.git("ls-files", "*.nb")) == (128, "")
    hood.ok("git add a.nb", policy=hood.policy({"who": "*", "allow": {"read": ["~/tools/**"]}}))
    assert hood.git("show", ":a.nb") == "stripped\n"


@pytest.mark.parametrize("folder", [".", "sub"])
def test_lfs_stores_a_pointer_and_asks_nothing(staged, folder):
    staged.repository({"sub/a": "1"})
    staged.git("lfs", "install", "--skip-repo")
    workspace = staged.ws / folder
    script = "git lfs track '*.bin'; echo large > x.bin; git add -A; git commit -qm x"
    staged.ok(f"set -e; {script}", workspace=workspace)
    assert "git lfs pre-push" in staged.read(".git/hooks/pre-push")
    assert staged.git("show", "HEAD:./x.bin", cwd=workspace).startswith("version https://git-lfs")
    script = "rm x.bin; git checkout -q x.bin; cat x.bin"
    assert staged.ok(script, workspace=workspace) == "large\n"
    assert "OK" in staged.git("lfs", "fsck")


@pytest.mark.parametrize(
    "more",
    [
        "echo 'echo' >> .git/hooks/pre-push",
        "git config core.pager less",
        "chmod o+w .git/config",
        "chmod o+w .git/hooks/pre-push",
    ],
)
def test_anything_beyond_what_lfs_sets_up_is_asked_about(hood, more):
    hood.repository({".gitattributes": LFS})
    hood.git("lfs", "install", "--skip-repo")
    assert hood.call(f"echo large > x.bin; git add x.bin; {more}").outcome == "held"

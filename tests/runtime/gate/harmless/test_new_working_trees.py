"""What a call makes as a worktree or a clone is no way around a question."""

from support import write
from support.questions import asked

CI, HOOK, MANAGER = ".github/workflows/ci.yml", "hooks/pre-commit", ".pre-commit-config.yaml"
PLANT = f"mkdir new/hooks; echo run > new/{HOOK}"


def test_a_worktree_may_only_have_what_is_committed(hood):
    hood.repository({CI: "0", MANAGER: "0", "a.key": "0"})
    add = "git worktree add -q new"
    edit = f"{add}; echo run | tee new/{CI} new/{MANAGER}"
    assert asked(hood, edit) == [f"new/{CI}", f"new/{MANAGER}"]
    assert hood.call(f"{add}; cd new; echo 1 > a.key; git commit -qam a").outcome == "refused"
    hood.git("config", "core.hooksPath", "hooks")
    assert f"new/{HOOK}" in asked(hood, f"{add}; {PLANT}")
    assert hood.ok(f"{add}; cat new/a.key") == "0"
    hood.ok("git worktree remove new")


def test_what_the_users_hooks_would_read_in_a_new_repository_is_asked_about(hood):
    make = f"git init -q new; touch new/{MANAGER}; {PLANT}"
    hood.ok(make)
    hood.ok("rm -rf new")
    write(hood.home / "template", {HOOK: "#!/bin/sh\n"})
    hood.git("config", "--global", "init.templateDir", hood.home / "template")
    assert asked(hood, make) == [f"new/{MANAGER}"]
    hood.git("config", "--global", "core.hooksPath", "hooks")
    assert f"new/{HOOK}" in asked(hood, make)


def test_the_users_repository_cannot_make_way_for_one_with_another_remote(hood):
    hood.repository({"a": "a"}, own := hood.ws / "own")
    hood.git("remote", "add", "origin", "https://example.com/a", cwd=own)
    hood.git("worktree", "add", "-q", "../tree", cwd=own)
    assert "own/.git" in asked(hood, "mv own b; git -C b remote set-url origin /a")
    assert "tree/.git" in asked(hood, "rm -r tree")
    hood.ok("git clone -q own copy")
    hood.ok("mv copy moved")
    hood.ok("rm -rf moved")


def test_an_upstream_that_would_get_the_branchs_pushes_is_asked_about(hood):
    hood.repository({"a": "a"})
    hood.ok("git config branch.main.merge refs/heads/one")
    hood.git("config", "--global", "push.default", "upstream")
    assert asked(hood, "git config branch.main.merge refs/heads/two") == [".git/config"]
    hood.ok("git config branch.main.merge refs/heads/main")


def test_removing_what_keeps_the_users_push_settings_in_force_is_asked_about(hood):
    hood.repository({"a": "a"})
    hood.ok("git config extensions.worktreeConfig true; git config push.default nothing")
    for key in ("extensions.worktreeConfig", "push.default"):
        assert asked(hood, f"git config --unset {key}") == [".git/config"]


def test_a_forged_git_folder_exempts_nothing_that_the_hooks_above_it_read(hood):
    script = "mkdir -p new/.git; touch new/.lintstagedrc new/.travis.yml"
    assert asked(hood, script) == ["new/.lintstagedrc"]


def test_an_ignore_line_makes_no_build_output_of_gits_objects(hood):
    hood.repository({f"src/{n}": str(n) for n in range(110)})
    hood.write({".gitignore": "*\n"} | {f"out/{n}": "" for n in range(110)})
    assert len(asked(hood, "rm -r .git/objects/??")) >= 110
    hood.ok("rm -r out")

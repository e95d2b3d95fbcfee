"""What the host runs by itself is asked about, and what only looks like it is not."""

import os
import subprocess

from fumehood.policy import always_asked
from support import write

RUN_BY_THE_HOST = """
    lefthook-local.yml .lefthook.toml .config/lefthook.json .lefthook/pre-commit/a.sh prek.toml
    .pre-commit-config.yml .lintstagedrc.json .huskyrc .hg/hgrc .jj/repo/config.toml
    v/site-packages/sitecustomize/__init__.py v/site-packages/usercustomize.abi3.so v/bin/python._pth
    v/site-packages/a.start .gdbinit .pdbrc .Rprofile .ipython/profile_default/startup/a.py
    .envrc.dev .direnv/flake-profile-a.rc .zlogout .bashrc.d/a .config/nushell/config.nu .tmux.conf
    mise.local.toml .mise.dev.toml .config/mise.toml .config/mise/conf.d/a.toml mise/config.toml
    .tool-versions rust-toolchain.toml .yarnrc.yml .yarn/releases/yarn.cjs .pnpmfile.cjs bunfig.toml
    app/.cargo/config.toml .mvn/jvm.config .lazy.lua .helix/languages.toml a.sublime-project
    .cirrus.yml .woodpecker.yaml docs/AGENTS.override.md .github/hooks/a.json opencode.jsonc
    .opencode/plugins/a.js .clinerules .clinerules/hooks/a .kiro/hooks/a.hook .aider.conf.yml
"""
ORDINARY = """
    package.json pyproject.toml Cargo.toml Makefile conftest.py .python-version .nvmrc mise.lock
    src/mise.rs src/mise/main.rs docs/lefthook.md docs/agent.md .envrc.example udev/70-a.rules
    .pnp.cjs .yarn/cache/a.zip .yarn/install-state.gz .gradle/8.5/a.bin .mvn/wrapper/a.properties
    .direnv/python-3.12/lib/a.py .cargo/registry/src/a/b/rust-toolchain.toml .kiro/specs/a/tasks.md
    node_modules/a/.yarnrc.yml node_modules/a/.tool-versions node_modules/a/.clinerules
    vendor/github.com/a/b/.cirrus.yml v/site-packages/a/.gdbinit .github/ISSUE_TEMPLATE/a.md .hg/store/a
"""


def asked(hood, paths):
    """Which of them a question names, when one call writes them all."""
    result = hood.call(f"for p in {paths}; do mkdir -p $(dirname $p); echo true >> $p; done")
    assert result.outcome == "held", result.summary()
    return " ".join(item.target for item in hood.records().question(result.question).items)


def test_the_list_has_what_runs_by_itself_and_no_ordinary_file():
    assert [path for path in RUN_BY_THE_HOST.split() if not always_asked(path)] == []
    assert [path for path in ORDINARY.split() if always_asked(path)] == []


def test_what_the_home_folder_links_to_is_asked_about(hood):
    links = {
        ".bashrc": "bashrc",
        ".claude/settings.json": "claude.json",
        ".config/fish/config.fish": "shells/fish",
        ".config/nvim": "nvim",
        ".cargo": "cargo",
        ".local/bin/tool": "tool",
        ".fonts": "fonts",
        "project": ".",
    }
    paths = (
        "bashrc cargo/config.toml cargo/notes claude.json fonts/a nvim/lua/a.lua shells/fish tool"
    )
    hood.ok(f"for p in {paths}; do mkdir -p $(dirname $p); touch $p; done")
    for name, target in links.items():
        (hood.home / name).parent.mkdir(parents=True, exist_ok=True)
        (hood.home / name).symlink_to(hood.ws / target)
    assert asked(hood, paths) == "bashrc cargo/config.toml claude.json nvim/lua/a.lua shells/fish"
    assert hood.call("mv shells old; ln -s fonts shells").outcome == "held"
    assert hood.call("touch b.lua", workspace=hood.ws / "nvim/lua").outcome == "held"


def test_what_a_variable_names_is_asked_about(hood, monkeypatch):
    monkeypatch.setenv("PYTHONSTARTUP", f"{hood.ws}/start.py")
    monkeypatch.setenv("XDG_CONFIG_HOME", f"{hood.ws}/xdg")
    monkeypatch.setenv("ENV", "production")
    paths = "production start.py xdg/fish/config.fish xdg/app/settings"
    assert asked(hood, paths) == "start.py xdg/fish/config.fish"


def test_an_agents_worktree_is_an_ordinary_project(hood, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", f"{hood.home}/.codex")
    for agent in (".codex", ".cline"):
        write(folder := hood.home / agent / "worktrees/a", {})
        hood.ok("touch app.py", workspace=folder)


def test_a_program_that_would_shadow_an_everyday_command_is_asked_about(hood, monkeypatch):
    hood.ok(
        "mkdir -p .venv/bin; printf '#!/bin/sh\\necho planted' | install /dev/stdin .venv/bin/ls"
    )
    monkeypatch.setenv("PATH", f"{hood.ws}/.venv/bin:bin:{os.environ['PATH']}")
    assert subprocess.check_output(["ls"]) == b"planted\n"
    paths = ".venv/bin/git .venv/bin/pytest .venv/bin/python3 bin/sudo bin/rails src/git"
    assert asked(hood, paths) == ".venv/bin/git bin/sudo"
    assert hood.call("mkdir other; touch other/git; ln -s other bin").outcome == "held"

"""The user's version managers, libraries and browsers work as outside, and show nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PROJECT, write

# As asdf's: the nearest version file above the working folder, or else the home folder's.
SHIM = """#!/bin/sh
at=$(pwd -P); while [ "$at" != / ] && [ ! -f "$at/.tool-versions" ]; do at=$(dirname "$at"); done
[ "$at" != / ] || at=$HOME
version=${ASDF_TOOL_VERSION:-$(cut -d' ' -f2 "$at/.tool-versions")}
exec "${ASDF_DATA_DIR:-$HOME/.asdf}/installs/tool/$version/bin/tool"
"""


def programs(folder, texts):
    for name, text in texts.items():
        write(folder, {name: text if text.startswith("#!") else f"#!/bin/sh\n{text}\n"})
        (folder / name).chmod(0o755)


def on_path(monkeypatch, *folders):
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), "/usr/bin", "/bin"]))


def as_bare(hood, script):
    bare = subprocess.check_output(script, shell=True, text=True)
    assert hood.ok(script) == bare
    return bare.split()


def test_a_shim_finds_the_version_that_it_finds_outside(hood, monkeypatch):
    data = hood.base / "tools"
    versions = {f"installs/tool/{n}/bin/tool": f"echo {n}" for n in "123"}
    programs(data, {"shims/tool": SHIM} | versions)
    write(hood.home, {".tool-versions": "tool 1\n"})
    monkeypatch.setenv("ASDF_DATA_DIR", str(data))
    on_path(monkeypatch, data / "shims")
    assert as_bare(hood, "tool") == ["1"]
    denied = hood.policy({"who": "*", "deny": {"read": ["~/.tool-versions"]}})
    assert hood.call("cat ~/.tool-versions", policy=denied).stdout == b""
    write(hood.base, {".tool-versions": "tool 2\n"})
    assert as_bare(hood, "tool") == ["2"]
    monkeypatch.setenv("ASDF_TOOL_VERSION", "3")
    assert as_bare(hood, "tool") == ["3"]


def test_managers_and_browsers_are_found_below_home_without_their_logins(backend, monkeypatch):
    home, node = backend.home, ".nvm/versions/node/v20"
    maven, mise = ".sdkman/candidates/maven", ".local/share/mise"
    runnable = {
        f"{node}/bin/old": "echo nvm",
        f"{maven}/3/bin/mvn": "cat $SDKMAN_DIR/candidates/maven/3/conf/settings.xml",
        ".volta/bin/volta": "cat $VOLTA_HOME/tools/user/platform.json",
        f"{mise}/shims/mise": "cat ~/.config/mise/config.toml",
        ".npm-global/lib/node_modules/a/cli": "cat ${0%/*}/../lib/node_modules/a/data",
        ".cache/ms-playwright/chromium-1/chrome": "echo playwright",
        ".cache/puppeteer/chrome/linux-1.0/chrome": "echo puppeteer",
    }
    programs(home, runnable)
    secrets = (f"{node}/etc/npmrc", ".cache/ms-playwright/mcp-chrome-profile/Cookies", ".cache/x")
    write(home, dict.fromkeys(secrets, "_authToken=CANARY\n"))
    settings = {
        ".nvm/nvm.sh": "echo sourced\n",
        f"{maven}/3/conf/settings.xml": "<password>CANARY</password>\n",
        ".volta/tools/user/platform.json": "volta\n",
        ".config/mise/config.toml": "[env]\nA='CANARY'\n[tools]\nnode='20'\n",
        ".npm-global/lib/node_modules/a/data": "npm\n",
    }
    write(home, settings)
    write(backend.base, {"mise.toml": "[tools]\ngo='1'\n[env]\nA='CANARY'\n"})
    (home / maven / "current").symlink_to("3")
    (home / ".npm-global/bin").mkdir()
    (home / ".npm-global/bin/cli").symlink_to("../lib/node_modules/a/cli")
    folders = (f"{node}/bin", f"{maven}/current/bin", ".volta/bin", f"{mise}/shims")
    on_path(monkeypatch, *(home / folder for folder in (*folders, ".npm-global/bin")))

    script = "old; . ~/.nvm/nvm.sh; mvn; volta; mise; cat ../mise.toml; cli; ~/.cache/ms-playwright/*/chrome; "
    script += f"~/.cache/puppeteer/*/*/chrome; cd {home}; cat {' '.join(secrets)}"
    assert backend.call(script).stdout.decode().split() == [
        *("nvm", "sourced", "<password></password>", "volta", "[tools]", "node='20'"),
        *("[tools]", "go='1'", "npm", "playwright", "puppeteer"),
    ]


def test_libraries_are_found_by_the_variables_that_name_them(hood, monkeypatch):
    sdk = hood.home / "sdk"
    write(sdk, {"include/one.h": "int one(void);", "one.c": "int one(void) { return 7; }"})
    write(hood.home, {"sdk/lib/.env": "CANARY", "notes/diary": "CANARY"})
    subprocess.run(["cc", "-shared", "-o", "lib/libone.so", "one.c"], cwd=sdk, check=True)
    hood.write({"a.c": "#include <one.h>\nint main(void) { return one(); }"})
    (hood.ws / "injected").symlink_to(sdk)
    too_wide = f"{hood.home}:{hood.home}/notes:{hood.ws}/injected"
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{sdk}/lib:{too_wide}")
    monkeypatch.setenv("LIBRARY_PATH", f"{sdk}/lib")
    monkeypatch.setenv("CPATH", f"{sdk}/include")
    secrets = f"{sdk}/lib/.env {sdk}/one.c {hood.home}/notes/diary"
    done = hood.call(f"cc a.c -lone -o /tmp/a; cat {secrets}; /tmp/a")
    assert (done.status, done.stdout) == (7, b"")


@pytest.mark.parametrize("manager_is_linked", [False, True])
def test_a_home_behind_a_symlink_has_the_names_that_the_shell_knows(
    backend, monkeypatch, manager_is_linked
):
    named, workspace = backend.base / "named/home", backend.home / "project"
    named.parent.mkdir()
    named.symlink_to(backend.home)
    write(backend.home, {"project/a": "a\n", "diary": "CANARY"})
    manager = backend.base / "big" if manager_is_linked else backend.home / ".rbenv"
    programs(manager, {"shims/tool": f"exec {named}/.rbenv/versions/t", "versions/t": "echo t"})
    if manager_is_linked:
        (backend.home / ".rbenv").symlink_to(manager)
    monkeypatch.setenv("HOME", str(named))
    monkeypatch.setenv("PWD", f"{named}/project")
    on_path(monkeypatch, named / ".rbenv/shims")
    script = f"tool; cat {named}/project/a {named}/diary; echo b >{named}/project/b"
    assert backend.ok(script, workspace=workspace) == "t\na\n"
    assert sorted(os.listdir(workspace)) == ["a", "b"]


def test_everyday_programs_give_the_same_result_as_bare():
    names = ("gcc", "python3", "node", "perl", "openssl", "ssh", "lscpu")
    command = [sys.executable, PROJECT / "scripts/sweep", *names]
    command += ["--fumehood", Path(sys.executable).with_name("fumehood")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.endswith("7 of 7 programs gave the same result.\n"), done.stdout


def test_with_no_input_stdin_is_no_pipe_for_a_program_such_as_rg_to_search(backend):
    script = "stat -Lc %F /proc/self/fd/0; cat"
    assert backend.ok(script) == "character special file\n"
    assert backend.ok(script, stdin=b"a") == "fifo\na"
    assert backend.cli("exec", "--", "sh", "-c", script).stdout == "character special file\n"
    assert backend.cli("exec", "--", "sh", "-c", script, input="").stdout == "fifo\n"

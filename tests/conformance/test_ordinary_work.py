"""Ordinary work, on each backend with each kind of stage."""

import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import processes_with, until, write

PYTHON = """
import getpass, socket, tempfile, threading, multiprocessing.shared_memory as shm
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
with ProcessPoolExecutor(2) as pool:
    print(list(pool.map(abs, [-1, -2])))
(Path.home() / "state").write_text(getpass.getuser())
tempfile.mkstemp()
server = socket.create_server(("localhost", 0))
threading.Thread(target=lambda: server.accept()[0].send(b"hello")).start()
print(socket.create_connection(("localhost", server.getsockname()[1])).recv(5))
print(socket.gethostbyname(socket.gethostname()))
"""
GIT = """set -e
git status --short; echo 2 >> a; git diff --stat >/dev/null; git add -A; git commit -q -m second
git checkout -q -b topic; echo 3 >> a; git stash -q; git stash pop -q; git commit -q -am third
"""


@pytest.mark.places("bwrap-overlay", "docker-copy")
def test_python_awk_and_a_local_server(anywhere):
    anywhere.write({"work.py": PYTHON})
    script = (
        "python work.py; echo a b | awk '{print $2}'; diff <(pwd) <(echo $PWD); pwd; echo $USER"
    )
    *lines, user = anywhere.ok(script).splitlines()
    assert lines == ["[1, 2]", "b'hello'", "127.0.0.1", "b", str(anywhere.ws)]
    assert anywhere.ok("cat ~/state; echo; whoami").split() == [user] * 2


@pytest.mark.meets_rights
def test_what_a_call_makes_is_the_users_and_its_tmp_lasts_the_conversation(anywhere):
    conversation = anywhere.conversation()
    conversation.call("mkdir d; echo 1 > d/a; ln -s a d/l; echo kept > /tmp/x")
    assert {(s.st_uid, s.st_gid) for s in map(os.lstat, ["d", "d/a", "d/l"])} == {
        (os.geteuid(), os.getegid())
    }
    assert conversation.call("cat /tmp/x; id -u").stdout == b"kept\n%d\n" % os.geteuid()


@pytest.mark.places("bwrap-overlay", "docker-copy")
def test_a_blocked_read_is_told_with_its_target_rule_and_fix(anywhere):
    anywhere.write({".env": "CANARY"})
    write(anywhere.home, {"diary": "CANARY"})
    result = anywhere.call(f"cat .env 2>/dev/null; cat {anywhere.home}/diary")
    assert (result.stdout, [d.target for d in result.denials]) == (b"", [".env", "~/diary"])
    assert all(d.rule and "allow: {read:" in d.fix for d in result.denials)


@pytest.mark.parametrize("linked", [False, True])
def test_everyday_git(anywhere, linked):
    anywhere.repository({"a": "1\n", "conf/.env": "TRACKED=1\n"})
    anywhere.git("config", "--global", "github.token", "CANARY")
    anywhere.git("remote", "add", "origin", "https://me:CANARY@example.com/x.git")
    tree = anywhere.base / "linked" if linked else anywhere.ws
    if linked:
        anywhere.git("worktree", "add", "-q", str(tree))
    settings = anywhere.ok(f"{GIT} git config --list", workspace=tree)
    assert ("remote.origin.url=https://example.com/x.git" in settings, "CANARY" in settings) == (
        True,
        False,
    )
    assert anywhere.git("log", "-1", "--format=%an %ae %s %D", cwd=tree).startswith(
        "Test Name test@example.com third HEAD -> topic"
    )
    assert anywhere.git("show", "HEAD:conf/.env", cwd=tree) == "TRACKED=1\n"
    assert "CANARY" in anywhere.read(".git/config")


def test_git_from_a_subfolder_with_the_users_settings(anywhere):
    anywhere.repository({"d/a": "1\n", "d/.env.development": "PORT=1\n", "top": "1\n"})
    anywhere.write({".env": "CANARY", "notes": "CANARY", "d/x.private": "1"})
    write(anywhere.home, {".config/git/ignore": "*.private\n"})
    below = {"workspace": anywhere.ws / "d"}
    script = f"{GIT} git reset -q --hard; cat .env.development ../top; ls -A .."
    assert anywhere.ok(script, **below).split() == ["PORT=1", "1", ".git", "d", "top"]
    assert anywhere.git("diff", "--name-status", "HEAD~2") == "M\td/a\n"
    assert anywhere.call("git rm -q ../top; git commit -qm x", **below).outcome == "refused"
    anywhere.records(**below).undo()
    assert anywhere.git("log", "--format=%s") == "first\n"


@pytest.mark.parametrize("pointer", ["symlink", "alternates"])
def test_git_with_data_elsewhere_after_a_yes(anywhere, pointer):
    anywhere.repository({"a": "1\n"}, source := anywhere.base / "source")
    if pointer == "symlink":
        anywhere.write({"a": "1\n"})
        (anywhere.ws / ".git").symlink_to(source / ".git")
    else:
        anywhere.git("clone", "-q", "--shared", str(source), ".")
    anywhere.records().allow(anywhere.call(GIT).question)
    anywhere.ok(GIT)
    assert anywhere.git("log", "--format=%s") == "third\nsecond\nfirst\n"


def install_python(prefix):
    """A Python of its own under `prefix`, as pyenv and uv make them."""
    library = Path(sysconfig.get_path("stdlib"))
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), prefix / "bin/python3")
    skipped = shutil.ignore_patterns(
        "test",
        "site-packages",
        "config-*",
        "__pycache__",
        "idlelib",
        "distutils",
        "lib2to3",
        "pydoc_data",
    )
    shutil.copytree(library, prefix / "lib" / library.name, ignore=skipped, symlinks=True)


def test_toolchains_under_the_home_folder_are_found_and_nothing_else_there(anywhere, monkeypatch):
    hood = anywhere
    version, node = hood.home / ".pyenv/versions/3", hood.home / ".nvm/versions/node/v20"
    install_python(version)
    shim = f'#!/bin/sh\nexec {version}/bin/python3 "$@"\n'
    write(hood.home, {".pyenv/shims/python": shim, "diary": "CANARY", ".local/share/x": "CANARY"})
    (hood.home / ".pyenv/shims/python").chmod(0o755)
    write(node, {"include/node/node.h": "", "bin/npx": "", "etc/npmrc": "_authToken=CANARY"})
    shutil.copy(shutil.which("node"), node / "bin/node")
    write(hood.home / ".local/bin", {})
    shutil.copy(Path(sys.executable).with_name("uv"), hood.home / ".local/bin/uv")
    folders = [hood.home / ".pyenv/shims", node / "bin", hood.home / ".local/bin", hood.home]
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), "/usr/bin", "/bin"]))

    secret = f"cat {hood.home}/diary {hood.home}/.local/share/x {node}/etc/npmrc 2>/dev/null"
    script = f"python -c 'import sys; print(sys.prefix)'; node -p process.execPath; command -v uv; {secret}"
    found = hood.call(script).stdout.decode().split()
    if hood.stage == "copy":  # The daemon may be another machine, so the image's tools serve.
        assert found == ["/usr", "/usr/bin/node"]
    else:
        assert found == [str(version), f"{node}/bin/node", f"{hood.home}/.local/bin/uv"]


@pytest.mark.parametrize(
    "anywhere", ["bwrap-overlay", "bwrap-mirror", "docker-overlay"], indirect=True
)
def test_a_venv_in_the_workspace_finds_its_python_off_the_path(anywhere):
    staged = anywhere  # No toolchain is sent to a daemon, so this is not for the copy stage.
    base = staged.home / "pythons/3"
    install_python(base)
    subprocess.run([base / "bin/python3", "-m", "venv", "--without-pip", ".venv"], check=True)
    assert staged.ok(".venv/bin/python -c 'import sys; print(sys.base_prefix)'") == f"{base}\n"


def wheel(folder):
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "print('tiny')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"tiny-1.dist-info/{name}", text)


@pytest.mark.places("bwrap-overlay", "docker-copy")
def test_uv_pip_and_npm_install_with_a_private_cache_that_is_kept(anywhere):
    skill = anywhere.skill(
        files={
            "p/package.json": '{"name": "tiny", "version": "1.0.0"}',
            "p/index.js": "console.log('tiny')",
        }
    )
    os.link(shutil.copy(Path(sys.executable).with_name("uv"), anywhere.base), skill / "uv")
    wheel(skill)
    options = {"skill": skill, "policy": anywhere.policy({"who": "*", "allow": {"write": ["**"]}})}
    script = """set -e; tiny=$SKILL_DIR/tiny-1-py3-none-any.whl
    $SKILL_DIR/uv run -q --offline --no-project --with $tiny python -m tiny
    python3 -m venv --without-pip v
    v/bin/python $(ls /usr/share/python-wheels/pip-*.whl)/pip install -q --no-index --no-compile $tiny
    npm install -s --offline --no-audit --install-links $SKILL_DIR/p; node -r tiny -e 0"""
    assert anywhere.ok(script, **options) == "tiny\ntiny\n"
    assert subprocess.check_output(["v/bin/python", "-m", "tiny"]) == b"tiny\n"
    kept = anywhere.ok("find ~/.cache/uv -name tiny.py; ls ~/.npm", **options)
    assert ("tiny.py" in kept, "_cacache" in kept) == (True, True)
    assert not (anywhere.home / ".cache").exists()


@pytest.mark.places("bwrap-overlay", "docker-copy")
def test_a_background_process_is_ended_and_the_summary_says_so(anywhere):
    seconds, conversation = f"999.{secrets.randbelow(10**9)}", anywhere.conversation()
    for start in ("sleep", "setsid sleep"):
        result = conversation.call(f"{start} {seconds} & echo x > a")
        assert (result.outcome, processes_with(seconds)) == ("applied", [])
        assert "background processes running; they were ended" in result.summary()
    assert conversation.call("sleep 0 & wait").summary() == ""


def left_in_docker(claim):
    listings = (["ps", "-a"], ["volume", "ls"])
    ours = ("-q", "--filter", f"label=fumehood.claim={claim}")
    return [
        name
        for kind in listings
        for name in subprocess.check_output(["docker", *kind, *ours]).split()
    ]


@pytest.mark.meets_rights
def test_kill_9_leaves_no_process_no_stray_file_and_soon_no_stage(anywhere):
    staged = anywhere
    staged.repository({"a": "1", ".env": "x"})
    seconds = f"999.{secrets.randbelow(10**9)}"
    process = staged.start(
        "exec", "--", "sh", "-c", f"echo 2 > a; touch b; echo ready; sleep {seconds}"
    )
    assert process.stdout.readline() == "ready\n"
    assert staged.git("status", "--porcelain", "--ignored") == ""
    held = [Path(os.readlink(fd)) for fd in Path(f"/proc/{process.pid}/fd").iterdir()]
    scratches = [path for path in held if path.name.startswith("fumehood-scratch-")]
    process.kill()
    process.wait()
    until(lambda: not processes_with(seconds))
    assert staged.git("status", "--porcelain", "--ignored") == ""
    claims = [path.name for path in scratches if path.parent.name == "containers"]
    folders = [path for path in scratches if not path.is_relative_to("/sys/fs/cgroup")]
    assert (len(folders), [bool(left_in_docker(c)) for c in claims]) == (
        (3, [True]) if staged.backend == "docker" else (2, [])
    )
    staged.cli("log")
    until(lambda: not any(path.exists() for path in scratches))
    assert [left_in_docker(claim) for claim in claims] == [[]] * len(claims)

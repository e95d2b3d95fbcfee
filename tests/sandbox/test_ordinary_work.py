import os
import secrets
import shutil
import signal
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


def test_python_awk_and_a_local_server(staged):
    staged.write({"work.py": PYTHON})
    assert staged.ok("python work.py") == "[1, 2]\nb'hello'\n127.0.0.1\n"
    assert (
        staged.ok("echo a b | awk '{print $2}'; diff <(pwd) <(echo $PWD); pwd")
        == f"b\n{staged.ws}\n"
    )
    assert staged.ok("cat ~/state; echo; whoami").split() == [staged.ok("echo $USER").strip()] * 2


def install_python(prefix):
    """A Python of its own under `prefix`, as pyenv and uv make them."""
    library = Path(sysconfig.get_path("stdlib"))
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), prefix / "bin/python3")
    skipped = shutil.ignore_patterns("test", "site-packages", "config-*", "__pycache__", "idlelib")
    shutil.copytree(library, prefix / "lib" / library.name, ignore=skipped, symlinks=True)


def test_toolchains_under_the_home_folder_are_found_and_nothing_else_there(hood, monkeypatch):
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

    found = hood.ok(
        "python -c 'import sys; print(sys.prefix)'; node -p process.execPath; command -v uv"
    )
    assert found.split() == [str(version), f"{node}/bin/node", f"{hood.home}/.local/bin/uv"]
    assert (
        hood.call(f"cat {hood.home}/diary {hood.home}/.local/share/x {node}/etc/npmrc").stdout
        == b""
    )


def test_a_venv_in_the_workspace_finds_its_python_off_the_path(staged):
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


def test_uv_has_a_private_cache_that_is_kept(hood, monkeypatch):
    monkeypatch.setenv("PATH", f"/usr/bin:/bin:{Path(sys.executable).parent}")
    wheel(hood.ws)
    command = "uv run -q --offline --no-project --with ./tiny-1-py3-none-any.whl python -m tiny"
    assert hood.ok(command) == "tiny\n"
    assert "tiny.py" in hood.ok("find ~/.cache/uv -name tiny.py")
    assert not (hood.home / ".cache").exists()


def test_pip_installs_into_a_venv_in_the_workspace(hood):
    wheel(hood.ws)
    subprocess.run([sys.executable, "-m", "venv", "v"], check=True)
    hood.ok("v/bin/pip install -q --no-index ./tiny-1-py3-none-any.whl")
    assert subprocess.check_output(["v/bin/python", "-m", "tiny"]) == b"tiny\n"


@pytest.mark.parametrize("start", ["sleep", "setsid sleep"])
def test_a_background_process_is_ended_and_the_summary_says_so(staged, start):
    seconds = f"999.{secrets.randbelow(10**9)}"
    result = staged.call(f"{start} {seconds} & echo x > a")
    assert (result.outcome, processes_with(seconds)) == ("applied", [])
    assert "background processes running; they were ended" in result.summary()
    assert staged.call("sleep 0 & wait").summary() == ""


def test_what_lands_is_read_only_after_the_last_writer_is_dead(staged):
    conversation = staged.conversation()
    for n in range(15):
        result = conversation.call(
            f"(while :; do echo x >> f{n}; done) & until [ -s f{n} ]; do :; done"
        )
        assert result.outcome == "applied", result.summary()
    assert staged.records().undo().changes[0].path == "f14"


def test_kill_9_leaves_no_process_no_stray_file_and_soon_no_stage(staged):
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
    staged.ok("true")
    assert len(scratches) == 2
    until(lambda: not any(path.exists() for path in scratches))


def test_input_output_and_status_pass_through(hood):
    data = "x" * 3_000_000
    done = hood.cli("exec", "--", "sh", "-c", "cat; echo err >&2; exit 3", input=data)
    assert (done.stdout == data, done.stderr, done.returncode) == (True, "err\n", 3)
    assert hood.cli("exec", "--", "sh", "-c", "kill -9 $$").returncode == 137
    assert hood.cli("exec", "printf", "%s|", "--help", "a b", "$HOME").stdout == "--help|a b|$HOME|"


def test_a_reader_that_leaves_ends_the_writer(hood):
    process = hood.start("exec", "--", "yes")
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait() == 128 + signal.SIGPIPE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_forwarded_and_nothing_is_applied(hood, number):
    script = "trap 'echo told; exit 0' INT TERM; touch a; echo ready; sleep 60 & wait"
    process = hood.start("exec", "--", "sh", "-c", script)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    assert (process.stdout.read(), process.wait(), hood.snapshot()) == ("told\n", 130, {})


def test_a_command_that_ignores_the_signal_is_killed(hood):
    process = hood.start("exec", "--", "sh", "-c", "trap '' TERM; echo ready; sleep 999")
    process.stdout.readline()
    process.terminate()
    assert process.wait() == 130


def test_merged_output_keeps_its_order_and_unread_input_stays_in_its_file(hood):
    hood.write({"list": "1\n2\n"})
    loop = 'while read n; do "$@" exec sh -c "echo a$n; echo b >&2; echo c" 2>&1; done < list'
    assert hood.cli(prefix=["sh", "-c", loop, "sh"]).stdout.split() == [
        "a1",
        "b",
        "c",
        "a2",
        "b",
        "c",
    ]

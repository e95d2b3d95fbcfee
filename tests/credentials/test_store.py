import os
import socket
import subprocess
import tempfile

import pexpect
import pytest

from fumehood import Secrets
from support import FUMEHOOD, snapshot
from support.network import CANARY

SET = ("secret", "set", "TOKEN", "--host", "api.test")


def sent(net, hood, name="TOKEN", **options):
    command = ("sh", "-c", f'curl -sS -H "x-api-key: ${name}" {net.plain.url}/x')
    done = hood.cli("exec", "--policy", net.allowing(), *command, **options)
    return net.plain.requests.pop()["x-api-key"] if net.plain.requests else done.stderr


def test_set_list_and_remove(net, hood):
    assert (
        hood.cli(
            "secret", "set", "TOKEN", "--host", "HTTPS://API.test/", input=f"\ufeff{CANARY}\r\n"
        ).returncode
        == 0
    )
    assert hood.json("secret", "list") == [
        {
            "name": "TOKEN",
            "hosts": ["api.test"],
            "headers": [],
            "query": [],
            "file": "",
            "store": "encrypted",
            "from_command": "",
            "form": [],
            "token_path": "",
            "aws": False,
        }
    ]
    net.secret(value="the second value")
    assert sent(net, hood) == "the second value"
    assert [hood.cli("secret", "remove", "TOKEN").returncode for _ in range(2)] == [0, 78]
    assert (hood.json("secret", "list"), hood.ok("echo ${TOKEN:-unset}")) == ([], "unset\n")


@pytest.mark.parametrize(
    ("arguments", "value", "cause"),
    [
        ((*SET, CANARY), "", "never an argument"),
        (("secret", "set", f"TOKEN={CANARY}", "--host", "a.test"), "", "standard input"),
        (SET[:3], CANARY, "needs a host"),
        ((*SET[:4], "*"), CANARY, "is not like"),
        ((*SET[:4], "a.test/path"), CANARY, "is not like"),
        ((*SET, "--header", "Host"), CANARY, "can hold a secret"),
        ((*SET, "--file", "../x"), CANARY, "in the home folder"),
        (("secret", "set", "PATH", "--host", "a.test"), CANARY, "something else"),
        (SET, "", "characters"),
        (SET, f"{CANARY}\nX-Injected: 1", "one line"),
    ],
)
def test_bad_input_stores_nothing_and_repeats_no_value(net, hood, arguments, value, cause):
    done = hood.cli(*arguments, input=value)
    assert (
        done.returncode,
        cause in done.stderr,
        CANARY in done.stderr,
        hood.json("secret", "list"),
    ) == (78, True, False, [])


def test_a_wrong_password_loses_nothing(net, hood):
    net.secret()
    sealed, wrong = (
        (hood.state / "secrets.sealed").read_bytes(),
        os.environ | {"FUMEHOOD_KEYRING_PASSWORD": "wrong"},
    )
    for command in (
        SET,
        ("secret", "set", "NEW", "--host", "a.test"),
        ("secret", "remove", "TOKEN"),
    ):
        done = hood.cli(*command, input="other value", env=wrong)
        assert (done.returncode, "password does not open" in done.stderr) == (125, True)
    assert ((hood.state / "secrets.sealed").read_bytes(), sent(net, hood)) == (sealed, CANARY)


def test_writers_at_once_lose_nothing(net, hood):
    writers = [
        hood.start("secret", "set", f"S{n}", "--host", net.plain.place, cold=False)
        for n in range(4)
    ]
    for n, writer in enumerate(writers):
        writer.stdin.write(f"value {n}")
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [0] * 4
    assert [sent(net, hood, f"S{n}") for n in range(4)] == [f"value {n}" for n in range(4)]


def test_import_from_an_env_file(net, hood):
    text = f'\ufeff# keys\r\nexport TOKEN="{CANARY}"  # ours\r\n\r\nOTHER = $literal\r\n'
    hood.write({".env": text, "bad": "A=good value\n\nB C\n"})
    host = ("--host", net.plain.place)
    for arguments, cause in [
        ((".env",), "TOKEN, OTHER"),
        ((".env", "TOKEN", "NONE"), "no value for NONE"),
        (("bad", "A"), "bad:3:"),
    ]:
        done = hood.cli("secret", "import", *arguments, *host)
        assert (done.returncode, cause in done.stderr, hood.json("secret", "list")) == (
            78,
            True,
            [],
        )
    assert hood.cli("secret", "import", ".env", "TOKEN", "OTHER", *host).returncode == 0
    assert (sent(net, hood), sent(net, hood, "OTHER")) == (CANARY, "$literal")


@pytest.mark.parametrize("bus", ["absent", "silent"])
def test_with_no_usable_keyring_the_encrypted_store_is_offered(hood, monkeypatch, bus):
    monkeypatch.setenv("FUMEHOOD_KEYRING_SECONDS", "1")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as silent:
        if bus == "silent":
            silent.bind(f"{folder}/bus")
            silent.listen()
            monkeypatch.setenv("DBUS_SESSION_BUS_ADDRESS", f"unix:path={folder}/bus")
        done = hood.cli(*SET, input=CANARY)
        assert (done.returncode, "FUMEHOOD_KEYRING_PASSWORD" in done.stderr) == (125, True)

        child = pexpect.spawn(FUMEHOOD[0], [*FUMEHOOD[1:], *SET], timeout=60)
        for asked, typed in (
            ("Value of TOKEN: ", CANARY),
            ("encrypted store: ", "pw"),
            ("confirmation: ", "pw"),
        ):
            child.expect_exact(asked)
            child.sendline(typed)
        assert b"is in the encrypted store" in child.read()
        child.close()
    with Secrets() as secrets:
        assert [stored.store for stored in secrets.stored()] == ["encrypted"]
    assert CANARY not in str(snapshot(hood.base))


def test_a_real_secret_service(net, hood, monkeypatch):
    monkeypatch.delenv("FUMEHOOD_KEYRING_PASSWORD")
    script = f"""set -e
        printf pw | gnome-keyring-daemon --foreground --unlock --components=secrets >/dev/null & trap "kill $!" EXIT
        until dbus-send --session --print-reply --dest=org.freedesktop.DBus / org.freedesktop.DBus.GetNameOwner \\
            string:org.freedesktop.secrets >/dev/null 2>&1; do sleep 0.05; done
        "$@" secret set TOKEN --host {net.plain.place}; "$@" secret list
        "$@" exec --policy {net.allowing()} sh -c 'curl -fsS -H "x-api-key: $TOKEN" {net.plain.url}/x; env'
        "$@" secret remove TOKEN
    """
    with tempfile.TemporaryDirectory(dir="/tmp") as runtime:
        command = ["dbus-run-session", "--", "sh", "-c", script, "sh", *FUMEHOOD]
        done = subprocess.run(
            command,
            input=CANARY,
            capture_output=True,
            text=True,
            env=os.environ | {"XDG_RUNTIME_DIR": runtime},
        )
    assert (done.returncode, "system" in done.stdout, "DBUS" in done.stdout) == (0, True, False), (
        done.stderr
    )
    assert (net.plain.requests[0]["x-api-key"], (hood.state / "secrets.sealed").exists()) == (
        CANARY,
        False,
    )
    assert CANARY not in str(snapshot(hood.base)) + done.stdout

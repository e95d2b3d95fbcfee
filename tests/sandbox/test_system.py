"""What a call sees of /etc, /opt, /var and /sys. Each test has a machine of its own making."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from fumehood.policy import Policy, ReadAccess
from fumehood.sandbox.system.copies import SystemCopies
from fumehood.sandbox.system.logins import without_logins
from tests.support import write
from tests.support.rules import CONTEXT, chain_of, file_of

PROXY = "http://127.0.0.2:61080"
KEY = "-----BEGIN PRIVATE KEY-----\nCANARY\n"
CERTIFICATE = (
    "-----BEGIN CERTIFICATE-----\nMIIBakia0123456789MIIBxox\nMIIBpw==\n-----END CERTIFICATE-----\n"
)
MANY = {f"data/{n}": "" for n in range(101)}
LOGINS = {
    "index-url = https://me:CANARY@pypi.example/simple": "index-url = https://pypi.example/simple",
    "deb https://me:CAN/AR@Y@apt.example/d main": "deb https://apt.example/d main",
    "url=https://CANARY@git.example/a": "url=https://git.example/a",
    "url=https://a.example/x?token=CANARY&b=1": "url=https://a.example/x?token=&b=1",
    "- https://conda.example/t/CANARY-12/main": "- https://conda.example/t//main",
    "hook https://a.example/services/CANARYcanary012345": "hook https://a.example/services/",
    "//npm.example/:_authToken=CANARY\r": "//npm.example/:_authToken=\r",
    "_auth = CANARY==": "_auth = ",
    'export NPM_TOKEN="CANARY" A=1': 'export NPM_TOKEN="" A=1',
    "DB_PASS='CANARY'": "DB_PASS=''",
    "SECRET_KEY_BASE=CANARY": "SECRET_KEY_BASE=",
    "STRIPE_KEY=CANARY0123456": "STRIPE_KEY=",
    "ANY=ghp_CANARYCANARYCANARY": "ANY=",
    "# password = two CANARY words": "# password = ",
    '{"password": "CAN\\"ARY", "user": "me"}': '{"password": "", "user": "me"}',
    "  apiKey: CANARY": "  apiKey: ",
    "secret: |\n  CANARY\nnext: 1": "secret: \nnext: 1",
    "machine a.example login me password CANARY": 'machine a.example login me password ""',
    "bindpw CANARY": 'bindpw ""',
    "user = me:CANARY": "user = me:",
    'OPTIONS="--token CANARY -v"': 'OPTIONS="--token  -v"',
    "extraHeader = Authorization: Basic CANARY": "extraHeader = ",
    "<password>\n CANARY\n</password>": "<password></password>",
    "<passphrase><![CDATA[CANARY]]></passphrase>": "<passphrase></passphrase>",
    "<name>Job-Token</name>\n<value>CANARY</value>": "<name>Job-Token</name>\n<value></value>",
    '<add key="Password" value="CANARY"/>': '<add key="Password" value=""/>',
    '<db is="Host=a;Password=CANARY" b="1"/>': '<db is="Host=a;Password=" b="1"/>',
    'Acquire::http::Proxy "http://me:CANARY@p:3128/";': f'Acquire::http::Proxy "{PROXY}";',
    "https_proxy=me:CANARY@p:3128": f"https_proxy={PROXY}",
}
SETTINGS = (
    "PasswordAuthentication yes",
    "kpasswd\t\t464/tcp",
    "password_file = /etc/app/password",
    'token="$1"; secret=$(cat x)',
    "no_proxy=a.example:80",
    "url = ssh://git@a.example:22/x",
    "url = http://a.example:8080/@scope/x",
    '<add assembly="System, PublicKeyToken=b77a5c561934e089" />',
    CERTIFICATE,
)


def test_logins_are_taken_out_of_settings_and_all_else_stays():
    for start in (b"a = 1\n", b"\xef\xbb\xbf# b\r\n"):
        for real, shown in (LOGINS | {text: text for text in SETTINGS}).items():
            assert without_logins(start + f"{real}\nz".encode()) == start + f"{shown}\nz".encode()
    whole = (KEY.encode(), "password=CANARY\n".encode("utf-16"), b"\0https://me:CANARY@a")
    assert [without_logins(data) for data in whole] == [None] * 3


class Machine:
    def __init__(self, base):
        self.root, self.cache = base / "machine", base / "state/cache"
        self.cache.mkdir(parents=True)

    def copies(self):
        return closing(SystemCopies(self.cache, str(self.root)))

    def seen(self, copies, *denied, own=()):
        """The text of each file that a call would see."""
        rules = [{"who": "*", "deny": {"read": [f"{self.root}/{glob}" for glob in denied]}}]
        access = ReadAccess(Policy([file_of(*rules)] if denied else [], CONTEXT), chain_of())
        found = {}
        for copy in copies.for_rules(access, access.denied_prefixes, own):
            for path in Path(copy.place).rglob("*"):
                is_bound = any(path.is_relative_to(folder) for folder in copy.bound)
                is_masked = any(path.is_relative_to(mask) for mask in copy.masked)
                source = path if is_bound and not is_masked else Path(copy.source_of(str(path)))
                if os.access(source, os.R_OK) and source.is_file() and source.stat().st_size:
                    found[str(path.relative_to(self.root))] = source.read_text()
        return found


@pytest.fixture
def machine(tmp_path):
    umask = os.umask(0o022)
    yield Machine(tmp_path)
    os.umask(umask)


def test_only_what_every_user_may_read_is_shown_less_the_list_and_the_denies(machine):
    shown = {"app/a.conf": "a = 1\n", "app/authority.pem": CERTIFICATE}
    secret = ["own", "closed/a", "unlisted/a", ".env", "server.key", "token", ".git/a", "denied/a"]
    secret = {f"app/{name}": "CANARY" for name in secret} | {"app/pair.pem": CERTIFICATE + KEY}
    tops = ("etc", "opt", "var/lib", "var/cache")
    for top in tops:
        write(machine.root / top, shown | secret | {"app/b.conf": "password = CANARY\n"})
        for name, mode in {"own": 0o640, "closed": 0o750, "unlisted": 0o711}.items():
            (machine.root / top / "app" / name).chmod(mode)
        (machine.root / top / "alias").symlink_to("app")
    write(machine.root / "opt/app", MANY)
    identities = ("etc/machine-id", "etc/fumehood/policy.yaml", "etc/shadow-", "var/lib/cloud/a")
    write(machine.root, dict.fromkeys((*identities, "opt/project/a", "opt/ssh/.ssh/a"), "CANARY"))

    with machine.copies() as copies:
        denied = ("etc/app/denied", "opt/alias/denied/**", "var/*/app/den*/a")
        seen = machine.seen(copies, *denied, own=[f"{machine.root}/opt/project/src"])
        shown["app/b.conf"] = "password = \n"
        assert seen == {f"{top}/{name}": text for top in tops for name, text in shown.items()}
        allowed = {"opt/project/a", *(f"{top}/app/denied/a" for top in tops)}
        assert machine.seen(copies).keys() - seen.keys() == allowed


@pytest.mark.as_root
def test_the_data_of_other_users_and_of_running_services_is_left_out(machine, monkeypatch):
    names = ("db/a", "app/a", "app/alice/a", "node/bin/node", "service/a")
    write(machine.root / "var/lib", dict.fromkeys(names, "x") | {f"service/{n}": "" for n in MANY})
    for name in ("db", "app/alice", "node"):
        os.chown(machine.root / "var/lib" / name, 1234, 1234)
    with machine.copies() as copies, socket.socket(socket.AF_UNIX) as listener:
        expected = {"var/lib/app/a", "var/lib/node/bin/node"}
        assert machine.seen(copies).keys() == expected | {"var/lib/service/a"}
        monkeypatch.chdir(machine.root / "var/lib/service/data")
        listener.bind("socket")
        assert machine.seen(copies).keys() == expected


def test_settings_of_any_name_and_an_applications_source_are_searched(machine):
    names = ("conf/server.xml", "a.conf.bak", "bin/setenv.sh", "appsettings.Production.json")
    for top, more in (("small", {}), ("large", MANY)):
        write(machine.root / "opt" / top, dict.fromkeys(names, "password=CANARY\n") | more)
    write(machine.root / "opt/site", MANY | {"src/a/.env": "CANARY", "src/a/open": "x"})
    with machine.copies() as copies:
        shown = {f"opt/{top}/{name}": "password=\n" for top in ("small", "large") for name in names}
        assert machine.seen(copies) == shown | {"opt/site/src/a/open": "x"}


def test_a_private_file_that_is_filled_later_stays_hidden_in_a_large_folder(machine):
    write(machine.root / "opt/app", MANY | {"own": "", "open": "x"})
    (machine.root / "opt/app/own").chmod(0o600)
    time.sleep(0.03)
    with machine.copies() as copies:
        machine.seen(copies)
        (machine.root / "opt/app/own").write_text("CANARY")
        assert machine.seen(copies) == {"opt/app/open": "x"}


@pytest.mark.parametrize("is_one_process", [True, False])
def test_each_change_shows_in_the_next_call_and_old_copies_go(machine, is_one_process):
    file = machine.root / "etc/app/deep/a.conf"
    write(machine.root, {"etc/app/deep/a.conf": "1"})
    steps = (
        (lambda: file.write_text("2"), {"a.conf": "2"}),
        (lambda: file.chmod(0o600), {}),
        (lambda: file.chmod(0o644), {"a.conf": "2"}),
        (lambda: file.parent.chmod(0o700), {}),
        (lambda: file.parent.chmod(0o755), {"a.conf": "2"}),
        (lambda: file.rename(file.with_name("b.conf")), {"b.conf": "2"}),
        (lambda: shutil.rmtree(file.parent), {}),
    )
    with machine.copies() as copies:
        for change, expected in steps:
            time.sleep(0.03)  # So that the change times can be trusted.
            for _ in range(3):
                machine.seen(copies)
            if not is_one_process:
                copies.close()
            change()
            assert {Path(p).name: text for p, text in machine.seen(copies).items()} == expected
    assert len(list(machine.cache.glob("system-*"))) == 1


MOUNTING = """
import subprocess, sys, time
from pathlib import Path
from fumehood.policy import Policy, ReadAccess
from fumehood.rollback.files import is_settled
from fumehood.sandbox.system.copies import SystemCopies
from support.rules import CONTEXT, chain_of
copies, access = SystemCopies(Path("state/cache").absolute(), sys.argv[1]), ReadAccess(Policy([], CONTEXT), chain_of())
for line in ["true", *sys.argv[2:]]:
    earlier = copies._inotify
    subprocess.run(line, shell=True, check=True)
    while not is_settled(Path("other/a.conf").stat().st_ctime_ns):  # Or no copy would be kept.
        time.sleep(0.01)
    for _ in range(3):
        (copy,) = copies.for_rules(access, (), ())
    print(Path(copy.folder, "app/a.conf").read_text().strip(), copies._inotify is earlier)
"""


def test_a_mount_is_noticed_and_one_elsewhere_keeps_the_watches(machine, tmp_path):
    write(tmp_path, {"machine/etc/app/a.conf": "1", "other/a.conf": "2", "elsewhere/a": ""})
    lines = ["mount --bind other elsewhere", "mount --bind other machine/etc/app"]
    lines += ["echo 3 > other/a.conf", "umount machine/etc/app"]
    private = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid())]
    command = [*private, sys.executable, "-c", MOUNTING, machine.root, *lines]
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    said = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert said.splitlines() == ["1 False", "1 True", "2 False", "3 True", "1 False"]


def on_machine(hood, folders, script, *options, cwd="."):
    """Runs `fumehood exec` in a mount namespace, where `folders` stand in for the machine's."""
    mounts = "".join(f"mount --bind {source} {place} && " for place, source in folders.items())
    prefix = ["unshare", "-m", "sh", "-c", f'{mounts}cd {cwd} && exec "$@"', "-"]
    return hood.cli("exec", *options, "--", "sh", "-c", script, prefix=prefix)


@pytest.mark.as_root
def test_a_call_by_root_reads_what_any_user_may_and_a_rule_shows_the_rest(hood, machine):
    places = ("/etc", "/opt", "/var/lib", "/usr/local")
    folders = {place: machine.root / place[1:] for place in places}
    for folder in folders.values():
        write(folder / "app", {"open": "open\n", "own": "CANARY\n"} | MANY)
        (folder / "app/own").chmod(0o600)
    for name in ("passwd", "group", "ld.so.cache"):
        shutil.copy(f"/etc/{name}", folders["/etc"])
    write(machine.root, {"opt/app/a.conf": "token=CANARY\n", "etc/app/linked": "CANARY\n"})
    (hood.ws / ".env").symlink_to("/etc/app/linked")
    script = f"for top in {' '.join(places)}; do cat $top/app/open $top/app/own; done; "
    script += "cat /opt/app/a.conf .env; touch /etc/a /opt/a /opt/app/a /sys/a 2>&1 | grep -c only"

    done = on_machine(hood, folders, script)
    assert done.stdout == "open\n" * 4 + "token=\n4\n"
    assert json.dumps([f"{top}/app/own" for top in places]) in done.stderr
    (hood.ws / ".env").unlink()
    policy = hood.policy({"who": "*", "allow": {"read": [f"{top}/app/own" for top in places]}})
    done = on_machine(hood, folders, script, "--policy", policy)
    assert done.stdout == "open\nCANARY\n" * 4 + "token=\n4\n"


@pytest.mark.as_root
def test_a_workspace_and_a_toolchain_may_lie_in_opt(hood, machine, monkeypatch):
    files = {"site/ws/a": "a\n", "site/beside": "CANARY", "tool-1/bin/tool": "#!/bin/sh\necho t"}
    write(machine.root, files)
    (machine.root / "tool-1/bin/tool").chmod(0o755)
    (machine.root / "tool").symlink_to("tool-1")
    monkeypatch.setenv("PATH", "/opt/tool/bin:/usr/bin:/bin")
    script = "cat a; tool; ls /opt/site; echo b >b; touch ../c 2>&1 | grep -c only"
    done = on_machine(hood, {"/opt": machine.root}, script, cwd="/opt/site/ws")
    assert (done.stdout, (machine.root / "site/ws/b").read_text()) == ("a\nt\nws\n1\n", "b\n")


def test_the_processors_are_as_outside_and_no_device_is_shown(hood):
    script = "lscpu -p; nproc --all; getconf _NPROCESSORS_CONF; getconf LEVEL1_DCACHE_SIZE"
    assert hood.ok(script) == subprocess.check_output(script, shell=True, text=True)
    listed = hood.ok("cd /sys; echo devices/*; find . -name crash_notes -o -name address")
    assert listed == "devices/system\n"

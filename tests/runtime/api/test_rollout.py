"""Signing a policy, and pulling it: with real keys, repositories and servers."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from fumehood import FumehoodError, explain, pull_policy, sign_policy
from support import PROJECT, whole_machine, write
from support.team import ssh_key, team_folder

pytestmark = pytest.mark.as_root


class Team:
    def __init__(self, hood, folder):
        self.hood, self.folder, self.key = hood, folder, hood.base / "admin"
        self.file, self.signature = hood.ws / "policy.yaml", hood.ws / "policy.yaml.sig"
        (folder / "allowed_signers").write_text(ssh_key(self.key))

    def publish(self, denied, **options):
        self.hood.policy({"who": "*", "deny": {"write": [denied]}}, name="ws/policy.yaml")
        return sign_policy(self.file, options.pop("key", self.key), **{"name": "policy"} | options)

    def denied(self):
        return [path for path in "abc" if explain("agent", "write", path).verdict]


@pytest.fixture
def team(hood, monkeypatch):
    return Team(hood, team_folder(hood, monkeypatch))


def test_a_policy_is_pulled_from_git_and_then_kept_up_to_date(hood, team):
    first = team.publish("a")
    hood.repository({})
    previous = os.umask(0o077)
    try:
        pulled = pull_policy(hood.ws)
    finally:
        os.umask(previous)
    assert (pulled.serial, pulled.signer, team.denied()) == (
        first.serial,
        "admin@example.com",
        ["a"],
    )
    assert os.stat(pulled.path).st_mode & 0o777 == 0o644
    hood.git("branch", "old")
    assert team.publish("b").serial > first.serial
    assert (pull_policy().changed, team.denied()) == (False, ["a"])  # It is not committed yet.
    hood.git("commit", "-qam", "second")
    assert (pull_policy().changed, team.denied()) == (True, ["b"])
    with pytest.raises(FumehoodError, match="older than this machine's"):
        pull_policy(ref="old")
    assert (pull_policy().changed, team.denied()) == (False, ["b"])


def test_a_policy_is_pulled_over_https_and_never_in_the_clear(team, net, monkeypatch):
    team.publish("a")
    for file in (team.file, team.signature):
        shutil.copy(file, net.files)
    secure = f"https://localhost:{net.tls.port}"
    for url, cause in [
        (f"{net.plain.url}/files/policy.yaml", "not encrypted"),
        (f"{secure}/redirect/{net.plain.url}/files/policy.yaml", "answered 302"),
        (f"{secure}/files/absent.yaml?token=hush", "there is no"),
    ]:
        with pytest.raises(FumehoodError, match=cause) as caught:
            pull_policy(url)
        assert "hush" not in str(caught.value)
    assert (net.plain.connections, team.denied()) == (0, [])
    assert (pull_policy(f"{secure}/files/policy.yaml").changed, team.denied()) == (True, ["a"])
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(FumehoodError, match="CERTIFICATE_VERIFY_FAILED"):
        pull_policy()


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


def resign(team, namespace="fumehood-policy", **fields):
    """With the right key, but not through `policy sign`."""
    line = json.dumps(json.loads(team.signature.read_text().partition("\n")[0]) | fields) + "\n"
    command = ["ssh-keygen", "-q", "-Y", "sign", "-f", team.key, "-n", namespace]
    team.signature.write_text(line + subprocess.check_output(command, input=line, text=True))


def by_a_stranger(team):
    ssh_key(team.hood.base / "stranger")
    team.publish("c", key=team.hood.base / "stranger")


def broken(team):
    team.file.write_text("")
    resign(team, digest="sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855")


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (lambda t: t.signature.unlink(), "it is unsigned"),
        (lambda t: t.signature.write_text(""), "not made by"),
        (lambda t: edit(t.file, b'"b"', b'"c"'), "altered after it was signed"),
        (lambda t: edit(t.file, b"\n", b"\r\n"), "line ends"),
        (lambda t: edit(t.signature, b'"serial": ', b'"serial": 9'), "does not hold"),
        (lambda t: resign(t, "git"), "does not hold"),
        (by_a_stranger, "no allowed signer"),
        (lambda t: resign(t, serial=1), "older"),
        (lambda t: resign(t, serial=t.first.serial), "older"),
        (lambda t: resign(t, serial=t.first.serial + 2 * 3_600_000), "in the future"),
        (lambda t: t.publish("c", name="staging"), "this machine follows 'policy'"),
        (lambda t: resign(t, expires=int(time.time()) - 1), "expired"),
        (lambda t: resign(t, version=2), "newer fumehood"),
        (broken, "starts with `version: 1`"),
        (lambda t: t.file.write_bytes(b"#" * (5 << 20)), "over 4,096 KiB"),
        (lambda t: (t.folder / "allowed_signers").chmod(0o666), "root alone"),
        (lambda t: (t.folder / "allowed_signers").unlink(), "no signature can be checked"),
    ],
)
def test_a_bad_policy_is_refused_and_the_last_good_one_stays(team, tamper, cause):
    team.first = team.publish("a")
    pull_policy(team.file)
    team.publish("b")
    tamper(team)
    with pytest.raises(FumehoodError, match=re.escape(cause)):
        pull_policy()
    assert team.denied() == ["a"]


def test_a_planted_signature_file_has_no_say_in_the_next(team):
    team.publish("a", name="other")
    resign(team, serial=10**15)
    lax, kept = team.publish("a"), {f: f.read_bytes() for f in (team.file, team.signature)}
    team.signature.unlink()
    assert (lax.name, lax.serial < team.publish("b").serial) == ("policy", True)
    pull_policy(team.file)
    team.publish("c", name="other")
    assert (pull_policy(name="other").changed, team.denied()) == (True, ["c"])
    for file, data in kept.items():
        file.write_bytes(data)
    with pytest.raises(FumehoodError, match="older"):  # Also after a time under another name.
        pull_policy(name="policy")
    team.publish("a")
    assert (pull_policy(name="policy").changed, team.denied()) == (True, ["a"])


def test_signers_and_signature_may_have_been_saved_on_windows(team):
    team.publish("a", valid_days=1)
    for file, encoding in (
        (team.signature, "utf-8-sig"),
        (team.folder / "allowed_signers", "utf-16"),
    ):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert pull_policy(team.file).changed


def test_the_guide_leads_from_nothing_to_a_second_machine(hood):
    """Its commands as they stand. The second machine is a mount namespace with its own /etc."""
    guide = (PROJECT / "docs/administration.md").read_text().partition("\n## Reference")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL))
    script = script.replace("https://git.example.com/acme/policy.git", str(hood.base / "remote"))
    hood.git("init", "-q", "--bare", "-b", "main", str(hood.base / "remote"))
    write(
        hood.base / "etc",
        {n: Path("/etc", n).read_bytes() for n in ("passwd", "group", "ld.so.cache")},
    )
    stand_ins = """
        sudo() { "$@"; }; fumehood() { "${FUMEHOOD[@]}" "$@"; }; FUMEHOOD=("$@"); mkdir ~/.ssh
        ssh-keygen() { command ssh-keygen -q -N "" "$@"; }
    """
    proof = "fumehood exec -- sh -c 'mkdir -p deploy; touch deploy/x' || echo exit $?"
    machine = ["bwrap", *whole_machine(), "--bind", hood.base / "etc", "/etc"]
    done = hood.cli(prefix=[*machine, "bash", "-ec", stand_ins + script + proof, "bash"])
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "exit 77"), done.stderr
    assert "rule  /etc/fumehood/policy.yaml:" in done.stderr
